"""`manylora batch`"""

import signal
import time
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from manylora.cli.console import messages, plain, report
from manylora.cli.engine import EngineFlags, start_engine
from manylora.cli.flags import with_flags
from manylora.errors import ManyLoraError, show, warn
from manylora.params import SamplingParams
from manylora.protocol.fields import number
from manylora.protocol.options import Options

if TYPE_CHECKING:
    from manylora.batch.job import Batch, Tally
    from manylora.frontend.engine import Engine

_SOME_FAILED, _RUN_AGAIN, _STOPPED = 3, 75, 128 + signal.SIGTERM  # launch/manylora.sbatch requeues on 75
_LOG_SECONDS = 30


def _default(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="For requests that do not say")


@with_flags
def batch(
    engine: EngineFlags,
    source: Annotated[Path, typer.Option("--input", "-i", help="JSON Lines, ours or OpenAI's; or .npy token ids.")],
    target: Annotated[Path, typer.Option("--output", "-o", help="Gets a line of JSON for each request, in order.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Discard earlier results; do not resume.")] = False,
    served_model_name: Annotated[str | None, typer.Option(help="What OpenAI's lines call the base model.")] = None,
    pad_id: Annotated[int | None, typer.Option(help="Strip this id from both ends of each .npy row.")] = None,
    uids: Annotated[
        list[int] | None,
        typer.Option(
            "--language_task_uids",
            "--language-task-uids",
            metavar="UID...",
            help="The model's own languages, by position: one for all requests, or one for each.",
        ),
    ] = None,
    further_uids: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="UID")] = None,
    drain_timeout: Annotated[float, typer.Option(help="Seconds for the requests under way after SIGTERM.")] = 30,
    default_adapter: Annotated[str | None, _default("The adapter's name.")] = None,
    max_tokens: Annotated[int | None, _default("The longest answer.")] = None,
    temperature: Annotated[float | None, _default("0 takes the likeliest token.")] = None,
    top_p: Annotated[float | None, _default("Sample from this much of the probability.")] = None,
    top_k: Annotated[int | None, _default("Sample from this many tokens.")] = None,
    seed: Annotated[int | None, _default("Makes sampling repeatable.")] = None,
    n: Annotated[int | None, _default("Answers for each request.")] = None,
    num_beams: Annotated[int | None, _default("Above 1, search with this many beams.")] = None,
    length_penalty: Annotated[float | None, _default("A beam's score is over its length to this power.")] = None,
    logprobs: Annotated[int | None, _default("0 gives each token's log-probability; k adds the top k.")] = None,
    stop: Annotated[list[str] | None, _default("End an answer at this text. Repeatable.")] = None,
    source_language: Annotated[str | None, _default("A translation model's code for the prompts' language.")] = None,
    target_language: Annotated[str | None, _default("Its code for the language to translate into.")] = None,
) -> None:
    """Answer a file of requests. After a stop or a kill, the same command goes on where it left off."""
    sampling = {k: v for k, v in locals().items() if k in SamplingParams.__dataclass_fields__ and v is not None}
    SamplingParams(**sampling)
    number("--drain-timeout", drain_timeout, 0, 10**6)
    all_uids = _join_uids(uids or [], further_uids or [])
    if all_uids and default_adapter is not None:
        raise ManyLoraError("--language_task_uids and --default-adapter both choose the adapter; give one of them")

    from manylora.batch.inputs import open_input
    from manylora.batch.job import Batch, Settings
    from manylora.batch.outputs import open_output

    settings = Settings(
        **{each.name: getattr(engine, each.name) for each in fields(Settings) if each.name in Options.__annotations__},
        model=engine.model,
        served_model_name=served_model_name,
        folder=engine.adapters,
        sources=engine.sources,
        facts=engine.facts,
        sampling=sampling,
        default_adapter=default_adapter,
        language_task_uids=all_uids,
        pad_id=pad_id,
    )
    if "working_dir_files" in target.absolute().parts:
        warn(f"{target} is in Ray's copy of the working directory, which Ray will delete; give an absolute path")
    with open_input(source, pad_id) as requests, open_output(target, source) as results:
        job = Batch(requests, results, settings, overwrite=overwrite)
        tally, seconds = job.tally, 0.0
        if tally.kept:
            messages.print(f"Resuming: {tally.kept:,} of {tally.total:,} requests were answered earlier")
        if tally.kept == tally.total:
            job.finish_without_engine()
        else:
            with start_engine(engine) as running:
                signal.signal(signal.SIGTERM, lambda *_: job.drain(drain_timeout))
                seconds = _run(job, running)
    raise typer.Exit(_summarise(tally, seconds, target))


def _join_uids(uids: list[int], further: list[str]) -> list[int]:
    """An option takes one value, so the rest of `--language_task_uids 3 2` arrives as arguments."""
    if further and (len(uids) != 1 or not all(uid.isdecimal() and len(uid) < 12 for uid in further)):
        raise ManyLoraError(
            f"unexpected arguments {show(further)}; expected MODEL first, and numbers only after --language_task_uids"
        )
    return uids + [int(uid) for uid in further]


def _run(job: "Batch", engine: "Engine") -> float:
    tally, started = job.tally, time.monotonic()
    columns = (TextColumn("Answering"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=messages) as progress:
        task, logged = progress.add_task("", total=tally.total, completed=tally.kept), started
        for _ in job.run(engine):
            progress.advance(task)
            if not messages.is_terminal and time.monotonic() > logged + _LOG_SECONDS:  # a log shows no bar
                messages.print(f"{tally.written:,} of {tally.total:,} requests done")
                logged = time.monotonic()
    return time.monotonic() - started


def _summarise(tally: "Tally", seconds: float, target: Path) -> int:
    speed = f"; {tally.tokens:,} tokens in {seconds:.1f} s ({tally.tokens / seconds:,.0f} tokens/s)" if seconds else ""
    counts = f"{tally.written - tally.failed:,} answered and {tally.failed:,} failed of {tally.total:,} requests"
    messages.print(plain(f"{counts}{speed}. The results are in {target.absolute()}"), soft_wrap=True)
    if tally.first_error:
        report("error", f"the first failure: {tally.first_error}")
    if tally.written < tally.total:
        messages.print("Stopped early. Run the same command again to go on.")
        return _RUN_AGAIN if tally.written > tally.kept else _STOPPED
    return _SOME_FAILED if tally.failed else 0
