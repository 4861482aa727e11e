// The fused kernels of updates.py, each in one pass over memory with the clip factor folded in.
#include "chunks.h"
#include "formulas.h"
#include "quantized.h"

// What every pass gets. `settings` is the kernel's struct of doubles, which backend.py fills.
typedef struct {
    const ParamShard *shards;
    const void *settings;
    float grad_scale;
    Range *range;
    Debias usual;
    Interleaved *interleaved;
} Pass;

static Sums step_chunk(const void *context, Chunk chunk) {
    const Pass *pass = context;
    const ParamShard *shard = pass->shards + chunk.row;
    step_interleaved(shard, pass->interleaved, pass->range, pass, chunk.begin, chunk.end);
    return (Sums){0};
}

static void run(int threads, int64_t count, Pass pass) {
    sum_over_chunks(threads, count, pass.shards, sizeof *pass.shards, step_chunk, &pass, NULL);
}

INLINE Floats decayed_grad(const Cursor *c, Floats w, float l2) {
    return l2 ? scaled_sum(l2, w, read_grad(c)) : read_grad(c);
}

// B ← μB + g; the direction is g + μB with Nesterov, else B.
// Muon's B saturates in float16, since one inf would turn a whole matrix into NaN.
INLINE Floats accumulate(const Cursor *c, Floats g, float momentum, bool nesterov, bool saturates) {
    Floats buffer = scaled_sum(momentum, read_moment(c, 0), g), kept = buffer;
    if (saturates && c->shard.moments[0].format == FLOAT16) {
        kept = (Floats)choose(kept > 65504, (Words)splat(65504), (Words)kept);
        kept = (Floats)choose(kept < -65504, (Words)splat(-65504), (Words)kept);
    }
    write_moment(c, 0, kept);
    return nesterov ? scaled_sum(momentum, buffer, g) : buffer;
}

typedef struct {
    double lr, beta1, beta2, eps, l2, weight_decay, cautious;
    Ema ema;
} Adam;

typedef struct {
    float l2, shrink, beta1, gain1, beta2, gain2, debias2, eps, rate;
    bool cautious;
    EmaStep ema;
} AdamStep;

INLINE void adam_formula(const Cursor *c, const void *constants) {
    const AdamStep *k = constants;
    Floats old = read_weight(c), g = decayed_grad(c, old, k->l2);
    Floats m = scaled_sum(k->gain1, g, k->beta1 * read_moment(c, 0));
    Floats v = fmadd(k->gain2 * g, g, k->beta2 * read_moment(c, 1));
    Floats update = m / scaled_sum(k->debias2, root(v), splat(k->eps));
    Floats w = scaled_sum(-k->rate, update, shrunk(old, update, k->shrink, k->cautious));
    write_moment(c, 0, m);
    write_moment(c, 1, v);
    move_weight(c, old, w, k->ema);
}

INLINE AdamStep adam_step(const Pass *pass, const ParamShard *shard) {
    const Adam *rule = pass->settings;
    Debias debias = debias_at(*shard->step, rule->beta1, rule->beta2, &pass->usual);
    return (AdamStep){
        .l2 = rule->l2,
        .shrink = 1 - rule->lr * rule->weight_decay,
        .beta1 = rule->beta1,
        .gain1 = 1 - rule->beta1,
        .beta2 = rule->beta2,
        .gain2 = 1 - rule->beta2,
        .debias2 = 1 / sqrt(debias.second),
        .eps = rule->eps,
        .rate = rule->lr / debias.first,
        .cautious = rule->cautious,
        .ema = ema_step(rule->ema, shard),
    };
}

static void adam_range(const ParamShard *shard, const void *context, int64_t begin, int64_t end) {
    const Pass *pass = context;
    AdamStep k = adam_step(pass, shard);
    if (k.l2 || k.cautious) return sweep(shard, pass->grad_scale, begin, end, adam_formula, &k);
    k.l2 = 0, k.cautious = false;  // Plain AdamW gets loops without those tests.
    sweep_any_order(shard, pass->grad_scale, begin, end, adam_formula, &k);
}

