// A team of threads that spins while a program runs and sleeps between programs.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef void (*task_function)(const void *context, int64_t task);

// Between these calls, this thread takes the team as soon as it has work to share. While another
// thread has it, this one works alone, which gives the same results.
void team_begin(int64_t threads);
void team_end(void);
int64_t team_size(void);

// Runs tasks 0..count-1 and returns when all are done. Each thread works through its own run of
// neighbouring tasks, then helps the others, so one that is slow to wake delays nobody.
void parallel_for(int64_t count, task_function function, const void *context);

// Memory of the calling thread, valid until its next call.
void *thread_scratch(size_t bytes);
