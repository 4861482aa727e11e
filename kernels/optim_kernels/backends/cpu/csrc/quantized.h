// Moments in int8 codes, with a scale for each block. The bit rules are quantization.py's.
#pragma once

#include "shard.h"

// Steps the elements from `begin` to `end` of a shard whose moments are floats.
typedef void Range(const ParamShard *shard, const void *context, int64_t begin, int64_t end);

// The same for any shard. Codes are decoded, stepped and encoded a few blocks at a time, within
// the cache. Both ends move down to the start of their block, so ranges that meet still do.
void step_range(const ParamShard *shard, Range *range, const void *context, int64_t begin,
                int64_t end);

// For a `range` that leaves the moments as they are, so that their codes need no encoding.
void read_range(const ParamShard *shard, Range *range, const void *context, int64_t begin,
                int64_t end);
