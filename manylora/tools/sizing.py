"""Computes the memory that a deployment leaves for KV and adapters, from the model's shape alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from manylora.adapters.slices import SlicePacking
from manylora.errors import ManyLoraError
from manylora.formats.canonical import Checkpoint
from manylora.model.budgets import AdaptersAtHand, Budgets, blocks_per_request, compute_budgets, slot_bytes, step_tokens
from manylora.model.kv_spec import KVSpec
from manylora.model.layout import Layout
from manylora.model.spec import EVERY_EXPERT, TensorKey, stacked_modules_of
from manylora.protocol.commands import BLOCK_TOKENS, Loaded
from manylora.protocol.options import Options
from manylora.storage.quantised import source_of
from manylora.storage.tensors import LazyTensor
from manylora.tools.random_adapters import random_changes

ROOMY_TOKENS = 1024  # of KV for each row of a full batch
_NO_ROOM = Budgets(num_blocks=0, max_idle_blocks=0, max_model_len=0, adapter_bytes=0)


@dataclass(frozen=True, kw_only=True)
class Needs:
    gpus: int
    gpus_per_node: int
    gpu_bytes: int
    reserved_bytes: int  # on each GPU, for activations, CUDA, NCCL and graphs
    adapters: int  # how many should be resident at once, on all replicas together
    adapter_rank: int
    modules: Sequence[str]
    dp: int | None = None  # None for any number of replicas


@dataclass(frozen=True, kw_only=True)
class RankSize:
    rank: int
    stage: int
    tp_rank: int
    first_layer: int
    last_layer: int
    weight_bytes: int
    kv_bytes_per_token: int  # while the token is inside every layer's window
    state_bytes: int  # of one sequence, in recurrent layers
    bytes_per_adapter: int


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One way to use all the GPUs. Every figure is that of one replica."""

    dp: int
    tp: int
    pp: int
    fully_sharded_loras: bool
    ranks: list[RankSize]
    # The bytes on all ranks together, divided by the bytes that a single rank would hold.
    weight_copies: float
    kv_copies: float
    adapter_copies: float
    # The room on each rank, as start-up would divide it. All are 0 if the model does not fit.
    kv_tokens: int
    adapter_cache_bytes: int
    adapters: int
    holds_a_request: bool  # of full length
    holds_the_adapters: bool  # its part of those that were asked for
    holds_a_batch: bool  # of max_batch_size requests, each with ROOMY_TOKENS tokens

    @property
    def fits(self) -> bool:
        return self.holds_a_request and self.holds_the_adapters


def _matrix_bytes(tensor: LazyTensor, rows: range, columns: range, itemsize: int) -> int:
    if not (source := source_of(tensor)):
        return itemsize * len(rows) * len(columns)
    return source.format.size(len(rows), len(columns), source.num_groups(columns))


def weight_bytes(model: Checkpoint, layout: Layout, itemsize: int) -> int:
    """Returns the bytes of a rank's weights, as WeightReader would store them on a GPU."""
    spec, sizes = model.spec, dict[LazyTensor | TensorKey, int]()
    for module, axes in stacked_modules_of(spec).items():
        layer, name = module
        if not layout.cell(module):
            continue
        count, spans = 1, [layout.axes[axis] for axis in axes]
        if name.endswith(EVERY_EXPERT):  # a layer's experts are all stored alike
            count, name = len(layout.experts), f"{name.removesuffix(EVERY_EXPERT)}.{layout.experts.start}"
        weight = model.tensors[layer, name, "weight"]
        if len(axes) == 1 or name.endswith("position_bias"):
            size = 4 * torch.Size(map(len, spans)).numel() * (1 + spec.has_bias(module))
        else:
            size = _matrix_bytes(weight, spans[0], spans[1], itemsize)
            if spec.has_bias(module) and layout.adds_bias(module):
                sizes[layer, name, "bias"] = count * itemsize * len(spans[0])
        sizes[weight] = count * size  # tied tables are one tensor
    for layer in layout.layers:
        for name, axes in spec.layer_constants(layer).items():
            sizes[layer, name, "weight"] = 4 * torch.Size(len(layout.axes[axis]) for axis in axes).numel()
    for name in spec.end_modules() if spec.sinusoids and not spec.learned_positions else ():
        if name.endswith("embedding") and layout.cell((None, name)):  # the rank computes a table of positions for it
            sizes[None, name, "positions"] = itemsize * spec.max_positions * spec.hidden_size
    return sum(sizes.values())


