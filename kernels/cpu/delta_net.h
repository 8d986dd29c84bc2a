// The gated delta net. Tokens go through it one at a time, so a result does not depend on how a prompt was chunked.
//
// A state holds each value head's matrix, and then the convolution's earlier inputs as [taps - 1][channels]. A matrix
// lies in strips of columns, each [key_size][width]. Columns do not affect each other, so a strip stays in the
// first-level cache for all of a run's tokens.
#pragma once
#include "product.h"
#include "team.h"

enum { STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES };

typedef struct {
    float *out, *qkv, *states;
    const float *gates, *convolution, *decay_rates, *decay_biases;
    const int32_t (*runs)[4], *saves; // a run is (first token, tokens, first position, state)
    long run_count, channels, gates_width, state_floats, taps, key_heads, value_heads, key_size, value_size;
} delta_net_arguments;

static void normalise_head(float *x, long size) {
    vec squares = splat(0);
    for (long i = 0; i < size; i += LANES) {
        vec v = load_some(x + i, size - i, 0);
        squares = mul_add(v, v, squares);
    }
    const float inverse = 1 / sqrtf(sum_of(squares) + 1e-6f);
    for (long i = 0; i < size; i++) x[i] *= inverse;
}

// Replaces one head's queries, keys or values by their convolution. Heads are counted over all three, in that order.
static void convolve(const delta_net_arguments *a, const int32_t *run, long head) {
    const long values_head = head - 2 * a->key_heads, channels = a->channels, last_tap = a->taps - 1;
    const long size = values_head < 0 ? a->key_size : a->value_size;
    const long channel = values_head < 0 ? head * size : 2 * a->key_heads * a->key_size + values_head * size;
    const long in_state = a->value_heads * a->key_size * a->value_size + channel;
    const float *taps = a->convolution + channel;
    float *earlier = a->states + run[3] * a->state_floats + in_state;
    for (long tap = 0; !run[2] && tap < last_tap; tap++) memset(earlier + tap * channels, 0, size * sizeof(float));
    for (long token = run[0]; token < run[0] + run[1]; token++) {
        float *x = a->qkv + token * channels + channel;
        for (long i = 0, left; (left = size - i) > 0; i += LANES) {
            vec input = load_some(x + i, left, 0), sum = input * load(taps + last_tap * channels + i);
            for (long at = (last_tap - 1) * channels + i; at >= 0; at -= channels) {
                vec older = load_some(earlier + at, left, 0);
                store_some(earlier + at, left, input);
                sum = mul_add(older, load(taps + at), sum), input = older;
            }
            store_some(x + i, left, sum * sigmoid_of(sum));
        }
        if (values_head < 0) normalise_head(x, size);
        for (long tap = 0; a->saves[token] >= 0 && tap < last_tap; tap++)
            memcpy(a->states + a->saves[token] * a->state_floats + in_state + tap * channels, earlier + tap * channels,
                   size * sizeof(float));
    }
}

typedef struct {
    const float *q, *k, *v;
    float *out, decay, strength;
} token_inputs;

// Takes one token through a strip. `vectors` is a constant, and so is `width` for a whole strip. The first pass reads
// the strip, and the second fetches the one after it, which a step that only decodes has not touched yet.
INLINE void update_strip(int vectors, long width, float *strip, long rows, const token_inputs *t) {
    vec sums[STRIP_VECTORS] = {0}, changes[STRIP_VECTORS];
    for (long row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[v] = mul_add(splat(t->k[row]), load_some(strip + row * width + v * LANES, width, 0), sums[v]);
    UNROLLED for (int v = 0; v < vectors; v++) {
        changes[v] = (load_some(t->v + v * LANES, width, 0) - sums[v] * t->decay) * t->strength;
        sums[v] = splat(0);
    }
    const vec decay = splat(t->decay);
    for (long row = 0; row < rows; row++) {
        const vec key = splat(t->k[row]), query = splat(t->q[row]);
        UNROLLED for (int v = 0; v < vectors; v++) {
            float *own = strip + row * width + v * LANES;
            if (v * sizeof(vec) % CACHE_LINE == 0) prefetch((const char *)(own + rows * width));
            vec state = mul_add(key, changes[v], load_some(own, width, 0) * decay);
            store_some(own, width, state);
            sums[v] = mul_add(query, state, sums[v]);
        }
    }
    UNROLLED for (int v = 0; v < vectors; v++) store_some(t->out + v * LANES, width, sums[v] * (1 / sqrtf(rows)));
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

static void recur(const delta_net_arguments *a, const int32_t *run, long head) {
    const long rows = a->key_size, keys = a->key_heads * rows, key_head = head / (a->value_heads / a->key_heads);
    float decays[run[1]], strengths[run[1]];
    for (long i = 0; i < run[1]; i++) {
        const float *b = a->gates + (run[0] + i + 1) * a->gates_width - 2 * a->value_heads + head;
        decays[i] = exp_of(splat(-a->decay_rates[head] * softplus(b[a->value_heads] + a->decay_biases[head])))[0];
        strengths[i] = sigmoid_of(splat(*b))[0];
    }
    for (long column = 0, width; column < a->value_size; column += width) {
        width = a->value_size - column >= STRIP ? STRIP : min(LANES, a->value_size - column);
        const long value = head * a->value_size + column, bytes = rows * width * sizeof(float);
        float *strip = a->states + run[3] * a->state_floats + value * rows;
        if (!run[2]) memset(strip, 0, bytes);
        for (long i = 0, token = run[0]; i < run[1]; i++, token++) {
            const float *qkv = a->qkv + token * a->channels, *q = qkv + key_head * rows;
            float *out = a->out + token * a->value_heads * a->value_size + value;
            const token_inputs t = {q, q + keys, qkv + 2 * keys + value, out, decays[i], strengths[i]};
            if (width == STRIP) update_strip(STRIP_VECTORS, STRIP, strip, rows, &t);
            else update_strip(1, width, strip, rows, &t);
            if (a->saves[token] >= 0)
                memcpy(a->states + a->saves[token] * a->state_floats + value * rows, strip, bytes);
        }
    }
}

void delta_net(const delta_net_arguments *a, member *me) {
    const long heads = 2 * a->key_heads + a->value_heads;
    EACH_TASK(task, me, a->run_count * heads)
        if (a->runs[task / heads][1]) convolve(a, a->runs[task / heads], task % heads);
    barrier(me);
    EACH_TASK(task, me, a->run_count * a->value_heads)
        if (a->runs[task / a->value_heads][1]) recur(a, a->runs[task / a->value_heads], task % a->value_heads);
}
