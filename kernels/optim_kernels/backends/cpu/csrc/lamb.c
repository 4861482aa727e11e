// LAMB's two passes of portable/lamb.py. Each computes a = m/(√v + eps) + wd·w for itself, which
// costs less than storing it would.
#include "chunks.h"
#include "formulas.h"
#include "quantized.h"
#include "squares.h"

typedef struct {
    double lr, beta1, beta2, eps, weight_decay, bias_correction, max_weight_norm;
    Ema ema;
} Lamb;

typedef struct {
    const ParamShard *shards;
    const Lamb *rule;
    Debias usual;
    float grad_scale;
    const double *trusts;  // One for each shard.
    // The rest is a chunk's own.
    bool advances;
    double trust;
    Sums *squares;
} Pass;

typedef struct {
    float gain1, beta2, gain2, debias2, eps, debias1, decay, rate;
    bool advances;
    EmaStep ema;
    Doubles (*squares)[2];  // Of w, then of a.
} LambStep;

INLINE LambStep lamb_step(const Pass *pass, const ParamShard *shard) {
    const Lamb *rule = pass->rule;
    Debias debias = {.first = 1, .second = 1};
    if (rule->bias_correction) debias = debias_at(*shard->step, rule->beta1, rule->beta2, &pass->usual);
    return (LambStep){
        .gain1 = 1 - rule->beta1,
        .beta2 = rule->beta2,
        .gain2 = 1 - rule->beta2,
        .debias2 = 1 / sqrt(debias.second),
        .eps = rule->eps,
        .debias1 = 1 / debias.first,
        .decay = rule->weight_decay,
        .rate = rule->lr * pass->trust,
        .advances = pass->advances,
        .ema = ema_step(rule->ema, shard),
    };
}

INLINE Floats direction(const Cursor *c, const LambStep *k, Floats w) {
    Floats below = scaled_sum(k->debias2, root(read_moment(c, 1)), splat(k->eps));
    return scaled_sum(k->debias1, read_moment(c, 0) / below, k->decay * w);
}

// The moments are read back, so that both passes see them as they are stored.
INLINE void measure_formula(const Cursor *c, const void *constants) {
    const LambStep *k = constants;
    if (k->advances) {
        Floats g = read_grad(c), m = read_moment(c, 0);
        write_moment(c, 0, scaled_sum(k->gain1, g - m, m));
        write_moment(c, 1, fmadd(k->gain2 * g, g, k->beta2 * read_moment(c, 1)));
    }
    Floats w = read_weight(c), a = direction(c, k, w);
    if (c->count < LANES) a = (Floats)((Ints)a & ((Ints){LANE_INDICES} < c->count));  // 0/0 there.
    add_squares(k->squares[0], w);
    add_squares(k->squares[1], a);
}

static void measure_range(const ParamShard *shard, const void *context, int64_t begin, int64_t end) {
    const Pass *pass = context;
    Doubles squares[2][2] = {0};
    LambStep k = lamb_step(pass, shard);
    k.squares = squares;
    sweep(shard, pass->grad_scale, begin, end, measure_formula, &k);
    for (int i = 0; i < 2; i++) (*pass->squares)[i] += sum_of_lanes(squares[i][0] + squares[i][1]);
}

static Sums measure_chunk(const void *context, Chunk chunk) {
    Pass pass = *(const Pass *)context;
    const ParamShard *shard = pass.shards + chunk.row;
    Sums squares = {0};
    pass.advances = true, pass.squares = &squares;
    step_range(shard, measure_range, &pass, chunk.begin, chunk.end);
    if (shard->width) {  // Quantized moments have only now been rounded.
        pass.advances = false, squares = (Sums){0};
        read_range(shard, measure_range, &pass, chunk.begin, chunk.end);
    }
    return squares;
}

INLINE void descend_formula(const Cursor *c, const void *constants) {
    const LambStep *k = constants;
    Floats old = read_weight(c);
    move_weight(c, old, scaled_sum(-k->rate, direction(c, k, old), old), k->ema);
}

static void descend_range(const ParamShard *shard, const void *context, int64_t begin, int64_t end) {
    LambStep k = lamb_step(context, shard);
    sweep(shard, 1, begin, end, descend_formula, &k);
}

static Sums descend_chunk(const void *context, Chunk chunk) {
    Pass pass = *(const Pass *)context;
    pass.trust = pass.trusts[chunk.row];
    read_range(pass.shards + chunk.row, descend_range, &pass, chunk.begin, chunk.end);
    return (Sums){0};
}

static Pass pass_over(int64_t count, const ParamShard *shards, const Lamb *rule) {
    return (Pass){shards, rule, debias_at(count ? *shards->step : 0, rule->beta1, rule->beta2, NULL)};
}

// Adds ‖w‖² and ‖a‖² of each shard to its row of `squares`.
EXPORT void lamb_measure(int threads, int64_t count, const ParamShard *shards, const Lamb *rule,
                         double scale, Sums *squares) {
    Pass pass = pass_over(count, shards, rule);
    pass.grad_scale = scale;
    sum_over_chunks(threads, count, shards, sizeof *shards, measure_chunk, &pass, squares);
}

EXPORT void lamb_descend(int threads, int64_t count, const ParamShard *shards, const Lamb *rule,
                         double scale, const double *trusts) {
    Pass pass = pass_over(count, shards, rule);
    pass.trusts = trusts;
    sum_over_chunks(threads, count, shards, sizeof *shards, descend_chunk, &pass, NULL);
}
