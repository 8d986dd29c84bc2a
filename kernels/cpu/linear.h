// Packed weights and the GEMM. A batch with many adapters reads more adapter bytes than base bytes. The GEMM is bound
// by arithmetic and leaves the memory idle, so its tiles prefetch the next LoRA jobs' factors as they run.
#pragma once
#include "lora.h"

enum { INPUT_BYTES_IN_CACHE = 256 << 10, MAX_INPUT_ROWS = 96, MAX_CLAIMED = 8 };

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

// The LoRA jobs that a member has claimed and not yet run. [next, end) is what is left to prefetch of the last A and B.
typedef struct {
    long count;
    lora_job jobs[MAX_CLAIMED];
    const char *next[2], *end[2];
} upcoming;

static bool claim_job(const linear_arguments *a, member *me, upcoming *u) {
    lora_job *job = &u->jobs[u->count];
    long index;
    do index = next_task(me, ADAPTER_QUEUE, a->lora.chunk_count * a->lora.parts);
    while (index >= 0 && !find_job(&a->lora, index, job));
    if (index < 0) return false;
    long bytes = job->rank * size_of(a->w.type);
    u->next[0] = job->a, u->end[0] = job->a + bytes * round_up(a->w.depth, ROW_ALIGNMENT);
    u->next[1] = job->b, u->end[1] = job->b + bytes * round_up(job->width, ROW_ALIGNMENT);
    u->count++;
    return true;
}

// Lists a tile's prefetches, claiming jobs until every step has one. Steps left over prefetch the tile's own weights.
static void plan_fetches(const linear_arguments *a, member *me, upcoming *u, const product *p, fetch *fetches) {
    long steps = p->depth, step = PANEL * size_of(a->w.type);
    do
        for (int i = 0; i < 2; i++)
            if (steps && u->next[i] < u->end[i]) {
                long taken = min(steps, ceil_div(u->end[i] - u->next[i], step));
                *fetches++ = (fetch){u->next[i], taken};
                u->next[i] += taken * step, steps -= taken;
            }
    while (steps && u->count < MAX_CLAIMED && claim_job(a, me, u));
    *fetches = (fetch){p->w, steps};
}

static void run_fetched_jobs(const linear_arguments *a, upcoming *u) {
    long kept = u->next[0] < u->end[0] || u->next[1] < u->end[1];
    for (long i = 0; i < u->count - kept; i++) run_job(&u->jobs[i], a->x, a->w.depth, a->w.type, a->lora.delta_stride);
    if (kept) u->jobs[0] = u->jobs[u->count - 1];
    u->count = kept;
}

static void run_other_jobs(const linear_arguments *a, member *me, upcoming *u) {
    do {
        u->next[0] = u->end[0], u->next[1] = u->end[1];
        run_fetched_jobs(a, u);
    } while (claim_job(a, me, u));
}

// A member's own copy of a block of x: rows [first, end), and `depth` inputs from `k` on.
typedef struct {
    long first, end, k, depth;
    float (*rows)[INPUT_STRIDE];
} input_block;

static void hold_inputs(const linear_arguments *a, input_block *x, long first, long end, long k, long depth) {
    static _Thread_local _Alignas(CACHE_LINE) float rows[MAX_INPUT_ROWS][INPUT_STRIDE];
    if (x->rows && x->first == first && x->k == k) return;
    *x = (input_block){first, end, k, depth, rows};
    for (long row = first; row < end; row++)
        memcpy(rows[row - first], a->x + row * a->w.depth + k, depth * sizeof(float));
}

// Multiplies x by one panel. With TRICKLES every tile prefetches a part of the next panel. Without, the first tile
// prefetches all of it, and no adapters.
static void multiply_rows(const linear_arguments *a, member *me, upcoming *u, const input_block *x, long panel,
                          const char *next_weights) {
    const weight *w = &a->w;
    long column = panel * PANEL, width = min(PANEL, w->rows - column), step = PANEL * size_of(w->type);
    long count = x->end - x->first;
    for (long row = x->first, rows; row < x->end; row += rows) {
        rows = next_rows(x->end - row);
        float *out = a->out + row * w->rows + column, edge[TILE_ROWS][PANEL];
        fetch fetches[2 * MAX_CLAIMED + 1];
        product p = {
            .x = x->rows[row - x->first], .w = w->data + (panel * w->depth + x->k) * step, .depth = x->depth,
            .out = width < PANEL ? edge[0] : out, .out_stride = width < PANEL ? PANEL : w->rows, .fetches = fetches,
        };
        if (x->k) p.start = p.out, p.start_stride = p.out_stride;
        else if (a->bias) p.start = a->bias + column;
        p.pace = ceil_div(step * rows, count), p.trickle = next_weights + (row - x->first) * x->depth * step / count;
        if (!TRICKLES && row == x->first) fetches[0] = (fetch){next_weights, x->depth};
        else plan_fetches(a, me, u, &p, fetches);
        if (width < PANEL && x->k)
            for (long i = 0; i < rows; i++) memcpy(edge[i], out + i * w->rows, width * sizeof(float));
        multiply_panel(&p, rows, w->type);
        if (width < PANEL)
            for (long i = 0; i < rows; i++) memcpy(out + i * w->rows, edge[i], width * sizeof(float));
        run_fetched_jobs(a, u);
    }
}

// Computes rows [first_row, end_row) of out. The LoRA chunks must name only those rows.
static void linear_rows(const linear_arguments *a, member *me, long first_row, long end_row) {
    const long count = end_row - first_row;
    const weight *w = &a->w;
    // Blocks of the input that stay in the second-level cache while the weights stream past.
    long depth = ceil_div(w->depth, ceil_div(w->depth, MAX_DEPTH));
    long blocks = ceil_div(count, min(MAX_INPUT_ROWS, INPUT_BYTES_IN_CACHE / sizeof(float) / depth));
    long panels = ceil_div(w->rows, PANEL), panels_per_task = depth < w->depth ? 4 : 1;
    long tasks_per_block = ceil_div(panels, panels_per_task), step = PANEL * size_of(w->type);

    upcoming u = {0};
    input_block x = {0};
    if (count <= TILE_ROWS) // the GEMM is then bound by memory too: do LoRA first, while others steal panels
        run_other_jobs(a, me, &u);
    EACH_TASK(task, me, blocks * tasks_per_block) {
        long block = task / tasks_per_block, first = task % tasks_per_block * panels_per_task;
        long end = min(first + panels_per_task, panels);
        for (long k = 0; k < w->depth; k += depth) {
            hold_inputs(a, &x, first_row + count * block / blocks, first_row + count * (block + 1) / blocks, k,
                        min(depth, w->depth - k));
            for (long panel = first; panel < end; panel++) {
                long next = panel + 1 < end        ? (panel + 1) * w->depth + k
                            : k + depth < w->depth ? first * w->depth + k + depth
                                                   : end % panels * w->depth;
                multiply_rows(a, me, &u, &x, panel, w->data + next * step);
            }
        }
    }
    if (!a->lora.chunk_count) return;
    run_other_jobs(a, me, &u);
    barrier(me);
    lora_job job;
    EACH_TASK(index, me, a->lora.chunk_count * a->lora.parts)
        if (find_job(&a->lora, index, &job)) add_deltas(&job, a->out, w->rows, a->bias, a->lora.delta_stride);
}

void linear(const linear_arguments *a, member *me) { linear_rows(a, me, 0, a->count); }
