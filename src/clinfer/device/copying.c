/* Copies rows on several cores. Optional: without a C compiler numpy copies them on one.
 *
 * The caller starts at once, and helpers take pieces as they wake, so a late helper costs nothing.
 */
#define _GNU_SOURCE
#include <linux/futex.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#ifdef __SSE2__
#include <immintrin.h>
#endif

#define PIECE_BYTES (48 << 10)
#define SENT_BYTES (1 << 19) /* at least, in a write near either end: a wait idles the bus, and so does each write */
#define ENOUGH_HELPERS 6 /* at work; with so many, prompt writes gain more than one more copier */
#define AHEAD_BYTES 6144 /* a core's own prefetcher stops at each page's end */
#define LINGER_NS 150000 /* for the next chunk or frame: waking a core takes about as long as a copy */

struct plane { const char *source; size_t stride; const intptr_t *rows; char *target; size_t row_bytes, count; };
struct job { const struct plane *planes; size_t plane_count, pieces; atomic_char *copied; atomic_int *overflowed; /* with one, a row of floats becomes halves */ };
struct leg { void *queue, *buffer; const void *launches; size_t launch_count; };
struct route {
    int (*write)(void *, void *, unsigned, size_t, size_t, const void *, unsigned, const void *, void *);
    int (*flush)(void *), (*finish)(void *);
    void *enqueue;
    int (*replay)(void *, void *, size_t *, const void *, size_t);
    char *target;
    size_t bytes, halves, helpers, leg_count;
    struct leg legs[]; /* each takes an equal part of the target */
};

static struct job shared; /* read only by whoever holds an unfinished piece of it */
static atomic_size_t unclaimed, unfinished;
static atomic_flag in_use = ATOMIC_FLAG_INIT;
static atomic_int sleepers;
static atomic_uint jobs; /* so far; helpers sleep on it, since one call can then wake any number */
static int helpers;

static void copy(char *target, const char *source, size_t bytes) { memcpy(target, source, bytes); }

/* A device reads lines that are still in a core's own cache far more slowly than memory. */
static void copy_past_cache(char *target, const char *source, size_t bytes) {
    size_t at = 0;
#ifdef __SSE2__
    for (; (uintptr_t)target % 16 == 0 && at + 16 <= bytes; at += 16) {
        __builtin_prefetch(source + at + AHEAD_BYTES, 0, 2);
        _mm_stream_si128((__m128i *)(target + at), _mm_loadu_si128((const __m128i *)(source + at)));
    }
    _mm_sfence();
#endif
    memcpy(target + at, source + at, bytes - at);
}

#ifdef __SSE2__
/* Past the cache too, a line of floats at a time. Gives whether a finite one became infinite. */
__attribute__((target("avx,f16c"))) static int halve(uint16_t *target, const float *source, size_t count) {
    const __m256 sign = _mm256_set1_ps(-0.0f), endless = _mm256_set1_ps(INFINITY);
    __m256 peak = _mm256_setzero_ps();
    for (size_t at = 0; at < count; at += 16) {
        __builtin_prefetch((const char *)(source + at) + AHEAD_BYTES, 0, 2);
        const int is_whole = at + 16 <= count && (uintptr_t)target % 16 == 0;
        const size_t own = count - at < 16 ? count - at : 16;
        float last[16];
        __m128i halves[2];
        const float *floats = is_whole ? source + at : memcpy(memset(last, 0, sizeof last), source + at, 4 * own);
#pragma GCC unroll 2
        for (int part = 0; part < 2; ++part) {
            const __m256 eight = _mm256_loadu_ps(floats + 8 * part), size = _mm256_andnot_ps(sign, eight);
            peak = _mm256_max_ps(peak, _mm256_and_ps(size, _mm256_cmp_ps(size, endless, _CMP_LT_OQ)));
            const __m128i rounded = _mm256_cvtps_ph(eight, _MM_FROUND_TO_NEAREST_INT);
            if (is_whole) _mm_stream_si128((__m128i *)(target + at) + part, rounded);
            else halves[part] = rounded;
        }
        if (!is_whole) memcpy(target + at, halves, 2 * own);
    }
    _mm_sfence();
    return _mm256_movemask_ps(_mm256_cmp_ps(peak, _mm256_set1_ps(65520), _CMP_GE_OQ));
}
#endif

static size_t share_of(const struct job *job, const struct plane *plane) {
    return (plane->count * plane->row_bytes / job->pieces + 64) & ~(size_t)63;
}

/* A piece is the same share of each plane's bytes, and may begin or end inside a row. */
static void copy_piece(const struct job *job, size_t piece) {
    for (const struct plane *plane = job->planes; plane < job->planes + job->plane_count; ++plane) {
        size_t total = plane->count * plane->row_bytes, share = share_of(job, plane);
        size_t at = piece * share, end = at + share < total ? at + share : total;
#ifdef __SSE2__
        if (job->overflowed) {
            if (at < end && halve((uint16_t *)(plane->target + at), (const float *)(plane->source + 2 * at), (end - at) / 2))
                atomic_store(job->overflowed, 1);
            return;
        }
#endif
        while (at < end) {
            size_t row = at / plane->row_bytes, column = at % plane->row_bytes;
            size_t bytes = plane->row_bytes - column < end - at ? plane->row_bytes - column : end - at;
            const char *source = plane->source + (plane->rows ? (size_t)plane->rows[row] : row) * plane->stride + column;
            (job->copied ? copy_past_cache : copy)(plane->target + at, source, bytes);
            at += bytes;
        }
    }
}

