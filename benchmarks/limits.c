// What limits.py times. Each function runs on every thread, and returns a sum so that its work cannot be dropped.
#include <omp.h>

#include "simd.h"

enum { CHAINS = 12, STREAMS = 4 };

long flops_per_round(void) { return 2 * CHAINS * LANES; }

float multiply_add(long rounds, long threads) {
    float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
    {
        vec sums[CHAINS];
        UNROLLED for (int i = 0; i < CHAINS; i++) sums[i] = splat(i);
        for (long round = 0; round < rounds; round++)
            UNROLLED for (int i = 0; i < CHAINS; i++) sums[i] = mul_add(splat(1e-3f), splat(threads), sums[i]);
        UNROLLED for (int i = 0; i < CHAINS; i++) total += sum_of(sums[i]);
    }
    return total;
}

float read_all(const float *memory, long count, long threads) {
    float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
    {
        const long length = count / threads / STREAMS / LANES * LANES;
        const float *own = memory + omp_get_thread_num() * STREAMS * length;
        vec sums[STREAMS] = {0};
        for (long k = 0; k < length; k += LANES)
            UNROLLED for (int i = 0; i < STREAMS; i++) sums[i] += load(own + i * length + k);
        UNROLLED for (int i = 0; i < STREAMS; i++) total += sum_of(sums[i]);
    }
    return total;
}
