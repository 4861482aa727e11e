// Runs an update on moments that may be quantized to int8.
#pragma once

#include "blocks.h"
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

// For a `range` that overwrites the moments without reading them, so that they need no decoding.
void write_range(const ParamShard *shard, Range *range, const void *context, int64_t begin,
                 int64_t end);

// The blocks that are in the cache at one time.
typedef struct {
    ParamShard decoded;  // Its moments are the floats of `moments`.
    int64_t begin, end;
    Blocks moments[2];
} Run;

// Decodes and steps the first blocks of a run, and returns how many. See `sweep_blocks`.
typedef int64_t Interleaved(Run *run, const void *context);

// `step_range`, where `range` gets only what `interleaved` leaves of each run. That may be NULL.
void step_interleaved(const ParamShard *shard, Interleaved *interleaved, Range *range,
                      const void *context, int64_t begin, int64_t end);

// Applies an inline formula for two moments to each whole block right after decoding it. Decoding then
// fills the time in which the formula waits for its square roots and divisions. It takes only float32
// weights, since converting the others already fills that time.
INLINE int64_t sweep_blocks(Run *run, float grad_scale, Formula *formula, const void *constants) {
    Cursor c = {.shard = run->decoded, .grad_scale = grad_scale, .at = run->begin, .count = LANES};
    if (c.shard.moments[AVERAGE].data || !assume(&c.shard, (Precision){FLOAT32, FLOAT32})) return 0;
    const int64_t count = (run->end - run->begin) / BLOCK;
    for (int64_t b = 0; b < count; b++) {
        decode_block(run->moments, b), decode_block(run->moments + 1, b);
        UNROLL for (int i = 0; i < BLOCK; i += LANES, c.at += LANES) formula(&c, constants);
    }
    return count;
}
