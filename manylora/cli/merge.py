"""`manylora merge`"""

import os
from typing import Annotated

import typer

from manylora.cli import described
from manylora.cli.console import plain
from manylora.cli.flags import with_flags
from manylora.errors import ManyLoraError, show


@with_flags
def merge(
    facts: described.DescribedFlags,
    model: Annotated[str, typer.Argument(help="A hub id or a path, in any format.", show_default=False)],
    adapters: Annotated[list[str], typer.Argument(help="Adapters, in any format.", metavar="ADAPTER[:WEIGHT]...")],
    output: Annotated[str, typer.Option("--output", "--out-dir", "-o", help="The folder to write.")],
    to: Annotated[str, typer.Option(help="hf or meta.")] = "hf",
    storage_type: described.StorageType = None,
    shards: described.Shards = None,
    tokenizer: described.Tokenizer = None,
    force: described.Force = False,
    original_model: Annotated[
        str | None, typer.Option(help="For a base with rescaled channels: the model that the adapters were trained on.")
    ] = None,
    allow_rescaled_base: Annotated[
        bool, typer.Option("--allow-rescaled-base", help="Merge any adapter into such a base as it is.")
    ] = False,
) -> None:
    """Fold adapters into their base model, and check the result."""
    weighted = [(facts.describe(source), weight) for source, weight in map(_weighted, adapters)]
    from manylora import tools

    with described.progress_bar("Merging") as report:
        written = tools.merge(
            facts.describe(model, tokenizer),
            weighted,
            output,
            to=to,
            storage_type=storage_type,
            shards=shards,
            force=force,
            on_progress=report,
            original_model=original_model,
            allow_rescaled_base=allow_rescaled_base,
        )
    print(plain(str(written)).plain)


def _weighted(argument: str) -> tuple[str, float]:
    source, colon, weight = argument.rpartition(":")
    if not colon or os.path.exists(argument):  # noqa: PTH110 (never raises)
        return argument, 1.0
    try:
        return source, float(weight)
    except ValueError:
        raise ManyLoraError(
            f"{show(argument)} does not exist, and {show(weight)} is not a weight such as 0.5"
        ) from None
