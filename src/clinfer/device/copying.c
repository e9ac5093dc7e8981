/* Copies rows on several cores. Optional: without a C compiler numpy copies them on one.
 *
 * The caller starts at once, and helpers take pieces as they wake, so a late helper costs nothing.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <time.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define PIECE_BYTES (48 << 10)
#ifndef LINGER_NS
#define LINGER_NS 250000 /* waking a core takes about as long as a frame's copy */
#endif

struct plane { const char *source; size_t stride; const intptr_t *rows; char *target; size_t row_bytes, count; };
struct job { const struct plane *planes; size_t plane_count, pieces; int for_device; };

static struct job shared; /* read only by whoever holds an unfinished piece of it */
static atomic_size_t unclaimed, unfinished;
static atomic_flag in_use = ATOMIC_FLAG_INIT;
static atomic_int sleepers;
static int helpers;
static sem_t wake;

/* Only the device will read the target, so it is written past the cache and never fetched. */
static void stream(char *target, const char *source, size_t bytes) {
#if defined __SSE2__ && !defined PLAIN
    size_t done = -(uintptr_t)target % 64;
    if (bytes >= done + 256) {
        memcpy(target, source, done);
        for (; done + 64 <= bytes; done += 64)
            for (size_t at = done; at < done + 64; at += 16)
                _mm_stream_si128((__m128i *)(target + at), _mm_loadu_si128((const __m128i *)(source + at)));
        target += done, source += done, bytes -= done;
    }
#endif
    memcpy(target, source, bytes);
}

/* A piece is the same share of each plane's bytes, and may begin or end inside a row. */
static void copy_piece(const struct job *job, size_t piece) {
    for (const struct plane *plane = job->planes; plane < job->planes + job->plane_count; ++plane) {
        size_t total = plane->count * plane->row_bytes, share = (total / job->pieces + 64) & ~(size_t)63;
        size_t at = piece * share, end = at + share < total ? at + share : total;
        while (at < end) {
            size_t row = at / plane->row_bytes, column = at % plane->row_bytes;
            size_t bytes = plane->row_bytes - column < end - at ? plane->row_bytes - column : end - at;
            const char *source = plane->source + (plane->rows ? (size_t)plane->rows[row] : row) * plane->stride + column;
            if (job->for_device) stream(plane->target + at, source, bytes);
            else memcpy(plane->target + at, source, bytes);
            at += bytes;
        }
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
}

static int take_piece(void) {
    for (size_t left = atomic_load(&unclaimed); left;)
        if (atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) {
            copy_piece(&shared, shared.pieces - left);
            atomic_fetch_sub(&unfinished, 1);
            return 1;
        }
    return 0;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static void *help(void *unused) {
    for (;;) {
        for (int64_t last = nanoseconds(); ;)
            if (take_piece()) last = nanoseconds();
            else if (nanoseconds() - last >= LINGER_NS) break;
            else sched_yield();
        atomic_fetch_add(&sleepers, 1);
        while (sem_wait(&wake)) {}
    }
    return unused;
}

/* They block every signal, which must reach Python's own threads. */
static void start_helpers(int wanted) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!helpers) sem_init(&wake, 0, 0);
    for (pthread_t thread; helpers < wanted; ++helpers)
        if (!pthread_create(&thread, NULL, help, NULL)) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void copy_planes(const struct plane *planes, size_t plane_count, size_t bytes, int for_device, int wanted_helpers) {
    struct job job = {planes, plane_count, 1, for_device};
    if (!wanted_helpers || atomic_flag_test_and_set(&in_use)) { /* they are busy with another thread's copy */
        copy_piece(&job, 0);
        return;
    }
    job.pieces = bytes / PIECE_BYTES + 1;
    shared = job;
    atomic_store(&unfinished, job.pieces);
    atomic_store(&unclaimed, job.pieces);
    if (helpers < wanted_helpers) start_helpers(wanted_helpers);
    for (int count = atomic_exchange(&sleepers, 0); count; --count) sem_post(&wake);
    while (take_piece()) {}
    while (atomic_load(&unfinished)) sched_yield(); /* for pieces that helpers have begun */
    atomic_flag_clear(&in_use);
}
