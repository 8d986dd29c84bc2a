"""Which layers and which index ranges a rank owns. Weights, biases and adapters are all sharded by these."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from manylora.errors import ManyLoraError
from manylora.model.spec import ENCODER, LayerSpec, ModelSpec, Module, stack_of, stacked_modules_of
from manylora.protocol.options import Options

# Guesses that balance the stages.
_DECODES_PER_ENCODE = 2  # an encoder layer runs once per source, and a decoder layer once per token and beam
_TOKENS_PER_OUTPUT = 2  # only the last token of a prompt goes through the head
_NARROWEST_EXPERT_CUT = 256  # units of an expert on one rank. A narrower GEMM runs badly, so whole experts are dealt


def _share(total: int, shares: int, index: int) -> range:
    """Returns one of the contiguous shares of range(total). Their sizes differ by at most one, the larger first."""
    size, extra = divmod(total, shares)
    return range(index * size + min(index, extra), (index + 1) * size + min(index + 1, extra))


def _times(units: range, size: int) -> range:
    return range(units.start * size, units.stop * size)


def _cost(spec: ModelSpec, layer: LayerSpec) -> int:
    """Estimates a layer's time, as the multiply-adds for one token over the hidden size."""
    q, kv = spec.axis_size("q"), spec.axis_size("kv")
    mixer = 2 * q + 2 * kv + q * spec.attention_gate
    if layer.mixer == "delta_net":
        mixer = 2 * spec.axis_size("delta_keys") + 3 * spec.axis_size("delta_values")
    of_experts = spec.experts_per_token * spec.expert_ffn_size + spec.shared_ffn_size
    cost = mixer + (len(spec.mlp_inputs) + 1) * (of_experts if layer.mlp == "experts" else spec.ffn_size)
    if layer.cross_attention:
        cost += 2 * q
    return cost // _DECODES_PER_ENCODE if layer.mixer == "bidirectional_attention" else cost


def balanced_split(spec: ModelSpec, pp: int) -> tuple[int, ...]:
    """Returns the layers per stage that make the slowest stage fastest. The last stage also runs the head."""
    if pp == 1:
        return (spec.num_layers,)
    before = list(accumulate((_cost(spec, layer) for layer in spec.layers), initial=0))  # the cost before each layer

    def evenly(layers: int, stages: int) -> list[int]:
        """Spreads the first `layers` layers over the stages by cost. Returns 0, and then where each stage ends."""
        ends = [0]
        for left in range(stages, 0, -1):
            share = before[ends[-1]] + (before[layers] - before[ends[-1]]) / left
            ends.append(min(bisect_left(before, share), layers - left + 1))
        return ends

    def slowest(ends: list[int]) -> int:
        head_and_last = spec.vocab_size // _TOKENS_PER_OUTPUT + before[-1] - before[ends[-1]]
        return max(head_and_last, *(before[end] - before[first] for first, end in pairwise(ends)))

    best = min((evenly(layers, pp - 1) for layers in range(spec.num_layers - 1, pp - 2, -1)), key=slowest)
    return tuple(end - first for first, end in pairwise([*best, spec.num_layers]))


