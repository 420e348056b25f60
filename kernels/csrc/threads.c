#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#define MAX_THREADS 256
#define CACHE_LINE 128
#define SPINS_BEFORE_YIELD 256

// A thread's run of tasks: the next one in the high half, the end in the low half. One word, so
// that a claim can never pair the start of one job with the end of another.
static struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t range;
} queues[MAX_THREADS];

// Read only by a thread that has claimed a task, which keeps the job from being replaced.
static struct {
    task_function function;
    const void *context;
} job;

static _Alignas(CACHE_LINE) _Atomic int64_t unfinished;
static _Alignas(CACHE_LINE) _Atomic uint64_t jobs_posted;
static _Atomic int64_t members; // 0 between programs
static int64_t started = 1;

static pthread_mutex_t ownership = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static _Thread_local bool owns_team;
static _Thread_local int64_t threads_wanted;

static void relax(unsigned *spins) {
    if (++*spins > SPINS_BEFORE_YIELD) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void run_tasks(int64_t self, int64_t size) {
    int64_t done = 0;
    for (int64_t offset = 0; offset < size; offset++) {
        _Atomic uint64_t *queue = &queues[(self + offset) % size].range;
        uint64_t range = atomic_load(queue);
        while ((range >> 32) < (uint32_t)range) {
            if (!atomic_compare_exchange_weak(queue, &range, range + (1ull << 32))) continue;
            job.function(job.context, (int64_t)(range >> 32));
            done++;
            range = atomic_load(queue);
        }
    }
    if (done) atomic_fetch_sub(&unfinished, done);
}

static void *helper(void *argument) {
    int64_t self = (intptr_t)argument, size;
    uint64_t seen = 0;
    for (;;) {
        pthread_mutex_lock(&sleep_lock);
        while (atomic_load(&members) <= self) pthread_cond_wait(&wake, &sleep_lock);
        pthread_mutex_unlock(&sleep_lock);

        for (unsigned spins = 0; (size = atomic_load(&members)) > self; relax(&spins)) {
            uint64_t posted = atomic_load(&jobs_posted);
            if (posted == seen) continue;
            seen = posted;
            run_tasks(self, size);
            spins = 0;
        }
    }
    return NULL;
}

void team_begin(int64_t threads) { threads_wanted = threads; }

static void try_to_take_team(int64_t threads) {
    owns_team = pthread_mutex_trylock(&ownership) == 0;
    if (!owns_team) return;
    for (pthread_t thread; started < threads && started < MAX_THREADS; started++) {
        if (pthread_create(&thread, NULL, helper, (void *)(intptr_t)started) != 0) break;
        pthread_detach(thread);
    }
    pthread_mutex_lock(&sleep_lock);
    atomic_store(&members, threads < started ? threads : started);
    pthread_mutex_unlock(&sleep_lock);
    pthread_cond_broadcast(&wake);
}

void team_end(void) {
    if (!owns_team) return;
    atomic_store(&members, 0);
    owns_team = false;
    pthread_mutex_unlock(&ownership);
}

int64_t team_size(void) {
    if (!owns_team && threads_wanted > 1) try_to_take_team(threads_wanted);
    return owns_team ? atomic_load(&members) : 1;
}

void parallel_for(int64_t count, task_function function, const void *context) {
    int64_t size = count > 1 ? team_size() : 1;
    if (size == 1) {
        for (int64_t task = 0; task < count; task++) function(context, task);
        return;
    }
    job.function = function;
    job.context = context;
    atomic_store(&unfinished, count);
    for (int64_t i = 0; i < size; i++) {
        uint64_t first = count * i / size, end = count * (i + 1) / size;
        atomic_store(&queues[i].range, first << 32 | end);
    }
    atomic_fetch_add(&jobs_posted, 1);
    run_tasks(0, size);
    for (unsigned spins = 0; atomic_load(&unfinished) > 0;) relax(&spins);
}

static pthread_key_t scratch_key;
static void create_scratch_key(void) { pthread_key_create(&scratch_key, free); }

void *thread_scratch(size_t bytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static _Thread_local void *memory;
    static _Thread_local size_t capacity;
    if (bytes > capacity) {
        free(memory);
        if (posix_memalign(&memory, CACHE_LINE, bytes) != 0) abort();
        capacity = bytes;
        pthread_once(&once, create_scratch_key);
        pthread_setspecific(scratch_key, memory); // freed when the thread ends
    }
    return memory;
}
