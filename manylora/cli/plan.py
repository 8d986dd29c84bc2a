"""`manylora plan`"""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from manylora.cli.console import plain
from manylora.cli.described import DescribedFlags
from manylora.cli.flags import listed, with_flags, with_units
from manylora.errors import ManyLoraError, show
from manylora.protocol.fields import integer
from manylora.protocol.options import MAX_RANKS, MAX_REPLICAS, Options

if TYPE_CHECKING:
    from manylora.tools.advice import Advice, Sizing
    from manylora.tools.sizing import Choice

_SIZE = re.compile(r"\s*(\d{1,15}(?:\.\d+)?)\s*(?:([KMGT])(i?)B?|(B))?\s*", re.IGNORECASE | re.ASCII)


def _bytes(flag: str, text: str) -> int:
    if not (found := _SIZE.fullmatch(text)):
        raise ManyLoraError(f"{flag} is {show(text)}; expected a size such as 80GiB, 24GB or 81559MiB")
    amount, prefix, is_binary, in_bytes = float(found[1]), *found.groups()[1:]
    if prefix:
        return int(amount * (1024 if is_binary else 1000) ** " KMGT".index(prefix.upper()))
    if not in_bytes and 1024 < amount < 2**20:
        raise ManyLoraError(f"{flag} is {show(text)}, which is too many GiB; give the unit, as in {found[1]}MiB")
    return int(amount if in_bytes or amount >= 2**20 else amount * 2**30)


@with_flags
def plan(
    facts: DescribedFlags,
    model: Annotated[str, typer.Argument(help="A hub id, a path, or just a config.json.", show_default=False)],
    gpus: Annotated[int, typer.Option(help="The number of GPUs on all nodes together.", show_default=False)],
    gpu_memory: Annotated[str, typer.Option(help="Memory of each GPU, such as 24GB; a bare number is GiB.")] = "80GiB",
    gpus_per_node: Annotated[int, typer.Option(help="GPUs in each node. TP should stay within a node.")] = 8,
    num_adapters: Annotated[int, typer.Option(help="How many adapters should be on the GPUs at once.")] = 32,
    rank: Annotated[int, typer.Option(help="The LoRA rank of those adapters.")] = 16,
    modules: Annotated[str, typer.Option(help="The modules they adapt, such as q,v. By default, all linears.")] = "",
    adapters: Annotated[
        str | None, typer.Option(help="Their folder, for the command that is printed. It is not read.", metavar="DIR")
    ] = None,
    dp: Annotated[int | None, typer.Option(help="The number of replicas. By default, any.")] = None,
    max_batch_size: Annotated[int, typer.Option(help="The most answers that a replica computes at once.")] = 256,
    dtype: Annotated[str, typer.Option(help="auto, float32, float16 or bfloat16.")] = "auto",
    quantization: Annotated[str | None, typer.Option(help="w8a16, w8a8, w4a16, w4a8 or fp8.")] = None,
    kv_cache_dtype: Annotated[str, typer.Option(help="auto, or fp8 for one byte a value.")] = "auto",
    max_model_len: Annotated[
        int | None, typer.Option(help="The most tokens in a prompt and its answer.", **with_units("--max-model-len"))
    ] = None,
    gpu_memory_utilization: Annotated[float, typer.Option(help="The share of a GPU's memory to use.")] = 0.9,
    adapter_cache_bytes: Annotated[
        int | None, typer.Option(help="Room for adapters on each GPU.", **with_units("--adapter-cache-bytes"))
    ] = None,
    reserve: Annotated[str, typer.Option(help="A guess at each GPU's activations, CUDA, NCCL and graphs.")] = "3GiB",
    revision: Annotated[str | None, typer.Option(help="The model's branch, tag or commit on the hub.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every rank of every choice.")] = False,
) -> None:
    """Compare the ways to serve a model on some GPUs, from its config alone."""
    from manylora.formats.random_weights import model_to_size
    from manylora.tools.advice import size_deployment
    from manylora.tools.random_adapters import MAX_RANK
    from manylora.tools.sizing import Needs

    needs = Needs(
        gpus=integer("--gpus", gpus, high=MAX_RANKS),
        gpus_per_node=integer("--gpus-per-node", gpus_per_node),
        gpu_bytes=_bytes("--gpu-memory", gpu_memory),
        reserved_bytes=_bytes("--reserve", reserve),
        adapters=integer("--num-adapters", num_adapters, 0),
        adapter_rank=integer("--rank", rank, high=MAX_RANK),
        modules=listed(modules),
        dp=None if dp is None else integer("--dp", dp, high=MAX_REPLICAS),
    )
    options = Options(
        dtype=dtype,
        max_batch_size=max_batch_size,
        revision=revision,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        max_model_len=max_model_len,
        gpu_memory_utilization=gpu_memory_utilization,
        adapter_cache_bytes=adapter_cache_bytes,
    )
    source = facts.describe(model)
    sizing = size_deployment(model_to_size(source, revision), options, needs)

    def command(advice: "Advice") -> str:
        return advice.command(source, adapters)

    def summary(advice: "Advice | None") -> dict[str, object] | None:
        names = ("dp", "tp", "pp", "fully_sharded_loras", "quantization", "kv_cache_dtype", "max_model_len")
        return (
            {name: getattr(advice.options, name) for name in names} | {"command": command(advice)} if advice else None
        )

    if as_json:
        print(json.dumps(asdict(sizing) | {"best": summary(sizing.best), "instead": summary(sizing.instead)}, indent=2))
    else:
        _print_choices(sizing, rank)
        _print_advice(sizing, command)
    raise typer.Exit(int(sizing.best is None))


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _print_choices(sizing: "Sizing", rank: int) -> None:
    from manylora.storage.writing import in_units

    console = Console(highlight=False)
    table = _table("DP", "TP", "PP", "Weights", "KV tokens", "Adapter room", "One adapter", "Adapters", "Fits")
    for choice in sizing.choices:
        weights = max(each.weight_bytes for each in choice.ranks)
        sizes = (choice.adapter_cache_bytes, max(each.bytes_per_adapter for each in choice.ranks))
        room = [f"{choice.kv_tokens:,}", *map(in_units, sizes), f"{choice.adapters:,}"]
        split = (str(choice.dp), f"{choice.tp}{'s' * choice.fully_sharded_loras}", str(choice.pp))
        room = room if choice.kv_tokens else ["-"] * len(room)
        table.add_row(*split, in_units(weights), *room, "yes" if choice.fits else "no")
    types = f"{sizing.dtype}, quantised ({sizing.quantization})" if sizing.quantization else sizing.dtype
    cache = "FP8 KV and " if sizing.kv_cache_dtype == "fp8" else ""
    console.print(f"In {types}, with {cache}adapters of rank {rank}. Sizes are those of the fullest rank.")
    console.print(table)
    console.print("Each of the DP replicas holds that much. An s marks --fully-sharded-loras.")
    for reason in sizing.ruled_out:
        console.print(plain(f"Ruled out: {reason}."))


