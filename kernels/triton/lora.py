"""LoRA through the pointer tables: one shrink and one expand launch per fused linear, for any mix of adapters.

A graph freezes the grid, while the work depends on the batch. So a launch has at most as many programs as the GPU runs
at once, and they share out the step's list of chunks. Ranks are read from the table and looped over, so neither the
grid nor the compiled code depends on them.
"""

import triton
import triton.language as tl

THIN_ROWS = tl.constexpr(16)  # the fewest that a matrix instruction takes
_SPLITS_AT_ONCE = tl.constexpr(4)  # their loads overlap; more would take too many registers
_TASKS_PER_PROGRAM = tl.constexpr(2)  # with fewer, the programs' shares would be uneven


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
    """Applies spec.ACTIVATIONS[kind], if that has one input. `kind` may be a constant or a run-time value."""
    if kind == 0:
        x *= tl.sigmoid(x)
    elif kind == 1:
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif kind == 2:
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif kind == 3:
        x = tl.where(x < 0, 0.0, x)
    elif kind == 4:
        x = tl.where(x < 0, 0.0, x * x)
    else:
        x = tl.sigmoid(x)
    return x


@triton.jit
def _padded(size):
    """Rounds up to the alignment of rows. A mask with such a limit lets loads and stores stay 16 bytes wide."""
    return tl.multiple_of((size + 15) // 16 * 16, 16)


@triton.jit
def _splits_for(jobs, programs, max_splits):
    """Returns into how many parts a shrink cuts its input, so that `jobs` sums keep the programs busy."""
    return tl.minimum(tl.cdiv(_TASKS_PER_PROGRAM * programs, tl.maximum(jobs, 1)), max_splits)


@triton.jit
def _expert_vector(address, expert, size):
    """Returns the address of one expert's float32 vector in a stack, or 0 if there is no stack."""
    return tl.where(address != 0, address + 4 * expert * _padded(size), 0)


@triton.jit
def _find_job(chunk, part, scratch, sums_width, module_stride):
    """Returns a chunk's start and length, its cell in the tables, and the memory for its A x with that one's stride.

    `scratch` is the table of each adapter's own. With a `sums_width`, it is one tensor, which the TP ranks then sum.
    """
    slot = tl.load(chunk + 2)
    cell = part.to(tl.int64) * module_stride + slot
    if sums_width is None:
        stride = tl.multiple_of(tl.load(scratch + 2 * slot + 1).to(tl.int32), 16)
        partials = pointer_to(tl.load(scratch + 2 * slot), tl.float32)
    else:
        partials, stride = scratch, sums_width
    return tl.load(chunk), tl.load(chunk + 1), cell, partials, stride


@triton.jit
def _shrink_tile(
    job, X_STRIDE: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Computes one split's partial sum of A x, for a chunk of at most ROWS tokens."""
    x, order, length, a, rank, partials, row_stride, split, splits = job
    rows = tl.arange(0, ROWS)[:, None]
    inputs = x + tl.load(order + rows, mask=rows < length, other=0).to(tl.int64) * X_STRIDE
    for first in range(0, rank, BLOCK_R):
        js = first + tl.arange(0, BLOCK_R)[None, :]
        factors = a + js * ((DEPTH + 15) // 16 * 16)
        sums = tl.zeros((ROWS, BLOCK_R), tl.float32)
        for k in range(split * BLOCK_K, DEPTH, splits * BLOCK_K):
            ks = tl.multiple_of(k, BLOCK_K) + tl.arange(0, BLOCK_K)
            left = tl.load(inputs + ks[None, :], mask=(rows < length) & (ks[None, :] < DEPTH), other=0.0)
            right = tl.load(factors + ks[:, None], mask=(js < rank) & (ks[:, None] < DEPTH), other=0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        tl.store(partials + rows * row_stride + js, sums, mask=(rows < length) & (js < _padded(rank)))


@triton.jit(do_not_specialize=["max_splits"])
def shrink(
    x,
    order,
    chunks,
    num_chunks,
    pointers,
    ranks,
    scratch,  # points to float32 [place in order, part, split, rank]
    sums_width,
    module_stride,
    max_splits,
    X_STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_STACK: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes A x into the scratch, as partial sums. A task is a (chunk, part, split of the input)."""
    jobs = tl.load(num_chunks) * PARTS
    splits = _splits_for(jobs, tl.num_programs(0), max_splits)
    for task in range(tl.program_id(0), jobs * splits, tl.num_programs(0)):
        chunk, part, split = chunks + task // splits // PARTS * 4, task // splits % PARTS, task % splits
        start, length, cell, partials, stride = _find_job(chunk, part, scratch, sums_width, module_stride)
        a, rank = pointer_to(tl.load(pointers + cell * 3), x.dtype.element_ty), tl.load(ranks + cell)
        if IS_STACK:
            a += tl.load(chunk + 3).to(tl.int64) * rank * ((DEPTH + 15) // 16 * 16)
        partials += ((start.to(tl.int64) * PARTS + part) * splits + split) * stride
        job = (x, order + start, length, a, rank, partials, PARTS * splits * stride, split, splits)
        if BLOCK_M > THIN_ROWS and length > THIN_ROWS:
            _shrink_tile(job, X_STRIDE, DEPTH, BLOCK_M, BLOCK_R, BLOCK_K)
        elif length > 0:
            _shrink_tile(job, X_STRIDE, DEPTH, THIN_ROWS, BLOCK_R, BLOCK_K)


@triton.jit
def _shrunk(sums, rows, js, IS_BOTTLENECK: tl.constexpr):
    """Returns [rows, js] of A x from its partial sums, after a mix's weights or a bottleneck's activation."""
    partials, row_stride, stride, splits, length, rank, weights = sums
    shrunk = tl.zeros((rows.shape[0], js.shape[0]), tl.float32)
    for first in range(0, splits, _SPLITS_AT_ONCE):
        for offset in tl.static_range(_SPLITS_AT_ONCE):
            is_sum = (rows < tl.where(first + offset < splits, length, 0)) & (js[None, :] < _padded(rank))
            at = rows * row_stride + (first + offset) * stride + js[None, :]
            shrunk += tl.load(partials + at, mask=is_sum, other=0.0)
    if IS_BOTTLENECK:
        kind = tl.load(weights.to(tl.pointer_type(tl.float32)) + rank)
        shrunk = activation_of(shrunk + vector_or(weights, js, js < rank, 0.0)[None, :], kind)
    else:
        shrunk *= vector_or(weights, js, js < rank, 1.0)[None, :]
    return shrunk


@triton.jit
def _expand_tiles(
    job,
    sums,
    bias,
    B_FIRST: tl.constexpr,
    B_COLUMNS: tl.constexpr,
    IS_BOTTLENECK: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Adds the adapter's term to a span of one part's columns, for a chunk of at most ROWS tokens."""
    out, width, order, part_start, first_bias, first_column, end_column, b, stride, scale, gains, offsets = job
    length, rank, rows = sums[4], sums[5], tl.arange(0, ROWS)[:, None]
    outputs = out + tl.load(order + rows, mask=rows < length, other=0).to(tl.int64) * width + part_start
    for column in range(first_column, end_column, BLOCK_N):
        columns = tl.multiple_of(column, 16) + tl.arange(0, BLOCK_N)
        is_column = columns < end_column
        targets, is_target = outputs + columns[None, :], (rows < length) & is_column[None, :]
        y = tl.load(targets, mask=is_target, other=0.0)
        delta = tl.zeros((ROWS, BLOCK_N), tl.float32)
        for first in range(0, rank, BLOCK_R):
            js = first + tl.arange(0, BLOCK_R)
            own = columns[None, :] - B_FIRST
            if B_COLUMNS:
                is_factor = (js[:, None] < rank) & (own >= 0) & (own < B_COLUMNS)
            else:
                is_factor = (js[:, None] < rank) & (own < _padded(end_column))
            factors = tl.load(b + js[:, None].to(tl.int64) * stride + own, mask=is_factor, other=0.0)
            shrunk = _shrunk(sums, rows, js, IS_BOTTLENECK).to(factors.dtype)
            if ROWS == 1:  # a matrix instruction would spend 15 of its 16 rows on padding
                delta += tl.sum(tl.trans(shrunk).to(tl.float32) * factors.to(tl.float32), 0)[None, :]
            else:
                delta = tl.dot(shrunk, factors, delta, input_precision="ieee")
        gain, shift = vector_or(gains, columns, is_column, 1.0), vector_or(offsets, columns, is_column, 0.0)
        if bias is not None:
            shift += (1 - gain) * tl.load(bias + first_bias + columns, mask=is_column, other=0.0).to(tl.float32)
        tl.store(targets, (y.to(tl.float32) + scale * delta) * gain[None, :] + shift[None, :], mask=is_target)


@triton.jit(do_not_specialize=["shrink_programs", "max_splits"])
def expand(
    out,
    bias,
    order,
    chunks,
    num_chunks,
    pointers,
    ranks,
    scratch,
    sums_width,
    scales,
    extras,
    module_stride,
    shrink_programs,
    max_splits,
    second,  # the columns where the second and third parts start, and the end
    third,
    width,
    B_FIRST: tl.constexpr,  # the columns that B has. With 0 of them, it has all of each part's
    B_COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr,
    IS_BOTTLENECK: tl.constexpr,
    IS_STACK: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ONE_ROW_N: tl.constexpr,
):
    """Adds scale * B (A x) to out = W x + bias. The gain spares the bias. A task is a (chunk, span of columns)."""
    count = tl.load(num_chunks)
    splits = _splits_for(count * PARTS, shrink_programs, max_splits)
    span = BLOCK_N  # doubles while tasks are plenty, since each task has to look up its adapter first
    for _ in tl.static_range(5):
        span *= tl.where(count * tl.cdiv(width, 2 * span) >= _TASKS_PER_PROGRAM * tl.num_programs(0), 2, 1)
    span = tl.multiple_of(span, 16)
    before_second = tl.cdiv(second, span)
    before_third = before_second + tl.cdiv(third - second, span)
    spans = before_third + tl.cdiv(width - third, span)
    for task in range(tl.program_id(0), count * spans, tl.num_programs(0)):
        # Sums and not tl.where, which would hide from the compiler that the columns are multiples of 16.
        past_second, past_third = (
            (task % spans >= before_second).to(tl.int32),
            (task % spans >= before_third).to(tl.int32),
        )
        part, part_start = past_second + past_third, past_second * second + past_third * (third - second)
        size = second + past_second * (third - second) + past_third * (width - third) - part_start
        column = (task % spans - past_second * before_second - past_third * (before_third - before_second)) * span
        chunk = chunks + task // spans * 4
        start, length, cell, partials, stride = _find_job(chunk, part, scratch, sums_width, module_stride)
        rank, offsets, weights = tl.load(ranks + cell), tl.load(extras + cell * 2), tl.load(extras + cell * 2 + 1)
        b, gains = pointer_to(tl.load(pointers + cell * 3 + 1), DTYPE), tl.load(pointers + cell * 3 + 2)
        first_bias, b_stride = part_start, _padded(size)
        if B_COLUMNS:
            b_stride = (B_COLUMNS + 15) // 16 * 16
        if IS_STACK:
            expert = tl.load(chunk + 3)
            b, first_bias = b + expert.to(tl.int64) * rank * b_stride, expert * width + part_start
            gains, offsets = _expert_vector(gains, expert, size), _expert_vector(offsets, expert, size)
            weights = _expert_vector(weights, expert, rank)
        partials += (start.to(tl.int64) * PARTS + part) * splits * stride
        end, scale = tl.minimum(column + span, size), tl.load(scales + cell)
        if B_COLUMNS:  # only a gain or an offset changes the other columns
            rank = tl.where(((column < B_FIRST + B_COLUMNS) & (end > B_FIRST)) | (gains != 0), rank, 0)
        sums = (partials, PARTS * splits * stride, stride, splits, length, rank, weights)
        job = (out, width, order + start, part_start, first_bias, column, end, b, b_stride, scale, gains, offsets)
        if (rank > 0) | (offsets != 0):
            if BLOCK_M > THIN_ROWS and length > THIN_ROWS:
                _expand_tiles(job, sums, bias, B_FIRST, B_COLUMNS, IS_BOTTLENECK, BLOCK_M, BLOCK_R, BLOCK_N)
            elif length > 1:
                _expand_tiles(job, sums, bias, B_FIRST, B_COLUMNS, IS_BOTTLENECK, THIN_ROWS, BLOCK_R, BLOCK_N)
            elif length == 1:
                _expand_tiles(job, sums, bias, B_FIRST, B_COLUMNS, IS_BOTTLENECK, 1, BLOCK_R, ONE_ROW_N)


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
