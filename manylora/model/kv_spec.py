"""What a rank's KV cache holds."""

from dataclasses import dataclass

from manylora.model.layout import Layout
from manylora.protocol.commands import BLOCK_TOKENS
from manylora.protocol.options import Options

FP8_STORAGE = "uint8"  # bytes that stand for E4M3 floats, since torch and older GPUs have few ops on that type itself
FP8_LARGEST = 448


@dataclass(frozen=True)
class KVSpec:
    dtype: str
    num_layers: int
    kv_heads: int
    head_size: int

    @classmethod
    def of(cls, layout: Layout, options: Options) -> "KVSpec":
        """A stage with only encoder layers has one layer's cache, which they all borrow."""
        dtype = FP8_STORAGE if options.kv_cache_dtype == "fp8" else options.dtype
        return cls(dtype, max(1, len(layout.decoder_layers)), len(layout.kv_heads), layout.spec.head_size)

    def block_bytes(self, padded_values: int | None = None) -> int:
        """Returns a block's bytes over all layers. A back end that pads gives its number of values for one layer."""
        values = padded_values or 2 * BLOCK_TOKENS * self.kv_heads * self.head_size
        return self.num_layers * values * {FP8_STORAGE: 1, "float32": 4}.get(self.dtype, 2)
