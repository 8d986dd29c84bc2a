"""The flags that state what a file does not record, and others that the file commands share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from manylora.cli.console import messages
from manylora.formats.described import Described


def _flag(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="What a file does not record")


Alpha = Annotated[float | None, _flag("LoRA's alpha, for params.p and Trainer checkpoints.")]
QkvOrder = Annotated[str | None, _flag("Row order of TensorRT-LLM's attn_qkv: blocks or interleaved.")]
GateUpOrder = Annotated[str | None, _flag("Order of TensorRT-LLM's fused gate and up: up-first or gate-first.")]
DoraValues = Annotated[str | None, _flag("How TensorRT-LLM's DoRA values are stored: normalized or raw.")]
RopeFactor = Annotated[float | None, _flag("For Meta's use_scaled_rope: 8, or 32 for Llama 3.2.")]
ContextLength = Annotated[int | None, _flag("The context length of a model in Meta's format.")]
RenormalizeRouter = Annotated[bool, _flag("For a Mixtral that NeMo imported.", "--renormalize-router")]

Tokenizer = Annotated[str | None, typer.Option(help="For a model that has none: a hub id, a folder or a file.")]
StorageType = Annotated[
    str | None, typer.Option("--storage-type", "--dtype", "-t", help="float16, bfloat16 or float32; else the source's.")
]
Shards = Annotated[int | None, typer.Option(help="How many files of weights a model gets.")]
Force = Annotated[bool, typer.Option("--force", help="Replace files that exist.")]


@dataclass(frozen=True, kw_only=True)
class DescribedFlags:
    """Facts that files may lack. Each flag applies to those of a command's files that do not record the fact."""

    alpha: Alpha = None
    qkv_order: QkvOrder = None
    gate_up_order: GateUpOrder = None
    dora_values: DoraValues = None
    rope_factor: RopeFactor = None
    context_length: ContextLength = None
    renormalize_router: RenormalizeRouter = False

    @property
    def facts(self) -> dict[str, Any]:
        """The facts that were given, as arguments for Described."""
        values = {name: getattr(self, name) for name in DescribedFlags.__dataclass_fields__}
        return {name: value for name, value in values.items() if value is not None and value is not False}

    def describe(self, source: str, tokenizer: str | None = None) -> Described:
        return Described(source, tokenizer=tokenizer, **self.facts)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a callback that draws a bar. The bar appears at the first call, so an early refusal prints one line."""
    bar = Progress(TextColumn(title), BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), console=messages)

    def report(done: int, total: int) -> None:
        if not bar.task_ids:
            bar.start()
            bar.add_task("")
        bar.update(bar.task_ids[0], completed=done, total=total)

    try:
        yield report
    finally:
        if bar.task_ids:
            bar.stop()
