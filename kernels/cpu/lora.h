// LoRA through the pointer tables. A job is one chunk of rows on one part (q, k or v, say) of a fused linear.
#pragma once
#include "product.h"
#include "rowwise.h"

enum { MAX_PARTS = 3, RANKS_AT_ONCE = 64 };

// The pointer tables, starting at one module's cell in one layer. The n-th module on is at n * module_stride + slot.
typedef struct {
    const char *const (*pointers)[3];
    const int32_t *ranks;
    const float *scales, *const (*extras)[2];
    long module_stride;
} cells;

typedef struct {
    cells tables;
    const int32_t *order, (*chunks)[4]; // a chunk is (start in order, length, slot, expert)
    const int32_t *chunk_count;         // null in a batch with no adapters
    float *deltas; // [position in order][delta_stride], unscaled; parts lie ROW_ALIGNMENT apart, for whole vectors
    long delta_stride;
    long parts, bounds[MAX_PARTS + 1];
} routing;

typedef struct {
    const char *a, *b;
    const float *gain, *offset, *weights, *inner_bias; // only a bottleneck has an inner bias
    const int32_t *rows;
    float *deltas, scale;
    long rank, row_count, column, width, expert;
} lora_job;

INLINE long job_count(const routing *r) { return r->chunk_count ? *r->chunk_count * r->parts : 0; }

// Returns an expert's part of a stack of vectors, or null if there is no such stack.
INLINE const float *vector_of(const void *stack, long expert, long length) {
    return stack ? (const float *)stack + expert * round_up(length, ROW_ALIGNMENT) : 0;
}

