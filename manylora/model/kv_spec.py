"""What a rank's cache holds: blocks of keys and values, and the states of recurrent layers.

Layers with different windows need a sequence's blocks for different times, so each kind has its own block tables. All
tables draw on one pool, which needs all blocks to be the same size. So the commoner kind is spread over several tables.
"""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from manylora.model.layout import Layout
from manylora.model.spec import ModelSpec
from manylora.protocol.commands import BLOCK_TOKENS
from manylora.protocol.options import Options

FP8_STORAGE = "uint8"  # bytes that stand for E4M3 floats, since torch and older GPUs have few ops on that type itself
FP8_LARGEST = 448
_MOST_TABLES = 8  # each costs the core some time in every step
_SLIDING_SHARE = 0.25  # a guess at the part of a long sequence that a window holds. Only there does waste matter


def _with_kv(spec: ModelSpec, layers: Iterable[int]) -> list[int]:
    return [layer for layer in layers if spec.layers[layer].mixer == "causal_attention"]


@functools.lru_cache(8)
def table_windows(spec: ModelSpec) -> tuple[int, ...]:
    """Returns the window of each of a sequence's block tables, or 0 for none. The tables leave the least unused."""
    counts = Counter(sorted(spec.layers[layer].window for layer in _with_kv(spec, range(spec.num_layers)))) or {0: 1}
    choices = {
        depth: tuple(window for window, count in counts.items() for _ in range(0, count, depth))
        for depth in range(max(counts.values()), 0, -1)
    }
    allowed = (depth for depth, tables in choices.items() if len(tables) <= max(_MOST_TABLES, len(counts)))
    return choices[
        min(allowed, key=lambda depth: depth * sum(_SLIDING_SHARE if each else 1 for each in choices[depth]))
    ]


@dataclass(frozen=True)
class KVSpec:
    dtype: str
    kv_heads: int
    head_size: int
    num_tables: int
    places: dict[int, tuple[int, int]]  # by attention layer: its block table, and its place in that table's blocks
    recurrent_layers: tuple[int, ...]
    state_floats: int  # of one recurrent layer and one sequence. A state is always float32, as its errors add up

    @classmethod
    def of(cls, layout: Layout, options: Options) -> "KVSpec":
        spec, axes = layout.spec, layout.axes
        windows = table_windows(spec)
        places, dealt = {}, Counter[int]()
        for layer in _with_kv(spec, layout.layers):
            window = spec.layers[layer].window
            place, table = divmod(dealt[window], windows.count(window))
            places[layer] = (windows.index(window) + table, place)
            dealt[window] += 1
        state_floats = 0
        if net := spec.delta_net:
            keys, values = len(axes["delta_keys"]), len(axes["delta_values"])
            state_floats = net.key_size * values + (net.taps - 1) * (2 * keys + values)
        return cls(
            dtype=FP8_STORAGE if options.kv_cache_dtype == "fp8" else options.dtype,
            kv_heads=len(layout.kv_heads),
            head_size=spec.head_size,
            num_tables=len(windows),
            places=places,
            recurrent_layers=tuple(layer for layer in layout.layers if spec.layers[layer].mixer == "delta_net"),
            state_floats=state_floats,
        )

    @property
    def num_layers(self) -> int:
        """The layers in a block. A stage with only encoder layers has one, which they all borrow."""
        return 1 + max((place for _, place in self.places.values()), default=0)

    def block_bytes(self, padded_values: int | None = None) -> int:
        """Returns a block's bytes over its layers. A back end that pads gives its number of values for one layer."""
        values = padded_values or 2 * BLOCK_TOKENS * self.kv_heads * self.head_size
        return self.num_layers * values * {FP8_STORAGE: 1, "float32": 4}.get(self.dtype, 2)

    @property
    def state_bytes(self) -> int:
        """The bytes of one sequence's state over all recurrent layers."""
        return 4 * len(self.recurrent_layers) * self.state_floats
