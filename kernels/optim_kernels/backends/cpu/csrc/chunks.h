// Shares a list of arrays, of any sizes, among the threads.
#pragma once

#include "simd.h"

typedef struct {
    int64_t row, begin, end;
} Chunk;

typedef double Sums __attribute__((vector_size(16), aligned(8)));  // Two at once.

typedef Sums ChunkTask(const void *context, Chunk chunk);

// Each row of `table` starts with an int64 size. The cuts and the order of the sum depend on the
// sizes alone. If `by_row` is given, each row's own sums are added to it.
Sums sum_over_chunks(int threads, int64_t rows, const void *table, size_t row_bytes, ChunkTask *task,
                     const void *context, Sums *by_row);