static int64_t adam_interleaved(Run *run, const void *context) {
    const Pass *pass = context;
    AdamStep k = adam_step(pass, &run->decoded);
    if (k.l2 || k.cautious) return 0;
    k.l2 = 0, k.cautious = false;
    return sweep_blocks(run, pass->grad_scale, adam_formula, &k);
}

typedef struct {
    double lr, beta1, beta2, weight_decay, cautious;
    Ema ema;
} Lion;

typedef struct {
    float gain1, gain2, shrink, rate;
    bool cautious;
    EmaStep ema;
} LionStep;

INLINE Floats sign(Floats x) { return __builtin_convertvector((x < 0) - (x > 0), Floats); }

INLINE void lion_formula(const Cursor *c, const void *constants) {
    const LionStep *k = constants;
    Floats old = read_weight(c), m = read_moment(c, 0), gap = read_grad(c) - m;
    Floats update = sign(scaled_sum(k->gain1, gap, m));
    Floats w = scaled_sum(-k->rate, update, shrunk(old, update, k->shrink, k->cautious));
    write_moment(c, 0, scaled_sum(k->gain2, gap, m));
    move_weight(c, old, w, k->ema);
}

static void lion_range(const ParamShard *shard, const void *context, int64_t begin, int64_t end) {
    const Pass *pass = context;
    const Lion *rule = pass->settings;
    LionStep k = {
        .gain1 = 1 - rule->beta1,
        .gain2 = 1 - rule->beta2,
        .shrink = 1 - rule->lr * rule->weight_decay,
        .rate = rule->lr,
        .cautious = rule->cautious,
        .ema = ema_step(rule->ema, shard),
    };
    sweep_any_order(shard, pass->grad_scale, begin, end, lion_formula, &k);
}

typedef struct {
    double lr, momentum, nesterov, l2;
    Ema ema;
} Sgd;

typedef struct {
    Sgd rule;
    EmaStep ema;
} SgdStep;

INLINE void sgd_formula(const Cursor *c, const void *constants) {
    const SgdStep *k = constants;
    Floats w = read_weight(c), g = decayed_grad(c, w, k->rule.l2);
    if (c->shard.moments[0].data) g = accumulate(c, g, k->rule.momentum, k->rule.nesterov, false);
    move_weight(c, w, scaled_sum(-k->rule.lr, g, w), k->ema);
}

static void sgd_range(const ParamShard *shard, const void *context, int64_t begin, int64_t end) {
    const Pass *pass = context;
    const Sgd *rule = pass->settings;
    SgdStep k = {*rule, ema_step(rule->ema, shard)};
    sweep_any_order(shard, pass->grad_scale, begin, end, sgd_formula, &k);
}

typedef struct {
    double lr, eps, l2;
    Ema ema;
} Adagrad;

typedef struct {
    Adagrad rule;
    EmaStep ema;
} AdagradStep;

INLINE void adagrad_formula(const Cursor *c, const void *constants) {
    const AdagradStep *k = constants;
    Floats w = read_weight(c), g = decayed_grad(c, w, k->rule.l2);
    Floats total = fmadd(g, g, read_moment(c, 0));
    write_moment(c, 0, total);
    move_weight(c, w, scaled_sum(-k->rule.lr, g / (root(total) + (float)k->rule.eps), w), k->ema);
}

static void adagrad_range(const ParamShard *shard, const void *context, int64_t begin, int64_t end) {
    const Pass *pass = context;
    const Adagrad *rule = pass->settings;
    AdagradStep k = {*rule, ema_step(rule->ema, shard)};
    sweep_any_order(shard, pass->grad_scale, begin, end, adagrad_formula, &k);
}

