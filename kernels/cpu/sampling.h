// Reductions over rows of logits. One member does a whole row, so its bits do not depend on the batch.
#pragma once
#include "team.h"

#define EACH_LOGIT(v, i, logits, width) \
    for (long i = 0; i < (width); i += LANES) \
        for (vec v = load_some((logits) + i, (width) - i, -INFINITY), *once = &v; once; once = 0)

typedef struct {
    float *out;
    const float *logits;
    long count, width;
} logit_rows;

static float peak_of(const float *logits, long width) {
    vec peaks = splat(-INFINITY);
    EACH_LOGIT(v, i, logits, width) peaks = larger(peaks, v);
    return max_of(peaks);
}

void log_sum_exp(const logit_rows *a, member *me) {
    EACH_TASK(row, me, a->count) {
        const float *logits = a->logits + row * a->width;
        float peak = peak_of(logits, a->width);
        vec sums = splat(0);
        EACH_LOGIT(v, i, logits, a->width) sums += exp_of(v - peak);
        a->out[row] = peak + logf(sum_of(sums));
    }
}

typedef struct {
    float *logits;
    const int32_t *counts, (*rows)[2];
    const struct { float repetition, presence, frequency, zero; } *penalties;
    long count, width, counts_stride;
} penalise_arguments;

void penalise(const penalise_arguments *a, member *me) {
    EACH_TASK(row, me, a->count) {
        float *logits = a->logits + a->rows[row][0] * a->width;
        const int32_t *counts = a->counts + a->rows[row][1] * a->counts_stride;
        const __typeof__(*a->penalties) own = a->penalties[row];
        for (long i = 0; i < a->width; i++) {
            if (!counts[i]) continue;
            float score = logits[i] - own.zero;
            logits[i] = own.zero + (score < 0 ? score * own.repetition : score / own.repetition);
            if (counts[i] > 1) logits[i] -= own.presence + own.frequency * (counts[i] >> 1);
        }
    }
}

// Returns the total weight of the logits that are at least `bar`. With null weights, returns their number.
static float weight_from(float bar, const float *logits, const float *weights, long width) {
    vec sums = splat(0);
    EACH_LOGIT(v, i, logits, width)
        sums += choose(v >= bar, weights ? load_some(weights + i, width - i, 0) : splat(1), splat(0));
    return sum_of(sums);
}

// Returns the highest threshold that keeps `needed` weight. A binary search over the floats' bits replaces a sort.
static float highest_bar(float needed, const float *logits, const float *weights, long width) {
    float best = -INFINITY, bar;
    for (uint32_t found = 0, bit = 1u << 31; bit; bit >>= 1) {
        uint32_t tried = found | bit, bits = tried >> 31 ? tried ^ 1u << 31 : ~tried;
        memcpy(&bar, &bits, sizeof bar);
        if (weight_from(bar, logits, weights, width) >= needed) found = tried, best = bar;
    }
    return best;
}

typedef struct {
    logit_rows rows;
    const struct { float temperature, top_k, top_p, min_p; } *filters;
    float *weights; // scratch, shaped like the logits
} cutoff_arguments;

void cutoff(const cutoff_arguments *a, member *me) {
    const long width = a->rows.width;
    EACH_TASK(row, me, a->rows.count) {
        const float *logits = a->rows.logits + row * width;
        float *weights = a->weights + row * width, peak = peak_of(logits, width), bar = -INFINITY;
        float temperature = a->filters[row].temperature, top_k = a->filters[row].top_k;
        if (top_k > 0 && top_k < width) bar = highest_bar(top_k, logits, 0, width);
        if (a->filters[row].top_p < 1) {
            EACH_LOGIT(v, i, logits, width) store_some(weights + i, width - i, exp_of((v - peak) / temperature));
            float needed = a->filters[row].top_p * weight_from(bar, logits, weights, width);
            bar = fmaxf(bar, highest_bar(fmaxf(needed, 1e-30f), logits, weights, width));
        }
        a->rows.out[row] = fmaxf(bar, peak + temperature * logf(a->filters[row].min_p));
    }
}

INLINE uvec scramble(uvec h) { // MurmurHash3's finaliser
    h = (h ^ h >> 16) * 0x85ebca6bu;
    h = (h ^ h >> 13) * 0xc2b2ae35u;
    return h ^ h >> 16;
}

typedef struct {
    logit_rows rows; // out is [row][score, token]
    const float *temperatures, *cutoffs;
    const uint32_t (*keys)[2];
    long first_token;
} pick_arguments;

void pick(const pick_arguments *a, member *me) {
    EACH_TASK(row, me, a->rows.count) {
        const float temperature = a->temperatures[row], bar = a->cutoffs[row];
        vec best = splat(-INFINITY);
        ivec winners = count_from(a->first_token);
        EACH_LOGIT(score, i, a->rows.logits + row * a->rows.width, a->rows.width) {
            ivec tokens = count_from(a->first_token + i), allowed = score >= bar;
            if (temperature > 0) {
                uvec hash = scramble(scramble((uvec)tokens ^ a->keys[row][0]) + a->keys[row][1]);
                vec uniform = (__builtin_convertvector((ivec)(hash >> 9), vec) + 0.5f) * 0x1p-23f;
                score -= temperature * log_of(-log_of(uniform));
            }
            ivec better = allowed & (score > best);
            best = choose(better, score, best), winners = (better & tokens) | (~better & winners);
        }
        int lane = 0;
        for (int i = 1; i < LANES; i++)
            if (best[i] > best[lane] || (best[i] == best[lane] && winners[i] < winners[lane])) lane = i;
        a->rows.out[2 * row] = best[lane], a->rows.out[2 * row + 1] = winners[lane];
    }
}
