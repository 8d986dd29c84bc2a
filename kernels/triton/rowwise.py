"""Embedding, norms and activations."""

import triton
import triton.language as tl
from manylora.kernels.triton.lora import activation_of, vector_or
from manylora.model.spec import ACTIVATIONS

_CLAMPED_SWIGLU = tl.constexpr(ACTIVATIONS.index("clamped_swiglu"))


@triton.jit(do_not_specialize=["first_token", "rows"])
def embed(out, weight, tokens, first_token, rows, width, BLOCK: tl.constexpr):
    """Grid: (token, columns)."""
    index, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = (tl.load(tokens + index) - first_token).to(tl.int64)
    length = ((row >= 0) & (row < rows)).to(tl.int32) * width
    values = tl.load(weight + row * width + columns, mask=columns < length, other=0.0)
    tl.store(out + index * width + columns, values, mask=columns < width)


@triton.jit
def norm(
    out,
    x,
    update,
    gain,
    bias,
    slots,
    extras,
    epsilon,
    STRIDE: tl.constexpr,
    COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid: (token, vector in its row). `out` may be `x`."""
    features = tl.arange(0, BLOCK)
    at, is_feature = (
        tl.program_id(0).to(tl.int64) * STRIDE + COLUMN + tl.program_id(1) * WIDTH + features,
        features < WIDTH,
    )
    values = tl.load(x + at, mask=is_feature, other=0.0).to(tl.float32)
    if update is not None:
        values += tl.load(update + at, mask=is_feature, other=0.0).to(tl.float32)
        tl.store(x + at, values, mask=is_feature)
    if CENTRED:
        values = tl.where(is_feature, values - tl.sum(values, 0) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon)
    gains, biases = tl.load(gain + features, mask=is_feature, other=0.0), tl.zeros((BLOCK,), tl.float32)
    if bias is not None:
        biases = tl.load(bias + features, mask=is_feature, other=0.0)
    if slots is not None:
        slot = tl.load(slots + tl.program_id(0))
        biases = vector_or(tl.load(extras + slot * 2, mask=slot >= 0, other=0), features, is_feature, biases)
        gains = vector_or(tl.load(extras + slot * 2 + 1, mask=slot >= 0, other=0), features, is_feature, gains)
    tl.store(out + at, values * gains + biases, mask=is_feature)


@triton.jit
def activate(out, x, WIDTH: tl.constexpr, GATED: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """Grid: (token, columns)."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sources = x + row * (2 * WIDTH if GATED else WIDTH) + columns
    y = tl.load(sources, mask=columns < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(sources + WIDTH, mask=columns < WIDTH, other=0.0).to(tl.float32) if GATED else 1.0
    if KIND == _CLAMPED_SWIGLU:  # by comparisons, which keep a NaN
        y, up = tl.where(y > 7, 7.0, y), tl.where(up > 7, 7.0, tl.where(up < -7, -7.0, up))
        y *= tl.sigmoid(1.702 * y) * (up + 1)
    else:
        y = activation_of(y, KIND) * up
    tl.store(out + row * WIDTH + columns, y, mask=columns < WIDTH)


@triton.jit
def gate(x, gates, WIDTH: tl.constexpr, GATES: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """Grid: (token, columns)."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(gates + row) if GATES == 1 else tl.load(gates + row * GATES + columns, mask=columns < WIDTH)
    y = tl.load(x + row * WIDTH + columns, mask=columns < WIDTH).to(tl.float32)
    tl.store(x + row * WIDTH + columns, y * activation_of(own.to(tl.float32), KIND), mask=columns < WIDTH)
