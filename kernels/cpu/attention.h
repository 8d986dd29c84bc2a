// Paged attention. A block holds, per KV head, keys as [padded size][BLOCK] and then values as [BLOCK][padded size].
// Keys are visited in spans that start at fixed positions, and a masked key adds an exact zero, so a query's result
// does not depend on the queries that share its tile.
#pragma once
#include "product.h"
#include "team.h"

enum { SPAN = 16 * BLOCK };

typedef struct {
    float *qkv;
    char *cache;
    const int32_t *positions, *block_tables;
    long type, qkv_stride, table_stride, heads, kv_heads, head_size;
    double key_scale, value_scale; // the cache holds them divided by these, which are 1 unless it is FLOAT8
} paged;

INLINE long padded_size(const paged *p) { return round_up(p->head_size, 16); }
INLINE long keys_bytes(const paged *p) { return BLOCK * padded_size(p) * size_of(p->type); }
INLINE float *head_of(const paged *p, long token, long head) {
    return p->qkv + token * p->qkv_stride + head * p->head_size;
}
INLINE char *keys_of(const paged *p, long row, long position, long kv_head) {
    long block = p->block_tables[row * p->table_stride + position / BLOCK];
    return p->cache + (block * p->kv_heads + kv_head) * 2 * keys_bytes(p);
}

typedef struct {
    paged p;
    const int32_t *rows;
    const float *rotary, *query_scales; // [position][cosines, then sines]; [position], or null
    long pairs, count;
} store_kv_arguments;

INLINE void store_head(long type, const paged *p, char *keys, char *values, const float *key, const float *value) {
    const float key_scale = type == FLOAT8 ? p->key_scale : 1, value_scale = type == FLOAT8 ? p->value_scale : 1;
    const long size = p->head_size;
    for (long i = 0; i < size; i++) put(type, keys, i * BLOCK, key[i] / key_scale);
    for (long i = 0; i < size; i++) put(type, values, i, value[i] / value_scale);
}

void store_kv(const store_kv_arguments *a, member *me) {
    const paged *p = &a->p;
    EACH_TASK(token, me, a->count) {
        if (a->rows[token] < 0) continue;
        long position = p->positions[token], offset = position % BLOCK * size_of(p->type);
        const float *angles = a->rotary + position * 2 * a->pairs;
        for (long head = 0; head < p->heads + p->kv_heads; head++)
            for (long i = 0, left; (left = a->pairs - i) > 0; i += LANES) {
                float *first = head_of(p, token, head) + i, *second = first + a->pairs;
                vec x = load_some(first, left, 0), y = load_some(second, left, 0);
                vec cosine = load_some(angles + i, left, 0), sine = load_some(angles + a->pairs + i, left, 0);
                store_some(first, left, x * cosine - y * sine);
                store_some(second, left, y * cosine + x * sine);
            }
        if (a->query_scales)
            for (long i = 0; i < p->heads * p->head_size; i++) head_of(p, token, 0)[i] *= a->query_scales[position];
        for (long head = 0; head < p->kv_heads; head++) {
            char *keys = keys_of(p, a->rows[token], position, head);
            char *values = keys + keys_bytes(p) + offset * padded_size(p);
            const float *key = head_of(p, token, p->heads + head), *value = key + p->kv_heads * p->head_size;
            WITH_KV_TYPE(p->type, store_head(TYPE, p, keys + offset, values, key, value))
        }
    }
}

typedef struct {
    paged p;
    float *out;
    const int32_t (*tiles)[4]; // first token, tokens, context length, row of the block tables
    const float *bias, *sinks; // [head][2 * reach + 1]; [head]
    long tile_count, causal, window, reach, bias_by_key;
    double scale, soft_cap;
} attend_arguments;

typedef struct {
    vec weight; // the softmax's denominator so far, by lane
    float peak;
    long head, position, first_key, end_key;
} query;

