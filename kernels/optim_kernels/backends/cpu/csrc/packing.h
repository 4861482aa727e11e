// The tensors of a rule that has no kernel here, and their conversion to float32. See packing.py.
#pragma once

#include "formats.h"

#define FOURFOLD _Pragma("GCC unroll 4")

typedef struct {
    Array array;
    uint16_t *scales;
} Stream;

// One shard.
typedef struct {
    int64_t size;
    const int64_t *step;
    int64_t stochastic, noise_key, noise_offset, width;
    void *master;
    Stream streams[];  // The gradient, the weight, then any number of moments.
} Row;

enum { GRAD, WEIGHT };

// `_Table` in packing.py.
typedef struct {
    const char *rows;
    int64_t streams;
    const float *noise;  // The bits of `periodic_table` in ops/noise.py.
    double grad_scale;
} Table;

INLINE const Row *row_of(const Table *table, int64_t index) {
    return (const Row *)(table->rows + index * (sizeof(Row) + table->streams * sizeof(Stream)));
}

// Converts the elements from `begin` to `end` of one stream to float32, or back to how they are stored.
// `floats` starts at the element `origin`. For the ends of a quantized moment, see `step_range`.
void transfer_range(const Table *table, const Row *row, int stream, float *floats, int64_t origin,
                    int64_t begin, int64_t end, bool narrows);
