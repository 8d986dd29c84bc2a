"""LoRA through the pointer tables: one shrink and one expand launch per fused linear, for any mix of adapters.

Ranks are read from the table and looped over, so neither the grid nor the compiled code depends on them.
"""

import triton
import triton.language as tl


@triton.jit
def pointer_to(address, dtype: tl.constexpr):
    """Casts an address to a pointer. Without the alignment hint, loads through it compile to two bytes each."""
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)


@triton.jit
def vector_or(address, index, mask, default):
    """Loads an adapter's float32 vector, or returns `default` where the address is 0."""
    values = index.to(tl.float32) * 0 + default
    if address != 0:
        values = tl.load(pointer_to(address, tl.float32) + index, mask=mask, other=0.0)
    return values


@triton.jit
def activation_of(x, kind):
    """Applies spec.ACTIVATIONS[kind]. `kind` may be a constant or a run-time value."""
    if kind == 0:
        x *= tl.sigmoid(x)
    elif kind == 1:
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif kind == 2:
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif kind == 3:
        x = tl.where(x < 0, 0.0, x)
    else:
        x = tl.where(x < 0, 0.0, x * x)
    return x


@triton.jit
def _find_job(chunks, part, module_stride, PARTS: tl.constexpr):
    chunk = chunks + tl.program_id(1) * 4
    cell = (tl.load(chunk + 3) * PARTS + part).to(tl.int64) * module_stride + tl.load(chunk + 2)
    return tl.load(chunk), tl.load(chunk + 1), cell


