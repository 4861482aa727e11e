// The formulas of rules.py, each in one pass over memory with the clip factor folded in.
#include "updates.h"

#include <math.h>

#include "chunks.h"

// What every pass gets. `settings` is the rule's fields as doubles, in the order of rules.py.
typedef struct {
    const Slot *slots;
    const void *settings;
    float grad_scale;
} Pass;

INLINE Floats scaled_sum(float factor, Floats x, Floats y) { return fmadd(splat(factor), x, y); }

INLINE Floats decayed_grad(const Cursor *c, Floats w, float decay) {
    return decay ? scaled_sum(decay, w, read_grad(c)) : read_grad(c);
}

// B ← μB + g; the direction is g + μB with Nesterov, else B.
INLINE Floats accumulate(const Cursor *c, Floats g, float momentum, bool nesterov) {
    Floats buffer = scaled_sum(momentum, read_moment(c, 0), g);
    write_moment(c, 0, buffer);
    return nesterov ? scaled_sum(momentum, buffer, g) : buffer;
}

typedef struct {
    double lr, beta1, beta2, eps, weight_decay, decoupled, ema_decay;
} Adam;

typedef struct {
    float decay, shrink, beta1, gain1, beta2, gain2, debias2, eps, rate, ema_gain;
    bool first;
} AdamStep;

INLINE void adam_formula(const Cursor *c, const void *constants) {
    const AdamStep *k = constants;
    Floats old = read_weight(c), g = decayed_grad(c, old, k->decay);
    Floats m = scaled_sum(k->gain1, g, k->beta1 * read_moment(c, 0));
    Floats v = fmadd(k->gain2 * g, g, k->beta2 * read_moment(c, 1));
    Floats update = m / scaled_sum(k->debias2, root(v), splat(k->eps));
    Floats w = scaled_sum(-k->rate, update, k->shrink * old);
    write_moment(c, 0, m);
    write_moment(c, 1, v);
    write_weight(c, w);
    if (c->slot.moments[2].data) {
        Floats average = k->first ? read_moment(c, 2) + old : read_moment(c, 2);
        write_moment(c, 2, scaled_sum(k->ema_gain, w - average, average));
    }
}

static double adam_chunk(const void *context, Chunk chunk) {
    const Pass *pass = context;
    const Adam *rule = pass->settings;
    const Slot *slot = pass->slots + chunk.row;
    int64_t step = *slot->step;
    AdamStep k = {
        .decay = rule->decoupled ? 0 : rule->weight_decay,
        .shrink = rule->decoupled ? 1 - rule->lr * rule->weight_decay : 1,
        .beta1 = rule->beta1,
        .gain1 = 1 - rule->beta1,
        .beta2 = rule->beta2,
        .gain2 = 1 - rule->beta2,
        .debias2 = 1 / sqrt(1 - pow(rule->beta2, step)),
        .eps = rule->eps,
        .rate = rule->lr / (1 - pow(rule->beta1, step)),
        .ema_gain = fmax(9.0 / (10 + step), 1 - rule->ema_decay),
        .first = step == 1,
    };
    sweep(slot, pass->grad_scale, chunk.begin, chunk.end, adam_formula, &k);
    return 0;
}

typedef struct {
    double lr, momentum, nesterov, weight_decay;
} Sgd;

INLINE void sgd_formula(const Cursor *c, const void *constants) {
    const Sgd *rule = constants;
    Floats w = read_weight(c), g = decayed_grad(c, w, rule->weight_decay);
    if (c->slot.moments[0].data) g = accumulate(c, g, rule->momentum, rule->nesterov);
    write_weight(c, scaled_sum(-rule->lr, g, w));
}

static double sgd_chunk(const void *context, Chunk chunk) {
    const Pass *pass = context;
    Sgd rule = *(const Sgd *)pass->settings;
    sweep(pass->slots + chunk.row, pass->grad_scale, chunk.begin, chunk.end, sgd_formula, &rule);
    return 0;
}

typedef struct {
    double lr, eps, weight_decay;
} Adagrad;

