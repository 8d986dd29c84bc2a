"""`manylora generate`"""

import json
import time
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from manylora.cli.console import messages, plain
from manylora.cli.engine import EngineFlags, start_engine
from manylora.cli.flags import with_flags
from manylora.errors import ManyLoraError
from manylora.frontend.prompts import Conversation
from manylora.params import SamplingParams
from manylora.results import Result

_MOST_FROM_FOLDER = 32
_NARROWEST_COLUMN = 18


@with_flags
def generate(
    engine: EngineFlags,
    prompts: Annotated[list[str], typer.Argument(help="Each is answered by the base and by every adapter.")],
    chat: Annotated[
        bool | None,
        typer.Option("--chat/--raw", help="Send a prompt as a user's message (the default, given a chat template)."),
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The longest answer.")] = 64,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0,
    top_p: Annotated[float | None, typer.Option(help="Sample from this much of the probability.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End an answer at this text. Repeatable.")] = None,
    num_beams: Annotated[int | None, typer.Option(help="Search with this many beams.")] = None,
    source_language: Annotated[str | None, typer.Option(help="A translation model's code for the prompts.")] = None,
    target_language: Annotated[str | None, typer.Option(help="Its code for the language to translate into.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON per answer, not a table.")] = False,
) -> None:
    """Try prompts on the base model and its adapters, side by side, in one batch."""
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        stop=stop,
        num_beams=num_beams,
        source_language=source_language,
        target_language=target_language,
    )
    adapters, sources = engine.adapters, engine.sources
    if not all(prompts):
        raise ManyLoraError(f"prompt {prompts.index('')} is empty; it needs at least one token")
    with start_engine(engine) as running:
        chosen = list(sources) if None in sources.values() or not adapters else running.adapters
        if adapters and not chosen:
            raise ManyLoraError(f"{adapters} holds no adapters; expected a subfolder for each")
        if len(chosen) - len(sources) > _MOST_FROM_FOLDER:
            raise ManyLoraError(f"{adapters} holds {len(chosen)} adapters; choose some with --adapter NAME")
        names, texts = [None, *chosen] * len(prompts), [prompt for prompt in prompts for _ in range(1 + len(chosen))]
        as_chat = running.has_chat_template if chat is None else chat
        started = time.perf_counter()
        inputs = [Conversation([{"role": "user", "content": text}]) if as_chat else text for text in texts]
        requests = running.generations(inputs, params, names, streamed=False)
        running.call().finish(requests)
        results = [request.result() for request in requests]
        seconds = time.perf_counter() - started
    (_print_json if as_json else _print_tables)(texts, results)
    tokens = sum(len(result.outputs[0].token_ids) for result in results)
    messages.print(f"{tokens} tokens in {seconds:.1f} s")


def _print_json(prompts: list[str], results: list[Result]) -> None:
    for prompt, result in zip(prompts, results, strict=True):
        fields = {name: getattr(result.outputs[0], name) for name in ("text", "token_ids", "finish_reason")}
        print(json.dumps({"prompt": prompt, "adapter": result.adapter, **fields}))


def _print_tables(prompts: list[str], results: list[Result]) -> None:
    console = Console(highlight=False)
    count, at_once = len({str(result.adapter) for result in results}), max(1, console.width // (_NARROWEST_COLUMN + 2))
    for first in range(0, len(results), count):
        console.print(plain(prompts[first], "bold"))
        for start in range(first, first + count, at_once):
            shown, table = results[start : min(start + at_once, first + count)], Table(box=box.ROUNDED, expand=True)
            for result in shown:
                table.add_column(plain(str(result.adapter or "(base)")), ratio=1, overflow="fold")
            table.add_row(*(plain(result.outputs[0].text.strip()) for result in shown))
            console.print(table)
