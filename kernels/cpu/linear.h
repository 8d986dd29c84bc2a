// The GEMM. A batch with many adapters reads more adapter bytes than base bytes. The GEMM is bound by arithmetic and
// leaves the memory idle, so its tiles prefetch the next LoRA jobs' factors as they run.
#pragma once
#include "lora.h"
#include "weights.h"

enum { INPUT_BYTES_IN_CACHE = 256 << 10, MAX_INPUT_ROWS = 96, MAX_CLAIMED = 8 };

typedef struct {
    weight w;
    float *out;
    const float *x, *bias; // the bias is followed by a panel of padding
    long count, width, first_column; // w makes the columns of out from first_column on. LoRA is added to all of them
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

// Lists the prefetches of a tile that takes `step` bytes at each of its steps, claiming jobs until every step has one.
// Steps left over prefetch the tile's own weights.
static void plan_fetches(const linear_arguments *a, member *me, upcoming *u, fetch own, long step, fetch *fetches) {
    long steps = own.steps;
    do
        for (int i = 0; i < 2; i++)
            if (steps && u->next[i] < u->end[i]) {
                long taken = min(steps, ceil_div(u->end[i] - u->next[i], step));
                *fetches++ = (fetch){u->next[i], taken};
                u->next[i] += taken * step, steps -= taken;
            }
    while (steps && u->count < MAX_CLAIMED && claim_job(a, me, u));
    *fetches = (fetch){own.from, steps};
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

// A tile's rows of out lie far apart. Without this, each of their stores would wait for memory.
INLINE void prefetch_outputs(const linear_arguments *a, long first_row, long rows, long column) {
    for (long row = first_row; row < first_row + rows; row++)
        UNROLLED for (int i = 0; i < PANEL; i += CACHE_LINE / sizeof(float))
            __builtin_prefetch(a->out + row * a->width + column + i, 1);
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
        if (a->w.coding) gather_inputs(a->w.coding, rows[row - first], a->x + row * a->w.depth, k, depth);
        else memcpy(rows[row - first], a->x + row * a->w.depth + k, depth * sizeof(float));
}

// Some depth of one panel, as floats.
typedef struct {
    const char *w, *next; // `next` is to be prefetched, unless it is null
    long type, panel, k, depth;
} slab;

// Multiplies x by a slab. With TRICKLES every tile prefetches a part of the next one. Without, the first tile
// prefetches all of it, and no adapters.
static void multiply_rows(const linear_arguments *a, member *me, upcoming *u, const input_block *x, slab s) {
    long column = a->first_column + s.panel * PANEL, width = min(PANEL, a->w.rows - s.panel * PANEL);
    long count = x->end - x->first, step = PANEL * size_of(s.type);
    for (long row = x->first, rows; row < x->end; row += rows) {
        rows = next_rows(x->end - row);
        float *out = a->out + row * a->width + column, edge[TILE_ROWS][PANEL];
        fetch fetches[2 * MAX_CLAIMED + 1];
        product p = {
            .x = x->rows[row - x->first], .w = s.w, .depth = s.depth, .fetches = fetches, .trickle = s.w,
            .out = width < PANEL ? edge[0] : out, .out_stride = width < PANEL ? PANEL : a->width,
        };
        if (s.k) p.start = p.out, p.start_stride = p.out_stride;
        else if (a->bias) p.start = a->bias + column;
        if (TRICKLES && s.next)
            p.pace = ceil_div(step * rows, count), p.trickle = s.next + (row - x->first) * s.depth * step / count;
        if (!TRICKLES && s.next && row == x->first) fetches[0] = (fetch){s.next, s.depth};
        else plan_fetches(a, me, u, (fetch){s.w, s.depth}, step, fetches);
        if (width < PANEL && s.k)
            for (long i = 0; i < rows; i++) memcpy(edge[i], out + i * a->width, width * sizeof(float));
        if (!s.k) prefetch_outputs(a, row, rows, column);
        multiply_panel(&p, rows, s.type);
        if (width < PANEL)
            for (long i = 0; i < rows; i++) memcpy(out + i * a->width, edge[i], width * sizeof(float));
        run_fetched_jobs(a, u);
    }
}

// Multiplies a single row by a quantised panel and the next. Each weight is used once, straight from a register.
static void multiply_one_row(const linear_arguments *a, const input_block *x, long panel) {
    const long column = a->first_column + panel * PANEL, width = min(2 * PANEL, a->w.rows - panel * PANEL);
    const char *first = panel_of(&a->w, panel), *second = panel_of(&a->w, panel + (width > PANEL));
    float *out = a->out + x->first * a->width + column, sums[2 * PANEL] = {0};
    if (x->k || a->bias) memcpy(sums, x->k ? out : a->bias + column, width * sizeof(float));
    multiply_two_panels(a->w.coding, first, second, x->k, x->depth, x->rows[0], sums);
    memcpy(out, sums, width * sizeof(float));
}

// Multiplies x by one quantised panel, which is dequantised first. Slabs that fit the first-level cache are slower,
// since each one loads and stores the tiles' sums again.
static void multiply_codes(const linear_arguments *a, member *me, upcoming *u, const input_block *x, long panel) {
    static _Thread_local _Alignas(CACHE_LINE) float staged[MAX_DEPTH * PANEL];
    dequantise(a->w.coding, panel_of(&a->w, panel), panel_of(&a->w, panel + 1), x->k, x->depth, staged);
    multiply_rows(a, me, u, x, (slab){(char *)staged, 0, FLOAT32, panel, x->k, x->depth});
}

// Finishes the LoRA jobs, waits for the whole base product, and adds their results to it.
static void add_lora(const linear_arguments *a, member *me, upcoming *u) {
    if (!a->lora.chunk_count) return;
    run_other_jobs(a, me, u);
    barrier(me);
    lora_job job;
    EACH_TASK(index, me, a->lora.chunk_count * a->lora.parts)
        if (find_job(&a->lora, index, &job)) add_deltas(&job, a->out, a->width, a->bias, a->lora.delta_stride);
}

// Computes rows [first_row, end_row) of out. The LoRA chunks must name only those rows.
static void linear_rows(const linear_arguments *a, member *me, long first_row, long end_row) {
    const weight *w = &a->w;
    const long count = end_row - first_row, places = places_of(w);
    // Blocks of the input that stay in the second-level cache while the weights stream past.
    long depth = round_up(ceil_div(places, ceil_div(places, MAX_DEPTH)), QUAD);
    long blocks = ceil_div(count, min(MAX_INPUT_ROWS, INPUT_BYTES_IN_CACHE / sizeof(float) / depth));
    const long at_once = w->coding && count == 1 ? 2 : 1;
    long panels = ceil_div(w->rows, PANEL), panels_per_task = depth < places ? 4 : at_once;
    long tasks_per_block = ceil_div(panels, panels_per_task), step = PANEL * size_of(w->type);

    upcoming u = {0};
    input_block x = {0};
    if (count <= TILE_ROWS) // the GEMM is then bound by memory too: do LoRA first, while others steal panels
        run_other_jobs(a, me, &u);
    EACH_TASK(task, me, blocks * tasks_per_block) {
        long block = task / tasks_per_block, first = task % tasks_per_block * panels_per_task;
        long end = min(first + panels_per_task, panels);
        for (long k = 0; k < places; k += depth) {
            hold_inputs(a, &x, first_row + count * block / blocks, first_row + count * (block + 1) / blocks, k,
                        min(depth, places - k));
            for (long panel = first; panel < end; panel += at_once) {
                const char *next = panel + 1 < end      ? panel_of(w, panel + 1) + k * step
                                   : k + depth < places ? panel_of(w, first) + (k + depth) * step
                                                        : panel_of(w, end % panels);
                const slab floats = {panel_of(w, panel) + k * step, next, w->type, panel, k, x.depth};
                if (at_once == 2) multiply_one_row(a, &x, panel);
                else if (w->coding) multiply_codes(a, me, &u, &x, panel);
                else multiply_rows(a, me, &u, &x, floats);
            }
        }
    }
    add_lora(a, me, &u);
}

void linear(const linear_arguments *a, member *me) { linear_rows(a, me, 0, a->count); }
