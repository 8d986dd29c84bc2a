// Mixtures of experts: tokens are sorted by expert for the GEMM of linear.h, and their results are summed again.
#pragma once
#include "team.h"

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
    long experts, first_held, held, renormalises;
    int32_t *bounds;
    int32_t *chunk_at, *chunk_of_row; // scratch: the chunk of each place in the order and of each sorted row, or -1
    const int32_t *order, (*chunks)[4], *chunk_count; // null in a batch with no adapters, like the next two
    int32_t (*expert_chunks)[4], *expert_chunk_count;
} dispatch_arguments;

// Writes a token's weights. Until the sort, its places hold the experts, counted from the first held one.
static void choose_experts(const dispatch_arguments *a, long token) {
    const long choices = a->rows.choices;
    const float *scores = a->scores + token * a->experts;
    int32_t *chosen = a->rows.places + token * choices;
    float *weights = a->rows.weights + token * choices, sum = 0;
    for (long expert = 0; expert < a->experts; expert++) {
        long i = min(expert, choices);
        for (; i && scores[expert] > scores[chosen[i - 1]]; i--)
            if (i < choices) chosen[i] = chosen[i - 1];
        if (i < choices) chosen[i] = expert;
    }
    const float best = scores[chosen[0]];
    for (long i = 0; i < choices; i++) sum += weights[i] = expf(scores[chosen[i]] - best);
    if (!a->renormalises) {
        vec sums = splat(0);
        for (long i = 0; i < a->experts; i += LANES)
            sums += exp_of(load_some(scores + i, a->experts - i, -INFINITY) - best);
        sum = sum_of(sums);
    }
    for (long i = 0; i < choices; i++) {
        weights[i] /= sum, chosen[i] -= a->first_held;
        if (chosen[i] < 0 || chosen[i] >= a->held) chosen[i] = -1;
    }
}

// The tokens come grouped by adapter, and the sort is stable, so each chunk stays contiguous within an expert.
static void sort_by_expert(const dispatch_arguments *a) {
    const chosen_rows *r = &a->rows;
    int32_t next_row[a->held];
    memset(a->bounds, 0, (a->held + 1) * sizeof(int32_t));
    for (long i = 0; i < r->count * r->choices; i++)
        if (r->places[i] >= 0) a->bounds[r->places[i] + 1]++;
    for (long expert = 0; expert < a->held; expert++) a->bounds[expert + 1] += next_row[expert] = a->bounds[expert];
    memset(a->chunk_at, -1, r->count * sizeof(int32_t));
    for (long i = 0; a->order && i < *a->chunk_count; i++)
        for (long j = 0; j < a->chunks[i][1]; j++) a->chunk_at[a->chunks[i][0] + j] = i;
    for (long place = 0; place < r->count; place++) {
        int32_t *places = r->places + (a->order ? a->order[place] : place) * r->choices;
        for (long i = 0; i < r->choices; i++)
            if (places[i] >= 0) places[i] = next_row[places[i]]++, a->chunk_of_row[places[i]] = a->chunk_at[place];
    }
}

static void list_chunks(const dispatch_arguments *a) {
    long count = 0;
    for (long expert = 0; expert < a->held; expert++)
        for (long row = a->bounds[expert], end; row < a->bounds[expert + 1]; row = end) {
            const long from = a->chunk_of_row[row];
            for (end = row + 1; end < a->bounds[expert + 1] && a->chunk_of_row[end] == from;) end++;
            if (from < 0) continue;
            const int32_t chunk[4] = {row, end - row, a->chunks[from][2], expert};
            memcpy(a->expert_chunks[count++], chunk, sizeof chunk);
        }
    *a->expert_chunk_count = count;
}

void dispatch(const dispatch_arguments *a, member *me) {
    const chosen_rows *r = &a->rows;
    EACH_TASK(token, me, r->count) choose_experts(a, token);
    barrier(me);
    if (me->id == 0) {
        sort_by_expert(a);
        if (a->order) list_chunks(a);
    }
    barrier(me);
    EACH_TASK(i, me, r->count * r->choices)
        if (r->places[i] >= 0)
            memcpy(r->out + r->places[i] * r->width, r->x + i / r->choices * r->width, r->width * sizeof(float));
}

void combine(const chosen_rows *a, member *me) {
    EACH_TASK(token, me, a->count) {
        float *out = a->out + token * a->width;
        memset(out, 0, a->width * sizeof(float));
        for (long i = token * a->choices; i < (token + 1) * a->choices; i++) {
            if (a->places[i] < 0) continue;
            const float *x = a->x + a->places[i] * a->width, weight = a->weights[i];
            for (long k = 0; k < a->width; k++) out[k] += weight * x[k];
        }
    }
}
