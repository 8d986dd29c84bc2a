// The GEMM of integer weights with inputs that are rounded to 8 bits. Each run of a row's inputs has its own step.
//
// A run's step keeps the sum of each pair of neighbours within 127 steps, and not only each input. So an unsigned code
// times a pair never overflows 16 bits, which x86's byte multiply needs. The usual way round that, moving the weights'
// signs onto the inputs, costs an instruction more for every product.
#pragma once
#include "linear.h"

enum { RUN = 32, RUN_QUADS = RUN / QUAD }; // as in kernels/runs.py

typedef struct {
    int8_t steps[RUN];
    int32_t start; // of the sums: it takes the middle code's product off them
    float step, sum;
} rounded_run;

long rounded_run_bytes(void) { return sizeof(rounded_run); }

#if defined(X86) && (LANES == 16 ? defined(__AVX512VNNI__) : defined(__AVXVNNI__))
#define HAS_VNNI
#elif defined(X86) && (LANES == 8 || defined(__AVX512BW__))
#define HAS_PAIRS
#endif
#define KEEP_IN_MEMORY() __asm__ volatile("" ::: "memory")
typedef long long x86_ints __attribute__((vector_size(sizeof(vec))));

// Whether a run's sums stay in pairs of 16 bits, which saves a multiply. A run of 4-bit codes has room for that.
INLINE bool has_short_sums(long codes) {
#if defined(HAS_PAIRS)
    return codes == INT4;
#else
    return false;
#endif
}

// With AVX2's 16 registers, a full tile of 8-bit codes would leave none for the ones of join_pairs.
INLINE long tile_rows(long codes) {
#if defined(HAS_PAIRS) && LANES == 8
    return codes == INT8 ? TILE_ROWS - 1 : TILE_ROWS;
#else
    return TILE_ROWS;
#endif
}

INLINE ivec join_pairs(ivec pairs) {
#if defined(HAS_PAIRS)
    return (ivec)X86(madd_epi16)((x86_ints)pairs, X86(set1_epi16)(1));
#else
    return pairs;
#endif
}

// Adds to each sum the products of its word's four unsigned codes with the four signed steps in `x`.
INLINE ivec add_quad(int codes, ivec sums, uvec words, int32_t x) {
    const ivec steps = x - (ivec){0};
#if defined(HAS_VNNI)
    return (ivec)X86(dpbusd_epi32)((x86_ints)sums, (x86_ints)words, (x86_ints)steps);
#elif defined(HAS_PAIRS)
    x86_ints pairs = X86(maddubs_epi16)((x86_ints)words, (x86_ints)steps);
    sums = has_short_sums(codes) ? (ivec)X86(add_epi16)((x86_ints)sums, pairs) : sums + join_pairs((ivec)pairs);
    __asm__ volatile("" : "+v"(sums)); // or the compiler would put off the additions, and run out of registers
    return sums;
#else
    UNROLLED for (int j = 0; j < QUAD; j++)
        sums += (ivec)(words >> 8 * j & 255) * ((ivec)((uvec)steps << (24 - 8 * j)) >> 24);
    return sums;
#endif
}

INLINE vec size_of_each(vec x) { return (vec)((uvec)x & 0x7fffffff); }

// Rounds RUN inputs. If one is not finite, neither is the step, and so no output of that row.
INLINE void round_run(long codes, const float *x, rounded_run *out) {
    typedef uint64_t pairs __attribute__((vector_size(sizeof(vec))));
    const vec rounder = splat(12582912.0f); // as in exp_of
    vec reaches = splat(0), sums = splat(0);
    UNROLLED for (int i = 0; i < RUN; i += LANES) {
        vec v = load(x + i);
        reaches = larger(reaches, larger(size_of_each(v), size_of_each(v + (vec)((pairs)v >> 32))));
    }
    const float least = 0x1p-100f, reach = max_of(reaches) / 127, step = reach > least ? reach : least;
    const float inverse = 1 / step;
    int32_t words[RUN];
    UNROLLED for (int i = 0; i < RUN; i += LANES) {
        vec shifted = load(x + i) * inverse + rounder;
        store((float *)words + i, shifted);
        sums += shifted - rounder;
    }
#pragma omp simd
    for (int i = 0; i < RUN; i++) out->steps[i] = words[i];
    const float sum = sum_of(sums);
    const int32_t start = sum == sum ? -middle_of(codes) * (int32_t)sum : 0;
    out->start = has_short_sums(codes) ? (uint16_t)start : start;
    out->step = step + sum * 0, out->sum = sum * step;
}

