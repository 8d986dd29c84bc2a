"""Converts to and from E4M3 floats with bit operations, since Triton has that type only from sm_89 on."""

import triton
import triton.language as tl
from manylora.model.kv_spec import FP8_LARGEST

LARGEST = tl.constexpr(FP8_LARGEST)


@triton.jit
def to_fp8(x):
    """Returns the bytes nearest to float32 values, with ties to even. Values beyond ±448 become that, and NaN stays."""
    size = tl.minimum(tl.abs(x), 1.0 * LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # that sum's last bit is worth 2^-9, as E4M3's is
    code = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def widened(codes, DTYPE: tl.constexpr):
    """Moves the fields of the low byte of each 16 bits to their places in a 16-bit float. `rebiased` must follow."""
    lanes: tl.constexpr = 0x10001 if codes.dtype.primitive_bitwidth == 32 else 1
    return ((codes & 0x7F * lanes) << (4 if DTYPE.is_bf16() else 7)) | ((codes & 0x80 * lanes) << 8)


@triton.jit
def rebiased(values):
    """Corrects `widened` floats for their type's larger exponent bias. This is exact, for subnormal values too."""
    return values * tl.full((), 2.0**120 if values.dtype.is_bf16() else 256.0, values.dtype)


@triton.jit
def from_fp8(codes, DTYPE: tl.constexpr):
    """Returns the values of bytes."""
    half: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    values = rebiased(widened(codes.to(tl.uint16), half).to(half, bitcast=True))
    # NaN's byte has become 480. Only that overflows here, and infinity times 0 is NaN. A comparison would cost more.
    overflowed = values * tl.full((), 7.3e35 if DTYPE.is_bf16() else 140.0, half)
    return (values + overflowed * tl.zeros((), half)).to(DTYPE)