def adapter_sizes(model: Checkpoint, needs: Needs, dtype: str) -> Callable[[Layout], int]:
    """Returns a function that gives a rank's bytes of an adapter like those that are needed."""
    changes = random_changes(model, needs.adapter_rank, needs.modules)
    return cache(lambda layout: SlicePacking(changes, layout, getattr(torch, dtype)).total_bytes)


class Sizer:
    """Sizes deployments of one model, with the code that divides the memory at start-up."""

    def __init__(
        self, served: Checkpoint, adapter_bytes: Callable[[Layout], int], options: Options, needs: Needs
    ) -> None:
        """`served` is the model as the ranks load it, which may be quantised."""
        self._served = served
        self._adapter_bytes = adapter_bytes
        self._needs = needs
        self._options = replace(options, max_num_batched_tokens=step_tokens(options, "cuda"))
        self._weight_bytes = cache(partial(weight_bytes, served, itemsize=getattr(torch, options.dtype).itemsize))
        self._rank = cache(self._size_rank)
        self._whole = self._rank(Layout(served.spec, 1, 1, 0))

    def choice(self, tp: int, pp: int, *, is_sharded: bool, max_model_len: int) -> Choice:
        """Raises if the model cannot be split like this."""
        needs, spec, whole = self._needs, self._served.spec, self._whole
        dp = needs.gpus // (tp * pp)
        options = replace(
            self._options, dp=dp, tp=tp, pp=pp, fully_sharded_loras=is_sharded, max_model_len=max_model_len
        )
        layouts = [Layout.of(spec, options, rank) for rank in range(options.world_size)]
        ranks = [self._rank(layout) for layout in layouts]
        size = (max(rank.bytes_per_adapter for rank in ranks), needs.adapter_rank)
        at_hand = AdaptersAtHand(needs.adapters, (size,), all_resident=True)
        full = self._budgets(options, layouts, ranks, at_hand)
        budgets = full or self._budgets(replace(options, max_model_len=1), layouts, ranks, at_hand) or _NO_ROOM
        per_row = blocks_per_request(options, spec, "cuda", min(max_model_len, ROOMY_TOKENS))
        return Choice(
            dp=dp,
            tp=tp,
            pp=pp,
            fully_sharded_loras=is_sharded,
            ranks=ranks,
            weight_copies=sum(rank.weight_bytes for rank in ranks) / whole.weight_bytes,
            kv_copies=sum(rank.kv_bytes_per_token for rank in ranks) / whole.kv_bytes_per_token,
            adapter_copies=sum(rank.bytes_per_adapter for rank in ranks) / whole.bytes_per_adapter,
            kv_tokens=budgets.kv_tokens,
            adapter_cache_bytes=budgets.adapter_bytes,
            adapters=budgets.num_adapters,
            holds_a_request=full is not None,
            holds_the_adapters=budgets.num_adapters >= at_hand.on_a_replica(options),
            holds_a_batch=min(budgets.max_rows, budgets.num_blocks // per_row) >= options.max_batch_size,
        )

    def _size_rank(self, layout: Layout) -> RankSize:
        kv = KVSpec.of(layout, self._options)
        return RankSize(
            rank=layout.rank,
            stage=layout.stage,
            tp_rank=layout.tp_rank,
            first_layer=layout.layers[0],
            last_layer=layout.layers[-1],
            weight_bytes=self._weight_bytes(replace(layout, fully_sharded_loras=False)),
            kv_bytes_per_token=kv.num_tables * kv.block_bytes() // BLOCK_TOKENS,
            state_bytes=kv.state_bytes,
            bytes_per_adapter=self._adapter_bytes(layout),
        )

    def _budgets(
        self, options: Options, layouts: list[Layout], ranks: list[RankSize], at_hand: AdaptersAtHand
    ) -> Budgets | None:
        """Returns None where the engine would refuse to start."""
        usable = int(self._needs.gpu_bytes * options.gpu_memory_utilization) - self._needs.reserved_bytes
        loaded = [
            Loaded(
                backend="triton",
                is_asynchronous=True,
                block_bytes=KVSpec.of(layout, options).block_bytes(),
                state_bytes=rank.state_bytes,
                free_bytes=max(0, usable - rank.weight_bytes),
                warnings=(),
                slot_bytes=slot_bytes(layout),
            )
            for rank, layout in zip(ranks, layouts, strict=True)
        ]
        places = [str(rank.rank) for rank in ranks]
        try:
            return compute_budgets(options, self._served.spec, "cuda", loaded, places, places, at_hand)
        except ManyLoraError:
            return None
