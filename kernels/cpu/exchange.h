// All-reduce and all-gather between processes that map the same memory. Each rank has a mailbox with two buffers
// used in turn. Two suffice: a rank starts round n + 2 only after every peer has posted n + 1, and so has read n.
#pragma once
#include <limits.h>
#include <time.h>
#include <unistd.h>
#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

#include "team.h"

enum { MAILBOX_FLOATS = 1 << 16, SPIN_NANOSECONDS = 1000000 };

typedef struct {
    _Alignas(128) atomic_uint round;
    atomic_int sleepers;
    _Alignas(128) float buffers[2][MAILBOX_FLOATS];
} mailbox;

long mailbox_bytes(void) { return sizeof(mailbox); }

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void post(mailbox *own, unsigned round) {
    atomic_store(&own->round, round);
#if defined(__linux__)
    if (atomic_load(&own->sleepers)) syscall(SYS_futex, &own->round, FUTEX_WAKE, INT_MAX, 0, 0, 0);
#endif
}

// No deadline here: the core notices a dead or stuck peer, and ends all ranks.
static void await_post(mailbox *peer, unsigned round) {
    for (long spins = 0, since = nanoseconds(); atomic_load(&peer->round) == round - 1; spins++) {
        relax(spins);
        if (nanoseconds() - since < SPIN_NANOSECONDS) continue;
#if defined(__linux__)
        atomic_fetch_add(&peer->sleepers, 1);
        syscall(SYS_futex, &peer->round, FUTEX_WAIT, round - 1, 0, 0, 0);
        atomic_fetch_sub(&peer->sleepers, 1);
#endif
    }
}

typedef struct {
    mailbox *mailboxes;
    float *out; // [count], summed in the order of the ranks; or [ranks][count]
    const float *x;
    long count, rank, ranks, summed;
} exchange_arguments;

void exchange(const exchange_arguments *a, member *me) {
    if (me->id) return;
    mailbox *own = &a->mailboxes[a->rank];
    for (long first = 0; first < a->count; first += MAILBOX_FLOATS) {
        long count = min(MAILBOX_FLOATS, a->count - first);
        unsigned round = atomic_load(&own->round) + 1;
        memcpy(own->buffers[round % 2], a->x + first, count * sizeof(float));
        post(own, round);
        for (long rank = 0; rank < a->ranks; rank++) {
            await_post(&a->mailboxes[rank], round);
            const float *restrict from = a->mailboxes[rank].buffers[round % 2];
            float *restrict to = a->out + first + (a->summed ? 0 : rank * a->count);
            if (a->summed && rank)
                for (long i = 0; i < count; i++) to[i] += from[i];
            else
                memcpy(to, from, count * sizeof(float));
        }
    }
}
