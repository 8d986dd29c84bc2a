// The GEMM. A batch with many adapters reads more adapter bytes than base bytes. The GEMM is bound by arithmetic and
// leaves the memory idle, so its tiles prefetch the next LoRA jobs' factors as they run.
#pragma once
#include "lora.h"
#include "weights.h"

enum { INPUT_BYTES_IN_CACHE = 256 << 10, MAX_INPUT_ROWS = 96, MAX_CLAIMED = 8 };

// Without experts, all of this is null, and one weight serves every row.
typedef struct {
    const int32_t *bounds; // expert e has rows bounds[e] to bounds[e + 1]
    const weight *weights;
    long count;
} expert_stack;

typedef struct {
    weight w;
    float *out;
    const float *x, *bias; // the bias is followed by a panel of padding
    long first_row, count;
    long width, first_column; // w makes the columns of out from first_column on. LoRA is added to all of them
    expert_stack experts;
    routing lora;
} linear_arguments;

// Walks over the tasks of all experts. They form one list, so that no expert waits for the one before it.
typedef struct {
    const linear_arguments *all;
    long (*tasks_of)(const linear_arguments *);
    linear_arguments own; // the current expert's weight, bias and rows
    const char *after;    // the weights that are read after this expert's
    long expert, first_task, end_task, total, active;
} task_list;

// Returns the next expert that has rows, or the number of experts.
INLINE long next_expert(const expert_stack *s, long expert) {
    while (++expert < s->count && s->bounds[expert] == s->bounds[expert + 1]) {}
    return expert;
}

static void advance(task_list *t) {
    const expert_stack *s = &t->all->experts;
    const long expert = t->expert = next_expert(s, t->expert), next = next_expert(s, expert);
    t->own.w = s->weights[expert], t->after = s->weights[next < s->count ? next : expert].data;
    t->own.first_row = s->bounds[expert], t->own.count = s->bounds[expert + 1] - s->bounds[expert];
    if (t->all->bias) t->own.bias = t->all->bias + expert * t->all->width;
    t->first_task = t->end_task, t->end_task += t->tasks_of(&t->own);
}

static task_list list_tasks(const linear_arguments *a, long (*tasks_of)(const linear_arguments *)) {
    task_list t = {.all = a, .tasks_of = tasks_of, .own = *a, .after = a->w.data, .expert = -1};
    if (!a->experts.count) t.end_task = tasks_of(a), t.active = 1;
    for (; next_expert(&a->experts, t.expert) < a->experts.count; t.active++) advance(&t);
    t.total = t.end_task;
    return t;
}

// Moves to the expert that has this task, and returns the task's number among that expert's.
static long seek(task_list *t, long task) {
    if (task < t->first_task) t->expert = -1, t->end_task = 0;
    while (task >= t->end_task) advance(t);
    return task - t->first_task;
}

// Whether each weight serves only one tile of `rows`. The GEMM is then bound by memory, and cannot hide LoRA's reads.
INLINE bool is_thin(const task_list *t, long rows) {
    const expert_stack *s = &t->all->experts;
    return (s->count ? s->bounds[s->count] : t->all->count) <= rows * t->active;
}

// The LoRA jobs that a member has claimed and not yet run. [next, end) is what is left to prefetch of the last A and B.
typedef struct {
    long count;
    lora_job jobs[MAX_CLAIMED];
    const char *next[2], *end[2];
} upcoming;

static bool claim_job(const linear_arguments *a, member *me, upcoming *u) {
    lora_job *job = &u->jobs[u->count];
    long index;
    do index = next_task(me, ADAPTER_QUEUE, job_count(&a->lora));
    while (index >= 0 && !find_job(&a->lora, index, a->w.depth, a->w.type, job));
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
    for (long i = 0; i < u->count - kept; i++)
        start_job(&u->jobs[i], a->x, a->w.depth, a->w.type, a->lora.delta_stride);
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
    if (!job_count(&a->lora)) return;
    run_other_jobs(a, me, u);
    barrier(me);
    lora_job job;
    EACH_TASK(index, me, job_count(&a->lora))
        if (find_job(&a->lora, index, a->w.depth, a->w.type, &job))
            finish_job(&job, (base_product){a->out, a->width, a->bias}, a->w.type, a->lora.delta_stride);
}

// Returns where one of `shares` equal shares of the rows starts.
INLINE long first_row_of(const linear_arguments *a, long share, long shares) {
    return a->first_row + a->count * share / shares;
}

// How one weight's product is cut into tasks. A block of the input stays in the second-level cache while the weights
// stream past.
typedef struct {
    long places, depth, blocks, panels, at_once, panels_per_task, tasks_per_block;
} cutting;

static cutting cut(const linear_arguments *a) {
    cutting c = {.places = places_of(&a->w), .panels = ceil_div(a->w.rows, PANEL)};
    c.depth = round_up(ceil_div(c.places, ceil_div(c.places, MAX_DEPTH)), QUAD);
    c.blocks = ceil_div(a->count, min(MAX_INPUT_ROWS, INPUT_BYTES_IN_CACHE / sizeof(float) / c.depth));
    c.at_once = a->w.coding && a->count == 1 ? 2 : 1;
    c.panels_per_task = c.depth < c.places ? 4 : c.at_once;
    c.tasks_per_block = ceil_div(c.panels, c.panels_per_task);
    return c;
}

static long product_tasks(const linear_arguments *a) {
    const cutting c = cut(a);
    return c.blocks * c.tasks_per_block;
}

static void run_product_task(const task_list *t, const cutting *c, long task, member *me, upcoming *u, input_block *x) {
    const linear_arguments *a = &t->own;
    const weight *w = &a->w;
    const long block = task / c->tasks_per_block, first = task % c->tasks_per_block * c->panels_per_task;
    const long end = min(first + c->panels_per_task, c->panels), step = PANEL * size_of(w->type);
    const char *after = end < c->panels ? panel_of(w, end) : block + 1 < c->blocks ? w->data : t->after;
    const long first_row = first_row_of(a, block, c->blocks), end_row = first_row_of(a, block + 1, c->blocks);
    for (long k = 0; k < c->places; k += c->depth) {
        hold_inputs(a, x, first_row, end_row, k, min(c->depth, c->places - k));
        for (long panel = first; panel < end; panel += c->at_once) {
            const char *next = panel + 1 < end            ? panel_of(w, panel + 1) + k * step
                               : k + c->depth < c->places ? panel_of(w, first) + (k + c->depth) * step
                                                          : after;
            const slab floats = {panel_of(w, panel) + k * step, next, w->type, panel, k, x->depth};
            if (c->at_once == 2) multiply_one_row(a, x, panel);
            else if (w->coding) multiply_codes(a, me, u, x, panel);
            else multiply_rows(a, me, u, x, floats);
        }
    }
}

void linear(const linear_arguments *a, member *me) {
    task_list t = list_tasks(a, product_tasks);
    upcoming u = {0};
    input_block x = {0};
    cutting c;
    long cut_expert = -2;
    if (is_thin(&t, TILE_ROWS)) run_other_jobs(a, me, &u); // LoRA goes first, while others steal panels
    EACH_TASK(task, me, t.total) {
        const long own_task = seek(&t, task);
        if (cut_expert != t.expert) c = cut(&t.own), cut_expert = t.expert;
        run_product_task(&t, &c, own_task, me, &u, &x);
    }
    add_lora(a, me, &u);
}
