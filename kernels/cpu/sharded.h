// LoRA with both factors cut over the TP ranks. Between these two ops, the ranks add up their sums.
#pragma once
#include "lora.h"

typedef struct {
    float *out;
    const float *x, *bias; // x starts at the first input that this rank's A has
    float *sums;           // [position in order][part][sums_width]
    long sums_width, x_stride, depth, type;
    long first_output, outputs; // the columns that this rank's B has. With 0 outputs, it has all of each part's
    routing lora;
} sharded_arguments;

INLINE float *sums_of(const sharded_arguments *a, const lora_job *job, long index, long row) {
    return a->sums + ((job->rows - a->lora.order + row) * a->lora.parts + index % a->lora.parts) * a->sums_width;
}

void shrink_sharded(const sharded_arguments *a, member *me) {
    lora_job job;
    EACH_TASK(index, me, job_count(&a->lora)) {
        if (!find_job(&a->lora, index, a->depth, a->type, &job)) continue;
        EACH_TILE(tile, &job) {
            float shrunk[TILE_ROWS][RANKS_AT_ONCE];
            shrink_tile(&job, tile, a->x, a->x_stride, a->depth, a->type, shrunk);
            for (long row = 0; row < tile.rows; row++)
                memcpy(sums_of(a, &job, index, tile.first + row) + tile.j, shrunk[row], tile.ranks * sizeof(float));
        }
    }
}

// Adds to `out`, which holds W x + bias. The gain and the offset apply to all columns, also those that B lacks.
void expand_sharded(const sharded_arguments *a, member *me) {
    const routing *r = &a->lora;
    lora_job job;
    EACH_TASK(index, me, job_count(r)) {
        if (!find_job(r, index, a->depth, a->type, &job)) continue;
        lora_job own = job;
        if (a->outputs) {
            const long fewer = round_up(job.width, ROW_ALIGNMENT) - round_up(a->outputs, ROW_ALIGNMENT);
            own.b -= job.expert * job.rank * fewer * size_of(a->type);
            own.width = a->outputs, own.deltas += a->first_output;
        }
        EACH_TILE(tile, &own) {
            float shrunk[TILE_ROWS][RANKS_AT_ONCE];
            for (long row = 0; row < tile.rows; row++)
                memcpy(shrunk[row], sums_of(a, &job, index, tile.first + row) + tile.j, tile.ranks * sizeof(float));
            expand_tile(&own, tile, shrunk, a->type, r->delta_stride);
        }
        for (long row = 0, end = a->first_output + a->outputs; a->outputs && row < job.row_count; row++) {
            memset(job.deltas + row * r->delta_stride, 0, a->first_output * sizeof(float));
            memset(job.deltas + row * r->delta_stride + end, 0, (job.width - end) * sizeof(float));
        }
        add_deltas(&job, (base_product){a->out, r->bounds[r->parts], a->bias}, r->delta_stride);
    }
}