@triton.jit
def shrink(
    partials,  # float32 [place in order, part, split, rank_bound]
    x,
    order,
    chunks,
    pointers,
    ranks,
    module_stride,
    rank_bound,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    RANK_LANES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes A x, as one partial sum per split. Grid: (part and rank lane, chunk, split of the input)."""
    part, lane, split = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS, tl.program_id(2)
    start, length, cell = _find_job(chunks, part, module_stride, PARTS)
    if length == 0:
        return
    rank = tl.load(ranks + cell)
    a = pointer_to(tl.load(pointers + cell * 3), x.dtype.element_ty)
    places, is_row = (start + tl.arange(0, BLOCK_M)).to(tl.int64), tl.arange(0, BLOCK_M) < length
    inputs = x + tl.load(order + places, mask=is_row, other=0).to(tl.int64)[:, None] * DEPTH
    outputs = partials + ((places[:, None] * PARTS + part) * SPLITS + split) * rank_bound
    for first in range(lane * BLOCK_R, rank, RANK_LANES * BLOCK_R):
        js = first + tl.arange(0, BLOCK_R)
        factors = a + js[None, :] * ((DEPTH + 15) // 16 * 16)
        sums = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        for k in range(split * BLOCK_K, DEPTH, SPLITS * BLOCK_K):
            ks = tl.multiple_of(k, BLOCK_K) + tl.arange(0, BLOCK_K)
            left = tl.load(inputs + ks[None, :], mask=is_row[:, None] & (ks[None, :] < DEPTH), other=0.0)
            right = tl.load(factors + ks[:, None], mask=(js[None, :] < rank) & (ks[:, None] < DEPTH), other=0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        tl.store(outputs + js[None, :], sums, mask=is_row[:, None] & (js[None, :] < rank))


@triton.jit
def expand(
    out,
    partials,
    bias,
    order,
    chunks,
    pointers,
    ranks,
    scales,
    extras,
    module_stride,
    rank_bound,
    second,  # the columns where the second and third parts start, and the end
    third,
    width,
    DTYPE: tl.constexpr,
    IS_BOTTLENECK: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Adds scale * B (A x) to out = W x + bias. The gain spares the bias. Grid: (columns of a part, chunk, part)."""
    part = tl.program_id(2)
    first_column = (part == 1).to(tl.int32) * second + (part == 2).to(tl.int32) * third
    size = (
        width + (part == 0).to(tl.int32) * (second - width) + (part == 1).to(tl.int32) * (third - width) - first_column
    )
    start, length, cell = _find_job(chunks, part, module_stride, PARTS)
    if (length == 0) | (tl.program_id(0) * BLOCK_N >= size):
        return
    rank, offset = tl.load(ranks + cell), tl.load(extras + cell * 2)
    if (rank == 0) & (offset == 0):
        return
    b, weights = pointer_to(tl.load(pointers + cell * 3 + 1), DTYPE), tl.load(extras + cell * 2 + 1)
    stride = tl.multiple_of((size + 15) // 16 * 16, 16)
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    places, is_row = (start + tl.arange(0, BLOCK_M)).to(tl.int64), tl.arange(0, BLOCK_M) < length
    inputs = partials + (places[:, None] * PARTS + part) * SPLITS * rank_bound
    delta = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, rank, BLOCK_R):
        js = first + tl.arange(0, BLOCK_R)
        shrunk = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        for split in tl.static_range(SPLITS):
            is_sum = is_row[:, None] & (js[None, :] < rank)
            shrunk += tl.load(inputs + split * rank_bound + js[None, :], mask=is_sum, other=0.0)
        if IS_BOTTLENECK:
            kind = tl.load(weights.to(tl.pointer_type(tl.float32)) + rank)
            shrunk = activation_of(shrunk + vector_or(weights, js, js < rank, 0.0)[None, :], kind)
        else:
            shrunk *= vector_or(weights, js, js < rank, 1.0)[None, :]
        is_factor = (js[:, None] < rank) & (columns[None, :] < stride)
        factors = tl.load(b + js[:, None].to(tl.int64) * stride + columns[None, :], mask=is_factor, other=0.0)
        delta = tl.dot(shrunk.to(DTYPE), factors, delta, input_precision="ieee")

    is_column = columns < size
    tokens = tl.load(order + places, mask=is_row, other=0).to(tl.int64)
    targets, is_target = (
        out + tokens[:, None] * width + first_column + columns[None, :],
        is_row[:, None] & is_column[None, :],
    )
    gain, shift = (
        vector_or(tl.load(pointers + cell * 3 + 2), columns, is_column, 1.0),
        vector_or(offset, columns, is_column, 0.0),
    )
    if bias is not None:
        shift += (1 - gain) * tl.load(bias + first_column + columns, mask=is_column, other=0.0).to(tl.float32)
    y = tl.load(targets, mask=is_target, other=0.0).to(tl.float32) + tl.load(scales + cell) * delta
    tl.store(targets, y * gain[None, :] + shift[None, :], mask=is_target)


@triton.jit(do_not_specialize=["first_token", "end_token"])
def adapt_embedding(
    out,
    tokens,
    slots,
    pointers,
    ranks,
    scales,
    extras,
    first_token,
    end_token,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Adds each token's LoRA term to its embedding. Grid: (token, columns)."""
    index = tl.program_id(0).to(tl.int64)
    slot, token = tl.load(slots + index), tl.load(tokens + index)
    if (slot < 0) | (token < first_token) | (token >= end_token):
        return
    rank, weights = tl.load(ranks + slot), tl.load(extras + slot * 2 + 1)
    a = pointer_to(tl.load(pointers + slot * 3), DTYPE) + (token - first_token).to(tl.int64) * rank
    b = pointer_to(tl.load(pointers + slot * 3 + 1), DTYPE)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    delta = tl.zeros((BLOCK_N,), tl.float32)
    for first in range(0, rank, BLOCK_R):
        js = first + tl.arange(0, BLOCK_R)
        shrunk = tl.load(a + js, mask=js < rank, other=0.0).to(tl.float32) * vector_or(weights, js, js < rank, 1.0)
        is_factor = (js[:, None] < rank) & (columns[None, :] < WIDTH)
        factors = tl.load(b + js[:, None] * ((WIDTH + 15) // 16 * 16) + columns[None, :], mask=is_factor, other=0.0)
        delta += tl.sum(shrunk[:, None] * factors.to(tl.float32), 0)
    targets, gain = (
        out + index * WIDTH + columns,
        vector_or(tl.load(pointers + slot * 3 + 2), columns, columns < WIDTH, 1.0),
    )
    y = tl.load(targets, mask=columns < WIDTH, other=0.0) + tl.load(scales + slot) * delta
    tl.store(targets, y * gain, mask=columns < WIDTH)
