// The iteration of newton_schulz.py, on panels. X is kept tall here, so X·Q stands for Q·X.
#include <stdatomic.h>

#include "panels.h"
#include "threads.h"

// `ends_run` marks the last step before a restart, and the last of all.
typedef struct {
    double a, b, c, ends_run;
} Step;

typedef struct {
    Panels x, next;         // Tall.
    Panels r, z, q, spare;  // Square, on the short side.
    int64_t floats;
} Workspace;

static Workspace lay_out(float *scratch, int64_t rows, int64_t cols) {
    int64_t n = min(rows, cols), m = max(rows, cols);
    Workspace w = {0};
    w.x = take_panels(scratch, &w.floats, m, n);
    w.next = take_panels(scratch, &w.floats, m, n);
    w.r = take_panels(scratch, &w.floats, n, n);
    w.z = take_panels(scratch, &w.floats, n, n);
    w.q = take_panels(scratch, &w.floats, n, n);
    w.spare = w.q;  // The square is free to use `next`, which is idle until the run ends.
    w.spare.data = w.next.data;
    return w;
}

static void swap(Panels *a, Panels *b) {
    Panels first = *a;
    *a = *b, *b = first;
}

// out = alpha·ab + beta·a, for symmetric matrices that commute.
static void symmetric(int threads, Panels out, Panels a, Panels b, float alpha, float beta) {
    multiply(threads, (Product){a, b, out, a, alpha, beta, .transposed = true, .symmetric = true});
}

// `next` ← the steps from `step` to `last` applied to scale·X.
static void run_steps(int threads, Workspace w, const Step *step, const Step *last, float scale) {
    multiply(threads, (Product){w.x, w.x, w.r, .alpha = scale * scale, .transposed = true,
                                .symmetric = true});
    if (step == last) {  // A direct step: X ← aX + X(bR + cR²).
        symmetric(threads, w.z, w.r, w.r, step->c, step->b);
        multiply(threads, (Product){w.x, w.z, w.next, w.x, scale, scale * step->a, false, false});
        return;
    }
    // Z = aI + bR + cR², R ← ZRZ, Q ← QZ. `z` leaves out aI, which each product adds.
    for (const Step *first = step; step <= last; step++) {
        Panels z = step == first ? w.q : w.z;
        symmetric(threads, z, w.r, w.r, step->c, step->b);
        if (step < last) {
            symmetric(threads, w.spare, w.r, z, 1, step->a);
            symmetric(threads, w.r, w.spare, z, 1, step->a);
        }
        if (step == first) {
            for (int64_t i = 0; i < w.q.rows; i++) vector_at(w.q, i, i)[i % LANES] += step->a;
        } else if (step < last) {
            symmetric(threads, w.spare, w.q, z, 1, step->a);
            swap(&w.q, &w.spare);
        } else {  // R is spent, and unlike `spare` it never lies where the result goes.
            symmetric(threads, w.r, w.q, z, 1, step->a);
        }
    }
    multiply(threads, (Product){w.x, w.r, w.next, .alpha = scale});
}

// The factor that gives X a norm of 1, for the products to apply. X itself is divided only where
// its squares would leave float32's range.
static float normalizer(Panels x, double norm) {
    if (norm > 1e-8 && norm < 1e8) return 1 / norm;
    for (int64_t col = 0; norm != 0 && col < x.cols; col += LANES) {
        float *panel = vector_at(x, 0, col);
        for (int64_t i = 0; i < x.rows * LANES; i++) panel[i] *= 1 / norm;
    }
    return 1;
}

// Mirrors `Batch` in library.py. The matrices are in `data`, or else in `shards` under `rules`.
typedef struct {
    int64_t count, rows, cols;
    float *data;
    const ParamShard *shards;
    const Muon *rules;
    const int64_t (*places)[2];  // Each matrix's shard, and its first element there.
    int64_t step_count;
    const Step *steps;
    float *scratch;
} Batch;

static void orthogonalize_one(int threads, const Batch *batch, int64_t index, Workspace w) {
    Matrix matrix = {batch->rows, batch->cols, .transposed = batch->rows < batch->cols};
    if (batch->data) {
        matrix.data = batch->data;
        matrix.begin = index * batch->rows * batch->cols;
    } else {
        matrix.shard = batch->shards + batch->places[index][0];
        matrix.rule = batch->rules + batch->places[index][0];
        matrix.begin = batch->places[index][1];
    }
    float scale = normalizer(w.x, pack(threads, matrix, w.x, w.next));
    const Step *first = batch->steps;
    for (const Step *last = first; last < batch->steps + batch->step_count; last++) {
        if (!last->ends_run) continue;
        run_steps(threads, w, first, last, scale);
        swap(&w.x, &w.next);
        w.spare.data = w.next.data;
        first = last + 1, scale = 1;
    }
    unpack(threads, w.x, matrix);
}

EXPORT int64_t scratch_floats(int64_t rows, int64_t cols) {
    return lay_out(NULL, rows, cols).floats;
}

typedef struct {
    const Batch *batch;
    int64_t count;
    atomic_llong *next;
} Queue;

static void work_alone(const void *context, int64_t worker) {
    const Queue *queue = context;
    const Batch *batch = queue->batch;
    float *scratch = batch->scratch + worker * scratch_floats(batch->rows, batch->cols);
    for (int64_t index; (index = (*queue->next)++) < queue->count;)
        orthogonalize_one(1, batch, index, lay_out(scratch, batch->rows, batch->cols));
}

// Each of the first `alone` matrices goes to one of `workers` threads, which have scratch of their
// own. All threads work together on each of the others.
EXPORT void orthogonalize(int threads, const Batch *batch, int64_t workers, int64_t alone) {
    atomic_llong next = 0;
    if (alone) parallel_for(threads, workers, work_alone, &(Queue){batch, alone, &next});
    for (int64_t index = alone; index < batch->count; index++)
        orthogonalize_one(threads, batch, index, lay_out(batch->scratch, batch->rows, batch->cols));
}
