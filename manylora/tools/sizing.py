"""Computes the memory that each choice of TP and PP leaves for KV and adapters, from the model's shape alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from manylora.adapters.slices import SlicePacking
from manylora.errors import ManyLoraError
from manylora.formats.canonical import Changes, Checkpoint
from manylora.formats.quantising import as_served
from manylora.model.budgets import LoraScratch, compute_budgets, slot_bytes
from manylora.model.kv_spec import KVSpec
from manylora.model.layout import Layout
from manylora.protocol.commands import BLOCK_TOKENS, Loaded
from manylora.protocol.options import Options
from manylora.storage.quantised import source_of
from manylora.tools.random_adapters import random_changes


@dataclass(frozen=True, kw_only=True)
class Needs:
    gpus: int
    gpus_per_node: int
    gpu_bytes: int
    reserved_bytes: int  # on each GPU, for activations, CUDA, NCCL and graphs
    adapters: int  # how many should be resident at once
    adapter_rank: int
    modules: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class RankSize:
    rank: int
    stage: int
    tp_rank: int
    first_layer: int
    last_layer: int
    weight_bytes: int
    kv_bytes_per_token: int
    bytes_per_adapter: int


@dataclass(frozen=True, kw_only=True)
class Choice:
    tp: int
    pp: int
    ranks: list[RankSize]
    # The bytes on all ranks together, divided by the bytes that a single rank would hold.
    weight_copies: float
    kv_copies: float
    adapter_copies: float
    # The room on each rank, as start-up would divide it. All are 0 if the model does not fit.
    kv_tokens: int
    adapter_cache_bytes: int
    adapters: int


@dataclass(frozen=True, kw_only=True)
class Sizing:
    dtype: str
    quantization: str | None  # the option, or else the checkpoint's own method
    kv_cache_dtype: str
    max_model_len: int
    choices: list[Choice]
    ruled_out: list[str]
    best: Choice | None
    reason: str


def weight_bytes(model: Checkpoint, layout: Layout, itemsize: int) -> int:
    """Returns the bytes of a rank's weights, as WeightReader would store them on a GPU."""
    sizes = {}
    for key, axes in model.spec.tensors().items():
        layer, name, kind = key
        if not layout.cell((layer, name)):
            continue
        elements = torch.Size(len(layout.axes[axis]) for axis in axes).numel()
        if name.endswith(("_norm", "position_bias")):
            sizes[model.tensors[key]] = 4 * elements
        elif source := source_of(model.tensors[key]):
            rows, columns = (layout.axes[axis] for axis in axes)
            groups = int(source.group_of(columns).bincount().count_nonzero())
            sizes[model.tensors[key]] = source.format.size(len(rows), len(columns), groups)
        elif kind == "weight" or layout.adds_bias((layer, name)):
            sizes[model.tensors[key]] = itemsize * elements  # tied tables are one tensor
    return sum(sizes.values())


def _rank_size(model: Checkpoint, layout: Layout, adapter: Changes, options: Options) -> RankSize:
    dtype: torch.dtype = getattr(torch, options.dtype)
    return RankSize(
        rank=layout.rank,
        stage=layout.stage,
        tp_rank=layout.tp_rank,
        first_layer=layout.layers[0],
        last_layer=layout.layers[-1],
        weight_bytes=weight_bytes(model, layout, dtype.itemsize),
        kv_bytes_per_token=KVSpec.of(layout, options).block_bytes() // BLOCK_TOKENS,
        bytes_per_adapter=SlicePacking(adapter, layout, dtype).total_bytes,
    )


