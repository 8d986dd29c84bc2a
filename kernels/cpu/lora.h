// LoRA through the pointer tables. A job is one chunk of rows on one part (q, k or v, say) of a fused linear.
#pragma once
#include "product.h"
#include "team.h"

enum { ROW_ALIGNMENT = 16, MAX_PARTS = 3, RANKS_AT_ONCE = 64 };

typedef struct {
    const int32_t *order, (*chunks)[3]; // a chunk is (start in order, length, slot)
    long chunk_count;
    // The tables' cells for this layer and the first part, indexed by part * module_stride + slot.
    const char *const (*pointers)[3];
    const int32_t *ranks;
    const float *scales;
    long module_stride;
    float *deltas; // [position in order][delta_stride], unscaled; parts lie ROW_ALIGNMENT apart, for whole vectors
    long delta_stride;
    long parts, bounds[MAX_PARTS + 1];
} routing;

typedef struct {
    const char *a, *b;
    const float *gain;
    const int32_t *rows;
    float *deltas, scale;
    long rank, row_count, column, width;
} lora_job;

// False where there is nothing to do: a padding chunk, or an adapter that leaves this module alone.
static bool find_job(const routing *r, long index, lora_job *job) {
    long part = index % r->parts;
    const int32_t *chunk = r->chunks[index / r->parts];
    long cell = part * r->module_stride + chunk[2];
    if (!chunk[1] || !r->ranks[cell]) return false;
    *job = (lora_job){
        .a = r->pointers[cell][0], .b = r->pointers[cell][1], .gain = (const float *)r->pointers[cell][2],
        .rows = r->order + chunk[0], .row_count = chunk[1], .scale = r->scales[cell], .rank = r->ranks[cell],
        .deltas = r->deltas + chunk[0] * r->delta_stride + r->bounds[part] + part * ROW_ALIGNMENT,
        .column = r->bounds[part], .width = r->bounds[part + 1] - r->bounds[part],
    };
    return true;
}

INLINE void dots(int rows, int ranks, int type, const float **x, const char *a, long a_stride, long depth, float *out) {
    vec sums[3][4] = {0}, inputs[3];
    long k = 0;
    for (; k + LANES <= depth; k += LANES) {
        UNROLLED for (int row = 0; row < rows; row++) inputs[row] = load(x[row] + k);
        UNROLLED for (int j = 0; j < ranks; j++) {
            vec weights = widen(type, a + j * a_stride + k * size_of(type));
            UNROLLED for (int row = 0; row < rows; row++) sums[row][j] = mul_add(inputs[row], weights, sums[row][j]);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int j = 0; j < ranks; j++) out[row * RANKS_AT_ONCE + j] = sum_of(sums[row][j]);
    for (; k < depth; k++)
        for (int row = 0; row < rows; row++)
            for (int j = 0; j < ranks; j++) out[row * RANKS_AT_ONCE + j] += x[row][k] * get(type, a + j * a_stride, k);
}

INLINE void shrink_rows(int rows, int type, const float **x, const char *a, long ranks, long depth, float *out) {
    long a_stride = round_up(depth, ROW_ALIGNMENT) * size_of(type), j = 0;
    for (; j + 4 <= ranks; j += 4) dots(rows, 4, type, x, a + j * a_stride, a_stride, depth, out + j);
    for (; j < ranks; j++) dots(rows, 1, type, x, a + j * a_stride, a_stride, depth, out + j);
}

// out[row][j] = x[row] . a[j], for up to three rows.
static __attribute__((noinline)) void shrink(const float **x, long rows, long type, const char *a, long ranks,
                                             long depth, float *out) {
    WITH_TYPE(type, switch (rows) { UP_TO_3(shrink_rows(ROWS, TYPE, x, a, ranks, depth, out)) })
}

static void run_job(const lora_job *job, const float *x, long depth, long type, long delta_stride) {
    long a_stride = round_up(depth, ROW_ALIGNMENT) * size_of(type);
    long b_stride = round_up(job->width, ROW_ALIGNMENT) * size_of(type);
    for (long j = 0; j < job->rank; j += RANKS_AT_ONCE)
        for (long first = 0, rows; first < job->row_count; first += rows) {
            long ranks = min(RANKS_AT_ONCE, job->rank - j);
            rows = next_rows(job->row_count - first);
            const float *inputs[TILE_ROWS];
            float shrunk[TILE_ROWS][RANKS_AT_ONCE], *out = job->deltas + first * delta_stride;
            for (long row = 0; row < rows; row++) inputs[row] = x + job->rows[first + row] * depth;
            for (long row = 0; row < rows; row += 3)
                shrink(inputs + row, min(3, rows - row), type, job->a + j * a_stride, ranks, depth, shrunk[row]);
            product expand = {
                .x = shrunk[0], .x_stride = RANKS_AT_ONCE, .w = job->b + j * b_stride, .w_stride = b_stride,
                .start = j ? out : 0, .start_stride = delta_stride, .out = out, .out_stride = delta_stride,
                .depth = ranks,
            };
            multiply_plain(&expand, rows, type, round_up(job->width, LANES));
        }
}

// `out` already holds W x + bias, and DoRA's gain does not scale the bias.
static void add_deltas(const lora_job *job, float *out, long out_stride, const float *bias, long delta_stride) {
    for (long row = 0; row < job->row_count; row++) {
        float *y = out + job->rows[row] * out_stride + job->column;
        const float *delta = job->deltas + row * delta_stride;
        for (long i = 0, left; (left = job->width - i) > 0; i += LANES) {
            vec sum = mul_add(splat(job->scale), load(delta + i), load_some(y + i, left, 0));
            if (job->gain) {
                vec offset = bias ? load(bias + job->column + i) : splat(0);
                sum = mul_add(load_some(job->gain + i, left, 0), sum - offset, offset);
            }
            store_some(y + i, left, sum);
        }
    }
}
