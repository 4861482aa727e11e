// Moments quantized to int8, with a scale for each block. See ops/quantization.py for the formulas.
#pragma once

#include "shard.h"

// Steps the elements from `begin` to `end` of a shard whose moments are floats.
typedef void Range(const ParamShard *shard, const void *context, int64_t begin, int64_t end);

// The same for any shard. Quantized moments are decoded, stepped and encoded a few blocks at a time,
// within the cache. Both ends move down to the start of their block, so adjacent ranges still meet.
void step_range(const ParamShard *shard, Range *range, const void *context, int64_t begin,
                int64_t end);

// For a `range` that leaves the moments as they are, so that they need no encoding.
void read_range(const ParamShard *shard, Range *range, const void *context, int64_t begin,
                int64_t end);
