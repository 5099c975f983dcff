/* Concurrent callers take turns, so that one is awake at a time.
 *
 * Each torch operation hands the GIL over. Among several running callers that is two context
 * switches an operation, which costs more than half of a small model's speed. So a caller keeps
 * its turn across products, while the others sleep here without the GIL. A turn lapses soon after
 * its holder's last product, so a holder that ends or blocks stops nobody. No result depends on it.
 */
#include <pthread.h>
#include <time.h>

#include "qb.h"

/* In nanoseconds. Between products, a holder is waited for as long as it has worked without a
 * longer gap, within these limits. The longest spans the gap between two tokens. */
enum { TURN = 60000000, SHORTEST_GAP = 700000, LONGEST_GAP = 8000000, SECOND = 1000000000 };

typedef struct {
    int64_t resumed, paused; /* when its unbroken work began, and its last product ended */
} caller;

static _Thread_local caller self;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    const caller *holder; /* only compared: its thread may have ended */
    caller times;         /* a copy of the holder's */
    bool multiplying;
    int64_t began;
    int64_t tickets, served; /* waiters go in order of arrival */
} turns;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

/* How much longer the holder may stay away. */
static int64_t patience(void) {
    if (!turns.holder) return 0;
    const int64_t time = now(), paused = turns.multiplying ? time : turns.times.paused;
    const int64_t earned = qb_min(LONGEST_GAP, paused - turns.times.resumed);
    return qb_max(SHORTEST_GAP, earned) - (time - paused);
}

static void doze(int64_t nanoseconds) {
#ifdef __APPLE__
    const struct timespec span = {0, nanoseconds};
    pthread_cond_timedwait_relative_np(&turns.changed, &turns.lock, &span);
#else
    const int64_t end = now() + nanoseconds;
    const struct timespec until = {end / SECOND, end % SECOND};
    pthread_cond_timedwait(&turns.changed, &turns.lock, &until);
#endif
}

void qb_take_turn(void) {
    const int64_t arrived = now();
    if (arrived - self.paused > LONGEST_GAP) self.resumed = arrived;
    pthread_mutex_lock(&turns.lock);
    if (turns.holder == &self && turns.served != turns.tickets && arrived - turns.began > TURN) {
        turns.holder = NULL;
        pthread_cond_broadcast(&turns.changed);
    }
    if (turns.holder != &self) {
        for (const int64_t ticket = turns.tickets++; ticket != turns.served;)
            pthread_cond_wait(&turns.changed, &turns.lock);
        for (int64_t left; (left = patience()) > 0;) doze(left);
        turns.served++;
        turns.holder = &self;
        turns.began = now();
        self.resumed += turns.began - arrived; /* waiting is not work */
        pthread_cond_broadcast(&turns.changed);
    }
    turns.times = self;
    turns.multiplying = true;
    pthread_mutex_unlock(&turns.lock);
}

void qb_pause_turn(void) {
    pthread_mutex_lock(&turns.lock);
    turns.multiplying = false;
    turns.times.paused = self.paused = now();
    pthread_mutex_unlock(&turns.lock);
}

/* At import, and in a forked child, where the other callers do not exist. */
void qb_start_turns(void) {
    pthread_condattr_t settings;
    pthread_condattr_init(&settings);
#ifndef __APPLE__
    pthread_condattr_setclock(&settings, CLOCK_MONOTONIC); /* the wall clock may step back */
#endif
    pthread_cond_init(&turns.changed, &settings);
    pthread_condattr_destroy(&settings);
    pthread_mutex_init(&turns.lock, NULL);
    turns.holder = NULL;
    turns.served = turns.tickets;
}
