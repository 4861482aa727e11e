// Adafactor's first pass: the running means of g² by row and by column, in one read of the gradient.
//
// A thread takes a band of rows. The bands depend on the shapes alone, and their sums by column are
// added in order, so the thread count changes no bit.
#include "adafactor.h"
#include "threads.h"

enum {
    BAND_ELEMENTS = 1 << 16,
    BAND_ROWS = 32,  // The fewest that are worth a row of sums of their own.
    SHARD_BANDS = 64,
    ROUND_BANDS = 1024,  // So many fit on the stack.
    ROUND_SUMS = 1 << 19,
    STREAMS = 4,  // As in norm.c.
};

// Whole matrices, or some rows of one. Rows count through the whole stack.
typedef struct {
    const ParamShard *shard;
    int64_t begin, end;
    int64_t parts;  // How many bands share its matrix.
    double *sums;   // By column. Those of the next band follow.
} Band;

typedef struct {
    const Adafactor *rule;
    float grad_scale;
    const Band *bands;
} Round;

// What a band's loops need.
typedef struct {
    Stack stack;
    Array grad;
    int64_t size;
    float *row_var, *col_var, *means;
    double *sums;
    float grad_scale, gain;
} Work;

INLINE int64_t sums_in_band(Stack stack) { return round_up(stack.width, LANES); }

INLINE Work work_on(const Round *round, const Band *band) {
    const ParamShard *s = band->shard;
    return (Work){stack_of(s), s->grad, s->size, s->reduced[ROW_VAR].data, s->reduced[COL_VAR].data,
                  s->reduced[MEANS].data, band->sums, round->grad_scale, gain_of(round->rule, s)};
}

// Zero from `count` on. A whole vector loads much faster than a part, wherever the array has one.
INLINE Floats read_first(const Work *w, int64_t at, int64_t count) {
    if (count >= LANES) return read_array(w->grad, at, LANES);
    if (at + LANES > w->size) return read_array(w->grad, at, count);
    return (Floats)((Ints)read_array(w->grad, at, LANES) & ((Ints){LANE_INDICES} < (int32_t)count));
}

