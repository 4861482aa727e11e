// What Adafactor's passes share. portable/adafactor.py has the formulas.
#pragma once

#include "formulas.h"

typedef struct {
    double lr, beta2_decay, least_mean, least_variance, relative_step, weight_decay, cautious;
    Ema ema;
} Adafactor;

enum { ROW_VAR, COL_VAR, MEANS };  // A matrix's `reduced` arrays. A vector has none.

// A shard as `count` matrices, one after the other.
typedef struct {
    int64_t count, height, width;
} Stack;

INLINE Stack stack_of(const ParamShard *shard) {
    int64_t count = shard->reduced[MEANS].size;
    return (Stack){count, shard->reduced[ROW_VAR].size / count, shard->reduced[COL_VAR].size / count};
}

// The newest value's share in a running mean: 1 − β₂.
INLINE float gain_of(const Adafactor *rule, const ParamShard *shard) {
    return pow(*shard->step, rule->beta2_decay);
}

// As torch's, it starts from the nearer end, so that a gain of 1 leaves nothing of `old`.
#define LERP(old, new, gain) \
    ((gain) < 0.5f ? (old) + (gain) * ((new) - (old)) : (new) + ((gain) - 1) * ((new) - (old)))
