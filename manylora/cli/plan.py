"""`manylora plan`"""

import itertools
import json
import re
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
from manylora.protocol.options import MAX_RANKS, Options

if TYPE_CHECKING:
    from manylora.tools.sizing import Choice, Sizing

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
    """Compare the ways to lay a model over some GPUs, from its config alone."""
    from manylora.formats.random_weights import model_to_size
    from manylora.tools.random_adapters import MAX_RANK
    from manylora.tools.sizing import Needs, size_deployment

    needs = Needs(
        gpus=integer("--gpus", gpus, high=MAX_RANKS),
        gpus_per_node=integer("--gpus-per-node", gpus_per_node),
        gpu_bytes=_bytes("--gpu-memory", gpu_memory),
        reserved_bytes=_bytes("--reserve", reserve),
        adapters=integer("--num-adapters", num_adapters, 0),
        adapter_rank=integer("--rank", rank, high=MAX_RANK),
        modules=listed(modules),
    )
    options = Options(
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        max_model_len=max_model_len,
        gpu_memory_utilization=gpu_memory_utilization,
        adapter_cache_bytes=adapter_cache_bytes,
    )
    sizing = size_deployment(model_to_size(facts.describe(model), revision), options, needs)
    if as_json:
        best = sizing.best and {"tp": sizing.best.tp, "pp": sizing.best.pp}
        print(json.dumps(asdict(sizing) | {"best": best}, indent=2))
    else:
        _print(sizing, rank)
    raise typer.Exit(int(sizing.best is None))


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _print(sizing: "Sizing", rank: int) -> None:
    from manylora.storage.writing import in_units

    console = Console(highlight=False)
    table = _table("TP", "PP", "Weights", "KV tokens", "Adapter room", "One adapter", "Adapters", "Copies*")
    for choice in sizing.choices:
        weights = max(each.weight_bytes for each in choice.ranks)
        sizes = (choice.adapter_cache_bytes, max(each.bytes_per_adapter for each in choice.ranks))
        room = [f"{choice.kv_tokens:,}", *map(in_units, sizes), f"{choice.adapters:,}"]
        copies = f"{choice.weight_copies:.2f} {choice.kv_copies:.1f} {choice.adapter_copies:.1f}"
        table.add_row(
            str(choice.tp), str(choice.pp), in_units(weights), *(room if choice.kv_tokens else ["no room"] * 4), copies
        )
    types = f"{sizing.dtype}, quantised ({sizing.quantization})" if sizing.quantization else sizing.dtype
    cache = "FP8 KV and " if sizing.kv_cache_dtype == "fp8" else ""
    console.print(f"In {types}, with {cache}adapters of rank {rank}. Sizes are those of the fullest rank.")
    console.print(table)
    console.print("* Of the weights, of KV and of an adapter, on all ranks together: what is over 1 is replicated.")
    for reason in sizing.ruled_out:
        console.print(plain(f"Ruled out: {reason}."))
    if not sizing.best:
        console.print(plain(f"\nNo choice: {sizing.reason}.", "bold red"))
        return
    console.print(plain(f"\nChoose --tp {sizing.best.tp} --pp {sizing.best.pp}: {sizing.reason}.", "bold"))
    console.print(_ranks(sizing.best))


def _ranks(choice: "Choice") -> Table:
    """Returns a table of the choice's ranks. Neighbouring ranks with equal figures share a row."""
    from manylora.storage.writing import in_units

    table = _table("Ranks", "Stage", "Layers", "Weights", "KV a token", "One adapter")
    rows = []
    for each in choice.ranks:
        sizes = (each.weight_bytes, each.kv_bytes_per_token, each.bytes_per_adapter)
        rows.append((str(each.stage), f"{each.first_layer}-{each.last_layer}", *map(in_units, sizes)))
    for row, group in itertools.groupby(range(len(rows)), rows.__getitem__):
        first, *others = group
        table.add_row(f"{first}-{others[-1]}" if others else str(first), *row)
    return table
