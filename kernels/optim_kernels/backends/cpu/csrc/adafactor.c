// Adafactor's two passes over the weights. Each computes a = g/√V for itself.
//
// A vector keeps V as its moment. A matrix's V is multiplied out from its factors, a run at a time and
// within the cache, and stands in for that moment.
#include "adafactor.h"
#include "chunks.h"
#include "squares.h"

enum { RUN = 4096 };

typedef struct {
    const ParamShard *shards;
    const Adafactor *rule;
    float grad_scale;
    const double *trusts;  // One for each shard.
} Pass;

typedef struct {
    float grad_scale, least_mean, least_variance;
    bool advances;
    float gain;
    Doubles (*squares)[2];  // Of w, then of a.
    float shrink, rate;
    bool cautious;
    EmaStep ema;
} Step;

typedef void StepRange(const ParamShard *shard, Step k, int64_t begin, int64_t end);

// A position in a stack of matrices.
typedef struct {
    int64_t matrix, row, column;
} Place;

// Writes V for the `count` elements from `place` on, and up to a vector of others after them.
static void multiply_out(float *restrict v, const ParamShard *shard, Stack stack, float least_mean,
                         Place *place, int64_t count) {
    const float *col_var = shard->reduced[COL_VAR].data, *means = shard->reduced[MEANS].data;
    const float *row_var = shard->reduced[ROW_VAR].data + place->matrix * stack.height + place->row;
    const int64_t columns = shard->reduced[COL_VAR].size;
    Place p = *place;
    for (const float *stop = v + count; v < stop; row_var++) {
        float share = *row_var / (means[p.matrix] < least_mean ? least_mean : means[p.matrix]);
        int64_t first = p.matrix * stack.width + p.column, length = min(stack.width - p.column, stop - v);
        for (int64_t i = 0; i < length; i += LANES) {
            int64_t left = columns - first - i;
            Floats x = left < LANES ? load(col_var + first + i, left) : load(col_var + first + i, LANES);
            store(v + i, share * x, LANES);
        }
        v += length;
        if ((p.column += length) < stack.width) break;
        p.column = 0;
        if (++p.row == stack.height) p.row = 0, p.matrix++;
    }
    *place = p;
}

static void with_variance(const ParamShard *shard, StepRange *range, Step k, Chunk chunk) {
    if (!shard->reduced[MEANS].data) return range(shard, k, chunk.begin, chunk.end);
    _Alignas(64) float v[RUN + LANES];
    ParamShard whole = *shard;
    Stack stack = stack_of(shard);
    int64_t row = chunk.begin / stack.width;
    Place place = {row / stack.height, row % stack.height, chunk.begin % stack.width};
    for (int64_t at = chunk.begin; at < chunk.end; at += RUN) {
        int64_t count = min(RUN, chunk.end - at);
        multiply_out(v, shard, stack, k.least_mean, &place, count);
        // The formulas count from the start of the shard.
        whole.moments[0] = (Array){(void *)((uintptr_t)v - 4 * at), FLOAT32};
        range(&whole, k, at, at + count);
    }
}

INLINE Floats normalized(const Step *k, Floats g, Floats v) {
    return g / root((Floats)choose(v < k->least_variance, (Words)splat(k->least_variance), (Words)v));
}

INLINE Step step_of(const Pass *pass) {
    return (Step){pass->grad_scale, pass->rule->least_mean, pass->rule->least_variance};
}

INLINE void measure_formula(const Cursor *c, const void *constants) {
    const Step *k = constants;
    Floats g = read_grad(c), v = read_moment(c, 0);
    if (k->advances) write_moment(c, 0, v = LERP(v, g * g, k->gain));
    add_squares(k->squares[0], read_weight(c));
    add_squares(k->squares[1], normalized(k, g, v));
}

static void measure_range(const ParamShard *shard, Step k, int64_t begin, int64_t end) {
    Doubles squares[2][2], (*kept)[2] = k.squares;  // A local copy stays in registers.
    k.squares = memcpy(squares, kept, sizeof squares);
    sweep(shard, k.grad_scale, begin, end, measure_formula, &k);
    memcpy(kept, squares, sizeof squares);
}

static Sums measure_chunk(const void *context, Chunk chunk) {
    const Pass *pass = context;
    const ParamShard *shard = pass->shards + chunk.row;
    Doubles squares[2][2] = {0};
    Step k = step_of(pass);
    k.squares = squares;
    if (!shard->reduced[MEANS].data) k.advances = true, k.gain = gain_of(pass->rule, shard);
    with_variance(shard, measure_range, k, chunk);
    return (Sums){sum_of_lanes(squares[0][0] + squares[0][1]), sum_of_lanes(squares[1][0] + squares[1][1])};
}

INLINE void descend_formula(const Cursor *c, const void *constants) {
    const Step *k = constants;
    Floats old = read_weight(c), a = normalized(k, read_grad(c), read_moment(c, 0));
    move_weight(c, old, scaled_sum(-k->rate, a, shrunk(old, a, k->shrink, k->cautious)), k->ema);
}

static void descend_range(const ParamShard *shard, Step k, int64_t begin, int64_t end) {
    sweep(shard, k.grad_scale, begin, end, descend_formula, &k);
}

static Sums descend_chunk(const void *context, Chunk chunk) {
    const Pass *pass = context;
    const Adafactor *rule = pass->rule;
    const ParamShard *shard = pass->shards + chunk.row;
    Step k = step_of(pass);
    k.rate = pass->trusts[chunk.row] * (rule->relative_step ? fmin(rule->lr, 1 / sqrt(*shard->step)) : rule->lr);
    k.shrink = 1 - rule->lr * rule->weight_decay, k.cautious = rule->cautious;
    k.ema = ema_step(rule->ema, shard);
    with_variance(shard, descend_range, k, chunk);
    return (Sums){0};
}

// Advances a vector's V. Adds ‖w‖² and ‖a‖² of each shard to its row of `squares`.
EXPORT void adafactor_measure(int threads, int64_t count, const ParamShard *shards, const Adafactor *rule,
                              double scale, Sums *squares) {
    Pass pass = {shards, rule, scale};
    sum_over_chunks(threads, count, shards, sizeof *shards, measure_chunk, &pass, squares);
}

EXPORT void adafactor_descend(int threads, int64_t count, const ParamShard *shards, const Adafactor *rule,
                              double scale, const double *trusts) {
    Pass pass = {shards, rule, scale, trusts};
    sum_over_chunks(threads, count, shards, sizeof *shards, descend_chunk, &pass, NULL);
}
