#include "chunks.h"

#include "threads.h"

enum {
    CHUNK_ELEMENTS = 1 << 16,
    ROUND_CHUNKS = 1024,  // So many fit on the stack.
};

typedef struct {
    ChunkTask *task;
    const void *context;
    const Chunk *chunks;
    double *results;
} Round;

static void run_chunk(const void *context, int64_t index) {
    const Round *round = context;
    round->results[index] = round->task(round->context, round->chunks[index]);
}

double sum_over_chunks(int threads, int64_t rows, const void *table, size_t row_bytes,
                       ChunkTask *task, const void *context) {
    Chunk chunks[ROUND_CHUNKS];
    double results[ROUND_CHUNKS], total = 0;
    Round round = {task, context, chunks, results};
    for (int64_t row = 0, begin = 0; row < rows;) {
        int64_t count = 0, elements = 0;
        while (row < rows && count < ROUND_CHUNKS) {
            int64_t size = *(const int64_t *)((const char *)table + row * row_bytes);
            int64_t end = min(begin + CHUNK_ELEMENTS, size);
            chunks[count++] = (Chunk){row, begin, end};
            elements += end - begin;
            begin = end < size ? end : 0;
            row += end == size;
        }
        parallel_for(elements < CHUNK_ELEMENTS ? 1 : threads, count, run_chunk, &round);
        for (int64_t i = 0; i < count; i++) total += results[i];
    }
    return total;
}
