/* Shares work among the threads of the OpenMP pool that torch already has. */
#define _GNU_SOURCE
#include <stdatomic.h>

#include "qb.h"

#if __has_include(<dlfcn.h>)
#include <dlfcn.h>
#endif

/* The entry point that gcc's, LLVM's and Intel's OpenMP libraries all export. */
typedef void launcher(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
static launcher *launch;

/* Threads at work in any call. It decides how fast a call runs, never what it computes. */
static atomic_int busy;

#ifdef _OPENMP
static void launch_linked(void (*body)(void *), void *argument, unsigned threads, unsigned flags) {
    (void)flags;
#pragma omp parallel num_threads(threads)
    body(argument);
}
#endif

/* Call once, before any product. Returns where threads come from, or NULL for nowhere.
 * The library that is loaded comes first: a second pool would spin against torch's. */
const char *qb_find_threads(void) {
#ifdef RTLD_DEFAULT
    launch = (launcher *)dlsym(RTLD_DEFAULT, "GOMP_parallel");
    if (launch) return "torch's OpenMP pool";
#endif
#ifdef _OPENMP
    launch = launch_linked;
    return "OpenMP";
#else
    return NULL;
#endif
}

/* All the threads wanted, or only the caller's while another call is at work. Nothing between:
 * OpenMP ends and restarts threads whenever a team changes size. */
int qb_claim_threads(int wanted) {
    int none = 0;
    if (launch && wanted > 1 && atomic_compare_exchange_strong(&busy, &none, wanted)) return wanted;
    atomic_fetch_add(&busy, 1);
    return 1;
}

void qb_release_threads(int claimed) { atomic_fetch_sub(&busy, claimed); }

typedef struct {
    qb_work *work;
    qb_block *block;
    int64_t items, least, threads;
    _Atomic int64_t next;
} queue;

/* Runs start long, to stream memory, and shrink, so that a late thread holds nobody up. */
static void drain(void *argument) {
    queue *q = argument;
    int64_t first = atomic_load(&q->next);
    while (first < q->items) {
#ifndef DIV
#define DIV 20
#endif
        int64_t run = qb_ceil((q->items - first) * 10, DIV * q->threads * q->least) * q->least;
        int64_t last = qb_min(first + run, q->items);
        if (atomic_compare_exchange_weak(&q->next, &first, last)) {
            q->work(q->block, first, last);
            first = atomic_load(&q->next);
        }
    }
}

/* Does items [0, items), in runs that are multiples of `least`. */
void qb_share(qb_work *work, qb_block *block, int64_t items, int64_t least, int threads) {
    if (threads == 1 || items <= least) {
        work(block, 0, items);
        return;
    }
    queue q = {work, block, items, least, threads, 0};
    launch(drain, &q, (unsigned)threads, 0);
}