// Rounds `rows` rows of x into out [run][row].
static void round_tile(const weight *w, const float *x, long rows, rounded_run *out) {
    const coding *c = w->coding;
    for (long row = 0; row < rows; row++, x += w->depth)
        for (long run = 0; run < c->run_count; run++) {
            const long k = c->runs[run] * QUAD, length = c->runs[run + 1] * QUAD - k;
            const bool is_whole = c->is_in_order && length == RUN;
            float gathered[RUN];
            if (!is_whole) memset(gathered, 0, sizeof gathered), gather_inputs(c, gathered, x, k, length);
            round_run(c->codes, is_whole ? x + k : gathered, &out[run * rows + row]);
        }
}

// Adds one run's product to totals. `rows` and `codes` are constants, which puts the integer sums in registers.
INLINE void multiply_run(int rows, int codes, const coding *c, const char *panel, long run, const rounded_run *x,
                         const char *ahead, vec totals[][2]) {
    const long first = c->runs[run], group = c->groups[first];
    const char *w = panel + first * quad_bytes(codes);
    ivec sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = x[row].start - (ivec){0};
    UNROLLED for (int quad = 0; quad < RUN_QUADS; quad++) { // past a shorter run's end, the steps are zeros
        UNROLLED for (int line = 0; line < PANEL * QUAD; line += CACHE_LINE)
            prefetch(ahead + quad * PANEL * QUAD + line);
        uvec words[2];
        UNROLLED for (int v = 0; v < 2; v++)
            words[v] = codes == INT4 ? (uvec)load(w) >> 4 * v & 0x0f0f0f0f : (uvec)load(w + v * sizeof(vec));
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < 2; v++)
                sums[row][v] = add_quad(codes, sums[row][v], words[v], ((const int32_t *)x[row].steps)[quad]);
        w += quad_bytes(codes);
    }
    KEEP_IN_MEMORY();
    const vec scales[2] = {scales_of(c, panel, group, 0), scales_of(c, panel, group, 1)};
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < 2; v++) {
            vec sum = __builtin_convertvector(has_short_sums(codes) ? join_pairs(sums[row][v]) : sums[row][v], vec);
            totals[row][v] = mul_add(sum * scales[v], splat(x[row].step), totals[row][v]);
        }
    KEEP_IN_MEMORY();
    if (c->has_zeros)
        UNROLLED for (int v = 0; v < 2; v++) {
            vec offsets = ((float)middle_of(codes) - zeros_of(c, panel, group, v)) * scales[v];
            UNROLLED for (int row = 0; row < rows; row++)
                totals[row][v] = mul_add(offsets, splat(x[row].sum), totals[row][v]);
        }
}

INLINE void multiply_runs(int rows, int codes, const coding *c, const char *panel, const rounded_run *x,
                          const fetch *fetches, vec totals[][2]) {
    for (long run = 0; run < c->run_count; fetches++)
        for (long i = 0; i < fetches->steps; i++, run++)
            multiply_run(rows, codes, c, panel, run, x + run * rows, fetches->from + i * PANEL * RUN, totals);
}

