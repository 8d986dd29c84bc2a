"""Paged attention. A cache is [block, keys or values, KV head, position in the block, head size]."""

import triton
import triton.language as tl
from manylora.kernels.triton.fp8 import from_fp8, to_fp8
from manylora.kernels.triton.splitting import TASK_WORDS
from manylora.protocol.commands import BLOCK_TOKENS

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_TASK_WORDS = tl.constexpr(TASK_WORDS)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _for_cache(values, is_key, key_scale, value_scale):
    if key_scale is not None:
        values = to_fp8(values.to(tl.float32) / tl.where(is_key, key_scale, value_scale))
    return values


@triton.jit
def _from_cache(pointers, mask, DTYPE: tl.constexpr):
    """Loads keys or values. Those of an FP8 cache still lack their scale."""
    values = tl.load(pointers, mask=mask, other=0.0)
    if values.dtype == tl.uint8:
        values = from_fp8(values, DTYPE)
    elif values.dtype != DTYPE and DTYPE.is_bf16():  # directly, it would take an instruction of a quarter the speed
        values = values.to(tl.float16).to(tl.float32)
    return values.to(DTYPE)


@triton.jit(do_not_specialize=["table_stride"])
def store_kv(
    qkv,
    cache,
    positions,
    rows,
    block_tables,
    rotary,
    query_scales,
    table_stride,
    key_scale,  # None unless the cache is FP8
    value_scale,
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
    query_scale = 1.0 if query_scales is None else tl.load(query_scales + position)
    if PAIRS > 0:
        pairs = tl.arange(0, BLOCK_P)[None, :]
        angles, is_pair = rotary + position.to(tl.int64) * 2 * PAIRS + pairs, turns & (pairs < PAIRS)
        cosine, sine = tl.load(angles, mask=pairs < PAIRS), tl.load(angles + PAIRS, mask=pairs < PAIRS)
        x = tl.load(sources + pairs, mask=is_pair).to(tl.float32)
        y = tl.load(sources + PAIRS + pairs, mask=is_pair).to(tl.float32)
        x, y = x * cosine - y * sine, y * cosine + x * sine
        tl.store(sources + pairs, x * query_scale, mask=is_pair & (heads < HEADS))
        tl.store(sources + PAIRS + pairs, y * query_scale, mask=is_pair & (heads < HEADS))
        tl.store(targets + pairs, _for_cache(x, turns, key_scale, value_scale), mask=is_pair & (heads >= HEADS))
        tl.store(targets + PAIRS + pairs, _for_cache(y, turns, key_scale, value_scale), mask=is_pair & (heads >= HEADS))
    features = tl.arange(0, BLOCK_D)[None, :]
    if query_scales is not None and 2 * PAIRS < SIZE:
        is_unturned = (heads < HEADS) & (features >= 2 * PAIRS) & (features < SIZE)
        unturned = tl.load(sources + features, mask=is_unturned).to(tl.float32)
        tl.store(sources + features, unturned * query_scale, mask=is_unturned)
    as_it_is = (
        (heads >= HEADS) & (heads < HEADS + 2 * KV_HEADS) & (features < SIZE) & (~turns | (features >= 2 * PAIRS))
    )
    targets += features
    values = tl.load(sources + features, mask=as_it_is)
    tl.store(targets, _for_cache(values, turns, key_scale, value_scale), mask=as_it_is)


@triton.jit
def _add_keys(state, queries, context, scoring, first, MASKED: tl.constexpr, BLOCK_N: tl.constexpr):
    """Adds BLOCK_N keys to a running softmax in base 2. Without MASKED, every query must see every one of them."""
    gathered, peak, weight = state
    q, position, heads, is_feature = queries
    cache, table, block_stride, size, first_key, end_key = context
    scale, soft_cap, window, last_seen, bias, reach, bias_origin = scoring
    keys = tl.multiple_of(first, BLOCK_N) + tl.arange(0, BLOCK_N)
    is_key = (keys >= first_key) & (keys < end_key) if MASKED else tl.full((BLOCK_N,), True, tl.int1)
    blocks = tl.load(table + keys // _BLOCK, mask=is_key, other=0).to(tl.int64)
    stored = cache + (blocks * block_stride + keys % _BLOCK * size)[:, None] + tl.arange(0, q.shape[1])[None, :]
    k = _from_cache(stored, is_key[:, None] & is_feature, q.dtype)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if soft_cap is not None:
        scores, scale = 2 * tl.sigmoid(2 * scale / soft_cap * scores) - 1, soft_cap
    if bias is not None:
        index = tl.minimum(tl.maximum(keys[None, :] - bias_origin, -reach), reach)
        scores, scale = scores * scale + tl.load(bias + heads * (2 * reach + 1) + reach + index), 1.0
    if MASKED:
        scores = tl.where((keys[None, :] > position - window) & (keys[None, :] <= last_seen), scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * _LOG2_E))
    shrink, weights = tl.exp2(peak - new_peak), tl.exp2(scores * (scale * _LOG2_E) - new_peak[:, None])
    v = _from_cache(stored + block_stride // 2, is_key[:, None] & is_feature, q.dtype)
    gathered = tl.dot(weights.to(v.dtype), v, gathered * shrink[:, None], input_precision="ieee")
    return gathered, new_peak, weight * shrink + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["table_stride", "window", "reach"])
def attend(
    out,
    partials,  # float32 [partial, KV head, BLOCK_M, head size], for the tiles whose context is split
    log_sums,  # float32 [partial, KV head, BLOCK_M], in base 2
    qkv,
    cache,
    positions,
    tasks,  # from splitting.task_list
    block_tables,
    bias,
    sinks,
    table_stride,
    window,
    reach,
    scale,  # includes an FP8 cache's scale of the keys
    soft_cap,
    value_scale,  # None unless the cache is FP8
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    CAUSAL: tl.constexpr,
    BIAS_BY_KEY: tl.constexpr,
    FOR_PROMPTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Flash attention, with a KV head's query heads as rows of one matrix. Grid: (KV head, share of the tasks)."""
    kv_head, rows, features = tl.program_id(0), tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    group: tl.constexpr = HEADS // KV_HEADS
    for index in range(tl.program_id(1), tl.load(tasks), tl.num_programs(1)):
        task = tasks + (1 + index) * _TASK_WORDS
        first_token, count, split, splits = tl.load(task), tl.load(task + 1), tl.load(task + 4), tl.load(task + 5)
        is_query, tokens, heads = rows < count * group, first_token + rows // group, kv_head * group + rows % group
        position = tl.load(positions + tokens, mask=is_query, other=0)
        sources = qkv + tokens.to(tl.int64) * QKV_STRIDE + heads * SIZE + features
        q = tl.load(sources, mask=is_query & (features < SIZE), other=0.0)

        first_position, last_position = tl.load(positions + first_token), tl.load(positions + first_token + count - 1)
        end_key = last_position + 1 if CAUSAL else tl.load(task + 2)
        first_key = tl.maximum(first_position + 1 - window, 0)  # earlier blocks may hold anything, so are not read
        skipped = first_key // BLOCK_N
        steps = tl.cdiv(end_key, BLOCK_N) - skipped
        first_step, end_step = skipped + steps * split // splits, skipped + steps * (split + 1) // splits

        queries = (q, position, heads, features < SIZE)
        table = block_tables + tl.load(task + 3).to(tl.int64) * table_stride
        context = (cache + kv_head * _BLOCK * SIZE, table, 2 * KV_HEADS * _BLOCK * SIZE, SIZE, first_key, end_key)
        last_seen, bias_origin = position if CAUSAL else end_key - 1, 0 if BIAS_BY_KEY else position
        gathered = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        peak, weight = tl.full((BLOCK_M,), -1e30, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
        plain_start, plain_end = end_step, end_step  # the steps whose keys all the queries see
        if FOR_PROMPTS:  # decoding waits for memory, and gains nothing from a second loop
            plain_start = tl.minimum(tl.maximum(tl.cdiv(last_position + 1 - window, BLOCK_N), first_step), end_step)
            plain_end = (first_position + 1 if CAUSAL else end_key) // BLOCK_N
            plain_end = tl.minimum(tl.maximum(plain_end, plain_start), end_step)
            for step in range(plain_start, plain_end):
                scoring = (scale, soft_cap, window, last_seen, bias, reach, bias_origin)
                gathered, peak, weight = _add_keys(
                    (gathered, peak, weight), queries, context, scoring, step * BLOCK_N, False, BLOCK_N
                )
        for edge in range(first_step, end_step - (plain_end - plain_start)):
            first = tl.where(edge < plain_start, edge, edge + plain_end - plain_start) * BLOCK_N
            scoring = (scale, soft_cap, window, last_seen, bias, reach, bias_origin)
            gathered, peak, weight = _add_keys(
                (gathered, peak, weight), queries, context, scoring, first, True, BLOCK_N
            )

        if sinks is not None:  # the first split has the sink, so that it counts once
            sink = tl.load(sinks + kv_head * group + tl.arange(0, BLOCK_M) % group) * _LOG2_E
            sink = tl.where(split == 0, sink, float("-inf"))
            new_peak = tl.maximum(peak, sink)
            shrink = tl.exp2(peak - new_peak)
            gathered, peak, weight = gathered * shrink[:, None], new_peak, weight * shrink + tl.exp2(sink - new_peak)
        # A split may have no keys. Its low peak then gives it no weight in the merge.
        weight = tl.where(weight == 0, 1.0, weight)
        gathered, is_result = gathered / weight[:, None], is_query & (features < SIZE)
        if value_scale is not None:
            gathered *= value_scale
        if splits == 1:
            tl.store(out + (tokens.to(tl.int64) * HEADS + heads) * SIZE + features, gathered, mask=is_result)
        else:
            places = ((tl.load(task + 6) + split).to(tl.int64) * KV_HEADS + kv_head) * BLOCK_M + rows
            tl.store(partials + places * SIZE + features, gathered, mask=is_result)
            tl.store(log_sums + places, (peak + tl.log2(weight))[:, None], mask=is_query)


@triton.jit
def merge_splits(
    out,
    partials,
    log_sums,
    tasks,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Averages each split tile's partial results, weighted by their sums. Grid: (KV head, share of the queries)."""
    kv_head, features, group = tl.program_id(0), tl.arange(0, BLOCK_D)[None, :], HEADS // KV_HEADS
    tiles = tl.load(tasks + 1)
    for index in range(tl.program_id(1), tiles * (BLOCK_M // BLOCK_Q), tl.num_programs(1)):
        task, first_row = tasks + (1 + index % tiles) * _TASK_WORDS, index // tiles * BLOCK_Q
        rows, num_rows, splits = first_row + tl.arange(0, BLOCK_Q), tl.load(task + 1) * group, tl.load(task + 5)
        if first_row < num_rows:
            gathered = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
            peak, weight = tl.full((BLOCK_Q,), -1e30, tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
            for first in range(0, splits, BLOCK_S):
                parts = first + tl.arange(0, BLOCK_S)[None, :]
                places = ((tl.load(task + 6) + parts).to(tl.int64) * KV_HEADS + kv_head) * BLOCK_M + rows[:, None]
                is_part = (rows < num_rows)[:, None] & (parts < splits)
                sums = tl.load(log_sums + places, mask=is_part, other=float("-inf"))
                is_value = is_part[:, :, None] & (features < SIZE)[None, :, :]
                values = tl.load(partials + places[:, :, None] * SIZE + features[None, :, :], mask=is_value, other=0.0)
                new_peak = tl.maximum(peak, tl.max(sums, 1))
                shrink, weights = tl.exp2(peak - new_peak), tl.exp2(sums - new_peak[:, None])
                gathered = gathered * shrink[:, None] + tl.sum(values * weights[:, :, None], 1)
                peak, weight = new_peak, weight * shrink + tl.sum(weights, 1)
            targets = ((tl.load(task) + rows // group).to(tl.int64) * HEADS + kv_head * group + rows % group) * SIZE
            is_result = (rows < num_rows)[:, None] & (features < SIZE)
            tl.store(out + targets[:, None] + features, gathered / weight[:, None], mask=is_result)
