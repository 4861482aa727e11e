#include "threads.h"

#include <fenv.h>
#include <stdatomic.h>

// GOMP_parallel, which GNU's, LLVM's and Intel's runtimes all export.
typedef void Parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);

static Parallel *parallel;

EXPORT void use_openmp(Parallel *entry) { parallel = entry; }

typedef struct {
    Task *task;
    const void *context;
    int64_t count;
    fenv_t environment;
    atomic_llong next;
} Loop;

static void work(void *data) {
    Loop *loop = data;
    // torch.set_flush_denormal changes one thread only, and no result may depend on who ran it.
    fenv_t own;
    fegetenv(&own);
    fesetenv(&loop->environment);
    for (int64_t index; (index = loop->next++) < loop->count;) loop->task(loop->context, index);
    fesetenv(&own);
}

void parallel_for(int threads, int64_t count, Task *task, const void *context) {
    if (threads == 1 || count <= 1) {
        for (int64_t index = 0; index < count; index++) task(context, index);
        return;
    }
    Loop loop = {.task = task, .context = context, .count = count};
    fegetenv(&loop.environment);
    // Always the whole team: for a smaller one, libgomp ends threads that torch must then restart.
    parallel(work, &loop, threads, 0);
}
