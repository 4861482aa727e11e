// NorMuon's normalization, on the panels that Newton-Schulz has left. See normuon.py.
#include <float.h>

#include "panels.h"
#include "threads.h"

typedef struct {
    Panels x;
    float *sums;
} Squares;

// The sums of squares of LANES columns.
static void sum_down(const void *context, int64_t panel) {
    const Squares *s = context;
    const float *x = vector_at(s->x, 0, panel * LANES);
    Floats sums[4] = {0};
    for (int64_t row = 0; row < s->x.rows; row += 4) {
        UNROLL for (int i = 0; i < 4; i++, x += LANES)
            sums[i] = fmadd(load(x, LANES), load(x, LANES), sums[i]);
    }
    store(s->sums + panel * LANES, (sums[0] + sums[1]) + (sums[2] + sums[3]), LANES);
}

// The sums of squares of LANES rows.
static void sum_across(const void *context, int64_t block) {
    const Squares *s = context;
    Floats sums[LANES] = {0}, total = splat(0);
    for (int64_t col = 0; col < s->x.cols; col += LANES) {
        const float *x = vector_at(s->x, block * LANES, col);
        UNROLL for (int i = 0; i < LANES; i++, x += LANES)
            sums[i] = fmadd(load(x, LANES), load(x, LANES), sums[i]);
    }
    transpose(sums);
    UNROLL for (int i = 0; i < LANES; i++) total += sums[i];
    store(s->sums + block * LANES, total, LANES);
}

static double sum_of(Floats x) {
    double total = 0;
    for (int i = 0; i < LANES; i++) total += x[i];
    return total;
}

// Takes the sums of squares of `count` outputs in `gains`, and leaves their gains there.
INLINE void advance_variances(float *variances, float *gains, int count, float share, float rest,
                              Floats norms[2]) {
    Floats mean = share * load(gains, LANES), variance = load(variances, count);
    variance = fmadd(splat(rest), mean - variance, variance);
    Floats gain = 1 / (root(variance) + 1e-8f);
    norms[0] += mean, norms[1] += mean * gain * gain;
    store(variances, variance, count);
    store(gains, gain, LANES);
}

void output_gains(int threads, Panels x, Matrix matrix, float *variances, double beta2,
                  float *gains) {
    int64_t outputs = matrix.inputs_first ? matrix.cols : matrix.rows;
    Task *sum = matrix.inputs_first == matrix.transposed ? sum_across : sum_down;
    for (int64_t at = 0; at < outputs; at += LINE_FLOATS) prefetch_far(variances + at);
    parallel_for(threads, divide_up(outputs, LANES), sum, &(Squares){x, gains});

    float share = (double)outputs / (matrix.rows * matrix.cols), rest = 1 - beta2;
    Floats norms[2] = {0};  // ‖O‖² and ‖P‖², over the number of inputs.
    int64_t at = 0;
    for (; at + LANES <= outputs; at += LANES)
        advance_variances(variances + at, gains + at, LANES, share, rest, norms);
    if (at < outputs) advance_variances(variances + at, gains + at, outputs - at, share, rest, norms);

    double after = sum_of(norms[1]);
    float restore = __builtin_sqrt(sum_of(norms[0]) / (after < FLT_MIN ? FLT_MIN : after));
    for (at = 0; at < outputs; at += LANES) store(gains + at, restore * load(gains + at, LANES), LANES);
}
