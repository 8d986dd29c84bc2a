"""The flags that start an engine, and starting it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from manylora.cli.console import messages, plain
from manylora.cli.described import DescribedFlags
from manylora.errors import ManyLoraError, show

if TYPE_CHECKING:
    from manylora.formats.canonical import Checkpoint
    from manylora.llm import LLM


def _flag(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Engine", **settings)


Tp = Annotated[int, _flag("Tensor-parallel ranks per stage.")]
Pp = Annotated[int, _flag("Pipeline stages.")]
Backend = Annotated[str, _flag("auto, cpu, triton or reference.")]
Interface = Annotated[str | None, _flag("The one that ranks talk over, such as ib0.")]


@dataclass(frozen=True, kw_only=True)
class EngineFlags(DescribedFlags):
    """But for `adapter`, its own fields are LLM's arguments."""

    model: Annotated[str, typer.Argument(help="A hub id or a path.", show_default=False)]
    adapters: Annotated[str | None, _flag("A folder of adapters.", metavar="DIR")] = None
    adapter: Annotated[
        list[str] | None,
        _flag("A path or hub id; or NAME alone, from --adapters. Repeatable.", metavar="NAME=SOURCE"),
    ] = None
    tp: Tp = 1
    pp: Pp = 1
    dtype: Annotated[str, _flag("auto, float32, float16 or bfloat16.")] = "auto"
    backend: Backend = "auto"
    launcher: Annotated[str, _flag("auto, ray or threads.")] = "auto"
    address: Annotated[str | None, _flag("Of a running Ray cluster.")] = None
    network_interface: Interface = None
    max_model_len: Annotated[int | None, _flag("The most tokens in a prompt and its answer.")] = None
    max_batch_size: Annotated[int | None, _flag("The most answers computed at once.")] = None
    max_num_batched_tokens: Annotated[int | None, _flag("The most tokens in one step.")] = None
    gpu_memory_utilization: Annotated[float | None, _flag("The share of a GPU's memory to use.")] = None
    kv_cache_bytes: Annotated[int | None, _flag("Room for KV on each rank.")] = None
    adapter_cache_bytes: Annotated[int | None, _flag("Room for adapters on each rank's device.")] = None
    host_cache_bytes: Annotated[int | None, _flag("Room for adapters in each rank's host memory.")] = None
    step_timeout: Annotated[float | None, _flag("Seconds after which a rank counts as hung.")] = None
    start_timeout: Annotated[float | None, _flag("Seconds that a rank may take to join.")] = None
    max_restarts: Annotated[int | None, _flag("How often in ten minutes failed ranks are started again.")] = None
    enforce_eager: Annotated[bool, _flag("Do not record and replay steps.", "--enforce-eager")] = False
    revision: Annotated[str | None, _flag("The model's branch, tag or commit on the hub.")] = None
    tokenizer: Annotated[str | None, _flag("A tokenizer other than the model's.")] = None
    chat_template: Annotated[str | None, _flag("A Jinja chat template, or its file.")] = None

    @property
    def sources(self) -> dict[str, str | None]:
        """Of --adapter, by name. None means the entry of that name in the folder."""
        sources: dict[str, str | None] = {}
        for flag in self.adapter or ():
            name, equals, source = flag.partition("=")
            if not name or not (source if equals else self.adapters):
                raise ManyLoraError(
                    f"--adapter is {show(flag)}; expected NAME=SOURCE, or NAME together with --adapters DIR"
                )
            if name in sources:
                raise ManyLoraError(f"--adapter names {show(name)} twice; give each adapter a name of its own")
            sources[name] = source or None
        return sources


def start_engine(flags: EngineFlags, model: "Checkpoint | None" = None) -> "LLM":
    """`model` is the flags' model, if that has been opened."""
    folder = flags.describe(flags.adapters) if flags.adapters else None
    named = {name: flags.describe(source) for name, source in flags.sources.items() if source}
    others = ("model", "adapters", "adapter", *DescribedFlags.__dataclass_fields__)
    options = {name: getattr(flags, name) for name in EngineFlags.__dataclass_fields__ if name not in others}
    columns = (TextColumn("Loading"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=messages) as progress:
        from manylora import LLM

        task = progress.add_task("", total=None)
        try:
            llm = LLM(
                model or flags.describe(flags.model),
                folder or named,
                on_progress=lambda done, total: progress.update(task, completed=done, total=total),
                **options,
            )
            for name, source in named.items() if folder else ():
                llm.add_adapter(name, source)
        except BaseException:
            progress.remove_task(task)
            raise
    for rank in llm.ranks:
        where = f"stage {rank.stage}, TP rank {rank.tp_rank}, {rank.backend} kernels, pid {rank.pid} on {rank.host}"
        messages.print(plain(f"rank {rank.rank}: layers {rank.layers[0]}-{rank.layers[-1]} ({where})"), soft_wrap=True)
    messages.print(f"KV cache: {llm.kv_cache_tokens:,} tokens; longest request: {llm.max_model_len:,}")
    return llm
