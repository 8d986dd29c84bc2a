"""Paged attention. A cache is [block, keys or values, KV head, position in the block, head size]."""

import triton
import triton.language as tl
from manylora.protocol.commands import BLOCK_TOKENS

_BLOCK = tl.constexpr(BLOCK_TOKENS)


@triton.jit(do_not_specialize=["table_stride"])
def store_kv(
    qkv,
    cache,
    positions,
    rows,
    block_tables,
    rotary,
    table_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Rotates queries and keys, and writes keys and values to the cache. Grid: (token, heads of qkv)."""
    token = tl.program_id(0).to(tl.int64)
    row, position = tl.load(rows + token).to(tl.int64), tl.load(positions + token)
    if row < 0:
        return
    block = tl.load(block_tables + row * table_stride + position // _BLOCK).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    sources = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * SIZE
    targets = cache + ((block * 2 * KV_HEADS + heads - HEADS) * _BLOCK + position % _BLOCK) * SIZE
    turns = heads < HEADS + KV_HEADS
    if PAIRS > 0:
        pairs = tl.arange(0, BLOCK_P)[None, :]
        angles, is_pair = rotary + position.to(tl.int64) * 2 * PAIRS + pairs, turns & (pairs < PAIRS)
        cosine, sine = tl.load(angles, mask=pairs < PAIRS), tl.load(angles + PAIRS, mask=pairs < PAIRS)
        x = tl.load(sources + pairs, mask=is_pair).to(tl.float32)
        y = tl.load(sources + PAIRS + pairs, mask=is_pair).to(tl.float32)
        x, y = x * cosine - y * sine, y * cosine + x * sine
        tl.store(sources + pairs, x, mask=is_pair & (heads < HEADS))
        tl.store(sources + PAIRS + pairs, y, mask=is_pair & (heads < HEADS))
        tl.store(targets + pairs, x, mask=is_pair & (heads >= HEADS))
        tl.store(targets + PAIRS + pairs, y, mask=is_pair & (heads >= HEADS))
    features = tl.arange(0, BLOCK_D)[None, :]
    as_it_is = (
        (heads >= HEADS) & (heads < HEADS + 2 * KV_HEADS) & (features < SIZE) & (~turns | (features >= 2 * PAIRS))
    )
    tl.store(targets + features, tl.load(sources + features, mask=as_it_is), mask=as_it_is)


@triton.jit(do_not_specialize=["table_stride", "window", "reach"])
def attend(
    out,  # if the context is split, float32 [token, head, split, head size]
    log_sums,  # [token, head, split]; None where the context is not split
    qkv,
    cache,
    positions,
    tiles,
    block_tables,
    bias,
    table_stride,
    window,
    reach,
    scale,
    soft_cap,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    CAUSAL: tl.constexpr,
    BIAS_BY_KEY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Flash attention, with a KV head's query heads as rows of one matrix. Grid: (tile, KV head, context split)."""
    tile, kv_head, split, splits = tiles + tl.program_id(0) * 4, tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_token, count = tl.load(tile).to(tl.int64), tl.load(tile + 1)
    if count == 0:
        return
    table = block_tables + tl.load(tile + 3).to(tl.int64) * table_stride
    queries, features = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    is_query, is_feature = queries < count * (HEADS // KV_HEADS), features < SIZE
    tokens = first_token + queries // (HEADS // KV_HEADS)
    heads = kv_head * (HEADS // KV_HEADS) + queries % (HEADS // KV_HEADS)
    position = tl.load(positions + tokens, mask=is_query, other=0)[:, None]
    sources = qkv + (tokens * QKV_STRIDE + heads * SIZE)[:, None] + features[None, :]
    q = tl.load(sources, mask=is_query[:, None] & is_feature[None, :], other=0.0)

    first_key, end_key = tl.maximum(tl.load(positions + first_token) + 1 - window, 0), tl.load(tile + 2)
    if CAUSAL:
        end_key = tl.load(positions + first_token + count - 1) + 1
    share = tl.cdiv(tl.cdiv(end_key - first_key, splits), BLOCK_N) * BLOCK_N
    first_key += split * share
    end_key = tl.minimum(end_key, first_key + share)

    peak, weight = tl.full((BLOCK_M,), -1e30, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    gathered = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for first in range(first_key, end_key, BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        is_key = keys < end_key
        blocks = tl.load(table + keys // _BLOCK, mask=is_key, other=0).to(tl.int64)
        stored = cache + ((blocks * 2 * KV_HEADS + kv_head) * _BLOCK + keys % _BLOCK) * SIZE
        k = tl.load(stored[None, :] + features[:, None], mask=is_key[None, :] & is_feature[:, None], other=0.0)
        scores = tl.dot(q, k, input_precision="ieee") * scale
        if soft_cap is not None:
            scores = soft_cap * (2 * tl.sigmoid(2 * scores / soft_cap) - 1)
        distance = keys[None, :] - position
        if bias is not None:
            index = distance + position if BIAS_BY_KEY else distance
            scores += tl.load(
                bias + heads[:, None] * (2 * reach + 1) + reach + tl.minimum(tl.maximum(index, -reach), reach)
            )
        is_seen = is_key[None, :] & (distance > -window)
        if CAUSAL:
            is_seen &= distance <= 0
        scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shrink, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        values = stored[:, None] + KV_HEADS * _BLOCK * SIZE + features[None, :]
        v = tl.load(values, mask=is_key[:, None] & is_feature[None, :], other=0.0)
        gathered = tl.dot(weights.to(v.dtype), v, gathered * shrink[:, None], input_precision="ieee")
        peak, weight = new_peak, weight * shrink + tl.sum(weights, 1)

    weight = tl.where(weight == 0, 1.0, weight)  # a split with no keys; its low peak gives it no weight in the merge
    rows = (tokens * HEADS + heads) * splits + split
    tl.store(
        out + rows[:, None] * SIZE + features[None, :],
        gathered / weight[:, None],
        mask=is_query[:, None] & is_feature[None, :],
    )
    if log_sums is not None:
        tl.store(log_sums + rows, peak + tl.log(weight), mask=is_query)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    out, partials, log_sums, rows, splits, SIZE: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr
):
    """Averages the splits' results, weighted by their log-sum-exps. Grid: (token, head)."""
    if tl.load(rows + tl.program_id(0)) < 0:
        return
    row, features = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1), tl.arange(0, BLOCK_D)
    parts, is_part = row * splits + tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_S) < splits
    sums = tl.load(log_sums + parts, mask=is_part, other=float("-inf"))
    weights = tl.exp(sums - tl.max(sums, 0))
    is_value = is_part[:, None] & (features[None, :] < SIZE)
    values = tl.load(partials + parts[:, None] * SIZE + features[None, :], mask=is_value, other=0.0)
    tl.store(
        out + row * SIZE + features, tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0), mask=features < SIZE
    )