INLINE float lane_total(Floats x) {
    typedef float Four __attribute__((vector_size(16)));
    union {
        Floats all;
        Four quarters[LANES / 4];
    } lanes = {x};
    Four sum = lanes.quarters[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += lanes.quarters[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE void add_widened(double *sums, Floats x) {
    typedef double Wide __attribute__((vector_size(8 * LANES), aligned(8)));
    *(Wide *)sums += __builtin_convertvector(x, Wide);
}

// Takes `count` rows that lie `gap` rows apart: advances their means, and adds them to the columns' sums.
INLINE void add_rows(const Work *w, int64_t row, int64_t gap, int count) {
    const int64_t width = w->stack.width;
    Floats across[STREAMS] = {0};
    for (int64_t column = 0; column < width; column += LANES) {
        Floats down = {0};
        UNROLL for (int i = 0; i < count; i++) {
            Floats g = w->grad_scale * read_first(w, (row + i * gap) * width + column, width - column);
            across[i] += g * g, down += g * g;
        }
        add_widened(w->sums + column, down);
    }
    UNROLL for (int i = 0; i < count; i++) {
        float *kept = w->row_var + row + i * gap, mean = lane_total(across[i]) / width;
        *kept = LERP(*kept, mean, w->gain);
    }
}

// Once all of a matrix's rows are in `sums`.
INLINE void finish_matrix(const Work *w, int64_t matrix) {
    const int64_t height = w->stack.height, width = w->stack.width;
    double total = 0, share = 1.0 / height;
    for (int64_t i = 0; i < width; i++) {
        float *kept = w->col_var + matrix * width + i, mean = share * w->sums[i];
        *kept = LERP(*kept, mean, w->gain);
    }
    for (int64_t i = 0; i < height; i++) total += w->row_var[matrix * height + i];
    w->means[matrix] = share * total;
}

INLINE void sum_band_of(Work w, const Band *band, int64_t format) {
    w.grad.format = format;
    const int64_t rows = min(w.stack.height, band->end - band->begin), gap = rows / STREAMS;
    int64_t matrix = band->begin / w.stack.height;
    for (int64_t top = band->begin; top < band->end; top += rows, matrix++) {
        memset(w.sums, 0, sums_in_band(w.stack) * sizeof *w.sums);
        for (int64_t i = 0; i < gap; i++) add_rows(&w, top + i, gap, STREAMS);
        for (int64_t i = STREAMS * gap; i < rows; i++) add_rows(&w, top + i, 0, 1);
        if (band->parts == 1) finish_matrix(&w, matrix);
    }
}

static void sum_band(const void *context, int64_t index) {
    const Band *band = ((const Round *)context)->bands + index;
    Work w = work_on(context, band);
    if (w.grad.format == FLOAT32) return sum_band_of(w, band, FLOAT32);
    if (w.grad.format == BFLOAT16) return sum_band_of(w, band, BFLOAT16);
    sum_band_of(w, band, FLOAT16);
}

// The first of the bands that share a matrix finishes it.
static void join_bands(const void *context, int64_t index) {
    const Band *band = ((const Round *)context)->bands + index;
    if (band->parts == 1 || band->begin % stack_of(band->shard).height) return;
    Work w = work_on(context, band);
    for (int64_t part = 1; part < band->parts; part++)
        for (int64_t i = 0; i < w.stack.width; i++) w.sums[i] += band[part].sums[i];
    finish_matrix(&w, band->begin / w.stack.height);
}

// A stack is cut into `runs` of matrices. Where each run is one matrix, that may be cut into `parts`.
typedef struct {
    int64_t runs, parts, sums;
} Cut;

static Cut cut_of(const ParamShard *shard) {
    Stack stack = stack_of(shard);
    int64_t bands = min(divide_up(shard->size, BAND_ELEMENTS), SHARD_BANDS);
    int64_t runs = min(bands, stack.count), parts = max(1, min(bands / runs, stack.height / BAND_ROWS));
    return (Cut){runs, parts, runs * parts * sums_in_band(stack)};
}

static Band *add_bands(Band *next, const ParamShard *shard, Cut cut, double *sums) {
    Stack stack = stack_of(shard);
    for (int64_t run = 0; run < cut.runs; run++) {
        int64_t top = stack.count * run / cut.runs * stack.height;
        int64_t rows = stack.count * (run + 1) / cut.runs * stack.height - top;
        for (int64_t part = 0; part < cut.parts; part++, sums += sums_in_band(stack))
            *next++ = (Band){shard, top + rows * part / cut.parts, top + rows * (part + 1) / cut.parts,
                             cut.parts, sums};
    }
    return next;
}

// How many doubles of scratch memory `advance_factors` needs.
EXPORT int64_t factor_scratch(int64_t count, const ParamShard *shards) {
    int64_t total = 0, largest = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t sums = cut_of(shards + i).sums;
        total += sums, largest = max(largest, sums);
    }
    return max(largest, min(total, ROUND_SUMS));
}

EXPORT void advance_factors(int threads, int64_t count, const ParamShard *shards, const Adafactor *rule,
                            double scale, double *scratch, int64_t room) {
    Band bands[ROUND_BANDS];
    Round round = {rule, scale, bands};
    for (int64_t i = 0; i < count;) {
        Band *end = bands;
        int64_t used = 0, elements = 0;
        for (; i < count && end + SHARD_BANDS <= bands + ROUND_BANDS; i++) {
            Cut cut = cut_of(shards + i);
            if (used + cut.sums > room) break;
            end = add_bands(end, shards + i, cut, scratch + used);
            used += cut.sums, elements += shards[i].size;
        }
        int team = elements < BAND_ELEMENTS ? 1 : threads;
        parallel_for(team, end - bands, sum_band, &round);
        parallel_for(team, end - bands, join_bands, &round);
    }
}