static int take_piece(void) {
    for (size_t left = atomic_load(&unclaimed); left;)
        if (atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) {
            copy_piece(&shared, shared.pieces - left);
            if (shared.copied) atomic_store(shared.copied + shared.pieces - left, 1);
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
    for (int64_t last = nanoseconds(); ;) {
        const unsigned seen = atomic_load(&jobs);
        if (take_piece()) last = nanoseconds();
        else if (nanoseconds() - last < LINGER_NS) sched_yield();
        else {
            atomic_fetch_add(&sleepers, 1);
            syscall(SYS_futex, &jobs, FUTEX_WAIT_PRIVATE, seen, NULL);
            atomic_fetch_sub(&sleepers, 1);
            last = nanoseconds();
        }
    }
    return unused;
}

/* They block every signal, which must reach Python's own threads. */
static void start_helpers(int wanted) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; helpers < wanted; ++helpers)
        if (!pthread_create(&thread, NULL, help, NULL)) pthread_detach(thread); /* a missing one only slows */
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Gives how many bytes from the start are copied, once that is `least`. Meanwhile it copies, unless enough others do. */
static size_t await_copied(const struct job *job, size_t *ready, size_t least) {
    for (;;) {
        while (atomic_load(job->copied + *ready)) ++*ready;
        const size_t copied = *ready * share_of(job, job->planes), left = atomic_load(&unclaimed);
        if (copied >= least) return copied;
        if (atomic_load(&unfinished) >= left + ENOUGH_HELPERS || !take_piece()) sched_yield();
    }
}

/* Gives OpenCL's status, or 1 at an overflow. The other legs' queues start after the last one's, and end before it. */
static int send_as_copied(const struct job *job, const struct route *route, size_t slot) {
    const struct leg *const last = route->legs + route->leg_count - 1;
    const size_t bytes = route->bytes, leg_bytes = bytes / route->leg_count;
    size_t ready = 0, sent = 0, offset[2] = {0, slot};
    int status = last > route->legs ? route->finish(last->queue) : 0;
    while (sent < bytes && !status) {
        const struct leg *const leg = route->legs + sent / leg_bytes;
        const size_t place = sent % leg_bytes, leg_end = sent - place + leg_bytes;
        const size_t least = sent + (sent && sent < bytes - bytes / 4 ? 2 * SENT_BYTES : SENT_BYTES);
        const size_t copied = job->copied ? await_copied(job, &ready, least + SENT_BYTES < leg_end ? least : leg_end) : bytes;
        const size_t end = copied < leg_end ? copied : leg_end;
        status = job->overflowed && atomic_load(job->overflowed);
        if (!status) status = route->write(leg->queue, leg->buffer, 0, place, end - sent, route->target + sent, 0, NULL, NULL);
        if (!status && end == leg_end && leg->launch_count)
            status = route->replay(route->enqueue, leg->queue, offset, leg->launches, leg->launch_count);
        route->flush(leg->queue);
        sent = end;
    }
    for (const struct leg *leg = route->legs; leg < last; ++leg) {
        const int failure = route->finish(leg->queue);
        if (failure) status = failure;
    }
    return status;
}

/* Gives 0, with all of it copied, if there are no helpers, or they are busy with another thread's copy. */
static int begin(struct job *job, size_t bytes, int wanted_helpers, int is_followed) {
    if (!wanted_helpers || atomic_flag_test_and_set(&in_use)) {
        copy_piece(job, 0);
        return 0;
    }
    job->pieces = bytes / PIECE_BYTES + 1;
    job->copied = is_followed ? calloc(job->pieces + 1, 1) : NULL;
    shared = *job;
    atomic_store(&unfinished, job->pieces);
    atomic_store(&unclaimed, job->pieces);
    if (helpers < wanted_helpers) start_helpers(wanted_helpers);
    atomic_fetch_add(&jobs, 1);
    const int missing = wanted_helpers - helpers + atomic_load(&sleepers);
    if (missing > 0) syscall(SYS_futex, &jobs, FUTEX_WAKE_PRIVATE, missing);
    return 1;
}

static void end(struct job *job) {
    while (take_piece()) {}
    while (atomic_load(&unfinished)) sched_yield(); /* for pieces that helpers have begun */
    free(job->copied);
    atomic_flag_clear(&in_use);
}

void copy_planes(const struct plane *planes, size_t plane_count, size_t bytes, int wanted_helpers) {
    struct job job = {planes, plane_count, 1, NULL, NULL};
    if (begin(&job, bytes, wanted_helpers, 0)) end(&job);
}

/* A large source is sent on as it is copied. */
int copy_and_send(const char *source, const struct route *route, size_t slot) {
    atomic_int overflowed = 0;
    const struct plane plane = {source, 0, NULL, route->target, route->bytes, 1};
    struct job job = {&plane, 1, 1, NULL, route->halves ? &overflowed : NULL};
    if (begin(&job, route->bytes, route->helpers, route->bytes > 3 * SENT_BYTES) && !job.copied) end(&job);
    const int status = send_as_copied(&job, route, slot);
    if (job.copied) end(&job);
    return status;
}