@dataclass(frozen=True)
class Layout:
    """One rank's part of the model: its stage's layers, and its TP share of each axis."""

    spec: ModelSpec
    tp: int
    pp: int
    rank: int
    split: tuple[int, ...] | None = None  # layers per stage; None for the balanced split
    fully_sharded_loras: bool = False

    @classmethod
    def of(cls, spec: ModelSpec, options: Options, rank: int) -> "Layout":
        return cls(spec, options.tp, options.pp, rank, options.layer_split, options.fully_sharded_loras)

    def __post_init__(self) -> None:
        spec = self.spec
        counts = {"query heads": spec.num_heads, "FFN units": spec.ffn_size, "tokens": spec.vocab_size}
        counts["units in its shared expert"] = spec.shared_ffn_size
        counts["key heads in its delta nets"] = spec.delta_net.key_heads if spec.delta_net else 0
        counts["experts and units in each"] = max(spec.num_experts, spec.expert_ffn_size)
        for what, size in counts.items():
            if self.tp > size > 0:
                raise ManyLoraError(f"tp is {self.tp}, but the model has {size} {what}; use a tp of at most {size}")
        if self.pp > spec.num_layers:
            raise ManyLoraError(f"pp is {self.pp}, but the model has {spec.num_layers} layers; use a smaller pp")
        if self.split is not None and (len(self.split) != self.pp or sum(self.split) != spec.num_layers):
            raise ManyLoraError(
                f"layer_split is {list(self.split)}; expected {self.pp} counts that add up to {spec.num_layers}"
            )

    @property
    def stage(self) -> int:
        return self.rank // self.tp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.pp - 1

    @cached_property
    def layers(self) -> range:
        """This stage's global layer numbers. Stages may be uneven, so the first is a sum over the earlier stages."""
        split = self.split or balanced_split(self.spec, self.pp)
        first_layer = sum(split[: self.stage])
        return range(first_layer, first_layer + split[self.stage])

    @property
    def encoder_layers(self) -> range:
        return range(self.layers.start, min(self.layers.stop, self.spec.encoder_layers))

    @property
    def decoder_layers(self) -> range:
        return range(max(self.layers.start, self.spec.encoder_layers), self.layers.stop)

    @cached_property
    def kv_heads(self) -> range:
        count = self.spec.num_kv_heads
        if count >= self.tp:
            return _share(count, self.tp, self.tp_rank)
        head = next(head for head in range(count) if self.tp_rank in _share(self.tp, count, head))
        return range(head, head + 1)

    @cached_property
    def heads(self) -> range:
        """The query heads of this rank's KV heads. Ranks that share a KV head divide its query heads."""
        heads = _times(self.kv_heads, self.spec.num_heads // self.spec.num_kv_heads)
        if self.spec.num_kv_heads >= self.tp:
            return heads
        sharers = _share(self.tp, self.spec.num_kv_heads, self.kv_heads.start)
        share = _share(len(heads), len(sharers), sharers.index(self.tp_rank))
        return heads[share.start : share.stop]

    @property
    def deals_experts(self) -> bool:
        """Whether each TP rank has some whole experts, and not a share of every expert's units."""
        spec = self.spec
        return 1 < self.tp <= spec.num_experts and spec.expert_ffn_size < _NARROWEST_EXPERT_CUT * self.tp

    @cached_property
    def experts(self) -> range:
        """The experts of which this rank has weights."""
        count = self.spec.num_experts
        return _share(count, self.tp, self.tp_rank) if self.deals_experts else range(count)

    @cached_property
    def axes(self) -> dict[str, range]:
        """This rank's range of each axis. The "experts" axis is the router's, which every rank has whole."""
        spec = self.spec
        cut = ("ffn", "shared_ffn", "vocab", *(() if self.deals_experts else ("expert_ffn",)))
        axes = {axis: self._aligned_share(n) if axis in cut else range(n) for axis, n in spec.axis_sizes().items()}
        axes["heads"] = self.heads
        axes["q"] = _times(self.heads, spec.head_size)
        axes["kv"] = _times(self.kv_heads, spec.head_size)
        if net := spec.delta_net:
            key_heads = _share(net.key_heads, self.tp, self.tp_rank)
            axes["delta_keys"] = _times(key_heads, net.key_size)
            axes["delta_heads"] = _times(key_heads, net.value_heads // net.key_heads)
            axes["delta_values"] = _times(axes["delta_heads"], net.value_size)
        return axes

    def has_partial_sums(self, module: Module) -> bool:
        """Whether each TP rank has only some of a linear's inputs, so that its outputs are summed over the ranks."""
        axes = self.spec.axes_of(module)
        return self.tp > 1 and axes[0] == "hidden" and not (self.deals_experts and axes[-1] == "expert_ffn")

    def cuts_both_factors(self, module: Module) -> bool:
        """Whether a module's LoRA is cut along the hidden axis too, so that A x is a sum over the TP ranks.

        That holds for the layers' linears that TP cuts. A router is small, and a dealt expert is on one rank anyway.
        """
        if not self.fully_sharded_loras or self.tp == 1 or module[0] is None:
            return False
        whole = {"hidden", "experts", "one", *(["expert_ffn"] if self.deals_experts else [])}
        axes = self.spec.axes_of(module)
        return len(axes) == 2 and not whole.issuperset(axes)

    @cached_property
    def hidden_share(self) -> range:
        """This rank's range of the hidden axis, in the factors of such a LoRA."""
        return self._aligned_share(self.spec.hidden_size)

    def adds_bias(self, module: Module) -> bool:
        """Whether this rank adds a linear's bias. Only one rank may, where the outputs are partial sums."""
        return self.tp_rank == 0 or not self.has_partial_sums(module)

    def vocab_share(self, vocab_size: int) -> range:
        """Returns this rank's tokens of an adapter's vocabulary. The last TP rank gets those that the base lacks."""
        share = self.axes["vocab"]
        end = vocab_size if self.tp_rank == self.tp - 1 else min(share.stop, vocab_size)
        return range(share.start, max(share.start, end))

    @cached_property
    def table_rows(self) -> dict[str, int]:
        """Each module name's row in the pointer tables. All experts share the rows of their stacks."""
        names = [*dict.fromkeys(name for _, name in stacked_modules_of(self.spec)), *self.spec.bottleneck_modules()]
        return {name: row for row, name in enumerate(names)}

    def cell(self, module: Module) -> tuple[int, int] | None:
        """Returns a module's (row, local layer) in the pointer tables, or None if this stage lacks the module."""
        layer, name = module
        if layer is not None:
            stack = stack_of(name)
            is_here = layer in self.layers and (name == stack or int(name.partition(".")[2]) in self.experts)
            return (self.table_rows[stack], layer - self.layers.start) if is_here else None
        spec = self.spec
        kind = name.removeprefix(ENCODER).partition(".")[0]
        side = range(spec.encoder_layers) if name.startswith(ENCODER) else range(spec.encoder_layers, spec.num_layers)
        if kind != "position_bias":  # every layer of a side reads the position bias
            side = side[-1:] if kind in ("final_norm", "uncoupling", "head") else side[:1]
        is_here = max(side.start, self.layers.start) < min(side.stop, self.layers.stop)
        return (self.table_rows[name], 0) if is_here else None  # end modules count as local layer 0

    def _aligned_share(self, size: int) -> range:
        """Returns this rank's share of an axis. A long axis is cut at multiples of 16, where kernels are fastest."""
        unit = 16 if size >= 64 * self.tp else 1
        share = _times(_share(math.ceil(size / unit), self.tp, self.tp_rank), unit)
        return range(share.start, min(share.stop, size))

    def describe(self) -> str:
        return f"rank {self.rank} (stage {self.stage}, TP rank {self.tp_rank})"
