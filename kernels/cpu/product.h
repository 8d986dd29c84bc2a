// The one inner loop behind the GEMM, LoRA's expand and both halves of attention:
// out[row][column] = start[row][column] + x[row][0] * w[0][column] + x[row][1] * w[1][column] + ..., in that order.
#pragma once
#include "simd.h"

enum { TILE_ROWS = LANES == 16 ? 12 : 6, PANEL = 2 * LANES, CACHE_LINE = 64, ROW_ALIGNMENT = 16, BLOCK = 16 };

// A packed tile's rows of x lie INPUT_STRIDE apart. A constant stride saves a register per row. The extra cache line
// spreads the rows over the cache's sets; at most models' widths, they would all fall in one.
enum { MAX_DEPTH = 2048, INPUT_STRIDE = MAX_DEPTH + CACHE_LINE / sizeof(float) };

enum { TRICKLES = LANES == 16 }; // whether a step makes a second prefetch; narrower tiles have no time for it

// For `steps` steps of its depth, a packed tile prefetches from `from` on, as fast as it reads its own weights.
typedef struct {
    const char *from;
    long steps;
} fetch;

typedef struct {
    const float *x, *start; // start may be null, for zeros
    const char *w, *const *blocks; // blocks, if given, stand in for w: each holds BLOCK of its rows
    float *out;
    long x_stride, start_stride, out_stride; // in floats
    long w_stride;                           // in bytes
    long depth;
    const fetch *fetches; // their steps add up to the depth
    const char *trickle;  // a second address to prefetch from, at `pace` bytes a step, if TRICKLES
    long pace;
} product;

INLINE void prefetch(const char *address) { __builtin_prefetch(address, 0, 2); }

// Whether a panel's word holds columns j and j + LANES, which makes widening a shift and a mask.
INLINE bool shares_words(long type) { return type == BFLOAT16 && !INTERLEAVES; }

INLINE void tile_step(int rows, int vectors, int type, bool packed, vec sums[][8], const float *x, long x_stride,
                      const char *w) {
    vec weights[8];
    if (packed && shares_words(type)) {
        uvec words = (uvec)load(w);
        weights[0] = (vec)(words << 16), weights[1] = (vec)(words & 0xffff0000u);
    } else {
        UNROLLED for (int v = 0; v < vectors; v++) weights[v] = widen_in_row(type, w, v);
    }
    UNROLLED for (int v = 0; type == FLOAT32 && v < vectors; v++) weights[v] = held(weights[v]);
    UNROLLED for (int row = 0; row < rows; row++) {
        vec factor = splat(x[row * x_stride]);
        UNROLLED for (int v = 0; v < vectors; v++) sums[row][v] = mul_add(factor, weights[v], sums[row][v]);
    }
}

INLINE void packed_steps(int rows, int type, vec sums[][8], const product *p) {
    const long step = PANEL * size_of(type), pace = p->pace;
    const float *x = p->x;
    const char *w = p->w, *trickle = p->trickle;
    for (const fetch *next = p->fetches; x < p->x + p->depth; next++) {
        const char *ahead = next->from;
#if LANES == 16 // with fewer lanes, a full tile needs every register, and the compiler would spill
#pragma GCC unroll 2
#endif
        for (const float *end = x + next->steps; x < end; x++, w += step, ahead += step) {
            UNROLLED for (int line = 0; line < step; line += CACHE_LINE) prefetch(ahead + line);
            if (TRICKLES) prefetch(trickle), trickle += pace;
            tile_step(rows, 2, type, true, sums, x, INPUT_STRIDE, w);
        }
    }
}

INLINE void plain_steps(int rows, int vectors, int type, vec sums[][8], const product *p, long column) {
    const long w_stride = p->w_stride, x_stride = p->x_stride;
    for (long k = 0, run = p->blocks ? BLOCK : p->depth; k < p->depth; k += run) {
        const char *w = (p->blocks ? p->blocks[k / BLOCK] : p->w) + column * size_of(type);
        for (const float *x = p->x + k, *end = p->x + min(k + run, p->depth); x < end; x++, w += w_stride)
            tile_step(rows, vectors, type, false, sums, x, x_stride, w);
    }
}

// The first four arguments are constants wherever this is inlined, which puts the sums in registers.
INLINE void tile(int rows, int vectors, int type, bool packed, const product *p, long column) {
    vec sums[TILE_ROWS][8];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[row][v] = p->start ? load_in_row(type, p->start + row * p->start_stride + column, v) : splat(0);
    if (packed) packed_steps(rows, type, sums, p);
    else plain_steps(rows, vectors, type, sums, p, column);
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++)
            store_in_row(type, p->out + row * p->out_stride + column, v, sums[row][v]);
}

// Runs `body` with `name` as a constant, so that each case is compiled by itself.
#define CASE(name, value, body) case value: { enum { name = value }; body; break; }
#define WITH_TYPE(type, body) \
    switch (type) { CASE(TYPE, FLOAT32, body) CASE(TYPE, FLOAT16, body) CASE(TYPE, BFLOAT16, body) }
#define WITH_KV_TYPE(type, body) \
    switch (type) { CASE(TYPE, FLOAT8, body) default: WITH_TYPE(type, body) }
#define UP_TO_3(body) CASE(ROWS, 1, body) CASE(ROWS, 2, body) CASE(ROWS, 3, body)
#define UP_TO_6(body) UP_TO_3(body) CASE(ROWS, 4, body) CASE(ROWS, 5, body) CASE(ROWS, 6, body)
#if LANES == 16
#define UP_TO_9(body) UP_TO_6(body) CASE(ROWS, 7, body) CASE(ROWS, 8, body) CASE(ROWS, 9, body)
#define WITH_ROWS(rows, body) \
    switch (rows) { UP_TO_9(body) CASE(ROWS, 10, body) CASE(ROWS, 11, body) CASE(ROWS, 12, body) }
#define WITH_HALF_THE_ROWS(rows, body) switch (rows) { UP_TO_6(body) }
#else
#define WITH_ROWS(rows, body) switch (rows) { UP_TO_6(body) }
#define WITH_HALF_THE_ROWS(rows, body) switch (rows) { UP_TO_3(body) }
#endif

// Multiplies by one panel of a packed weight, which is [depth][PANEL].
static __attribute__((noinline)) void multiply_panel(const product *p, long rows, long type) {
    WITH_TYPE(type, WITH_ROWS(rows, tile(ROWS, 2, TYPE, true, p, 0)))
}

INLINE void strips(int rows, int type, const product *p, long width) {
    long column = 0;
    if (rows == 1) // few rows need more columns to hide the latency of a multiply-add
        for (; column + 8 * LANES <= width; column += 8 * LANES) tile(rows, 8, type, false, p, column);
    if (rows <= TILE_ROWS / 2)
        for (; column + 4 * LANES <= width; column += 4 * LANES) tile(rows, 4, type, false, p, column);
    for (; column + 2 * LANES <= width; column += 2 * LANES) tile(rows, 2, type, false, p, column);
    if (PANEL > ROW_ALIGNMENT && column < width) tile(rows, 1, type, false, p, column);
}

// Multiplies by a row-major matrix. `width` is a multiple of ROW_ALIGNMENT.
static __attribute__((noinline)) void multiply_plain(const product *p, long rows, long type, long width) {
    WITH_KV_TYPE(type, WITH_ROWS(rows, strips(ROWS, TYPE, p, width)))
}

// Returns the next tile's rows when `left` remain. Tiles are made equal, since a thin last one would run slowly.
INLINE long next_rows(long left) { return ceil_div(left, ceil_div(left, TILE_ROWS)); }
