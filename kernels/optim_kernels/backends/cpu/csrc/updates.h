// The passes over one range of one array, which Newton-Schulz runs tile by tile.
#pragma once

#include "shard.h"

// The settings of the weights' average. They count only for a shard that has one.
typedef struct {
    double decay, warmup;
} Ema;

// A row of the table that muon.py builds: the rule's fields, then what the job and step add.
typedef struct {
    double lr, momentum, nesterov, weight_decay, cautious, scale, grad_scale;
    Ema ema;
} Muon;

// In float64, where the squares of finite floats neither overflow nor vanish.
double sum_squares(Array array, int64_t count);

// `out` and `update` hold `count` elements. Without `out.data` only the momentum advances.
void muon_direction_range(const ParamShard *shard, const Muon *rule, int64_t begin, int64_t count,
                          Array out);
void muon_descend_range(const ParamShard *shard, const Muon *rule, int64_t begin, int64_t count,
                        Array update);
