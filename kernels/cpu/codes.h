// Quantised weights. A panel holds its codes, then each group's scales, and then any zeros.
//
// The columns are sorted by group, and each group is padded to whole quads of four. A quad has a 32-bit word for each
// of the panel's rows, with a code in each byte. At 4 bits, rows j and j + LANES share a word, j in the low nibbles.
#pragma once
#include "product.h"
#include "team.h"

enum { INT8, INT4, FP8, TABLE4 }; // in the order of weight_format.Codes
enum { QUAD = 4 };

typedef struct {
    long codes, scale_type, has_zeros;
    long panel_bytes, scales_at, zeros_at;
    long quad_count, run_count, is_in_order; // in order, place i has column i, and there is no padding
    const int32_t *columns;                  // [quad][QUAD]: the column at each place, or -1
    const int32_t *groups;                   // [quad]
    const int32_t *runs;                     // [run + 1]: where each of kernels/runs.py's runs starts, in quads
    const float *table;
} coding;

#define WITH_CODES(codes, body) \
    switch (codes) { CASE(CODES, INT8, body) CASE(CODES, INT4, body) CASE(CODES, FP8, body) CASE(CODES, TABLE4, body) }

INLINE bool has_nibbles(long codes) { return codes == INT4 || codes == TABLE4; }
INLINE long quad_bytes(long codes) { return PANEL * QUAD / (has_nibbles(codes) ? 2 : 1); }
INLINE long middle_of(long codes) { return codes == INT8 ? 128 : codes == INT4 ? 8 : 0; }

typedef struct {
    const coding *coding;
    char *data; // all zeros at first
    const uint8_t *codes, *zeros;
    const char *scales;
    long first_row, row_count, depth, group_count;
} pack_codes_arguments;

static void pack_row(const pack_codes_arguments *a, long row) {
    const coding *c = a->coding;
    const long given = row - a->first_row, lane = row % PANEL;
    const long step = quad_bytes(c->codes), size = size_of(c->scale_type);
    const bool is_high = has_nibbles(c->codes) && lane >= LANES;
    char *panel = a->data + row / PANEL * c->panel_bytes, *to = panel + (lane - is_high * LANES) * QUAD;
    const uint8_t *codes = a->codes + given * a->depth;
    const int32_t *columns = c->columns;
    const bool is_in_order = c->is_in_order;
    for (long quad = 0, count = c->quad_count; quad < count; quad++, to += step, columns += QUAD) {
        uint32_t own = 0, packed; // a quad's four bytes at once
        if (is_in_order) memcpy(&own, codes + quad * QUAD, QUAD);
        else for (int i = 0; i < QUAD; i++) own |= (uint32_t)(columns[i] < 0 ? 0 : codes[columns[i]]) << 8 * i;
        memcpy(&packed, to, QUAD);
        packed |= own << 4 * is_high;
        memcpy(to, &packed, QUAD);
    }
    for (long group = 0; group < a->group_count; group++) {
        long from = given * a->group_count + group;
        memcpy(panel + c->scales_at + (group * PANEL + lane) * size, a->scales + from * size, size);
        if (c->has_zeros) panel[c->zeros_at + group * PANEL + lane] = a->zeros[from];
    }
}

// A task is a panel, since its rows share bytes.
void pack_codes(const pack_codes_arguments *a, member *me) {
    const long first = a->first_row / PANEL * PANEL, end = a->first_row + a->row_count;
    EACH_TASK(task, me, ceil_div(end - first, PANEL))
        for (long row = max(a->first_row, first + task * PANEL); row < min(end, first + (task + 1) * PANEL); row++)
            pack_row(a, row);
}

// The scales and the zeros of one group, for vector `v` of the panel's rows.
INLINE vec scales_of(const coding *c, const char *panel, long group, int v) {
    const long index = group * PANEL + v * LANES;
    if (c->scale_type == FLOAT16) return widen(FLOAT16, panel + c->scales_at + 2 * index);
    if (c->scale_type == BFLOAT16) return widen(BFLOAT16, panel + c->scales_at + 2 * index);
    return load(panel + c->scales_at + 4 * index);
}

INLINE vec zeros_of(const coding *c, const char *panel, long group, int v) {
    if (!c->has_zeros) return splat(middle_of(c->codes));
    return __builtin_convertvector(widen_bytes(panel + c->zeros_at + group * PANEL + v * LANES), vec);
}