INLINE void adagrad_formula(const Cursor *c, const void *constants) {
    const Adagrad *rule = constants;
    Floats w = read_weight(c), g = decayed_grad(c, w, rule->weight_decay);
    Floats total = fmadd(g, g, read_moment(c, 0));
    write_moment(c, 0, total);
    write_weight(c, scaled_sum(-rule->lr, g / (root(total) + (float)rule->eps), w));
}

static double adagrad_chunk(const void *context, Chunk chunk) {
    const Pass *pass = context;
    Adagrad rule = *(const Adagrad *)pass->settings;
    sweep(pass->slots + chunk.row, pass->grad_scale, chunk.begin, chunk.end, adagrad_formula,
          &rule);
    return 0;
}

EXPORT void adam(int threads, int64_t count, const Slot *slots, const Adam *rule, double scale) {
    sum_over_chunks(threads, count, slots, sizeof *slots, adam_chunk, &(Pass){slots, rule, scale});
}

EXPORT void sgd(int threads, int64_t count, const Slot *slots, const Sgd *rule, double scale) {
    sum_over_chunks(threads, count, slots, sizeof *slots, sgd_chunk, &(Pass){slots, rule, scale});
}

EXPORT void adagrad(int threads, int64_t count, const Slot *slots, const Adagrad *rule,
                    double scale) {
    sum_over_chunks(threads, count, slots, sizeof *slots, adagrad_chunk,
                    &(Pass){slots, rule, scale});
}

EXPORT void advance(int64_t count, int64_t *const *steps) {
    for (int64_t i = 0; i < count; i++) ++*steps[i];
}

// Muon's two passes. `other`, Newton-Schulz's input or output, starts at element `begin`.
typedef struct {
    Muon rule;
    Array other;
    int64_t begin;
} MuonRange;

INLINE void direction_formula(const Cursor *c, const void *constants) {
    const MuonRange *k = constants;
    Floats direction = accumulate(c, read_grad(c), k->rule.momentum, k->rule.nesterov);
    if (k->other.data) write_array(k->other, c->at - k->begin, direction, c->count);
}

INLINE void descend_formula(const Cursor *c, const void *constants) {
    const MuonRange *k = constants;
    Floats w = read_weight(c) * (float)(1 - k->rule.lr * k->rule.weight_decay);
    Floats update = read_array(k->other, c->at - k->begin, c->count);
    write_weight(c, scaled_sum(-k->rule.lr * k->rule.scale, update, w));
}

void muon_direction_range(const Slot *slot, const Muon *rule, int64_t begin, int64_t count,
                          Array out) {
    MuonRange range = {*rule, out, begin};
    sweep(slot, rule->grad_scale, begin, begin + count, direction_formula, &range);
}

void muon_descend_range(const Slot *slot, const Muon *rule, int64_t begin, int64_t count,
                        Array update) {
    MuonRange range = {*rule, update, begin};
    sweep(slot, rule->grad_scale, begin, begin + count, descend_formula, &range);
}

// On their own, these passes find `other` in the place of a second moment.
typedef struct {
    const Slot *slots;
    const Muon *rules;
    void (*range)(const Slot *, const Muon *, int64_t, int64_t, Array);
} MuonPass;

static double muon_chunk(const void *context, Chunk chunk) {
    const MuonPass *pass = context;
    Slot slot = pass->slots[chunk.row];
    Array other = slot.moments[1].data ? skip(slot.moments[1], chunk.begin) : (Array){0};
    slot.moments[1] = (Array){0};
    pass->range(&slot, pass->rules + chunk.row, chunk.begin, chunk.end - chunk.begin, other);
    return 0;
}

EXPORT void muon_direction(int threads, int64_t count, const Slot *slots, const Muon *rules) {
    MuonPass pass = {slots, rules, muon_direction_range};
    sum_over_chunks(threads, count, slots, sizeof *slots, muon_chunk, &pass);
}

EXPORT void muon_descend(int threads, int64_t count, const Slot *slots, const Muon *rules) {
    MuonPass pass = {slots, rules, muon_descend_range};
    sum_over_chunks(threads, count, slots, sizeof *slots, muon_chunk, &pass);
}