// Fills in a job on `depth` inputs. Returns false for a padding chunk, and if the adapter leaves this module alone.
static bool find_job(const routing *r, long index, long depth, long type, lora_job *job) {
    const cells *t = &r->tables;
    const int32_t *chunk = r->chunks[index / r->parts];
    const long part = index % r->parts, cell = part * t->module_stride + chunk[2], expert = chunk[3];
    if (!chunk[1] || !(t->ranks[cell] || t->extras[cell][0])) return false;
    const long rank = t->ranks[cell], width = r->bounds[part + 1] - r->bounds[part];
    const long skipped = expert * rank * size_of(type); // the bytes in a column of the earlier experts' factors
    *job = (lora_job){
        .a = t->pointers[cell][0] + skipped * round_up(depth, ROW_ALIGNMENT),
        .b = t->pointers[cell][1] + skipped * round_up(width, ROW_ALIGNMENT),
        .gain = vector_of(t->pointers[cell][2], expert, width), .offset = vector_of(t->extras[cell][0], expert, width),
        .weights = vector_of(t->extras[cell][1], expert, rank),
        .rows = r->order + chunk[0], .row_count = chunk[1], .scale = t->scales[cell], .rank = rank,
        .deltas = r->deltas + chunk[0] * r->delta_stride + r->bounds[part] + part * ROW_ALIGNMENT,
        .column = r->bounds[part], .width = width, .expert = expert,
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

// Some of a job's rows, and some rows of its factors, from j on.
typedef struct {
    long first, rows, j, ranks;
} lora_tile;

// Moves to the next rows, or else to the first rows and the next ranks. Returns false after the job's last tile.
INLINE bool next_tile(const lora_job *job, lora_tile *t) {
    if ((t->first += t->rows) == job->row_count) t->first = 0, t->j += RANKS_AT_ONCE;
    t->rows = next_rows(job->row_count - t->first), t->ranks = min(RANKS_AT_ONCE, job->rank - t->j);
    return t->ranks > 0;
}

#define EACH_TILE(tile, job) for (lora_tile tile = {0}; next_tile(job, &tile);)

INLINE void shrink_tile(const lora_job *job, lora_tile t, const float *x, long x_stride, long depth, long type,
                        float (*shrunk)[RANKS_AT_ONCE]) {
    const char *a = job->a + t.j * round_up(depth, ROW_ALIGNMENT) * size_of(type);
    const float *inputs[TILE_ROWS];
    for (long row = 0; row < t.rows; row++) inputs[row] = x + job->rows[t.first + row] * x_stride;
    for (long row = 0; row < t.rows; row += 3)
        shrink(inputs + row, min(3, t.rows - row), type, a, t.ranks, depth, shrunk[row]);
}

INLINE void expand_tile(const lora_job *job, lora_tile t, float (*shrunk)[RANKS_AT_ONCE], long type,
                        long delta_stride) {
    const long b_stride = round_up(job->width, ROW_ALIGNMENT) * size_of(type);
    float *out = job->deltas + t.first * delta_stride;
    if (job->weights)
        for (long row = 0; row < t.rows; row++)
            for (long i = 0; i < t.ranks; i++) shrunk[row][i] *= job->weights[t.j + i];
    if (job->inner_bias)
        for (long row = 0; row < t.rows; row++)
            for (long i = 0; i < t.ranks; i += LANES) {
                vec sum = load_some(shrunk[row] + i, t.ranks - i, 0) + load(job->inner_bias + t.j + i);
                store(shrunk[row] + i, activation_of(job->inner_bias[job->rank], sum));
            }
    product expand = {
        .x = shrunk[0], .x_stride = RANKS_AT_ONCE, .w = job->b + t.j * b_stride, .w_stride = b_stride,
        .start = t.j ? out : 0, .start_stride = delta_stride, .out = out, .out_stride = delta_stride, .depth = t.ranks,
    };
    multiply_plain(&expand, t.rows, type, round_up(job->width, ROW_ALIGNMENT));
}

static void run_job(const lora_job *job, const float *x, long depth, long type, long delta_stride) {
    EACH_TILE(tile, job) {
        float shrunk[TILE_ROWS][RANKS_AT_ONCE];
        shrink_tile(job, tile, x, depth, depth, type, shrunk);
        expand_tile(job, tile, shrunk, type, delta_stride);
    }
}

// Adds a job's deltas to `out`, which holds W x + bias. DoRA's gain does not scale the bias.
static void add_deltas(const lora_job *job, float *out, long out_stride, const float *bias, long delta_stride) {
    if (bias) bias += job->expert * out_stride;
    for (long row = 0; row < job->row_count; row++) {
        float *y = out + job->rows[row] * out_stride + job->column;
        const float *delta = job->deltas + row * delta_stride;
        for (long i = 0, left; (left = job->width - i) > 0; i += LANES) {
            vec sum = load_some(y + i, left, 0);
            if (job->rank) sum = mul_add(splat(job->scale), load(delta + i), sum);
            if (job->gain) {
                vec unscaled = bias ? load(bias + job->column + i) : splat(0);
                sum = mul_add(load(job->gain + i), sum - unscaled, unscaled);
            }
            if (job->offset) sum += load(job->offset + i);
            store_some(y + i, left, sum);
        }
    }
}

typedef struct {
    float *out;
    const float *x;
    long type;
    routing lora; // with one part, as wide as x
} bottleneck_arguments;

// `out` may be x: a job reads all its rows before it writes any, and no other job has those rows.
void bottleneck(const bottleneck_arguments *a, member *me) {
    lora_job job;
    EACH_TASK(index, me, job_count(&a->lora)) {
        if (!find_job(&a->lora, index, a->lora.bounds[1], a->type, &job)) continue;
        job.inner_bias = job.weights, job.weights = 0;
        run_job(&job, a->x, job.width, a->type, a->lora.delta_stride);
        add_deltas(&job, a->out, job.width, 0, a->lora.delta_stride);
    }
}

typedef struct {
    cells tables;
    const int32_t *slots, *tokens;
    float *out;
    long count, width, type, first_token, end_token;
} adapt_embedding_arguments;

void adapt_embedding(const adapt_embedding_arguments *a, member *me) {
    const cells *t = &a->tables;
    EACH_TASK(i, me, a->count) {
        long slot = a->slots[i], token = a->tokens[i], width = a->width, padded = round_up(width, ROW_ALIGNMENT);
        if (slot < 0 || token < a->first_token || token >= a->end_token || !t->ranks[slot]) continue;
        long rank = t->ranks[slot], row = token - a->first_token;
        const float *weights = t->extras[slot][1], *gain = (const float *)t->pointers[slot][2];
        float shrunk[rank], delta[padded], *out = a->out + i * width;
        for (long j = 0; j < rank; j++)
            shrunk[j] = get(a->type, t->pointers[slot][0], row * rank + j) * (weights ? weights[j] : 1);
        product expand = {
            .x = shrunk, .w = t->pointers[slot][1], .w_stride = padded * size_of(a->type), .out = delta, .depth = rank,
        };
        multiply_plain(&expand, 1, a->type, padded);
        for (long k = 0; k < width; k++) out[k] = (out[k] + t->scales[slot] * delta[k]) * (gain ? gain[k] : 1);
    }
}
