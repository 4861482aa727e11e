// Parallel loops on the OpenMP runtime that torch has loaded, so that there is one thread pool.
#pragma once

#include "simd.h"

typedef void Task(const void *context, int64_t index);

// Runs each index below `count` once. Threads take the next one as they come free.
void parallel_for(int threads, int64_t count, Task *task, const void *context);
