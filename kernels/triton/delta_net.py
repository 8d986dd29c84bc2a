"""The gated delta net: one launch prepares every token's inputs, and a second takes them through the states in order.

A state holds each value head's [key size, value size] matrix, and then the convolution's earlier inputs as
[taps - 1, channels]. A run is (first token, tokens, first position, state).
"""

import triton
import triton.language as tl


@triton.jit
def _inputs(source, indices, is_wanted, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """Loads a run's inputs at these indices. Those before its first token come from the state."""
    qkv, earlier, position = source
    own = tl.load(qkv + indices.to(tl.int64) * CHANNELS, mask=is_wanted & (indices >= 0), other=0.0)
    is_earlier = is_wanted & (indices < 0) & (indices >= -position)
    return own.to(tl.float32) + tl.load(earlier + (TAPS - 1 + indices) * CHANNELS, mask=is_earlier, other=0.0)


@triton.jit
def _convolve_tokens(job, source, start, CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK_T: tl.constexpr):
    """Convolves one head at BLOCK_T tokens of a run, and writes the inputs of any saved states among them."""
    out, taps, histories, state_floats, saves, count, is_feature, is_normalised = job
    indices = start + tl.arange(0, BLOCK_T)[:, None]
    is_wanted, saved = (indices < count) & is_feature, tl.load(saves + indices, mask=indices < count, other=-1)
    sums = tl.zeros(is_wanted.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        x = _inputs(source, indices - (TAPS - 1 - tap), is_wanted, CHANNELS, TAPS)
        sums += x * tl.load(taps + tap * CHANNELS, mask=is_feature, other=0.0)
        if tap > 0:
            targets = histories + saved.to(tl.int64) * state_floats + (tap - 1) * CHANNELS
            tl.store(targets, x, mask=is_feature & (saved >= 0))
    sums *= tl.sigmoid(sums)
    sums *= tl.where(is_normalised, tl.rsqrt(tl.sum(sums * sums, 1) + 1e-6), 1.0)[:, None]
    tl.store(out + indices.to(tl.int64) * CHANNELS, sums, mask=is_wanted)


@triton.jit
def convolve(
    convolved,  # float32, like qkv
    factors,  # float32 [token, value head, 2]: the decay, and sigmoid(b)
    states,
    qkv,
    gates,
    runs,
    saves,
    convolution,
    decay_rates,
    decay_biases,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATE_FLOATS: tl.constexpr,
    GATES: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid: (head, counted over the queries, the keys and the values; run)."""
    head, run = tl.program_id(0), runs + 4 * tl.program_id(1)
    first, count = tl.load(run).to(tl.int64), tl.load(run + 1)
    if count == 0:
        return
    value_head, features = head - 2 * KEY_HEADS, tl.arange(0, BLOCK_D)[None, :]
    is_feature = features < tl.where(value_head < 0, KEY_SIZE, VALUE_SIZE)
    channels = tl.minimum(head, 2 * KEY_HEADS) * KEY_SIZE + tl.maximum(value_head, 0) * VALUE_SIZE + features
    histories = states + VALUE_HEADS * KEY_SIZE * VALUE_SIZE + channels
    earlier = histories + tl.load(run + 3).to(tl.int64) * STATE_FLOATS
    source = (qkv + first * CHANNELS + channels, earlier, tl.load(run + 2))
    out = convolved + first * CHANNELS + channels
    job = (out, convolution + channels, histories, STATE_FLOATS, saves + first, count, is_feature, value_head < 0)
    if count == 1:
        _convolve_tokens(job, source, 0, CHANNELS, TAPS, 1)
    else:
        for start in range(0, count, BLOCK_T):
            _convolve_tokens(job, source, start, CHANNELS, TAPS, BLOCK_T)

    rows = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
    is_kept = (rows < TAPS - 1) & is_feature
    kept = _inputs(source, count - (TAPS - 1) + rows, is_kept, CHANNELS, TAPS)
    tl.debug_barrier()  # other threads read the inputs that are replaced here
    tl.store(earlier + rows * CHANNELS, kept, mask=is_kept)

    if value_head >= 0:
        rate, bias = tl.load(decay_rates + value_head), tl.load(decay_biases + value_head)
        for start in range(0, count, 128):
            indices = start + tl.arange(0, 128)
            sources = gates + (first + indices + 1) * GATES - 2 * VALUE_HEADS + value_head
            b = tl.load(sources, mask=indices < count, other=0.0).to(tl.float32)
            a = tl.load(sources + VALUE_HEADS, mask=indices < count, other=0.0).to(tl.float32) + bias
            targets = factors + ((first + indices) * VALUE_HEADS + value_head) * 2
            tl.store(targets, tl.exp(-rate * _softplus(a)), mask=indices < count)
            tl.store(targets + 1, tl.sigmoid(b), mask=indices < count)


@triton.jit
def _softplus(x):
    """Returns log(1 + exp(x)). Adding 1 would round away a small exp(x), so those take the logarithm's series."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def recur(
    out,
    states,
    convolved,
    factors,
    runs,
    saves,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATE_FLOATS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Grid: (value head * strip of its columns, run).

    A matrix's columns do not affect each other. So a strip stays in registers for all of a run's tokens, and narrow
    strips give even one prompt enough programs to fill the GPU.
    """
    run = runs + 4 * tl.program_id(1)
    first, count = tl.load(run), tl.load(run + 1)
    if count == 0:
        return
    strips: tl.constexpr = (VALUE_SIZE + BLOCK_V - 1) // BLOCK_V
    head, rows = tl.program_id(0) // strips, tl.arange(0, BLOCK_K)
    columns = tl.program_id(0) % strips * BLOCK_V + tl.arange(0, BLOCK_V)
    is_row, is_column = rows < KEY_SIZE, columns < VALUE_SIZE
    is_cell = is_row[:, None] & is_column[None, :]
    cells = (head * KEY_SIZE + rows[:, None]) * VALUE_SIZE + columns[None, :]
    own = states + tl.load(run + 3).to(tl.int64) * STATE_FLOATS
    matrix = tl.load(own + cells, mask=is_cell, other=0.0)
    matrix = tl.where(tl.load(run + 2) > 0, matrix, 0.0)
    queries, values = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + rows, head * VALUE_SIZE + columns
    for index in tl.range(0, count, num_stages=STAGES):
        token = (first + index).to(tl.int64)
        inputs, gating = convolved + token * CHANNELS, factors + (token * VALUE_HEADS + head) * 2
        q = tl.load(inputs + queries, mask=is_row, other=0.0)[:, None]
        k = tl.load(inputs + KEY_HEADS * KEY_SIZE + queries, mask=is_row, other=0.0)[:, None]
        v = tl.load(inputs + 2 * KEY_HEADS * KEY_SIZE + values, mask=is_column, other=0.0)
        decay, strength, saved = tl.load(gating), tl.load(gating + 1), tl.load(saves + token)
        matrix *= decay
        matrix += k * (strength * (v - tl.sum(k * matrix, 0)))[None, :]
        tl.store(out + token * VALUE_HEADS * VALUE_SIZE + values, tl.sum(q * matrix, 0) * KEY_SIZE**-0.5, is_column)
        if saved >= 0:
            tl.store(states + saved.to(tl.int64) * STATE_FLOATS + cells, matrix, mask=is_cell)
    tl.store(own + cells, matrix, mask=is_cell)