// Returns table[codes & 15].
INLINE vec look_up(const float *table, uvec codes) {
#if defined(X86) && LANES == 16
    return _mm512_permutexvar_ps((__m512i)codes, load(table));
#elif defined(X86)
    vec low = _mm256_permutevar8x32_ps(load(table), (__m256i)codes);
    return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(load(table + LANES), (__m256i)codes), (vec)(codes << 28));
#else
    vec v;
    UNROLLED for (int i = 0; i < LANES; i++) v[i] = table[codes[i] & 15];
    return v;
#endif
}

// The values of the codes at place `j` of a quad, before any zero is taken off.
INLINE vec values_of(int codes, const float *table, const char *quad, int j, int v) {
    uvec words = (uvec)load(has_nibbles(codes) ? quad : quad + v * sizeof(vec)) >> (8 * j + 4 * v * has_nibbles(codes));
    if (codes == TABLE4) return look_up(table, words);
    if (codes == FP8) return from_fp8(words);
    return __builtin_convertvector((ivec)(words & (codes == INT4 ? 15 : 255)), vec);
}

// Works out the weights at places [k, k + depth) of `count` panels. With x, it adds their products with x to out
// [count][PANEL], in the order of product.h. Without, it writes them to out [depth][PANEL]. Either way it prefetches
// the same places `ahead` bytes further on.
INLINE void decode(int codes, int count, const coding *c, const char *const *panels, long ahead, long k, long depth,
                   const float *x, float *out) {
    const long end = (k + depth) / QUAD;
    const int32_t *groups = c->groups;
    _Alignas(vec) float table[16];
    if (codes == TABLE4) memcpy(table, c->table, sizeof table);
    vec sums[4], scales[4], offsets[4];
    UNROLLED for (int v = 0; v < 2 * count; v++) sums[v] = x ? load(out + v * LANES) : splat(0);
    for (long quad = k / QUAD; quad < end;) {
        const long group = groups[quad];
        UNROLLED for (int v = 0; v < 2 * count; v++) {
            if (v % 2) prefetch(panels[v / 2] + ahead + c->scales_at + group * PANEL * size_of(c->scale_type));
            scales[v] = scales_of(c, panels[v / 2], group, v % 2);
            offsets[v] = -zeros_of(c, panels[v / 2], group, v % 2) * scales[v];
        }
        do {
            const long at = quad * quad_bytes(codes);
            UNROLLED for (int i = 0; i < count; i++)
                UNROLLED for (int line = 0; line < quad_bytes(codes); line += CACHE_LINE)
                    prefetch(panels[i] + ahead + at + line);
            UNROLLED for (int j = 0; j < QUAD; j++)
                UNROLLED for (int v = 0; v < 2 * count; v++) {
                    vec weights = mul_add(values_of(codes, table, panels[v / 2] + at, j, v % 2), scales[v], offsets[v]);
                    if (x) sums[v] = mul_add(splat(x[quad * QUAD + j - k]), weights, sums[v]);
                    else store(out + (quad * QUAD + j - k) * PANEL + v * LANES, weights);
                }
        } while (++quad < end && groups[quad] == group);
    }
    UNROLLED for (int v = 0; x && v < 2 * count; v++) store(out + v * LANES, sums[v]);
}

static __attribute__((noinline)) void dequantise(const coding *c, const char *panel, const char *next, long k,
                                                 long depth, float *out) {
    WITH_CODES(c->codes, decode(CODES, 1, c, &panel, next - panel, k, depth, 0, out))
}

// One panel would leave only two sums to work on, and each multiply-add would wait for the one before it.
static __attribute__((noinline, nonnull)) void multiply_two_panels(const coding *c, const char *first,
                                                                   const char *second, long k, long depth,
                                                                   const float *x, float *out) {
    const char *const panels[2] = {first, second};
    WITH_CODES(c->codes, decode(CODES, 2, c, panels, 2 * c->panel_bytes, k, depth, x, out))
}

// Copies the inputs of places [k, k + depth), with zeros for the padding.
INLINE void gather_inputs(const coding *c, float *out, const float *x, long k, long depth) {
    if (c->is_in_order) memcpy(out, x + k, depth * sizeof(float));
    else
        for (long i = 0; i < depth; i++) out[i] = c->columns[k + i] < 0 ? 0 : x[c->columns[k + i]];
}
