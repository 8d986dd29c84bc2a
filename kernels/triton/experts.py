"""Mixtures of experts: choose, sort by expert, one grouped GEMM, and combine. All counts stay on the device.

The sort is stable and takes the tokens in the order of their adapters, so a chunk stays contiguous within an expert.
A token's place is its index in that order.
"""

import triton
import triton.language as tl


@triton.jit
def _token_at(order, place):
    if order is not None:
        place = tl.load(order + place)
    return place.to(tl.int64)


@triton.jit(do_not_specialize=["first_held"])
def choose(
    chosen,  # [place, choice]: an expert counted from the first held one, or -1
    weights,
    scores,
    order,
    first_held,
    EXPERTS: tl.constexpr,
    HELD: tl.constexpr,
    CHOICES: tl.constexpr,
    RENORMALISES: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    """Picks each token's best experts, which are distinct and real even for a padding row of NaN. Grid: (place,)."""
    place, experts = tl.program_id(0), tl.arange(0, BLOCK_E)
    token = _token_at(order, place)
    raw = tl.load(scores + token * EXPERTS + experts, mask=experts < EXPERTS, other=float("-inf"))
    left = tl.where(experts < EXPERTS, tl.where(raw > -1e38, raw, -1e38), float("-inf"))
    shares, turns = tl.exp(raw - tl.max(left, 0)), tl.full((BLOCK_E,), CHOICES, tl.int32)
    for choice in tl.static_range(CHOICES):
        is_best = experts == tl.argmax(left, 0)
        turns, left = tl.where(is_best, choice, turns), tl.where(is_best, float("-inf"), left)
    if RENORMALISES:
        shares = tl.where(turns < CHOICES, shares, 0.0)
    held = experts - first_held
    tl.store(chosen + place * CHOICES + turns, tl.where((held >= 0) & (held < HELD), held, -1), mask=turns < CHOICES)
    tl.store(weights + token * CHOICES + turns, shares / tl.sum(shares, 0), mask=turns < CHOICES)


@triton.jit
def _cut_chunks(before, chunks, indices, count):
    """Returns where these chunks start among one expert's rows, and how many of their tokens chose it."""
    start = tl.load(chunks + indices * 4, mask=indices < count, other=0)
    length = tl.load(chunks + indices * 4 + 1, mask=indices < count, other=0)
    first = tl.load(before + start)
    return first, tl.load(before + start + length) - first


@triton.jit(do_not_specialize=["count"])
def count_choices(
    before,  # [expert, count + 1]: how many earlier places chose the expert
    totals,  # [expert, 2]: its rows, and its chunks
    chosen,
    chunks,
    num_chunks,
    count,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid: (expert,)."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    before += expert.to(tl.int64) * (count + 1)
    rows = tl.zeros((), tl.int32)
    for first in range(0, count + 1, BLOCK):
        places, picks = first + lanes, tl.zeros((BLOCK,), tl.int32)
        for choice in tl.static_range(CHOICES):
            picks += (tl.load(chosen + places * CHOICES + choice, mask=places < count, other=-1) == expert).to(tl.int32)
        tl.store(before + places, rows + tl.cumsum(picks, 0) - picks, mask=places <= count)
        rows += tl.sum(picks, 0)
    tl.store(totals + 2 * expert, rows)
    if chunks is not None:
        tl.debug_barrier()  # other threads wrote the counts that are read here
        chunk_count, own = tl.load(num_chunks), tl.zeros((), tl.int32)
        for first in range(0, chunk_count, BLOCK):
            own += tl.sum((_cut_chunks(before, chunks, first + lanes, chunk_count)[1] > 0).to(tl.int32), 0)
        tl.store(totals + 2 * expert + 1, own)


@triton.jit(do_not_specialize=["count"])
def list_chunks(
    bounds,
    expert_chunks,
    num_expert_chunks,
    before,
    totals,
    chunks,
    num_chunks,
    count,
    BLOCK_E: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Writes each expert's bounds, and its chunks behind those of the earlier experts. Grid: (expert,)."""
    expert, experts, lanes = tl.program_id(0), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK)
    row = tl.sum(tl.load(totals + 2 * experts, mask=experts < expert, other=0), 0)
    tl.store(bounds, 0, mask=expert == 0)
    tl.store(bounds + expert + 1, row + tl.load(totals + 2 * expert))
    if chunks is not None:
        before += expert.to(tl.int64) * (count + 1)
        chunk_count = tl.load(num_chunks)
        listed = tl.sum(tl.load(totals + 2 * experts + 1, mask=experts < expert, other=0), 0)
        for first in range(0, chunk_count, BLOCK):
            start, length = _cut_chunks(before, chunks, first + lanes, chunk_count)
            occurs = length > 0
            target = expert_chunks + (listed + tl.cumsum(occurs.to(tl.int32), 0) - 1) * 4
            tl.store(target, row + start, mask=occurs)
            tl.store(target + 1, length, mask=occurs)
            tl.store(target + 2, tl.load(chunks + (first + lanes) * 4 + 2, mask=occurs, other=0), mask=occurs)
            tl.store(target + 3, expert + 0 * lanes, mask=occurs)
            listed += tl.sum(occurs.to(tl.int32), 0)
        tl.store(num_expert_chunks, listed, mask=expert == tl.num_programs(0) - 1)


@triton.jit
def scatter(
    out, places, x, chosen, before, bounds, order, CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """Copies each token to its sorted rows, and notes those in `places`. Grid: (place, columns)."""
    place, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = _token_at(order, place)
    values = tl.load(x + token * WIDTH + columns, mask=columns < WIDTH)
    for choice in tl.static_range(CHOICES):
        expert = tl.load(chosen + place * CHOICES + choice).to(tl.int64)
        row = tl.load(bounds + expert, mask=expert >= 0, other=-1)
        row += tl.load(before + expert * (tl.num_programs(0) + 1) + place, mask=expert >= 0, other=0)
        tl.store(places + token * CHOICES + choice, row, mask=tl.program_id(1) == 0)
        tl.store(out + row.to(tl.int64) * WIDTH + columns, values, mask=columns < tl.where(row >= 0, WIDTH, 0))


@triton.jit
def find_tile(bounds, tile, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """Returns a tile's expert, its first row, and the end of the expert's rows. Past the last tile, it has no rows."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    starts = tl.load(bounds + experts, mask=experts < EXPERTS, other=0)
    tiles = tl.cdiv(tl.load(bounds + experts + 1, mask=experts < EXPERTS, other=0) - starts, BLOCK_M)
    is_earlier = (tl.cumsum(tiles, 0) <= tile) & (experts < EXPERTS - 1)
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    first = tl.load(bounds + expert) + (tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * BLOCK_M
    return expert.to(tl.int64), first, tl.load(bounds + expert + 1)


@triton.jit
def multiply(
    out,
    x,
    weights,  # [expert, WIDTH, DEPTH]
    bias,  # [expert, OUT_STRIDE]
    bounds,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Multiplies each expert's rows by its weight. Grid: (an upper bound on the tiles of rows * spans of columns,).

    The spans vary fastest, so the programs that run at once share their rows and their expert in the L2 cache.
    """
    spans: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    expert, first, end = find_tile(bounds, tl.program_id(0) // spans, EXPERTS, BLOCK_M)
    if first >= end:
        return
    rows, columns = first + tl.arange(0, BLOCK_M), tl.program_id(0) % spans * BLOCK_N + tl.arange(0, BLOCK_N)
    is_row, is_column = (rows < end)[:, None], (columns < WIDTH)[None, :]
    inputs, factors = x + rows.to(tl.int64)[:, None] * DEPTH, weights + (expert * WIDTH + columns)[None, :] * DEPTH
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, DEPTH, BLOCK_K):
        ks = k + tl.arange(0, BLOCK_K)
        left = tl.load(inputs + ks[None, :], mask=is_row & (ks[None, :] < DEPTH), other=0.0)
        right = tl.load(factors + ks[:, None], mask=is_column & (ks[:, None] < DEPTH), other=0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + expert * OUT_STRIDE + columns[None, :], mask=is_column, other=0.0).to(tl.float32)
    tl.store(out + rows.to(tl.int64)[:, None] * OUT_STRIDE + columns[None, :], sums, mask=is_row & is_column)


@triton.jit
def combine(out, x, places, weights, CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Sums each token's sorted rows with the router's weights. Grid: (token, columns)."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        row = tl.load(places + token * CHOICES + choice).to(tl.int64)
        values = tl.load(x + row * WIDTH + columns, mask=columns < tl.where(row >= 0, WIDTH, 0), other=0.0)
        total += tl.load(weights + token * CHOICES + choice) * values.to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, mask=columns < WIDTH)