EXPORT void adam(int threads, int64_t count, const ParamShard *shards, const Adam *rule, double scale) {
    Debias usual = debias_at(count ? *shards->step : 0, rule->beta1, rule->beta2, NULL);
    run(threads, count, (Pass){shards, rule, scale, adam_range, usual, adam_interleaved});
}

EXPORT void lion(int threads, int64_t count, const ParamShard *shards, const Lion *rule, double scale) {
    run(threads, count, (Pass){shards, rule, scale, lion_range});
}

EXPORT void sgd(int threads, int64_t count, const ParamShard *shards, const Sgd *rule, double scale) {
    run(threads, count, (Pass){shards, rule, scale, sgd_range});
}

EXPORT void adagrad(int threads, int64_t count, const ParamShard *shards, const Adagrad *rule,
                    double scale) {
    run(threads, count, (Pass){shards, rule, scale, adagrad_range});
}

EXPORT void advance(int64_t count, int64_t *const *steps) {
    for (int64_t i = 0; i < count; i++) ++*steps[i];
}

// Muon's two passes. `other`, Newton-Schulz's input or output, starts at element `begin`.
typedef struct {
    Muon rule;
    Array other;
    int64_t begin;
    EmaStep ema;
} MuonRange;

INLINE void direction_formula(const Cursor *c, const void *constants) {
    const MuonRange *k = constants;
    Floats direction = accumulate(c, read_grad(c), k->rule.momentum, k->rule.nesterov, true);
    if (k->other.data) write_array(k->other, c->at - k->begin, direction, c->count);
}

INLINE void descend_formula(const Cursor *c, const void *constants) {
    const MuonRange *k = constants;
    Floats update = read_array(k->other, c->at - k->begin, c->count);
    float shrink = 1 - k->rule.lr * k->rule.weight_decay;
    Floats old = read_weight(c), w = shrunk(old, update, shrink, k->rule.cautious);
    move_weight(c, old, scaled_sum(-k->rule.lr * k->rule.scale, update, w), k->ema);
}

void muon_direction_range(const ParamShard *shard, const Muon *rule, int64_t begin, int64_t count,
                          Array out) {
    MuonRange range = {*rule, out, begin};
    sweep(shard, rule->grad_scale, begin, begin + count, direction_formula, &range);
}

void muon_descend_range(const ParamShard *shard, const Muon *rule, int64_t begin, int64_t count,
                        Array update) {
    MuonRange range = {*rule, update, begin, ema_step(rule->ema, shard)};
    sweep(shard, rule->grad_scale, begin, begin + count, descend_formula, &range);
}

// On their own, these passes find `other` in the place of a second moment.
typedef struct {
    const ParamShard *shards;
    const Muon *rules;
    void (*range)(const ParamShard *, const Muon *, int64_t, int64_t, Array);
} MuonPass;

static void muon_range(const ParamShard *given, const void *context, int64_t begin, int64_t end) {
    const MuonPass *pass = context;
    ParamShard shard = *given;
    Array other = shard.moments[1].data ? skip(shard.moments[1], begin) : (Array){0};
    shard.moments[1] = (Array){0};
    pass->range(&shard, pass->rules, begin, end - begin, other);
}

static Sums muon_chunk(const void *context, Chunk chunk) {
    MuonPass pass = *(const MuonPass *)context;
    pass.rules += chunk.row;
    step_range(pass.shards + chunk.row, muon_range, &pass, chunk.begin, chunk.end);
    return (Sums){0};
}

EXPORT void muon_direction(int threads, int64_t count, const ParamShard *shards, const Muon *rules) {
    MuonPass pass = {shards, rules, muon_direction_range};
    sum_over_chunks(threads, count, shards, sizeof *shards, muon_chunk, &pass, NULL);
}

EXPORT void muon_descend(int threads, int64_t count, const ParamShard *shards, const Muon *rules) {
    MuonPass pass = {shards, rules, muon_descend_range};
    sum_over_chunks(threads, count, shards, sizeof *shards, muon_chunk, &pass, NULL);
}
