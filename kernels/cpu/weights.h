// Weights, packed into panels: writing floats into them, and reading rows of either kind back.
#pragma once
#include "codes.h"

typedef struct {
    char *data; // floats lie as [panel][depth][PANEL], with zeros past the last row
    long type, rows, depth; // the type of its floats, and of adapters
    const coding *coding;   // null for floats
} weight;

long panel_width(void) { return PANEL; }

INLINE long places_of(const weight *w) { return w->coding ? w->coding->quad_count * QUAD : w->depth; }

INLINE const char *panel_of(const weight *w, long panel) {
    return w->data + panel * (w->coding ? w->coding->panel_bytes : w->depth * PANEL * size_of(w->type));
}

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

static void dequantise_row(const weight *w, long row, float *out) {
    enum { STAGED_DEPTH = 128 };
    _Alignas(vec) float staged[STAGED_DEPTH][PANEL];
    const char *panel = panel_of(w, row / PANEL);
    for (long k = 0, depth; (depth = min(STAGED_DEPTH, places_of(w) - k)) > 0; k += depth) {
        dequantise(w->coding, panel, panel, k, depth, staged[0]);
        for (long i = 0; i < depth; i++)
            if (w->coding->columns[k + i] >= 0) out[w->coding->columns[k + i]] = staged[i][row % PANEL];
    }
}

void embed(const embed_arguments *a, member *me) {
    const weight *w = &a->w;
    EACH_TASK(i, me, a->count) {
        long row = a->tokens[i] - a->first_token, from = packed_index(w, row);
        float *out = a->out + i * w->depth;
        if (row < 0 || row >= w->rows) memset(out, 0, w->depth * sizeof(float));
        else if (w->coding) dequantise_row(w, row, out);
        else
            for (long k = 0; k < w->depth; k++) out[k] = get(w->type, w->data, from + k * PANEL);
    }
}
