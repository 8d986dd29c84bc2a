"""Reductions over rows of logits, with a program per row. Widths are not specialised: adapters may add tokens."""

import triton
import triton.language as tl

TURNS = tl.constexpr(8)


@triton.jit
def _logits_at(row, columns, width):
    return tl.load(row + columns, mask=columns < width, other=float("-inf"))


@triton.jit
def _peak_of(row, width, BLOCK: tl.constexpr):
    peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
    for first in range(0, width, BLOCK):
        peaks = tl.maximum(peaks, _logits_at(row, first + tl.arange(0, BLOCK), width))
    return tl.max(peaks, 0)


@triton.jit(do_not_specialize=["width"])
def log_sum_exp(out, logits, width, BLOCK: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * width
    peak, sums = _peak_of(row, width, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        sums += tl.exp(_logits_at(row, first + tl.arange(0, BLOCK), width) - peak)
    tl.store(out + tl.program_id(0), peak + tl.log(tl.sum(sums, 0)))


@triton.jit(do_not_specialize=["width"])
def penalise(logits, counts, rows, penalties, width, counts_stride, BLOCK: tl.constexpr):
    """Grid: (penalised row, columns)."""
    own, columns = penalties + tl.program_id(0) * 4, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    repetition, presence, frequency, zero = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    targets = logits + tl.load(rows + tl.program_id(0) * 2).to(tl.int64) * width + columns
    counts += tl.load(rows + tl.program_id(0) * 2 + 1).to(tl.int64) * counts_stride
    count = tl.load(counts + columns, mask=columns < width, other=0)
    score = tl.load(targets, mask=count > 0, other=0.0) - zero
    score = zero + tl.where(score < 0, score * repetition, tl.div_rn(score, repetition))
    score -= tl.where(count > 1, presence + frequency * (count >> 1).to(tl.float32), 0.0)
    tl.store(targets, score, mask=count > 0)


# A threshold is found by a search over the bits of the floats in their order, four bits in each of 8 turns. A turn
# weighs the logits that reach each of 16 bars. The weight is 1 for top-k, and the unscaled probability for top-p.


@triton.jit
def _step_of(turn):
    return tl.full((), 1, tl.uint32) << tl.cast(28 - 4 * turn, tl.uint32)


@triton.jit
def _weigh(row, width, found, turn, least, peak, temperature, BY_COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the weight that each of this turn's bars keeps. Logits below `least` have none."""
    bars, kept = found + tl.arange(0, 16).to(tl.uint32) * _step_of(turn), tl.zeros((16, BLOCK), tl.float32)
    for first in range(0, width, BLOCK):
        values = _logits_at(row, first + tl.arange(0, BLOCK), width)
        bits = values.to(tl.uint32, bitcast=True)
        ordered = bits ^ tl.where(bits >> 31 == 1, 0xFFFFFFFF, 0x80000000).to(tl.uint32)
        weights = tl.full((BLOCK,), 1, tl.float32) if BY_COUNT else tl.exp((values - peak) / temperature)
        kept += tl.where((ordered[None, :] >= bars[:, None]) & (values >= least)[None, :], weights[None, :], 0.0)
    return tl.sum(kept, 1)


@triton.jit
def _narrowed(found, turn, kept, needed):
    """Returns the highest of this turn's bars that keeps `needed` weight."""
    return found + tl.maximum(tl.sum((kept >= needed).to(tl.int32), 0) - 1, 0).to(tl.uint32) * _step_of(turn)


@triton.jit
def _as_logit(found):
    bar = (found ^ tl.where(found >> 31 == 1, 0x80000000, 0xFFFFFFFF).to(tl.uint32)).to(tl.float32, bitcast=True)
    return tl.where(bar == bar, bar, float("-inf"))


@triton.jit
def _highest_bar(row, width, needed, peak, temperature, BY_COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the highest threshold that keeps `needed` weight."""
    found = tl.zeros((), tl.uint32)
    for turn in range(TURNS):
        kept = _weigh(row, width, found, turn, float("-inf"), peak, temperature, BY_COUNT, BLOCK)
        found = _narrowed(found, turn, kept, needed)
    return _as_logit(found)


@triton.jit
def _mass_of(row, width, least, peak, temperature, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        values = _logits_at(row, first + tl.arange(0, BLOCK), width)
        sums += tl.where(values >= least, tl.exp((values - peak) / temperature), 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _filtered(row, width, filters, peak, mass, BLOCK: tl.constexpr):
    """Returns the bar of top-k, and that of all three filters. Without top-k, top-p takes its share of `mass`."""
    temperature, top_k, top_p, min_p = filters
    kth = tl.full((), float("-inf"), tl.float32)
    if (top_k > 0) & (top_k <= width):
        kth = _highest_bar(row, width, top_k, peak, temperature, True, BLOCK)
    bar = kth
    if top_p < 1:
        if top_k > 0:
            mass = _mass_of(row, width, kth, peak, temperature, BLOCK)
        bar = tl.maximum(
            bar, _highest_bar(row, width, tl.maximum(top_p * mass, 1e-30), peak, temperature, False, BLOCK)
        )
    if min_p > 0:
        bar = tl.maximum(bar, peak + temperature * tl.log(min_p))
    return kth, bar


@triton.jit
def _filters_of(filters):
    own = filters + tl.program_id(0) * 4
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)


@triton.jit(do_not_specialize=["width"])
def total_mass(summaries, logits, filters, width, CANDIDATES: tl.constexpr, BLOCK: tl.constexpr):
    """Writes, behind each row's sorted candidates, the mass of the whole row relative to the first of them."""
    temperature, top_k, top_p, _ = _filters_of(filters)
    summary, mass = summaries + tl.program_id(0) * (CANDIDATES + 1), 0.0
    if (top_p < 1) & (top_k == 0) & (tl.load(summary) > float("-inf")):
        row = logits + tl.program_id(0).to(tl.int64) * width
        mass = _mass_of(row, width, float("-inf"), tl.load(summary), temperature, BLOCK)
    tl.store(summary + CANDIDATES, mass)


@triton.jit(do_not_specialize=["width", "ranks"])
def cutoff(
    out,
    searches,  # float32 [row, 5], for `search_turn`; None if `logits` has whole rows
    candidates,  # [row, TP rank, CANDIDATES]: each rank's best logits, in descending order
    masses,  # [row, TP rank]
    logits,
    filters,
    width,
    ranks,
    CANDIDATES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Filters each row's candidates. Reads the whole row, or starts a search, only where they cannot decide."""
    index, own_filters = tl.program_id(0), _filters_of(filters)
    temperature, top_k, top_p, _ = own_filters
    best = candidates + index * ranks * CANDIDATES
    peak, floor, mass = _peak_of(best, ranks * CANDIDATES, BLOCK), tl.full((), float("-inf"), tl.float32), 0.0
    for rank in range(ranks):
        floor = tl.maximum(floor, tl.load(best + (rank + 1) * CANDIDATES - 1))  # no other logit is higher
        mass += tl.load(masses + index * ranks + rank) * tl.exp(
            (tl.load(best + rank * CANDIDATES) - peak) / temperature
        )
    kth, bar = _filtered(best, ranks * CANDIDATES, own_filters, peak, mass, BLOCK)
    is_decided = (tl.where(top_k > 0, kth, bar) > floor) | (floor == float("-inf"))
    is_decided |= (top_p >= 1) & (top_k <= CANDIDATES)
    if searches is not None:
        search = searches + index * 5
        tl.store(search, tl.where(is_decided, -1.0, 0.0))
        tl.store(search + 1, 0.0)
        tl.store(search + 2, peak)
        tl.store(search + 3, kth)
        tl.store(search + 4, peak + temperature * tl.log(own_filters[3]))
    elif not is_decided:
        kth, bar = _filtered(logits + index.to(tl.int64) * width, width, own_filters, peak, mass, BLOCK)
    tl.store(out + index, bar)


@triton.jit(do_not_specialize=["width", "ranks", "turn"])
def search_turn(
    kept,  # [row, 16]: this rank's weights in this turn
    out,
    searches,  # by row: the weight needed (-1 if there is no search), the bits found, the peak, top-k's bar, min-p's
    gathered,  # [TP rank, row, 16]: all ranks' weights in the turn before
    logits,
    filters,
    width,
    ranks,
    turn,
    BLOCK: tl.constexpr,
):
    """Takes one turn of top-p's search, in rows that are split over TP ranks. One further call writes the result."""
    index, bars, search = tl.program_id(0), tl.arange(0, 16), searches + tl.program_id(0) * 5
    needed, found = tl.load(search), tl.load(search + 1).to(tl.uint32, bitcast=True)
    if needed < 0:
        return
    temperature, _, top_p, _ = _filters_of(filters)
    peak, kth = tl.load(search + 2), tl.load(search + 3)
    if turn > 0:
        sums = tl.zeros((16,), tl.float32)
        for rank in range(ranks):
            sums += tl.load(gathered + (rank * tl.num_programs(0) + index) * 16 + bars)
        if turn == 1:  # the first turn's lowest bar keeps everything
            needed = tl.maximum(top_p * tl.max(sums, 0), 1e-30)
        found = _narrowed(found, turn - 1, sums, needed)
        tl.debug_barrier()  # the other threads may not have read the search yet
        tl.store(search, needed)
        tl.store(search + 1, found.to(tl.float32, bitcast=True))
    if turn < TURNS:
        row = logits + index.to(tl.int64) * width
        tl.store(kept + index * 16 + bars, _weigh(row, width, found, turn, kth, peak, temperature, False, BLOCK))
    else:
        tl.store(out + index, tl.maximum(tl.maximum(kth, _as_logit(found)), tl.load(search + 4)))


@triton.jit
def _scramble(h):
    h = (h ^ (h >> 16)) * 0x85EBCA6B
    h = (h ^ (h >> 13)) * 0xC2B2AE35
    return h ^ (h >> 16)


@triton.jit(do_not_specialize=["width", "first_token"])
def pick(out, logits, temperatures, cutoffs, keys, width, first_token, BLOCK: tl.constexpr):
    index = tl.program_id(0)
    row, temperature, bar = logits + index.to(tl.int64) * width, tl.load(temperatures + index), tl.load(cutoffs + index)
    first_key = tl.load(keys + 2 * index).to(tl.uint32, bitcast=True)
    second_key = tl.load(keys + 2 * index + 1).to(tl.uint32, bitcast=True)
    best, winners = tl.full((BLOCK,), float("-inf"), tl.float32), first_token + tl.arange(0, BLOCK)
    for first in range(0, width, BLOCK):
        scores, tokens = _logits_at(row, first + tl.arange(0, BLOCK), width), first_token + first + tl.arange(0, BLOCK)
        is_allowed = scores >= bar
        if temperature > 0:
            uniform = (
                (_scramble(_scramble(tokens.to(tl.uint32) ^ first_key) + second_key) >> 9).to(tl.float32) + 0.5
            ) / 2**23
            scores -= temperature * tl.log(-tl.log(uniform))
        is_better = is_allowed & (scores > best)
        best, winners = tl.where(is_better, scores, best), tl.where(is_better, tokens, winners)
    score = tl.max(best, 0)
    tl.store(out + 2 * index, score)
    tl.store(out + 2 * index + 1, tl.min(tl.where(best == score, winners, 2**30), 0).to(tl.float32))
