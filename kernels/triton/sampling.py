"""Reductions over rows of logits, with a program per row. Widths are not specialised: adapters may add tokens."""

import triton
import triton.language as tl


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


@triton.jit
def _highest_bar(row, width, needed, peak, temperature, BY_COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the highest threshold that keeps `needed` weight. It searches the floats in order, four bits a turn."""
    found = tl.zeros((), tl.uint32)
    for turn in range(8):
        step = tl.full((), 1, tl.uint32) << tl.cast(28 - 4 * turn, tl.uint32)
        bars, kept = found + tl.arange(0, 16).to(tl.uint32) * step, tl.zeros((16, BLOCK), tl.float32)
        for first in range(0, width, BLOCK):
            values = _logits_at(row, first + tl.arange(0, BLOCK), width)
            bits = values.to(tl.uint32, bitcast=True)
            ordered = bits ^ tl.where(bits >> 31 == 1, 0xFFFFFFFF, 0x80000000).to(tl.uint32)
            weights = tl.full((BLOCK,), 1, tl.float32) if BY_COUNT else tl.exp((values - peak) / temperature)
            kept += tl.where(ordered[None, :] >= bars[:, None], weights[None, :], 0.0)
        found += tl.maximum(tl.sum((tl.sum(kept, 1) >= needed).to(tl.int32), 0) - 1, 0).to(tl.uint32) * step
    bar = (found ^ tl.where(found >> 31 == 1, 0x80000000, 0xFFFFFFFF).to(tl.uint32)).to(tl.float32, bitcast=True)
    return tl.where(bar == bar, bar, float("-inf"))


@triton.jit(do_not_specialize=["width"])
def cutoff(out, logits, filters, width, BLOCK: tl.constexpr):
    row, own = logits + tl.program_id(0).to(tl.int64) * width, filters + tl.program_id(0) * 4
    temperature, top_k, top_p, min_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    peak, bar = _peak_of(row, width, BLOCK), tl.full((), float("-inf"), tl.float32)
    if (top_k > 0) & (top_k < width):
        bar = _highest_bar(row, width, top_k, peak, temperature, True, BLOCK)
    if top_p < 1:
        sums = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, width, BLOCK):
            values = _logits_at(row, first + tl.arange(0, BLOCK), width)
            sums += tl.where(values >= bar, tl.exp((values - peak) / temperature), 0.0)
        needed = tl.maximum(top_p * tl.sum(sums, 0), 1e-30)
        bar = tl.maximum(bar, _highest_bar(row, width, needed, peak, temperature, False, BLOCK))
    if min_p > 0:
        bar = tl.maximum(bar, peak + temperature * tl.log(min_p))
    tl.store(out + tl.program_id(0), bar)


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
