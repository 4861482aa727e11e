// One parameter's arrays, and how an update reads and writes them under each precision.
#pragma once

#include "formats.h"

enum { AVERAGE = 2 };  // The weights' average is the last of the moments, whatever the rule.

// A row of the table that tables.py builds. Its arrays are dense and in one order.
typedef struct {
    int64_t size;
    const int64_t *step;
    int64_t stochastic, noise_key, noise_offset;
    void *master;  // NULL, a bfloat16 weight's int16 remainder, or a float16 weight's float32 copy.
    Array weight, grad;
    Array moments[3];  // Those that the rule lacks are NULL.
    int64_t width;  // The row length of quantized moments, or 0. Only quantized.c reads those.
    uint16_t *scales[2];
    struct {
        float *data;
        int64_t size;
    } reduced[3];  // State by row or by column, if the rule has any.
} ParamShard;

// The vector of a shard that an update is at.
typedef struct {
    ParamShard shard;
    Words noise[4];  // Where the streams of the weight and the moments start.
    Words indices;   // Of the elements, from `at` on.
    float grad_scale;
    int64_t at;
    int count;
    enum { IN_ORDER, EVEN, ODD } lanes;  // See `sweep_pairs`.
    Words *evens;                        // What each stream has yet to store.
} Cursor;

// All of the hash but its last step, which leaves the high half as it is.
INLINE Words mix_high(Words x) {
    x = (x ^ x >> 16) * 0x7FEB352D;
    return (x ^ x >> 15) * 0x846CA68B;
}

INLINE Words mix(Words x) { return mix_high(x) ^ mix_high(x) >> 16; }

INLINE Cursor cursor_on(const ParamShard *shard, float grad_scale) {
    Cursor c = {.shard = *shard, .grad_scale = grad_scale};
    if (!shard->stochastic) return c;
    Words streams = mix((Words){LANE_INDICES} + (uint32_t)(4 * *shard->step));
    streams = mix(streams + (uint32_t)shard->noise_key) + (uint32_t)shard->noise_offset;
    UNROLL for (int i = 0; i < 4; i++) c.noise[i] = (Words){0} + streams[i];
    return c;
}

INLINE void next_vector(Cursor *c) { c->at += LANES, c->indices += LANES; }

INLINE Floats read_stream(const Cursor *c, Array array) {
    if (c->lanes) return read_alternate(array.data, c->at, c->lanes == ODD);
    return read_array(array, c->at, c->count);
}

INLINE void write_stream(const Cursor *c, Array array, int stream, Floats x) {
    if (array.format != BFLOAT16) return write_array(array, c->at, x, c->count);
    Words random = mix_high(c->indices + c->noise[stream]) >> 16;
    Words rounded = carried(x, c->shard.stochastic ? random : to_nearest_even(x));
    if (c->lanes == EVEN)
        c->evens[stream] = rounded;
    else if (c->lanes == ODD)
        write_pairs(array.data, c->at, c->evens[stream], rounded);
    else
        store_shorts(array.data, c->at, high_halves(rounded), c->count);
}

INLINE Floats read_grad(const Cursor *c) { return read_stream(c, c->shard.grad) * c->grad_scale; }

INLINE Floats read_moment(const Cursor *c, int index) {
    return read_stream(c, c->shard.moments[index]);
}

INLINE void write_moment(const Cursor *c, int index, Floats x) {
    write_stream(c, c->shard.moments[index], 1 + index, x);
}

// A weight that was edited since the last step wins over its master.
INLINE Floats read_weight(const Cursor *c) {
    Floats weight = read_stream(c, c->shard.weight);
    if (!c->shard.master) return weight;
    if (c->shard.weight.format == FLOAT16) {
        Floats master = load_floats(c->shard.master, c->at, c->count);
        Ints current = from_float16(to_float16(master)) == weight;
        return (Floats)choose(current, (Words)master, (Words)weight);
    }
    Ints remainder = (Ints)(widen(load_shorts(c->shard.master, c->at, c->count)) << 16) >> 16;
    Floats joined = (Floats)((Words)weight + (Words)remainder);
    return (Floats)choose(joined != joined, (Words)weight, (Words)joined);
}

INLINE void write_weight(const Cursor *c, Floats x) {
    if (!c->shard.master) {
        write_stream(c, c->shard.weight, 0, x);
    } else if (c->shard.weight.format == FLOAT16) {
        write_array(c->shard.weight, c->at, x, c->count);
        store((float *)c->shard.master + c->at, x, c->count);
    } else {
        store_shorts(c->shard.weight.data, c->at, to_bfloat16(x, (Words){0} + 0x8000), c->count);
        store_shorts(c->shard.master, c->at, narrow((Words)x & (Words)(x == x) & 0xFFFF), c->count);
    }
}

