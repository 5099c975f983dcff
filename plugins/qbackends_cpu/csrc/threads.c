/* Shares work among the threads of the OpenMP pool that torch already has.
 *
 * A whole call is one parallel region. The caller leads: it runs the serial code and posts each
 * loop, whose items the helpers take as they come. The leader waits for items, never for threads,
 * so a helper that the system has put aside holds nobody up unless it is inside an item.
 * The state here decides how fast a call runs, never what it computes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "qb.h"

/* Weight bytes times rows that take less time than calling on a pool that spins, and than waking
 * one. */
enum { SPINNING_BYTES = 224 << 10, ASLEEP_BYTES = 1 << 20 };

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
static int claim_threads(int wanted, double work, bool insists) {
    if (launch && wanted > 1 && !forked && work > SPINNING_BYTES) {
        if (!pthread_getspecific(has_pool) && !pthread_setspecific(has_pool, &pools))
            atomic_fetch_add(&pools, 1);
        /* OpenMP stops spinning once its pools together outnumber the processors. */
        const bool asleep = 1 + (int64_t)atomic_load(&pools) * (wanted - 1) > processors;
        if (!asleep || work > ASLEEP_BYTES) {
            if (atomic_fetch_add(&busy, wanted) == 0 || insists) return wanted;
            atomic_fetch_sub(&busy, wanted);
        }
    }
    atomic_fetch_add(&busy, 1);
    return 1;
}

/* A ticket is the number of the posted loop, above the count of items that nobody has taken. While
 * that count is not 0 the loop is unfinished, so whoever lowers it has read that loop's fields. */
enum { COUNT_BITS = 44 };
#define UNTAKEN(ticket) ((int64_t)((ticket) & (((uint64_t)1 << COUNT_BITS) - 1)))

struct qb_team {
    _Alignas(LINE) _Atomic uint64_t ticket;
    _Atomic int64_t least, unfinished;
    atomic_bool dismissed;
    qb_task *task;
    void *context;
    int64_t items;
    _Alignas(LINE) int threads;
    pthread_t leader;
    qb_lead *lead;
    void *argument;
};

/* A wait spins at first. After that the thread waited for is probably not running, and sleeping
 * frees a processor for it. */
static void wait_a_little(int64_t *waits) {
    enum { SPINS = 1 << 13 };
    if (++*waits > SPINS) {
        nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Does one run of the posted loop; false if none is left. Runs start long, to stream memory, and
 * shrink, so that the threads finish together. */
static bool take_run(qb_team *team) {
    uint64_t ticket = atomic_load(&team->ticket);
    while (UNTAKEN(ticket)) {
        const int64_t left = UNTAKEN(ticket), least = atomic_load(&team->least);
        const int64_t run = qb_min(left, qb_ceil(left, 2 * team->threads * least) * least);
        if (atomic_compare_exchange_weak(&team->ticket, &ticket, ticket - (uint64_t)run)) {
            team->task(team->context, team->items - left, team->items - left + run);
            atomic_fetch_sub(&team->unfinished, run);
            return true;
        }
    }
    return false;
}

static void join_team(void *argument) {
    qb_team *team = argument;
    if (pthread_equal(pthread_self(), team->leader)) {
        team->lead(team, team->argument);
        atomic_store(&team->dismissed, true);
    }
    for (int64_t waits = 0; !atomic_load(&team->dismissed); wait_a_little(&waits))
        while (take_run(team)) waits = 0;
}

void qb_with_team(qb_lead *lead, void *argument, int threads, double work, bool insists) {
    qb_team team = {.leader = pthread_self(), .lead = lead, .argument = argument};
    team.threads = claim_threads(threads, work, insists);
    if (team.threads == 1)
        lead(&team, argument);
    else
        launch(join_team, &team, (unsigned)team.threads, 0);
    atomic_fetch_sub(&busy, team.threads);
}

int qb_team_size(const qb_team *team) { return team->threads; }

void qb_share(qb_team *team, qb_task *task, void *context, int64_t items, int64_t least) {
    if (team->threads == 1 || items <= least) {
        task(context, 0, items);
        return;
    }
    team->task = task, team->context = context, team->items = items;
    atomic_store_explicit(&team->least, least, memory_order_relaxed);
    atomic_store_explicit(&team->unfinished, items, memory_order_relaxed);
    atomic_fetch_add(&team->ticket, ((uint64_t)1 << COUNT_BITS) + (uint64_t)items);
    while (take_run(team)) {}
    for (int64_t waits = 0; atomic_load(&team->unfinished);) wait_a_little(&waits);
}
