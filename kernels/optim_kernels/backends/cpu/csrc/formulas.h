// What the update formulas share.
#pragma once

#include <math.h>

#include "updates.h"

INLINE Floats scaled_sum(float factor, Floats x, Floats y) { return fmadd(splat(factor), x, y); }

// Decoupled weight decay. If cautious, it spares the weights that the update moves away from zero.
INLINE Floats shrunk(Floats w, Floats update, float shrink, bool cautious) {
    if (!cautious) return shrink * w;
    return (Floats)choose(update * w >= 0, (Words)(shrink * w), (Words)w);
}

// 1 − β^step, for both of Adam's moments.
typedef struct {
    int64_t step;
    double first, second;
} Debias;

// Nearly all shards are at one step, and two powers take longer than a small tensor's update.
INLINE Debias debias_at(int64_t step, double beta1, double beta2, const Debias *known) {
    if (known && known->step == step) return *known;
    return (Debias){step, 1 - pow(beta1, step), 1 - pow(beta2, step)};
}

typedef struct {
    float gain;
    bool first;
} EmaStep;

INLINE EmaStep ema_step(Ema ema, const ParamShard *shard) {
    if (!shard->moments[AVERAGE].data) return (EmaStep){0};
    int64_t step = *shard->step;
    return (EmaStep){fmax(ema.warmup ? 9.0 / (10 + step) : 0, 1 - ema.decay), step == 1};
}

// Stores the new weight, and moves the average towards it. The average starts as the old weight.
INLINE void move_weight(const Cursor *c, Floats old, Floats w, EmaStep ema) {
    write_weight(c, w);
    if (!c->shard.moments[AVERAGE].data) return;
    Floats average = ema.first ? old : read_moment(c, AVERAGE);
    write_moment(c, AVERAGE, scaled_sum(ema.gain, w - average, average));
}
