/* Shares work among the threads of the OpenMP pool that torch already has.
 * The state here decides how fast a call runs, never what it computes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "qb.h"

/* Weight bytes times rows that take less time than a change of turn, than calling on a pool that
 * spins, and than waking one. */
enum { TURN_BYTES = 48 << 10, SPINNING_BYTES = 224 << 10, ASLEEP_BYTES = 1 << 20 };

/* The entry point that gcc's, LLVM's and Intel's OpenMP libraries all export. */
typedef void launcher(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
static launcher *launch;
static long processors;

/* Threads at work in any call. */
static atomic_int busy;

/* Each calling thread gets a pool of its own, which lasts as long as it does. */
static atomic_int pools;
static pthread_key_t has_pool;

static void end_pool(void *unused) { atomic_fetch_sub(&pools, 1); }

/* The thread that lives through a fork keeps a pool with no threads in it, and gcc's OpenMP would
 * wait for them for ever. Threads that the child starts get pools of their own. */
static _Thread_local bool forked;

static void after_fork(void) {
    forked = true;
    atomic_store(&busy, 0);
    qb_start_turns();
}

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
    if (pthread_key_create(&has_pool, end_pool) || pthread_atfork(NULL, NULL, after_fork))
        return NULL;
    qb_start_turns();
    processors = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) processors = CPU_COUNT(&allowed);
#endif
    launch = (launcher *)dlsym(RTLD_DEFAULT, "GOMP_parallel");
    if (launch) return "torch's OpenMP pool";
#ifdef _OPENMP
    launch = launch_linked;
    return "OpenMP";
#else
    return NULL;
#endif
}

/* All the threads wanted, or only the caller's. Nothing between: OpenMP ends and restarts threads
 * whenever a team changes size. */
qb_team qb_claim_threads(int wanted, bool turns, double work) {
    qb_team team = {.threads = 1};
    if (launch && wanted > 1 && !forked && work > TURN_BYTES) {
        if (!pthread_getspecific(has_pool) && !pthread_setspecific(has_pool, &pools))
            atomic_fetch_add(&pools, 1);
        /* Where two teams fit, at two processors a core, callers run side by side instead. */
        if ((team.has_turn = turns && 4 * wanted > processors)) qb_take_turn();
        /* OpenMP stops spinning once its pools together outnumber the processors. */
        const bool asleep = 1 + (int64_t)atomic_load(&pools) * (wanted - 1) > processors;
        int none = 0;
        if (work > (asleep ? ASLEEP_BYTES : SPINNING_BYTES) &&
            atomic_compare_exchange_strong(&busy, &none, wanted)) {
            team.threads = wanted;
            return team;
        }
    }
    atomic_fetch_add(&busy, 1);
    return team;
}

void qb_release_threads(qb_team team) {
    atomic_fetch_sub(&busy, team.threads);
    if (team.has_turn) qb_pause_turn();
}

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
        int64_t run = qb_ceil(q->items - first, 2 * q->threads * q->least) * q->least;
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
