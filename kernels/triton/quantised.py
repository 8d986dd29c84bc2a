"""Products with quantised matrices, in the layout of packing.py.

Codes become 16-bit floats in registers, which is exact except for NF4's values. Tensor cores sum each run, and the
run's scale multiplies that sum in float32. So no weight is ever rounded to 16 bits together with its scale.
"""

import triton
import triton.language as tl
from manylora.kernels.triton.experts import find_tile
from manylora.kernels.triton.fp8 import LARGEST, rebiased, to_fp8, widened


@triton.jit
def _halves(words):
    """Adds an axis with each word's low and high 16 bits."""
    return tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))


@triton.jit
def _floats(words, DTYPE: tl.constexpr):
    return _halves(words).to(DTYPE, bitcast=True)


@triton.jit
def _by_run(values):
    if values.shape[1] > 1:
        values = tl.permute(values, 1, 0, 2)
    else:
        values = tl.reshape(values, (values.shape[0], values.shape[2]))
    return values


@triton.jit
def _values(words, zeros, table, CODES: tl.constexpr, UNIT_WORDS: tl.constexpr, DTYPE: tl.constexpr):
    """Unpacks words [row, run, word] into values [run, row, column], two codes to an operation. One run has no axis.

    An integer goes into the low bits of a float whose last bit is worth 1, which is quicker than a conversion.
    """
    bits: tl.constexpr = 4 if CODES == "int4" or CODES == "table4" else 8
    half: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    shape: tl.constexpr = (words.shape[0], words.shape[1], words.shape[2] * 32 // bits)
    units = tl.reshape(words, (words.shape[0], words.shape[1], words.shape[2] // UNIT_WORDS, 1, UNIT_WORDS))
    pairs = units >> (tl.arange(0, 16 // bits) * bits).to(tl.uint32)[None, None, None, :, None]
    if CODES == "table4":
        index = tl.reshape(_halves(pairs & 0x000F000F), (shape[0] * shape[1] * shape[2],)).to(tl.int32)
        values = _by_run(tl.reshape(tl.gather(table, index, 0), shape))
    elif CODES == "fp8":
        values = rebiased(_by_run(tl.reshape(_floats(widened(pairs, half), half), shape)))
    else:
        if not DTYPE.is_bf16():
            excess, raised = 1024, _floats((pairs & ((1 << bits) - 1) * 0x10001) | 0x64006400, half)
        elif bits == 4:
            excess, raised = 128, _floats((pairs & 0x000F000F) | 0x43004300, half)
        else:  # bfloat16 has room for seven bits. The eighth chooses whether 128 or 256 is taken away.
            low, top = (pairs & 0x007F007F) | 0x43004300, (pairs & 0x00800080) ^ 0x43804380
            excess, raised = -128, _floats(low, half) - _floats(top, half)
        if zeros is not None:  # as pairs too, or the compiler would pass every value through shared memory
            zeros = (zeros.to(tl.int32) + excess).to(tl.float32).to(half).to(tl.uint16, bitcast=True).to(tl.uint32)
            raised -= _floats(tl.broadcast_to((zeros * 0x10001)[:, :, None, None, None], pairs.shape), half)
        elif bits == 4 or not DTYPE.is_bf16():
            raised -= tl.full((), excess + (1 << bits - 1), tl.float32).to(half)
        values = _by_run(tl.reshape(raised, shape))
    return values.to(DTYPE)


@triton.jit
def _by_group(array, groups, rows, height):
    """Returns scales or zeros. It loads whole words, since nothing smaller is prefetched."""
    bits: tl.constexpr = array.dtype.element_ty.primitive_bitwidth
    index = groups * (tl.cdiv(height, 16) * (bits // 2)) + rows // (32 // bits)
    fields = tl.load(array.to(tl.pointer_type(tl.uint32)) + index) >> (rows % (32 // bits) * bits)
    fields = fields.to(tl.uint8 if bits == 8 else tl.uint16 if bits == 16 else tl.uint32)
    return fields.to(array.dtype.element_ty, bitcast=True)


@triton.jit
def _scales(scales, groups, rows, height):
    """Returns float32 [run, row, 1]. One run has no axis."""
    if groups.shape[0] > 1:
        groups, rows = groups[:, None, None], rows[None, :, None]
    else:
        groups, rows = groups[:, None], rows[:, None]
    return _by_group(scales, groups, rows, height).to(tl.float32)


@triton.jit
def _tile(
    matrix,
    rows,
    first_run,
    CODES: tl.constexpr,
    DEPTH: tl.constexpr,
    WORDS: tl.constexpr,
    UNIT_WORDS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """Returns the values [run, row, column] of RUNS runs, and each run's group. Those past the end are finite."""
    codes, zeros, table, runs, height = matrix
    run_words: tl.constexpr = RUN // (8 if CODES == "int4" or CODES == "table4" else 4)
    last_run: tl.constexpr = (DEPTH - 1) // RUN
    numbers, words = tl.minimum(first_run + tl.arange(0, RUNS), last_run), tl.arange(0, RUNS * run_words)
    if runs is not None:
        groups = tl.load(runs + 2 * numbers + 1)
        places = tl.load(runs + 2 * tl.minimum(first_run + words // run_words, last_run))
        words = tl.max_contiguous(tl.multiple_of(places * run_words + words % run_words, run_words), run_words)
    else:
        groups = (numbers * RUN + OFFSET) // GROUP if GROUP else tl.zeros((RUNS,), tl.int32)
        words += first_run * run_words
    packed = tl.load(codes + rows.to(tl.int64)[:, None] * WORDS + words[None, :], mask=words[None, :] < WORDS, other=0)
    packed = tl.reshape(packed.to(tl.uint32, bitcast=True), (rows.shape[0], RUNS, run_words))
    if zeros is not None:
        values = _values(
            packed, _by_group(zeros, groups[None, :], rows[:, None], height), table, CODES, UNIT_WORDS, DTYPE
        )
    else:
        values = _values(packed, None, table, CODES, UNIT_WORDS, DTYPE)
    return values, groups


@triton.jit(do_not_specialize=["count"])
def multiply_codes(
    out,
    partials,  # float32 [split, token, column], if there are several splits
    x,
    bias,
    codes,
    scales,
    zeros,
    table,  # 16 values, and their unit
    runs,
    height,
    count,
    out_stride,
    bounds,  # None unless the matrix is the first of a stack of experts
    scales_stride,  # from one expert to the next
    runs_stride,
    EXPERTS: tl.constexpr,
    CODES: tl.constexpr,
    DEPTH: tl.constexpr,
    WORDS: tl.constexpr,
    UNIT_WORDS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
):
    """out = W x + bias. Grid: (tokens, columns of out, split of the input).

    W is the left operand, which may come from registers. With several RUNS at a time, the warps share those out.
    A stack of experts has the grid of experts.multiply, and no splits.
    """
    if bounds is None:
        first, end, span = tl.program_id(0) * BLOCK_M, count, tl.program_id(1)
    else:
        spans = tl.cdiv(height, BLOCK_N)
        expert, first, end = find_tile(bounds, tl.program_id(0) // spans, EXPERTS, BLOCK_M)
        if first >= end:
            return
        span = tl.program_id(0) % spans
        codes += expert * height * WORDS
        scales += expert * scales_stride
        if zeros is not None:
            zeros += expert * scales_stride
        if runs is not None:
            runs += expert * runs_stride
        if bias is not None:
            bias += expert * out_stride
    tokens, columns = first + tl.arange(0, BLOCK_M), span * BLOCK_N + tl.arange(0, BLOCK_N)
    if table is not None:
        unit = tl.load(table + 16)
        table = (tl.load(table + tl.arange(0, 16)) / unit).to(x.dtype.element_ty)
    rows, matrix = tl.minimum(columns, height - 1), (codes, zeros, table, runs, height)
    inputs, is_token = x + tokens.to(tl.int64)[:, None] * DEPTH, (tokens < end)[:, None]
    split, splits, steps = tl.program_id(2), tl.num_programs(2), tl.cdiv(DEPTH, RUNS * RUN)
    sums = tl.zeros((RUNS, BLOCK_N, BLOCK_M) if RUNS > 1 else (BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(steps * split // splits, steps * (split + 1) // splits, num_stages=STAGES):
        values, groups = _tile(
            matrix, rows, step * RUNS, CODES, DEPTH, WORDS, UNIT_WORDS, GROUP, OFFSET, RUN, RUNS, x.dtype.element_ty
        )
        ks = step * (RUNS * RUN) + tl.arange(0, RUNS * RUN)[None, :]
        right = tl.load(inputs + ks, mask=is_token & (ks < DEPTH), other=0.0)
        right = tl.permute(tl.reshape(right, (BLOCK_M, RUNS, RUN)), 1, 2, 0) if RUNS > 1 else tl.trans(right)
        if GROUP:
            factors = _scales(scales, groups, rows, height)
            sums += tl.dot(values, right, input_precision="ieee") * factors
        else:
            sums = tl.dot(values, right, sums, input_precision="ieee")
    if RUNS > 1:
        sums = tl.sum(sums, 0)
    if not GROUP:
        sums *= _scales(scales, tl.zeros((1,), tl.int32), rows, height)
    if table is not None:
        sums *= unit
    if bias is not None:
        is_added = columns < tl.where(split == 0, height, 0)
        sums += tl.load(bias + columns, mask=is_added, other=0.0).to(tl.float32)[:, None]
    is_result = is_token & (columns < height)[None, :]
    if partials is None or splits == 1:
        tl.store(out + tokens.to(tl.int64)[:, None] * out_stride + columns[None, :], tl.trans(sums), mask=is_result)
    else:
        tl.store(partials + (split * count + tokens)[:, None] * height + columns[None, :], tl.trans(sums), is_result)


@triton.jit(do_not_specialize=["splits"])
def sum_splits(out, partials, height, out_stride, splits, MOST_SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """Adds up the splits of multiply_codes, in their order. Grid: (token, columns)."""
    token, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(MOST_SPLITS):  # unrolled, so that the loads overlap
        sources = partials + (split * tl.num_programs(0) + token) * height + columns
        sums += tl.load(sources, mask=columns < tl.where(split < splits, height, 0), other=0.0)
    tl.store(out + token.to(tl.int64) * out_stride + columns, sums, mask=columns < height)


@triton.jit
def gather_inputs(out, x, columns, x_stride, bounds, EXPERTS: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    """Puts x in the order of a matrix's runs; with `bounds`, each row in its expert's. Grid: (token, columns)."""
    token, ks = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if bounds is not None:
        columns += find_tile(bounds, tl.program_id(0), EXPERTS, 1)[0] * DEPTH
    sources = tl.load(columns + ks, mask=ks < DEPTH, other=-1)
    tl.store(
        out + token * DEPTH + ks, tl.load(x + token * x_stride + sources, mask=sources >= 0, other=0.0), ks < DEPTH
    )


@triton.jit
def round_inputs(out, scales, x, DEPTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr):
    """Rounds each token to FP8 by its own scale, and orders its bytes as a row of codes. Grid: (token)."""
    token, largest = tl.program_id(0).to(tl.int64), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, DEPTH, BLOCK):
        ks = first + tl.arange(0, BLOCK)
        largest = tl.maximum(
            largest, tl.abs(tl.load(x + token * DEPTH + ks, mask=ks < DEPTH, other=0.0).to(tl.float32))
        )
    scale = tl.maximum(tl.max(largest, 0) / LARGEST, 1e-30)
    tl.store(scales + token, scale)
    for first in range(0, PADDED, BLOCK):
        ks = first + tl.arange(0, BLOCK)
        codes = to_fp8(tl.load(x + token * DEPTH + ks, mask=ks < DEPTH, other=0.0).to(tl.float32) / scale)
        codes = tl.reshape(tl.permute(tl.reshape(codes, (BLOCK // 16, 2, 8)), 0, 2, 1), (BLOCK,))
        tl.store(out + token * PADDED + ks, codes, mask=ks < PADDED)


@triton.jit(do_not_specialize=["first_token"])
def embed_codes(
    out,
    tokens,
    columns,
    codes,
    scales,
    zeros,
    table,
    runs,
    height,
    first_token,
    width,
    CODES: tl.constexpr,
    DEPTH: tl.constexpr,
    WORDS: tl.constexpr,
    UNIT_WORDS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
):
    """Dequantises each token's row. Grid: (token, runs)."""
    index, first_run = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUNS
    row = tl.load(tokens + index) - first_token
    if table is not None:
        table = tl.load(table + tl.arange(0, 16))
    is_here, matrix = (row >= 0) & (row < height), (codes, zeros, table, runs, height)
    rows = tl.where(is_here, row, 0) + tl.zeros((1,), tl.int32)
    values, groups = _tile(
        matrix, rows, first_run, CODES, DEPTH, WORDS, UNIT_WORDS, GROUP, OFFSET, RUN, RUNS, tl.float32
    )
    values = tl.reshape(values * _scales(scales, groups, rows, height), (RUNS * RUN,))
    ks = first_run * RUN + tl.arange(0, RUNS * RUN)
    is_column = ks < DEPTH
    if columns is not None:
        ks = tl.load(columns + ks, mask=is_column, other=-1)
        is_column = ks >= 0
    tl.store(out + index * width + ks, tl.where(is_here, values, 0.0), mask=is_column)
