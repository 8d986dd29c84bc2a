// LoRA through the pointer tables. A job is one chunk of rows on one part (q, k or v, say) of a fused linear.
#pragma once
#include "product.h"
#include "rowwise.h"

enum { MAX_PARTS = 3, RANKS_AT_ONCE = 64, SHRINK_ROWS = TILE_ROWS / 2 };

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
    vec sums[SHRINK_ROWS][8] = {0}, inputs[SHRINK_ROWS];
    long k = 0;
    for (; k + LANES <= depth; k += LANES) {
        UNROLLED for (int row = 0; row < rows; row++) inputs[row] = held(load(x[row] + k));
        UNROLLED for (int j = 0; j < ranks; j++) {
            vec weights = widen(type, a + j * a_stride + k * size_of(type));
            UNROLLED for (int row = 0; row < rows; row++) sums[row][j] = mul_add(inputs[row], weights, sums[row][j]);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        if (ranks == 1) out[row * RANKS_AT_ONCE] = sum_of(sums[row][0]);
        else UNROLLED for (int j = 0; j < ranks; j += 4) store_four_sums(out + row * RANKS_AT_ONCE + j, sums[row] + j);
    for (; k < depth; k++)
        for (int row = 0; row < rows; row++)
            for (int j = 0; j < ranks; j++) out[row * RANKS_AT_ONCE + j] += x[row][k] * get(type, a + j * a_stride, k);
}

INLINE void shrink_rows(int rows, int type, const float **x, const char *a, long ranks, long depth, float *out) {
    long a_stride = round_up(depth, ROW_ALIGNMENT) * size_of(type), j = 0;
    if (rows <= SHRINK_ROWS / 2) // few rows need more ranks to hide the latency of a multiply-add
        for (; j + 8 <= ranks; j += 8) dots(rows, 8, type, x, a + j * a_stride, a_stride, depth, out + j);
    for (; j + 4 <= ranks; j += 4) dots(rows, 4, type, x, a + j * a_stride, a_stride, depth, out + j);
    for (; j < ranks; j++) dots(rows, 1, type, x, a + j * a_stride, a_stride, depth, out + j);
}

// out[row][j] = x[row] . a[j], for up to SHRINK_ROWS rows.
static __attribute__((noinline)) void shrink(const float **x, long rows, long type, const char *a, long ranks,
                                             long depth, float *out) {
    WITH_TYPE(type, WITH_HALF_THE_ROWS(rows, shrink_rows(ROWS, TYPE, x, a, ranks, depth, out)))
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
    for (long row = 0; row < t.rows; row += SHRINK_ROWS)
        shrink(inputs + row, min(SHRINK_ROWS, t.rows - row), type, a, t.ranks, depth, shrunk[row]);
}

// Applies what comes between A and B: a mix's weights, or a bottleneck's bias and activation.
INLINE void finish_shrunk(const lora_job *job, lora_tile t, float (*shrunk)[RANKS_AT_ONCE]) {
    if (job->weights)
        for (long row = 0; row < t.rows; row++)
            for (long i = 0; i < t.ranks; i++) shrunk[row][i] *= job->weights[t.j + i];
    if (job->inner_bias)
        for (long row = 0; row < t.rows; row++)
            for (long i = 0; i < t.ranks; i += LANES) {
                vec sum = load_some(shrunk[row] + i, t.ranks - i, 0) + load(job->inner_bias + t.j + i);
                store(shrunk[row] + i, activation_of(job->inner_bias[job->rank], sum));
            }
}

INLINE void expand_tile(const lora_job *job, lora_tile t, float (*shrunk)[RANKS_AT_ONCE], long type,
                        long delta_stride) {
    const long b_stride = round_up(job->width, ROW_ALIGNMENT) * size_of(type);
    float *out = job->deltas + t.first * delta_stride;
    finish_shrunk(job, t, shrunk);
    product expand = {
        .x = shrunk[0], .x_stride = RANKS_AT_ONCE, .w = job->b + t.j * b_stride, .w_stride = b_stride,
        .start = t.j ? out : 0, .start_stride = delta_stride, .out = out, .out_stride = delta_stride, .depth = t.ranks,
    };
    multiply_plain(&expand, t.rows, type, round_up(job->width, ROW_ALIGNMENT));
}

// Whether a job expands only as it adds. With many rows, all its deltas would leave the cache before they were added.
// Both ways give the same bits.
INLINE bool expands_late(const lora_job *job) {
    return job->row_count > SHRINK_ROWS && job->rank && job->rank <= job->width;
}

// Does the part of a job that needs no `out`. That leaves B A x in its deltas, or A x if it expands late.
static void start_job(const lora_job *job, const float *x, long depth, long type, long delta_stride) {
    EACH_TILE(tile, job) {
        float shrunk[TILE_ROWS][RANKS_AT_ONCE];
        shrink_tile(job, tile, x, depth, depth, type, shrunk);
        if (!expands_late(job)) {
            expand_tile(job, tile, shrunk, type, delta_stride);
            continue;
        }
        finish_shrunk(job, tile, shrunk);
        for (long row = 0; row < tile.rows; row++)
            memcpy(job->deltas + (tile.first + row) * delta_stride + tile.j, shrunk[row], tile.ranks * sizeof(float));
    }
}

// The matrix that jobs add to. It holds W x + bias.
typedef struct {
    float *out;
    long width;
    const float *bias; // [expert][width], or null
} base_product;

INLINE float *output_of(const lora_job *job, base_product to, long row, long column) {
    return to.out + job->rows[row] * to.width + job->column + column;
}

// Adds `count` deltas to one of a job's rows, from `column` on. DoRA's gain does not scale the bias.
INLINE void add_to_row(const lora_job *job, base_product to, long row, long column, long count, const float *deltas) {
    const vec scale = splat(job->scale);
    const float *gain = job->gain, *offset = job->offset;
    float *y = output_of(job, to, row, column);
    long i = 0;
    if (!gain && !offset)
        for (; i + LANES <= count; i += LANES) store(y + i, mul_add(scale, load(deltas + i), load(y + i)));
    for (long left; (left = count - i) > 0; i += LANES) {
        vec sum = load_some(y + i, left, 0);
        if (job->rank) sum = mul_add(scale, load(deltas + i), sum);
        if (gain) {
            vec unscaled = to.bias ? load(to.bias + job->expert * to.width + job->column + column + i) : splat(0);
            sum = mul_add(load(gain + column + i), sum - unscaled, unscaled);
        }
        if (offset) sum += load(offset + column + i);
        store_some(y + i, left, sum);
    }
}

static void add_deltas(const lora_job *job, base_product to, long delta_stride) {
    for (long row = 0; row < job->row_count; row++)
        add_to_row(job, to, row, 0, job->width, job->deltas + row * delta_stride);
}

// Expands A x and adds the result, in strips of columns that fit the first-level cache.
static void expand_and_add(const lora_job *job, base_product to, long type, long delta_stride) {
    enum { STRIP = 128 };
    _Alignas(CACHE_LINE) float deltas[TILE_ROWS][STRIP];
    const long b_stride = round_up(job->width, ROW_ALIGNMENT) * size_of(type);
    for (long column = 0, count; (count = min(STRIP, job->width - column)) > 0; column += STRIP)
        for (long first = 0, rows; first < job->row_count; first += rows) {
            rows = next_rows(job->row_count - first);
            for (long row = first; row < first + rows; row++) // another core may have written them
                for (long i = 0; i < count; i += CACHE_LINE / sizeof(float))
                    __builtin_prefetch(output_of(job, to, row, column + i), 1);
            product expand = {
                .x = job->deltas + first * delta_stride, .x_stride = delta_stride, .w = job->b + column * size_of(type),
                .w_stride = b_stride, .out = deltas[0], .out_stride = STRIP, .depth = job->rank,
            };
            multiply_plain(&expand, rows, type, round_up(count, ROW_ALIGNMENT));
            for (long row = 0; row < rows; row++) add_to_row(job, to, first + row, column, count, deltas[row]);
        }
}

// Adds a started job's result to the base product.
static void finish_job(const lora_job *job, base_product to, long type, long delta_stride) {
    if (expands_late(job)) expand_and_add(job, to, type, delta_stride);
    else add_deltas(job, to, delta_stride);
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
        start_job(&job, a->x, job.width, a->type, a->lora.delta_stride);
        finish_job(&job, (base_product){a->out, job.width, 0}, a->type, a->lora.delta_stride);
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
