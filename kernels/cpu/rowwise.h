// Norms and activations.
#pragma once
#include "team.h"

typedef struct {
    float *out;
    const float *x, *y; // y may be null
    long count, width;
    double scale;
} add_arguments;

void add(const add_arguments *a, member *me) {
    const float scale = a->scale;
    EACH_TASK(row, me, a->count)
        for (long i = row * a->width, left = a->width; left > 0; i += LANES, left -= LANES) {
            vec x = load_some(a->x + i, left, 0) * scale;
            store_some(a->out + i, left, a->y ? x + load_some(a->y + i, left, 0) : x);
        }
}

typedef struct {
    const float *gain, *bias;
    long width, centred;
    double epsilon;
    const int32_t *slots;            // null in a batch with no adapters
    const float *const (*extras)[2]; // by slot: an adapter's own bias and gain
} norm_settings;

static void normalise(const norm_settings *n, long token, float *out, const float *x) {
    const long width = n->width, slot = n->slots ? n->slots[token] : -1;
    const float *bias = slot >= 0 && n->extras[slot][0] ? n->extras[slot][0] : n->bias;
    const float *gain = slot >= 0 && n->extras[slot][1] ? n->extras[slot][1] : n->gain;
    float mean = 0;
    if (n->centred) {
        vec sums = splat(0);
        for (long i = 0; i < width; i += LANES) sums += load_some(x + i, width - i, 0);
        mean = sum_of(sums) / width;
    }
    vec squares = splat(0);
    for (long i = 0; i < width; i += LANES) {
        vec deviation = load_some(x + i, width - i, mean) - mean;
        squares = mul_add(deviation, deviation, squares);
    }
    float inverse = 1 / sqrtf(sum_of(squares) / width + (float)n->epsilon);
    for (long i = 0; i < width; i += LANES) {
        vec y = (load_some(x + i, width - i, 0) - mean) * inverse * load(gain + i);
        store_some(out + i, width - i, bias ? y + load(bias + i) : y);
    }
}

typedef struct {
    norm_settings norm;
    float *out, *residual;
    const float *update;
    long count;
} norm_arguments;

void norm(const norm_arguments *a, member *me) {
    const long width = a->norm.width;
    EACH_TASK(row, me, a->count) {
        float *x = a->residual + row * width;
        if (a->update)
            for (long i = 0; i < width; i++) x[i] += a->update[row * width + i];
        normalise(&a->norm, row, a->out + row * width, x);
    }
}

typedef struct {
    norm_settings norm;
    float *x;
    long count, stride, column, vectors;
} norm_in_place_arguments;

void norm_in_place(const norm_in_place_arguments *a, member *me) {
    EACH_TASK(row, me, a->count)
        for (long i = 0; i < a->vectors; i++) {
            float *x = a->x + row * a->stride + a->column + i * a->norm.width;
            normalise(&a->norm, row, x, x);
        }
}

typedef struct {
    float *x;
    long count, width;
    double cap;
} soft_cap_arguments;

void soft_cap(const soft_cap_arguments *a, member *me) {
    EACH_TASK(row, me, a->count)
        for (long i = 0, left; (left = a->width - i) > 0; i += LANES) {
            float *x = a->x + row * a->width + i;
            store_some(x, left, capped(load_some(x, left, 0), a->cap));
        }
}

enum { SILU, GELU, GELU_TANH, RELU, RELU_SQUARED, SIGMOID, CLAMPED_SWIGLU }; // in the order of spec.ACTIVATIONS

INLINE vec activation_of(long kind, vec x) {
    switch (kind) {
    case SILU: return x * sigmoid_of(x);
    case GELU_TANH: return x * sigmoid_of(1.59576912f * (x + 0.044715f * x * x * x)); // 2 sqrt(2 / pi)
    case SIGMOID: return sigmoid_of(x);
    case RELU: return choose(x < 0.0f, splat(0), x);
    case RELU_SQUARED: return choose(x < 0.0f, splat(0), x * x);
    }
    // The normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun: within 1.5e-7.
    vec z = larger(x, -x) * 0.707106781f, t = 1.0f / (1.0f + 0.3275911f * z), series = splat(1.061405429f);
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    UNROLLED for (int i = 0; i < 5; i++) series = mul_add(series, t, splat(terms[i]));
    vec tail = 0.5f * series * exp_of(-z * z);
    return x * choose(x < 0.0f, tail, 1.0f - tail);
}

INLINE vec gated_activation_of(long kind, vec x, vec up) {
    if (kind != CLAMPED_SWIGLU) return activation_of(kind, x) * up;
    x = choose(x > 7.0f, splat(7), x);
    up = choose(up > 7.0f, splat(7), choose(up < -7.0f, splat(-7), up));
    return x * sigmoid_of(1.702f * x) * (up + 1.0f);
}

typedef struct {
    float *out;
    const float *x;
    long count, width, gated, kind;
} activate_arguments;

void activate(const activate_arguments *a, member *me) {
    const long width = a->width, gated = a->gated, kind = a->kind;
    EACH_TASK(row, me, a->count) {
        const float *x = a->x + row * width * (1 + gated);
        float *out = a->out + row * width;
        for (long i = 0, left; (left = width - i) > 0; i += LANES) {
            vec y = load_some(x + i, left, 0);
            y = gated ? gated_activation_of(kind, y, load_some(x + width + i, left, 0)) : activation_of(kind, y);
            store_some(out + i, left, y);
        }
    }
}

typedef struct {
    float *x;
    const float *gates;
    long count, width, gates_width, kind;
} gate_arguments;

void gate(const gate_arguments *a, member *me) {
    EACH_TASK(row, me, a->count) {
        const float *gates = a->gates + row * a->gates_width;
        float *x = a->x + row * a->width;
        const vec whole_row = activation_of(a->kind, splat(gates[0]));
        for (long i = 0, left; (left = a->width - i) > 0; i += LANES) {
            vec factor = a->gates_width == 1 ? whole_row : activation_of(a->kind, load_some(gates + i, left, 0));
            store_some(x + i, left, load_some(x + i, left, 0) * factor);
        }
    }
}