typedef void Formula(const Cursor *c, const void *constants);

// A precision that has a loop of its own.
typedef struct {
    int64_t weight, moments;
    bool master, stochastic;
} Precision;

// Whether the shard is of that precision. Writing back what has just been checked lets the compiler
// drop every other case from a loop.
INLINE bool assume(ParamShard *s, Precision p) {
    if (s->weight.format != p.weight || s->grad.format != p.weight) return false;
    if (!s->master == p.master || !s->stochastic == p.stochastic) return false;
    UNROLL for (int i = 0; i < 2; i++) {
        if (s->moments[i].data && s->moments[i].format != p.moments) return false;
        s->moments[i].format = p.moments;
    }
    if (s->moments[AVERAGE].data && s->moments[AVERAGE].format != FLOAT32) return false;
    s->weight.format = s->grad.format = p.weight, s->moments[AVERAGE].format = FLOAT32;
    s->master = p.master ? s->master : NULL, s->stochastic = p.stochastic;
    return true;
}

// Runs the whole vectors, if the shard is of that precision.
INLINE void sweep_if(Cursor *at, int64_t end, Formula *formula, const void *constants,
                     Precision p) {
    Cursor c = *at;
    if (!assume(&c.shard, p)) return;
    for (c.count = LANES; c.at + LANES <= end; next_vector(&c)) formula(&c, constants);
    at->at = c.at, at->indices = c.indices;
}

// Runs two vectors at a time, if every array is bfloat16: the even elements, then the odd ones.
// Returns where it stopped. The formula must touch nothing else, and not read what it has written.
INLINE int64_t sweep_pairs(const ParamShard *shard, float grad_scale, int64_t begin, int64_t end,
                           Formula *formula, const void *constants, bool stochastic) {
    if (shard->weight.format != BFLOAT16 || shard->moments[AVERAGE].data) return begin;
    Cursor c = cursor_on(shard, grad_scale);
    if (!assume(&c.shard, (Precision){BFLOAT16, BFLOAT16, .stochastic = stochastic})) return begin;
    Words evens[1 + AVERAGE];
    c.shard.moments[AVERAGE].data = NULL, c.evens = evens;
    c.indices = 2 * (Words){LANE_INDICES} + (uint32_t)begin;
    for (c.at = begin; c.at + 2 * LANES <= end; c.at += 2 * LANES) {
        c.lanes = EVEN, formula(&c, constants), c.indices += 1;
        c.lanes = ODD, formula(&c, constants), c.indices += 2 * LANES - 1;
    }
    return c.at;
}

// Applies an inline formula to the elements from `begin` to `end`.
INLINE void sweep(const ParamShard *shard, float grad_scale, int64_t begin, int64_t end, Formula *formula,
                  const void *constants) {
    Cursor c = cursor_on(shard, grad_scale);
    c.at = begin, c.indices = (Words){LANE_INDICES} + (uint32_t)begin;
    sweep_if(&c, end, formula, constants, (Precision){FLOAT32, FLOAT32});
    sweep_if(&c, end, formula, constants, (Precision){BFLOAT16, BFLOAT16});
    sweep_if(&c, end, formula, constants, (Precision){BFLOAT16, BFLOAT16, .stochastic = true});
    sweep_if(&c, end, formula, constants, (Precision){BFLOAT16, FLOAT32, .master = true});
    sweep_if(&c, end, formula, constants, (Precision){BFLOAT16, FLOAT32});  // Decoded moments.
    sweep_if(&c, end, formula, constants, (Precision){BFLOAT16, FLOAT32, .stochastic = true});
    sweep_if(&c, end, formula, constants, (Precision){FLOAT16, FLOAT32, .master = true});
    for (c.count = LANES; c.at + LANES <= end; next_vector(&c)) formula(&c, constants);
    if ((c.count = end - c.at) > 0) formula(&c, constants);
}

// The same, for a formula that `sweep_pairs` can take.
INLINE void sweep_any_order(const ParamShard *shard, float grad_scale, int64_t begin, int64_t end,
                            Formula *formula, const void *constants) {
    begin = sweep_pairs(shard, grad_scale, begin, end, formula, constants, true);
    begin = sweep_pairs(shard, grad_scale, begin, end, formula, constants, false);
    if (begin < end) sweep(shard, grad_scale, begin, end, formula, constants);
}
