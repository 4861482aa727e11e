// Orthogonalizes a batch of matrices, on one thread each or on all together.
#include <stdatomic.h>

#include "iteration.h"
#include "threads.h"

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

// Mirrors `Batch` in batches.py. The matrices are in `data`, or else in `shards` under `rules`.
typedef struct {
    int64_t count, rows, cols;
    float *data;
    const ParamShard *shards;
    const Muon *rules;
    const int64_t (*places)[2];  // Each matrix's shard, and its first element there.
    int64_t step_count;          // With 0, only NorMuon's normalization runs.
    const Step *steps;
    float *scratch;
    int64_t worker_floats;  // Of `scratch`.
    const Fast *fast;       // If given, in the place of `steps`.
    bool bfloat16;
    float *const *variances;  // If given, each matrix's, for NorMuon's normalization.
    double beta2;
    bool inputs_first;
} Batch;

static void run_iteration(int threads, const Batch *batch, Workspace *w, float *scratch, float scale) {
    if (batch->fast) {
        Workspace thin = lay_out(scratch + w->floats, w->r.rows, batch->fast->spikes);
        int64_t used = w->floats + thin.floats;
        Panels extra = take_panels(scratch, &used, w->r.rows, w->r.cols);
        if (batch->bfloat16)
            iterate_fast_bfloat16(threads, *w, thin, extra, batch->fast, scale);
        else
            iterate_fast(threads, w, thin, batch->fast, scale);
    } else if (batch->bfloat16) {
        iterate_bfloat16(threads, *w, batch->steps, batch->step_count, scale);
    } else {
        iterate(threads, w, batch->steps, batch->step_count, scale);
    }
}

static void orthogonalize_one(int threads, const Batch *batch, int64_t index, float *scratch) {
    Workspace w = lay_out(scratch, batch->rows, batch->cols);
    Matrix matrix = {batch->rows, batch->cols, .transposed = batch->rows < batch->cols};
    if (batch->data) {
        matrix.data = batch->data;
        matrix.begin = index * batch->rows * batch->cols;
    } else {
        matrix.shard = batch->shards + batch->places[index][0];
        matrix.rule = batch->rules + batch->places[index][0];
        matrix.begin = batch->places[index][1];
    }
    double norm = pack(threads, matrix, w.x, w.next);
    if (batch->step_count) run_iteration(threads, batch, &w, scratch, normalizer(w.x, norm));
    if (batch->variances) {
        matrix.inputs_first = batch->inputs_first, matrix.gains = w.next.data;
        output_gains(threads, w.x, matrix, batch->variances[index], batch->beta2, w.next.data);
    }
    unpack(threads, w.x, matrix);
}

// What one worker needs.
EXPORT int64_t scratch_floats(const Batch *batch) {
    int64_t floats = lay_out(NULL, batch->rows, batch->cols).floats;
    int64_t side = min(batch->rows, batch->cols);
    if (batch->fast) floats += lay_out(NULL, side, batch->fast->spikes).floats;
    if (batch->fast && batch->bfloat16) take_panels(NULL, &floats, side, side);
    return floats;
}

typedef struct {
    const Batch *batch;
    int64_t count;
    atomic_llong *next;
} Queue;

static void work_alone(const void *context, int64_t worker) {
    const Queue *queue = context;
    const Batch *batch = queue->batch;
    float *scratch = batch->scratch + worker * batch->worker_floats;
    for (int64_t index; (index = (*queue->next)++) < queue->count;)
        orthogonalize_one(1, batch, index, scratch);
}

// Each of the first `alone` matrices goes to one of `workers` threads, which have scratch of their
// own. All threads work together on each of the others.
EXPORT void orthogonalize(int threads, const Batch *batch, int64_t workers, int64_t alone) {
    atomic_llong next = 0;
    if (alone) parallel_for(threads, workers, work_alone, &(Queue){batch, alone, &next});
    for (int64_t index = alone; index < batch->count; index++)
        orthogonalize_one(threads, batch, index, batch->scratch);
}
