// Packed weights and the GEMM. A batch with many adapters reads more adapter bytes than base bytes, and the GEMM is
// bound by arithmetic, so its tiles fetch the next LoRA job's factors as they run.
#pragma once
#include "lora.h"

enum { MAX_DEPTH = 2048, INPUT_BYTES_IN_CACHE = 256 << 10 };

typedef struct {
    char *data; // [panel][depth][PANEL], zeros past the last row
    long type, rows, depth;
} weight;

long panel_width(void) { return PANEL; }

INLINE long packed_index(const weight *w, long row) {
    long lane = row % PANEL;
    return row / PANEL * w->depth * PANEL + (shares_words(w->type) ? lane % LANES * 2 + lane / LANES : lane);
}

typedef struct {
    weight w;
    const void *rows;
    long first_row, row_count;
} pack_arguments;

void pack(const pack_arguments *a, member *me) {
    const weight w = a->w;
    EACH_TASK(row, me, a->row_count) {
        long to = packed_index(&w, a->first_row + row), from = row * w.depth;
        if (w.type == FLOAT32)
            for (long k = 0; k < w.depth; k++) ((float *)w.data)[to + k * PANEL] = ((float *)a->rows)[from + k];
        else
            for (long k = 0; k < w.depth; k++) ((int16_t *)w.data)[to + k * PANEL] = ((int16_t *)a->rows)[from + k];
    }
}

typedef struct {
    weight w;
    float *out;
    const int32_t *tokens;
    long count, first_token;
} embed_arguments;

void embed(const embed_arguments *a, member *me) {
    EACH_TASK(i, me, a->count) {
        long row = a->tokens[i] - a->first_token, from = packed_index(&a->w, row);
        for (long k = 0; k < a->w.depth; k++)
            a->out[i * a->w.depth + k] = row >= 0 && row < a->w.rows ? get(a->w.type, a->w.data, from + k * PANEL) : 0;
    }
}

typedef struct {
    weight w;
    float *out;
    const float *x, *bias; // the bias is followed by a panel of padding
    long count;
    routing lora;
} linear_arguments;

// The LoRA job that a member has claimed, and the parts of A and B that it has yet to fetch.
typedef struct {
    bool claimed;
    lora_job job;
    const char *next[2], *end[2];
} upcoming;

static void claim_job(const linear_arguments *a, member *me, upcoming *u) {
    long index;
    do index = next_task(me, ADAPTER_QUEUE, a->lora.chunk_count * a->lora.parts);
    while (index >= 0 && !find_job(&a->lora, index, &u->job));
    if (!(u->claimed = index >= 0)) return;
    long bytes = u->job.rank * size_of(a->w.type);
    u->next[0] = u->job.a, u->end[0] = u->job.a + bytes * round_up(a->w.depth, ROW_ALIGNMENT);
    u->next[1] = u->job.b, u->end[1] = u->job.b + bytes * round_up(u->job.width, ROW_ALIGNMENT);
}

static void finish_job(const linear_arguments *a, member *me, upcoming *u) {
    run_job(&u->job, a->x, a->w.depth, a->w.type, a->lora.delta_stride);
    claim_job(a, me, u);
}

// Where a tile should fetch `bytes` from, or null. A job is run as soon as all of it is in the cache.
static const char *fetch_for_job(const linear_arguments *a, member *me, upcoming *u, long bytes) {
    for (; u->claimed; finish_job(a, me, u))
        for (int i = 0; i < 2; i++)
            if (u->next[i] < u->end[i]) return (u->next[i] += bytes) - bytes;
    return 0;
}

// Rows [first, end) of the output, for one panel and `depth` inputs from `k` on.
static void multiply_rows(const linear_arguments *a, member *me, upcoming *u, long first, long end, long panel, long k,
                          long depth, const char *next_weights) {
    const weight *w = &a->w;
    long column = panel * PANEL, width = min(PANEL, w->rows - column), step = PANEL * size_of(w->type);
    for (long row = first, rows; row < end; row += rows) {
        rows = next_rows(end - row);
        float *out = a->out + row * w->rows + column, edge[TILE_ROWS][PANEL];
        product p = {
            .x = a->x + row * w->depth + k, .x_stride = w->depth, .w = w->data + (panel * w->depth + k) * step,
            .out = width < PANEL ? edge[0] : out, .out_stride = width < PANEL ? PANEL : w->rows, .depth = depth,
        };
        if (k) p.start = p.out, p.start_stride = p.out_stride;
        else if (a->bias) p.start = a->bias + column;
        const char *ahead = row == first ? next_weights : fetch_for_job(a, me, u, depth * step);
        if (width < PANEL && k)
            for (long i = 0; i < rows; i++) memcpy(edge[i], out + i * w->rows, width * sizeof(float));
        multiply_panel(&p, rows, w->type, ahead ? ahead : p.w);
        if (width < PANEL)
            for (long i = 0; i < rows; i++) memcpy(out + i * w->rows, edge[i], width * sizeof(float));
    }
}

// Rows [first_row, end_row) of x and out. The chunks name no others.
static void linear_rows(const linear_arguments *a, member *me, long first_row, long end_row) {
    const long count = end_row - first_row;
    const weight *w = &a->w;
    // Blocks of the input that stay in the second-level cache while the weights stream past.
    long depth = ceil_div(w->depth, ceil_div(w->depth, MAX_DEPTH));
    long blocks = ceil_div(count, INPUT_BYTES_IN_CACHE / sizeof(float) / depth);
    long panels = ceil_div(w->rows, PANEL), panels_per_task = depth < w->depth ? 4 : 1;
    long tasks_per_block = ceil_div(panels, panels_per_task), step = PANEL * size_of(w->type);

    upcoming u = {0};
    if (a->lora.chunk_count) claim_job(a, me, &u);
    if (count <= TILE_ROWS) // one tile per panel is bound by memory itself: start early, so others can take over
        while (u.claimed) finish_job(a, me, &u);
    EACH_TASK(task, me, blocks * tasks_per_block) {
        long block = task / tasks_per_block, first = task % tasks_per_block * panels_per_task;
        long end = min(first + panels_per_task, panels);
        for (long k = 0; k < w->depth; k += depth)
            for (long panel = first; panel < end; panel++) {
                long next = panel + 1 < end        ? (panel + 1) * w->depth + k
                            : k + depth < w->depth ? first * w->depth + k + depth
                                                   : end % panels * w->depth;
                multiply_rows(a, me, &u, first_row + count * block / blocks, first_row + count * (block + 1) / blocks,
                              panel, k, min(depth, w->depth - k), w->data + next * step);
            }
    }
    if (!a->lora.chunk_count) return;
    while (u.claimed) finish_job(a, me, &u);
    barrier(me);
    EACH_TASK(index, me, a->lora.chunk_count * a->lora.parts)
        if (find_job(&a->lora, index, &u.job)) add_deltas(&u.job, a->out, w->rows, a->bias, a->lora.delta_stride);
}

void linear(const linear_arguments *a, member *me) { linear_rows(a, me, 0, a->count); }
