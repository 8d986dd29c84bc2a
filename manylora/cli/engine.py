"""The flags that start an engine, and starting it."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from manylora.cli.console import messages, plain
from manylora.errors import ManyLoraError, show

if TYPE_CHECKING:
    from manylora.llm import LLM

Model = Annotated[str, typer.Argument(help="A hub id or a folder.", show_default=False)]
AdapterFolder = Annotated[str | None, typer.Option("--adapters", metavar="DIR", help="A folder of adapters.")]
NamedAdapters = Annotated[
    list[str] | None,
    typer.Option(
        "--adapter", metavar="NAME=SOURCE", help="A path or hub id; or NAME alone, from --adapters. Repeatable."
    ),
]
Tp = Annotated[int, typer.Option(help="Tensor-parallel ranks per stage.")]
Pp = Annotated[int, typer.Option(help="Pipeline stages.")]
Dtype = Annotated[str, typer.Option(help="auto, float32, float16 or bfloat16.")]
Backend = Annotated[str, typer.Option(help="auto, cpu, triton or reference.")]
Interface = Annotated[str | None, typer.Option(help="The one that ranks talk over, such as ib0.")]
MaxModelLen = Annotated[int | None, typer.Option(help="The most tokens in a prompt and its answer.")]
Revision = Annotated[str | None, typer.Option(help="The model's branch, tag or commit on the hub.")]
TokenizerSource = Annotated[str | None, typer.Option("--tokenizer", help="A tokenizer other than the model's.")]
ChatTemplate = Annotated[str | None, typer.Option(help="A Jinja chat template, or its file.")]


def parse_adapters(flags: list[str], folder: str | None) -> dict[str, str | None]:
    """A source of None means the entry of that name in the folder."""
    sources: dict[str, str | None] = {}
    for flag in flags:
        name, equals, source = flag.partition("=")
        if not name or not (source if equals else folder):
            raise ManyLoraError(
                f"--adapter is {show(flag)}; expected NAME=SOURCE, or NAME together with --adapters DIR"
            )
        if name in sources:
            raise ManyLoraError(f"--adapter names {show(name)} twice; give each adapter a name of its own")
        sources[name] = source or None
    return sources


def start_engine(model: str, folder: str | None, sources: dict[str, str | None], **options: Any) -> "LLM":
    named = {name: source for name, source in sources.items() if source}
    columns = (TextColumn("Loading"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=messages) as progress:
        from manylora.llm import LLM

        task = progress.add_task("", total=None)
        try:
            llm = LLM(
                model,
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