// Turns the scores of keys [first, end) into weights, and rescales what the query has gathered to the new peak.
static void weigh(const attend_arguments *a, query *q, float *scores, long first, long end, float *gathered) {
    const long count = round_up(end - first, LANES);
    if (a->soft_cap)
        for (long i = 0; i < count; i += LANES) store(scores + i, capped(load(scores + i), a->soft_cap));
    if (a->bias) {
        const float *centre = a->bias + q->head * (2 * a->reach + 1) + a->reach;
        long index = a->bias_by_key ? first : first - q->position;
        for (long i = 0; i < count; i++) scores[i] += centre[max(-a->reach, min(a->reach, index + i))];
    }
    for (long i = 0; i < min(count, q->first_key - first); i++) scores[i] = -INFINITY;
    for (long i = max(0, q->end_key - first); i < count; i++) scores[i] = -INFINITY;
    vec peaks = splat(q->peak);
    for (long i = 0; i < count; i += LANES) peaks = larger(peaks, load(scores + i));
    float peak = max_of(peaks);
    vec shrink = exp_of(splat(q->peak - peak)), weight = q->weight * shrink;
    for (long i = 0; i < padded_size(&a->p); i += LANES) store(gathered + i, load(gathered + i) * shrink);
    for (long i = 0; i < count; i += LANES) {
        vec weights = exp_of(load(scores + i) - peak);
        store(scores + i, weights);
        weight += weights;
    }
    q->peak = peak, q->weight = weight;
}

// Computes attention for all the queries of one tile that share a KV head.
static void attend_tile(const attend_arguments *a, const int32_t *tile, long kv_head) {
    const paged *p = &a->p;
    long group = p->heads / p->kv_heads, count = tile[1] * group, size = padded_size(p), row = tile[3];
    query queries[count];
    float scaled[count][size], gathered[count][size], scores[TILE_ROWS][SPAN];
    memset(gathered, 0, sizeof gathered);
    for (long i = 0; i < count; i++) {
        long token = tile[0] + i / group, head = kv_head * group + i % group, position = p->positions[token];
        queries[i] = (query){splat(0), -1e30f, head, position, a->window ? max(0, position + 1 - a->window) : 0,
                             a->causal ? position + 1 : tile[2]};
        if (a->sinks) queries[i].peak = a->sinks[head], queries[i].weight[0] = 1;
        const float *from = head_of(p, token, head), scale = a->scale * p->key_scale;
        for (long k = 0; k < p->head_size; k++) scaled[i][k] = from[k] * scale;
    }
    long end_key = queries[count - 1].end_key;
    for (long first = queries[0].first_key / BLOCK * BLOCK, end; first < end_key; first = end) {
        end = min(end_key, (first / SPAN + 1) * SPAN);
        const char *values[SPAN / BLOCK];
        for (long key = first; key < end; key += BLOCK)
            values[(key - first) / BLOCK] = keys_of(p, row, key, kv_head) + keys_bytes(p);
        for (long i = 0, rows; i < count; i += rows) {
            rows = next_rows(count - i);
            for (long key = first; key < end; key += BLOCK) {
                if (i == 0 && key + BLOCK < end_key) {
                    const char *next = keys_of(p, row, key + BLOCK, kv_head);
                    for (long line = 0; line < 2 * keys_bytes(p); line += CACHE_LINE) prefetch(next + line);
                }
                product score = {
                    .x = scaled[i], .x_stride = size, .w = values[(key - first) / BLOCK] - keys_bytes(p),
                    .w_stride = BLOCK * size_of(p->type), .out = scores[0] + key - first, .out_stride = SPAN,
                    .depth = p->head_size,
                };
                multiply_plain(&score, rows, p->type, BLOCK);
            }
            for (long j = 0; j < rows; j++) weigh(a, &queries[i + j], scores[j], first, end, gathered[i + j]);
            product gather = {
                .x = scores[0], .x_stride = SPAN, .blocks = values, .w_stride = size * size_of(p->type),
                .start = gathered[i], .start_stride = size, .out = gathered[i], .out_stride = size,
                .depth = end - first,
            };
            multiply_plain(&gather, rows, p->type, size);
        }
    }
    for (long i = 0; i < count; i++) {
        float *out = a->out + ((tile[0] + i / group) * p->heads + queries[i].head) * p->head_size;
        float inverse = (float)p->value_scale / sum_of(queries[i].weight);
        for (long k = 0; k < p->head_size; k++) out[k] = gathered[i][k] * inverse;
    }
}

void attend(const attend_arguments *a, member *me) {
    EACH_TASK(task, me, a->tile_count * a->p.kv_heads) {
        const int32_t *tile = a->tiles[task / a->p.kv_heads];
        if (tile[1]) attend_tile(a, tile, task % a->p.kv_heads);
    }
}
