"""Mixtures of experts: choose, sort by expert, one grouped GEMM, and combine. All counts stay on the device."""

import triton
import triton.language as tl


@triton.jit
def choose(chosen, weights, scores, EXPERTS: tl.constexpr, CHOICES: tl.constexpr, BLOCK_E: tl.constexpr):
    """Picks each token's best experts, which are distinct and real even for a padding row of NaN. Grid: (token,)."""
    token, experts = tl.program_id(0), tl.arange(0, BLOCK_E)
    raw = tl.load(scores + token * EXPERTS + experts, mask=experts < EXPERTS, other=0.0)
    left = tl.where(experts < EXPERTS, tl.where(raw > -1e38, raw, -1e38), float("-inf"))
    peak, turns = tl.max(left, 0), tl.full((BLOCK_E,), CHOICES, tl.int32)
    for choice in tl.static_range(CHOICES):
        is_best = experts == tl.argmax(left, 0)
        turns, left = tl.where(is_best, choice, turns), tl.where(is_best, float("-inf"), left)
    shares = tl.where(turns < CHOICES, tl.exp(raw - peak), 0.0)
    tl.store(chosen + token * CHOICES + turns, experts, mask=turns < CHOICES)
    tl.store(weights + token * CHOICES + turns, shares / tl.sum(shares, 0), mask=turns < CHOICES)


@triton.jit(do_not_specialize=["count"])
def sort_by_expert(
    places,
    bounds,
    expert_chunks,
    num_expert_chunks,
    before,  # scratch [expert, count + 1]: the sorted row of each place in the order
    chosen,
    order,
    chunks,
    num_chunks,
    count,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Gives each choice its sorted row. The sort is stable, so an adapter's chunk stays contiguous. Grid: (expert,)."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.zeros((), tl.int32)
    for first in range(0, count * CHOICES, BLOCK):
        earlier = tl.load(chosen + first + lanes, mask=first + lanes < count * CHOICES, other=expert) < expert
        row += tl.sum(earlier.to(tl.int32), 0)
    tl.store(bounds + expert, row, mask=expert == 0)
    own_before = before + expert * (count + 1)
    for first in range(0, count + 1, BLOCK):
        tokens, is_token = first + lanes, first + lanes < count
        if order is not None:
            tokens = tl.load(order + tokens, mask=is_token, other=0)
        turn = tl.full((BLOCK,), -1, tl.int32)
        for choice in tl.static_range(CHOICES):
            turn = tl.where(
                tl.load(chosen + tokens * CHOICES + choice, mask=is_token, other=-1) == expert, choice, turn
            )
        picks = (turn >= 0).to(tl.int32)
        rows = row + tl.cumsum(picks, 0) - picks
        tl.store(own_before + first + lanes, rows, mask=first + lanes <= count)
        tl.store(places + tokens * CHOICES + turn, rows, mask=turn >= 0)
        row += tl.sum(picks, 0)
    tl.store(bounds + expert + 1, row)
    if chunks is not None:
        chunk_count = tl.load(num_chunks)
        tl.store(num_expert_chunks, chunk_count * tl.num_programs(0), mask=expert == 0)
        tl.debug_barrier()  # other threads wrote the rows that are read here
        for first in range(0, chunk_count, BLOCK):
            source, is_chunk = chunks + (first + lanes) * 4, first + lanes < chunk_count
            start = tl.load(source, mask=is_chunk, other=0)
            end = tl.load(own_before + start + tl.load(source + 1, mask=is_chunk, other=0))
            start, target = tl.load(own_before + start), expert_chunks + (expert * chunk_count + first + lanes) * 4
            tl.store(target, start, mask=is_chunk)
            tl.store(target + 1, end - start, mask=is_chunk)
            tl.store(target + 2, tl.load(source + 2, mask=is_chunk, other=0), mask=is_chunk)
            tl.store(target + 3, expert + 0 * lanes, mask=is_chunk)


@triton.jit
def scatter(out, x, places, CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Copies each token to its sorted rows. Grid: (token, columns)."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * WIDTH + columns, mask=columns < WIDTH)
    for choice in tl.static_range(CHOICES):
        tl.store(
            out + tl.load(places + token * CHOICES + choice).to(tl.int64) * WIDTH + columns,
            values,
            mask=columns < WIDTH,
        )


@triton.jit
def multiply(
    out,
    x,
    weights,  # [expert, WIDTH, DEPTH]
    bounds,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Multiplies each expert's rows by its weight. Grid: (an upper bound on the tiles of rows, columns)."""
    tile, experts = tl.program_id(0), tl.arange(0, BLOCK_E)
    starts = tl.load(bounds + experts, mask=experts < EXPERTS, other=0)
    tiles = tl.cdiv(tl.load(bounds + experts + 1, mask=experts < EXPERTS, other=0) - starts, BLOCK_M)
    if tile >= tl.sum(tiles, 0):
        return
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    rows = (
        tl.load(bounds + expert) + (tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    )
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    is_row, is_column = (rows < tl.load(bounds + expert + 1))[:, None], (columns < WIDTH)[None, :]
    inputs, factors = (
        x + rows.to(tl.int64)[:, None] * DEPTH,
        weights + (expert.to(tl.int64) * WIDTH + columns)[None, :] * DEPTH,
    )
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, DEPTH, BLOCK_K):
        ks = k + tl.arange(0, BLOCK_K)
        left = tl.load(inputs + ks[None, :], mask=is_row & (ks[None, :] < DEPTH), other=0.0)
        right = tl.load(factors + ks[:, None], mask=is_column & (ks[:, None] < DEPTH), other=0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(out + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], sums, mask=is_row & is_column)


@triton.jit
def combine(out, x, places, weights, CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Sums each token's sorted rows with the router's weights. Grid: (token, columns)."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        row = tl.load(places + token * CHOICES + choice).to(tl.int64)
        values = tl.load(x + row * WIDTH + columns, mask=columns < WIDTH, other=0.0)
        total += tl.load(weights + token * CHOICES + choice) * values.to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, mask=columns < WIDTH)
