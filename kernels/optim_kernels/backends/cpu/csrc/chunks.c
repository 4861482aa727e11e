#include "chunks.h"

#include "threads.h"

enum {
    CHUNK_ELEMENTS = 1 << 16,
    RUN_ELEMENTS = 1 << 14,
    ROUND_CHUNKS = 1024,  // So many fit on the stack.
};

typedef struct {
    ChunkTask *task;
    const void *context;
    const Chunk *chunks;
    const int64_t *starts;  // A thread takes a run of chunks at a time, since some are tiny.
    Sums *results;
} Round;

static void take_run(const void *context, int64_t run) {
    const Round *round = context;
    for (int64_t i = round->starts[run]; i < round->starts[run + 1]; i++)
        round->results[i] = round->task(round->context, round->chunks[i]);
}

Sums sum_over_chunks(int threads, int64_t rows, const void *table, size_t row_bytes, ChunkTask *task,
                     const void *context, Sums *by_row) {
    Chunk chunks[ROUND_CHUNKS];
    Sums results[ROUND_CHUNKS], total = {0};
    int64_t starts[ROUND_CHUNKS + 1] = {0};
    Round round = {task, context, chunks, starts, results};
    for (int64_t row = 0, begin = 0; row < rows;) {
        int64_t count = 0, runs = 0, elements = 0, in_run = RUN_ELEMENTS;
        while (row < rows && count < ROUND_CHUNKS) {
            int64_t size = *(const int64_t *)((const char *)table + row * row_bytes);
            int64_t end = min(begin + CHUNK_ELEMENTS, size);
            if (in_run >= RUN_ELEMENTS) starts[runs++] = count, in_run = 0;
            chunks[count++] = (Chunk){row, begin, end};
            elements += end - begin, in_run += end - begin;
            begin = end < size ? end : 0;
            row += end == size;
        }
        starts[runs] = count;
        parallel_for(elements < CHUNK_ELEMENTS ? 1 : threads, runs, take_run, &round);
        for (int64_t i = 0; i < count; i++) total += results[i];
        for (int64_t i = 0; by_row && i < count; i++) by_row[chunks[i].row] += results[i];
    }
    return total;
}