static __attribute__((noinline)) void multiply_tile(long rows, const coding *c, const char *panel, const rounded_run *x,
                                                    const fetch *fetches, vec totals[restrict][2]) {
    switch (c->codes) {
        CASE(CODES, INT8, WITH_ROWS(rows, multiply_runs(ROWS, CODES, c, panel, x, fetches, totals)))
        CASE(CODES, INT4, WITH_ROWS(rows, multiply_runs(ROWS, CODES, c, panel, x, fetches, totals)))
    }
}

typedef struct {
    rounded_run *rounded; // scratch: [tile][run][row of the tile]
    long most_runs;       // of any expert's weight. The scratch has that many for each row
    linear_arguments linear;
} integer_linear_arguments;

static long tile_count(const linear_arguments *a) { return ceil_div(a->count, tile_rows(a->w.coding->codes)); }

// A task is a panel, and a block of tiles that stays in the second-level cache while the weights stream past.
static long integer_tasks(const linear_arguments *a) {
    const long tile_bytes = tile_rows(a->w.coding->codes) * a->w.coding->run_count * sizeof(rounded_run);
    return ceil_div(tile_count(a), max(1, INPUT_BYTES_IN_CACHE / tile_bytes)) * ceil_div(a->w.rows, PANEL);
}

// Multiplies a block of tiles by one panel. The first tile fetches the next panel, and the rest adapters.
static void multiply_tiles(const integer_linear_arguments *i, const task_list *t, long task, member *me, upcoming *u) {
    const linear_arguments *a = &t->own;
    const coding *c = a->w.coding;
    const long tiles = tile_count(a), panels = ceil_div(a->w.rows, PANEL), panel = task % panels;
    const long block = task / panels, blocks = (t->end_task - t->first_task) / panels;
    const long first = tiles * block / blocks, end = tiles * (block + 1) / blocks;
    const long column = a->first_column + panel * PANEL, width = min(PANEL, a->w.rows - panel * PANEL);
    const char *codes = panel_of(&a->w, panel), *next = panel + 1 < panels ? panel_of(&a->w, panel + 1) : t->after;
    for (long at = c->scales_at; at < c->panel_bytes; at += CACHE_LINE) prefetch(next + at);
    for (long tile = first; tile < end; tile++) {
        const long row = first_row_of(a, tile, tiles), rows = first_row_of(a, tile + 1, tiles) - row;
        fetch fetches[2 * MAX_CLAIMED + 1];
        if (tile == first) fetches[0] = (fetch){next, c->run_count};
        else plan_fetches(a, me, u, (fetch){codes, c->run_count}, PANEL * RUN, fetches);
        vec totals[TILE_ROWS][2];
        prefetch_outputs(a, row, rows, column);
        for (long r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < 2; v++) totals[r][v] = a->bias ? load(a->bias + column + v * LANES) : splat(0);
        multiply_tile(rows, c, codes, i->rounded + row * i->most_runs, fetches, totals);
        for (long r = 0; r < rows; r++)
            for (int v = 0; v < 2 && v * LANES < width; v++)
                store_some(a->out + (row + r) * a->width + column + v * LANES, width - v * LANES, totals[r][v]);
        run_fetched_jobs(a, u);
    }
}

void integer_linear(const integer_linear_arguments *i, member *me) {
    const linear_arguments *a = &i->linear;
    task_list t = list_tasks(a, tile_count);
    EACH_TASK(task, me, t.total) {
        const long tile = seek(&t, task), tiles = t.end_task - t.first_task;
        const long row = first_row_of(&t.own, tile, tiles), rows = first_row_of(&t.own, tile + 1, tiles) - row;
        round_tile(&t.own.w, a->x + row * a->w.depth, rows, i->rounded + row * i->most_runs);
    }
    barrier(me);

    t = list_tasks(a, integer_tasks);
    upcoming u = {0};
    if (is_thin(&t, tile_rows(a->w.coding->codes))) run_other_jobs(a, me, &u);
    EACH_TASK(task, me, t.total) multiply_tiles(i, &t, seek(&t, task), me, &u);
    add_lora(a, me, &u);
}