def _choice(model: Checkpoint, options: Options, needs: Needs, adapter: Changes, whole: RankSize) -> Choice:
    layouts = [Layout(model.spec, options.tp, options.pp, rank) for rank in range(options.world_size)]
    ranks = [_rank_size(model, layout, adapter, options) for layout in layouts]
    usable = int(needs.gpu_bytes * options.gpu_memory_utilization) - needs.reserved_bytes
    loaded = [
        Loaded(
            backend="triton",
            is_asynchronous=True,
            block_bytes=rank.kv_bytes_per_token * BLOCK_TOKENS,
            free_bytes=max(0, usable - rank.weight_bytes),
            warnings=(),
            slot_bytes=slot_bytes(layout),
        )
        for rank, layout in zip(ranks, layouts, strict=True)
    ]
    places = [str(rank.rank) for rank in ranks]
    try:
        budgets = compute_budgets(replace(options, max_model_len=1), model.spec, "cuda", loaded, places, places)
        blocks, room, slots = budgets.num_blocks, budgets.adapter_bytes, budgets.num_slots
    except ManyLoraError:
        blocks = room = slots = 0
    own_scratch = LoraScratch.of("triton", options, model.spec).own_bytes(needs.adapter_rank)
    return Choice(
        tp=options.tp,
        pp=options.pp,
        ranks=ranks,
        weight_copies=sum(rank.weight_bytes for rank in ranks) / whole.weight_bytes,
        kv_copies=sum(rank.kv_bytes_per_token for rank in ranks) / whole.kv_bytes_per_token,
        adapter_copies=sum(rank.bytes_per_adapter for rank in ranks) / whole.bytes_per_adapter,
        kv_tokens=blocks * BLOCK_TOKENS,
        adapter_cache_bytes=room,
        adapters=min(slots, room // (own_scratch + max(rank.bytes_per_adapter for rank in ranks))),
    )


def size_deployment(model: Checkpoint, options: Options, needs: Needs) -> Sizing:
    """Sizes every TP and PP that uses all the GPUs, and recommends one. `options.tp` and `options.pp` are ignored."""
    spec, length = model.spec, options.max_model_len or model.spec.max_positions
    if length > spec.max_positions:
        raise ManyLoraError(f"max_model_len is {length}, but the model has {spec.max_positions} positions")
    dtype = model.dtype if options.dtype == "auto" else options.dtype
    options = replace(options, dtype=dtype)
    adapter = random_changes(model, needs.adapter_rank, needs.modules)
    model = as_served(model, options)
    whole = _rank_size(model, Layout(spec, 1, 1, 0), adapter, options)
    choices, ruled_out = [], []
    for tp in (tp for tp in range(needs.gpus, 0, -1) if not needs.gpus % tp):
        try:
            choices.append(_choice(model, replace(options, tp=tp, pp=needs.gpus // tp), needs, adapter, whole))
        except ManyLoraError as error:
            ruled_out.append(str(error))
    best, reason = _best(choices, needs, length * (2 if spec.encoder_layers else 1))
    return Sizing(
        dtype=dtype,
        quantization=options.quantization or model.quantisation,
        kv_cache_dtype=options.kv_cache_dtype,
        max_model_len=length,
        choices=choices,
        ruled_out=ruled_out,
        best=best,
        reason=reason,
    )


def _best(choices: list[Choice], needs: Needs, tokens: int) -> tuple[Choice | None, str]:
    """Prefers wide TP, which shortens every step, but only within a node, since TP communicates twice a layer."""
    if not (fitting := [choice for choice in choices if choice.kv_tokens]):
        advice = "use more GPUs or larger ones, or lower --reserve and --adapter-cache-bytes"
        return None, f"nothing is left for KV; {advice}" if choices else "use another --gpus"
    local = [choice for choice in fitting if not min(needs.gpus, needs.gpus_per_node) % choice.tp]
    near = local or fitting
    if not (long_enough := [choice for choice in near if choice.kv_tokens >= tokens]):
        best = max(near, key=lambda choice: choice.kv_tokens)
        return best, "none has the KV for a request of full length, and this has the most; lower --max-model-len"
    if not (roomy := [choice for choice in long_enough if choice.adapters >= needs.adapters]):
        best = max(long_enough, key=lambda choice: choice.adapters)
        return best, f"none holds {needs.adapters} adapters, and this holds the most; raise --adapter-cache-bytes"
    if not local:
        return roomy[-1], "no TP within a node fits, and this is the narrowest that does"
    return roomy[0], f"it is the widest TP within a node that holds {needs.adapters} adapters and a full request"
