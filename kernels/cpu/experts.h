// Mixtures of experts: tokens are sorted by expert, and each expert's rows then go through the ordinary GEMM.
#pragma once
#include "linear.h"

typedef struct {
    float *out;
    const float *x;
    int32_t *places;
    float *weights;
    long count, choices, width;
} chosen_rows;

typedef struct {
    chosen_rows rows;
    const float *scores;
    int32_t *bounds;
    long experts;
    int32_t *chosen, *before; // scratch: [token][choice], and the sorted row of each place in the order
    const int32_t *order, (*chunks)[4];
    int32_t (*expert_chunks)[4];
    long chunk_count;
} dispatch_arguments;

static void choose_experts(const float *scores, long experts, long choices, int32_t *chosen, float *weights) {
    bool taken[experts];
    memset(taken, 0, sizeof taken);
    float sum = 0;
    for (long choice = 0; choice < choices; choice++) {
        long best = -1;
        for (long expert = 0; expert < experts; expert++)
            if (!taken[expert] && (best < 0 || scores[expert] > scores[best])) best = expert;
        taken[best] = true, chosen[choice] = best;
        sum += weights[choice] = expf(scores[best] - scores[chosen[0]]);
    }
    for (long choice = 0; choice < choices; choice++) weights[choice] /= sum;
}

// The tokens come grouped by adapter, and the sort is stable, so each chunk stays contiguous within an expert.
static void sort_by_expert(const dispatch_arguments *a) {
    const chosen_rows *r = &a->rows;
    int32_t row = a->bounds[0] = 0;
    for (long expert = 0; expert < a->experts; expert++) {
        for (long place = 0; place < r->count; place++) {
            long first = (a->order ? a->order[place] : place) * r->choices;
            a->before[place] = row;
            for (long i = first; i < first + r->choices; i++)
                if (a->chosen[i] == expert) r->places[i] = row++;
        }
        a->bounds[expert + 1] = a->before[r->count] = row;
        for (long i = 0; i < a->chunk_count; i++) {
            int32_t start = a->before[a->chunks[i][0]], end = a->before[a->chunks[i][0] + a->chunks[i][1]];
            int32_t chunk[4] = {start, end - start, a->chunks[i][2], expert};
            memcpy(a->expert_chunks[expert * a->chunk_count + i], chunk, sizeof chunk);
        }
    }
}

void dispatch(const dispatch_arguments *a, member *me) {
    const chosen_rows *r = &a->rows;
    if (me->id == 0) {
        for (long t = 0; t < r->count; t++)
            choose_experts(a->scores + t * a->experts, a->experts, r->choices, a->chosen + t * r->choices,
                           r->weights + t * r->choices);
        sort_by_expert(a);
    }
    barrier(me);
    EACH_TASK(i, me, r->count * r->choices)
        memcpy(r->out + r->places[i] * r->width, r->x + i / r->choices * r->width, r->width * sizeof(float));
}

typedef struct {
    const int32_t *bounds;
    long experts;
    linear_arguments first;
} expert_linear_arguments;

void expert_linear(const expert_linear_arguments *a, member *me) {
    linear_arguments one = a->first;
    one.lora.chunk_count /= a->experts;
    for (long expert = 0; expert < a->experts; expert++) {
        if (a->bounds[expert] < a->bounds[expert + 1]) {
            linear_rows(&one, me, a->bounds[expert], a->bounds[expert + 1]);
            barrier(me);
        }
        one.w.data += round_up(one.w.rows, PANEL) * one.w.depth * size_of(one.w.type);
        one.lora.chunks += one.lora.chunk_count;
    }
}

void combine(const chosen_rows *a, member *me) {
    EACH_TASK(token, me, a->count) {
        float *out = a->out + token * a->width;
        memset(out, 0, a->width * sizeof(float));
        for (long i = token * a->choices; i < (token + 1) * a->choices; i++) {
            const float *x = a->x + a->places[i] * a->width, weight = a->weights[i];
            for (long k = 0; k < a->width; k++) out[k] += weight * x[k];
        }
    }
}
