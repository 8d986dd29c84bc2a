// The team is a rank's threads, and a member is one of them. The team stays in one OpenMP region for a whole list of
// calls, and every member runs every op. Which member takes a task never changes a result.
#pragma once
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>

#include "simd.h"

enum { MAX_THREADS = 256, CALL_WORDS = 36 };
enum { MAIN_QUEUE, ADAPTER_QUEUE, QUEUES };

typedef struct {
    _Alignas(128) atomic_int arrived;
    _Alignas(128) atomic_int round;
    struct {
        _Alignas(128) atomic_long taken[QUEUES];
    } shares[MAX_THREADS];
} team;

typedef struct {
    team *team;
    int id, size;
    int drained[QUEUES]; // how many members' shares this one has found empty
} member;

// An op and its arguments, each 8 bytes wide, in the order of the op's own struct.
typedef struct {
    void (*op)(const void *arguments, member *me);
    int64_t arguments[CALL_WORDS - 1];
} call;

// Returns a task below `total`, or -1. A member takes its own share in order, to stream memory, and then steals.
static long next_task(member *me, int queue, long total) {
    for (; me->drained[queue] < me->size; me->drained[queue]++) {
        long owner = (me->id + me->drained[queue]) % me->size;
        long task = total * owner / me->size +
                    atomic_fetch_add_explicit(&me->team->shares[owner].taken[queue], 1, memory_order_relaxed);
        if (task < total * (owner + 1) / me->size) return task;
    }
    return -1;
}

#define EACH_TASK(task, me, total) for (long task; (task = next_task(me, MAIN_QUEUE, total)) >= 0;)

INLINE void relax(long spins) {
    if (spins > 256) sched_yield(); // there may be more threads than cores
#if defined(__x86_64__)
    else __builtin_ia32_pause();
#endif
}

// Waits for the team and refills the queues. OpenMP's own barrier is too slow for a step's hundreds of barriers: it
// sleeps without spinning if any other thread of the process has used OpenMP.
static void barrier(member *me) {
    team *all = me->team;
    int round = atomic_load(&all->round);
    memset(me->drained, 0, sizeof me->drained);
    if (atomic_fetch_add(&all->arrived, 1) + 1 < me->size) {
        for (long spins = 0; atomic_load(&all->round) == round; spins++) relax(spins);
        return;
    }
    for (int i = 0; i < me->size; i++)
        for (int queue = 0; queue < QUEUES; queue++)
            atomic_store_explicit(&all->shares[i].taken[queue], 0, memory_order_relaxed);
    atomic_store_explicit(&all->arrived, 0, memory_order_relaxed);
    atomic_store(&all->round, round + 1);
}

void run(const call *calls, long count, long threads) {
    team all;
    threads = min(threads, MAX_THREADS);
    memset(&all, 0, (char *)&all.shares[threads] - (char *)&all);
#pragma omp parallel num_threads(threads)
    {
        member me = {&all, omp_get_thread_num(), omp_get_num_threads(), {0}};
        for (long i = 0; i < count; i++) {
            calls[i].op(calls[i].arguments, &me);
            barrier(&me);
        }
    }
}

// OpenMP keeps this setting per thread, and torch shares the runtime.
void limit_this_thread(long threads) { omp_set_num_threads(threads); }
