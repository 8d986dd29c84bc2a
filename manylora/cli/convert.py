"""`manylora convert`"""

from typing import Annotated

import typer

from manylora.cli import described
from manylora.cli.console import plain
from manylora.cli.flags import with_flags
from manylora.errors import ManyLoraError


@with_flags
def convert(
    facts: described.DescribedFlags,
    source: Annotated[str, typer.Option("--in-file", "--input", "-i", help="An adapter or a model, in any format.")],
    output: Annotated[str, typer.Option("--out-dir", "--output", "-o", help="A folder; for gguf, a file.")],
    to: Annotated[str | None, typer.Option(help="An adapter to peft, trtllm or gguf; a model to hf or meta.")] = None,
    base: Annotated[str | None, typer.Option(help="The adapter's base, or its config.json.", metavar="MODEL")] = None,
    storage_type: described.StorageType = None,
    drop: Annotated[
        list[str] | None, typer.Option(help="Leave these out, which changes answers: embed_tokens,lm_head")
    ] = None,
    shards: described.Shards = None,
    tokenizer: described.Tokenizer = None,
    force: described.Force = False,
    runtime_tensors: Annotated[
        bool, typer.Option("--write-cpp-runtime-tensors", help="As in TensorRT-LLM's converter; means --to trtllm.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Also describe the source.")] = False,
    customization_id: Annotated[str | None, typer.Option(hidden=True)] = None,  # the runtime tensors have no use for it
) -> None:
    """Convert an adapter or a model to another format, and check the result."""
    if not (to or runtime_tensors):
        raise ManyLoraError("give --to: peft, trtllm or gguf for an adapter, or hf or meta for a model")
    if runtime_tensors and to not in (None, "trtllm"):
        raise ManyLoraError("--write-cpp-runtime-tensors goes only with --to trtllm")
    from manylora import tools

    if verbose:
        print(plain(str(tools.inspect(facts.describe(source, tokenizer)))).plain, end="\n\n")
    with described.progress_bar("Converting") as report:
        written = tools.convert(
            facts.describe(source, tokenizer),
            output,
            to or "trtllm",
            base=facts.describe(base, tokenizer) if base else None,
            storage_type=storage_type,
            drop=",".join(drop or ()),
            shards=shards,
            force=force,
            on_progress=report,
        )
    print(plain(str(written)).plain)
