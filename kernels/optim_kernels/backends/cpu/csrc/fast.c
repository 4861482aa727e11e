// The method of fast.py. Float32 bears clipping R instead of X, which is cheaper: XP is never
// formed, and P joins Q at the end.
#include <float.h>

#include "iteration.h"
#include "threads.h"

static double norm(Panels p) {
    double total = 0;
    for (int64_t col = 0; col < p.cols; col += LANES)
        total += sum_squares((Array){vector_at(p, 0, col), FLOAT32}, p.rows * LANES);
    return __builtin_sqrt(total);
}

// Each output is a weighted sum of the inputs, and may take the place of one.
typedef struct {
    Panels in[3], out[2];
    float weights[2][3];
} Blend;

static void combine_panel(const void *context, int64_t panel) {
    const Blend m = *(const Blend *)context;
    int64_t begin = panel * m.in[0].stride;
    for (int64_t at = begin; at < begin + m.in[0].rows * LANES; at += LANES) {
        Floats x[3];
        UNROLL for (int i = 0; i < 3; i++)
            x[i] = m.in[i].data ? load(m.in[i].data + at, LANES) : splat(0);
        UNROLL for (int o = 0; o < 2; o++) {
            Floats sum = splat(0);
            UNROLL for (int i = 0; i < 3; i++) sum = fmadd(splat(m.weights[o][i]), x[i], sum);
            if (m.out[o].data) store(m.out[o].data + at, sum, LANES);
        }
    }
}

static void combine(int threads, Blend m) { parallel_for(threads, m.in[0].cols / LANES, combine_panel, &m); }

// The transpose of `from`, in the memory of an idle square.
static Panels transposed(Panels from, Panels idle) {
    Panels to = borrow(idle, from.cols, from.rows);
    for (int64_t row = 0; row < from.rows; row += LANES) {
        for (int64_t col = 0; col < from.cols; col += LANES) {
            Floats block[LANES];
            memcpy(block, vector_at(from, row, col), sizeof block);
            transpose(block);
            memcpy(vector_at(to, col, row), block, sizeof block);
        }
    }
    return to;
}

static void fill_signs(Panels p) {
    for (int64_t row = 0; row < p.rows; row++) {
        for (int64_t col = 0; col < p.cols; col++) {
            int64_t mixed = (row * p.cols + col) * 0x9E3779B1 & 0x7FFFFFFF;
            vector_at(p, row, col)[col % LANES] = (mixed * mixed >> 40 & 1) * 2 - 1;
        }
    }
}

// Leaves in `thin->x` orthonormal columns V that span the spikes of R.
static void find_spikes(int threads, Panels r, Workspace *thin, const Fast *fast) {
    fill_signs(thin->x);
    for (const Steps *round = fast->basis; round < fast->basis + 2; round++) {
        multiply(threads, (Product){r, thin->x, thin->next, .alpha = 1, .transposed = true});
        take_next(thin);
        double size = norm(thin->x);
        iterate(threads, thin, round->steps, round->count, size > 1e-15 ? 1 / size : 0);
    }
}

// R ← PRP for P = I + UVᵀ, which clips the spikes. Leaves U in `thin.next`.
static void clip_spikes(int threads, Workspace w, Workspace thin, Steps clip) {
    Panels v = thin.x, u = thin.next, a = borrow(w.z, v.rows, v.cols);
    multiply(threads, (Product){w.r, v, a, .alpha = 1, .transposed = true});
    gram(threads, thin.r, v, a, 1);
    gram_steps(threads, thin, clip.steps, clip.steps + clip.count - 1);
    multiply(threads, (Product){v, thin.r, u, v, 1, -1, false, false});
    // PRP = R + UAᵀ + AUᵀ, where A = RV + U(VᵀRV)/2.
    gram(threads, thin.r, v, a, 1);
    multiply(threads, (Product){u, thin.r, a, a, 0.5, 1, false, false});
    multiply(threads, (Product){u, transposed(a, w.q), w.r, w.r, 1, 1, .symmetric = true});
    multiply(threads, (Product){a, transposed(u, w.q), w.r, w.r, 1, 1, .symmetric = true});
}

// At least the top eigenvalue of R. See `_bounded_gram` in fast.py.
static double top_eigenvalue(int threads, Panels r, Panels square, Panels spare) {
    double size = norm(r);
    if (size == 0) return 1;
    float c = norm(square) / size;
    combine(threads, (Blend){{square, r}, {spare}, {{1, -c}}});
    return c / 2 + __builtin_sqrt(c * c / 4 + norm(spare));
}

// Replaces R² in `w` by Z(by·R) − aI. `t` and `y` are overwritten, and `t` may be `r`.
static void octic(int threads, const Octic *o, double by, Panels r, Panels w, Panels t, Panels y) {
    combine(threads, (Blend){{w, r}, {w, t}, {{by * by, -by * o->w}, {by * by, -by * o->t}}});
    symmetric(threads, y, w, t, 1, o->y_w);
    combine(threads, (Blend){{y, w, t}, {t, w}, {{1, o->f_w, o->f_t}, {o->z_y, o->z_w, o->z_t}}});
    multiply(threads, (Product){y, t, w, w, o->z_yf, 1, .transposed = true, .symmetric = true});
}

void iterate_fast(int threads, Workspace *w, Workspace thin, const Fast *fast, float scale) {
    const Octic *first = fast->octics, *last = first + 1;
    Panels r = w->r, z = w->z, q = w->q, spare = w->spare;
    gram(threads, r, w->x, w->x, scale * scale);
    // R is rounded at the size of its spikes. Where a few rows hold them, that could hide a small
    // eigenvalue, whose direction would then overshoot.
    for (int64_t i = 0; i < r.rows; i++) vector_at(r, i, i)[i % LANES] *= 1 + 4 * FLT_EPSILON;
    find_spikes(threads, r, &thin, fast);
    clip_spikes(threads, *w, thin, fast->clip);

    gram(threads, q, r, r, 1);
    double by = 1 / top_eigenvalue(threads, r, q, spare);
    octic(threads, first, by, r, q, z, spare);
    add_to_diagonal(q, first->a);
    gram(threads, spare, r, q, by);
    gram(threads, r, spare, q, 1);
    gram(threads, z, r, r, 1);
    octic(threads, last, 1, r, z, r, spare);
    multiply(threads, (Product){q, z, r, q, 1, last->a, .transposed = true});  // Not mirrored.

    // X ← X·PQ, where PQ = Q + U(VᵀQ).
    Panels along = borrow(z, thin.x.cols, r.cols);
    multiply(threads, (Product){thin.x, r, along, .alpha = 1, .transposed = true});
    multiply(threads, (Product){thin.next, along, r, r, 1, 1, false, false});
    multiply(threads, (Product){w->x, r, w->next, .alpha = scale * __builtin_sqrt(by)});
    take_next(w);
}
