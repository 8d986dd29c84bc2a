"""Which layers and which index ranges a rank owns. Weights, biases and adapters are all cut by these."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from manylora.errors import ManyLoraError
from manylora.model.spec import ENCODER, ModelSpec, Module

_DECODES_PER_ENCODE = 2  # a guess at a layer's time: a source is one pass, and an answer one per token and beam
_TOKENS_PER_OUTPUT = 2  # a guess at the head's time: of a prompt, only the last token goes through it


def deal(total: int, hands: int, hand: int) -> range:
    """Contiguous shares that differ by at most one, the larger first."""
    size, extra = divmod(total, hands)
    return range(hand * size + min(hand, extra), (hand + 1) * size + min(hand + 1, extra))


def _times(units: range, size: int) -> range:
    return range(units.start * size, units.stop * size)


def balanced_split(spec: ModelSpec, pp: int) -> tuple[int, ...]:
    """Layers per stage, such that the slowest stage is as fast as can be. The last stage also pays for the head."""
    if pp == 1:
        return (spec.num_layers,)
    q, kv = spec.axis_size("q"), spec.axis_size("kv")
    plain = 2 * q + 2 * kv + max(spec.experts_per_token, 1) * (2 + spec.gated) * spec.ffn_size
    costs = [plain // _DECODES_PER_ENCODE] * spec.encoder_layers
    costs += [plain + 2 * q * bool(spec.encoder_layers)] * (spec.num_layers - spec.encoder_layers)
    before = list(accumulate(costs, initial=0))

    def evenly(layers: int, stages: int) -> list[int]:
        """Where each stage ends."""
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
    spec: ModelSpec
    tp: int
    pp: int
    rank: int
    split: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        spec = self.spec
        for size, what in ((spec.num_heads, "query heads"), (spec.ffn_size, "FFN units"), (spec.vocab_size, "tokens")):
            if self.tp > size:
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
        """Global layer numbers. Stages may be uneven, so the first is a sum, not a product."""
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
            return deal(count, self.tp, self.tp_rank)
        head = next(head for head in range(count) if self.tp_rank in deal(self.tp, count, head))
        return range(head, head + 1)

    @cached_property
    def heads(self) -> range:
        """The query heads of this rank's KV heads, or its share of them where ranks share a KV head."""
        heads = _times(self.kv_heads, self.spec.num_heads // self.spec.num_kv_heads)
        if self.spec.num_kv_heads >= self.tp:
            return heads
        sharers = deal(self.tp, self.spec.num_kv_heads, self.kv_heads.start)
        share = deal(len(heads), len(sharers), sharers.index(self.tp_rank))
        return heads[share.start : share.stop]

    @cached_property
    def axes(self) -> dict[str, range]:
        return {
            **{
                axis: range(self.spec.axis_size(axis)) for axis in ("hidden", "head", "experts", "positions", "buckets")
            },
            "heads": self.heads,
            "q": _times(self.heads, self.spec.head_size),
            "kv": _times(self.kv_heads, self.spec.head_size),
            "ffn": self._aligned_share(self.spec.ffn_size),
            "vocab": self._aligned_share(self.spec.vocab_size),
        }

    def adds_bias(self, out_axis: str) -> bool:
        """Every TP rank's output on the hidden axis is a term of one sum, which must hold a bias once."""
        return out_axis != "hidden" or self.tp_rank == 0

    def vocab_share(self, vocab_size: int) -> range:
        """Of an adapter's vocabulary. Tokens stay with their rank in the base, and the last gets new ones."""
        share = self.axes["vocab"]
        end = vocab_size if self.tp_rank == self.tp - 1 else min(share.stop, vocab_size)
        return range(share.start, max(share.start, end))

    @cached_property
    def table_rows(self) -> dict[str, int]:
        names = [*self.spec.layer_modules(), *self.spec.end_modules(), *self.spec.bottleneck_modules()]
        return {name: row for row, name in enumerate(names)}

    def cell(self, module: Module) -> tuple[int, int] | None:
        """A module's row and local layer in this rank's tables, in which the model's ends count as layer 0."""
        layer, name = module
        if layer is not None:
            return (self.table_rows[name], layer - self.layers.start) if layer in self.layers else None
        spec, kind = self.spec, name.removeprefix(ENCODER).partition(".")[0]
        side = range(spec.encoder_layers) if name.startswith(ENCODER) else range(spec.encoder_layers, spec.num_layers)
        if kind != "position_bias":  # which all layers of its side read
            side = side[-1:] if kind in ("final_norm", "uncoupling", "head") else side[:1]
        is_here = max(side.start, self.layers.start) < min(side.stop, self.layers.stop)
        return (self.table_rows[name], 0) if is_here else None

    def _aligned_share(self, size: int) -> range:
        """Cut at multiples of 16 where the axis is long enough, since kernels are fastest on those."""
        unit = 16 if size >= 64 * self.tp else 1
        share = _times(deal(math.ceil(size / unit), self.tp, self.tp_rank), unit)
        return range(share.start, min(share.stop, size))

    def describe(self) -> str:
        return f"rank {self.rank} (stage {self.stage}, TP rank {self.tp_rank})"