def _print_advice(sizing: "Sizing", command: "Callable[[Advice], str]") -> None:
    console = Console(highlight=False)
    if advice := sizing.best:
        choice = advice.choice
        split = (
            f"--dp {choice.dp} --tp {choice.tp} --pp {choice.pp}"
            + " --fully-sharded-loras" * choice.fully_sharded_loras
        )
        console.print(plain(f"\nChoose {split}. {advice.reason}.", "bold"))
    else:
        console.print(plain(f"\nThis does not fit: {sizing.reason}.", "bold red"))
        if not (advice := sizing.instead):
            return
        console.print(plain(f"\nIt fits with fewer bits, which changes the answers a little. {advice.reason}."))
    console.print(_ranks(advice.choice))
    if advice.options.address:
        console.print("Join the nodes in a Ray cluster first, and then run this on one of them:")
    console.print(plain(command(advice), "bold"), soft_wrap=True)


def _ranks(choice: "Choice") -> Table:
    """Returns a table of the choice's ranks. Neighbouring ranks with equal figures share a row."""
    from manylora.storage.writing import in_units

    has_states = any(each.state_bytes for each in choice.ranks)
    table = _table(
        "Ranks", "Stage", "Layers", "Weights", "KV a token", "One adapter", *["State a sequence"] * has_states
    )
    rows = []
    for each in choice.ranks:
        sizes = (each.weight_bytes, each.kv_bytes_per_token, each.bytes_per_adapter, *[each.state_bytes] * has_states)
        rows.append((str(each.stage), f"{each.first_layer}-{each.last_layer}", *map(in_units, sizes)))
    for row, group in itertools.groupby(range(len(rows)), rows.__getitem__):
        first, *others = group
        table.add_row(f"{first}-{others[-1]}" if others else str(first), *row)
    return table
