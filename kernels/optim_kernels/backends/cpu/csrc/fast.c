// The method of fast.py, in float32 and in bfloat16.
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

// Ends a round of subspace iteration: `thin->x` gets orthonormal columns that span `thin->next`.
static void orthonormalize(int threads, Workspace *thin, Steps round) {
    take_next(thin);
    double size = norm(thin->x);
    iterate(threads, thin, round.steps, round.count, size > 1e-15 ? 1 / size : 0);
}

// From VᵀRV in `thin.r`, leaves in `thin.next` the U for which P = I + VUᵀ clips the spikes.
static void find_clip(int threads, Workspace thin, Steps clip) {
    gram_steps(threads, thin, clip.steps, clip.steps + clip.count - 1);
    multiply(threads, (Product){thin.x, thin.r, thin.next, thin.x, 1, -1, false, false});
}

// X ← scale·XP, where the columns of V span the spikes.
static void clip_matrix(int threads, Workspace w, Workspace thin, const Fast *fast, float scale) {
    Panels along = borrow(w.next, w.x.rows, thin.x.cols);
    fill_signs(thin.x);
    multiply(threads, (Product){w.x, thin.x, along, .alpha = scale});
    for (const Steps *round = fast->basis; round < fast->basis + 2; round++) {
        multiply(threads, (Product){w.x, along, thin.next, .alpha = scale, .transposed = true});
        orthonormalize(threads, &thin, *round);
        multiply(threads, (Product){w.x, thin.x, along, .alpha = scale});
    }
    gram(threads, thin.r, along, along, 1);
    find_clip(threads, thin, fast->clip);
    multiply(threads, (Product){along, transposed(thin.next, w.z), w.x, w.x, 1, scale, false, false});
}

// R ← PRP, which is cheaper. Leaves V in `thin->x` and U in `thin->next`.
static void clip_gram(int threads, Workspace w, Workspace *thin, const Fast *fast) {
    fill_signs(thin->x);
    for (const Steps *round = fast->basis; round < fast->basis + 2; round++) {
        multiply(threads, (Product){w.r, thin->x, thin->next, .alpha = 1, .transposed = true});
        orthonormalize(threads, thin, *round);
    }
    Panels v = thin->x, u = thin->next, a = borrow(w.z, v.rows, v.cols);
    multiply(threads, (Product){w.r, v, a, .alpha = 1, .transposed = true});
    gram(threads, thin->r, v, a, 1);
    find_clip(threads, *thin, fast->clip);
    // PRP = R + UAᵀ + AUᵀ, where A = RV + U(VᵀRV)/2.
    gram(threads, thin->r, v, a, 1);
    multiply(threads, (Product){u, thin->r, a, a, 0.5, 1, false, false});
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

// Leaves the first step's Z − aI in `w.q`. Returns the factor on R that this step assumes.
static double first_step(int threads, Workspace w, const Fast *fast) {
    gram(threads, w.q, w.r, w.r, 1);
    double by = 1 / top_eigenvalue(threads, w.r, w.q, w.spare);
    octic(threads, fast->octics, by, w.r, w.q, w.z, w.spare);
    return by;
}

// Float32 bears clipping R and taking both steps on it. XP is never formed: P joins Q at the end.
void iterate_fast(int threads, Workspace *w, Workspace thin, const Fast *fast, float scale) {
    const Octic *last = fast->octics + 1;
    Panels r = w->r, z = w->z, q = w->q, spare = w->spare;
    gram(threads, r, w->x, w->x, scale * scale);
    // R is rounded at the size of its spikes. Where a few rows hold them, that could hide a small
    // eigenvalue, whose direction would then overshoot.
    for (int64_t i = 0; i < r.rows; i++) vector_at(r, i, i)[i % LANES] *= 1 + 4 * FLT_EPSILON;
    clip_gram(threads, *w, &thin, fast);

    double by = first_step(threads, *w, fast);
    add_to_diagonal(q, fast->octics->a);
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

// Subtracts the mean of the diagonal from it, and returns that mean. In a product, what is left
// rounds to bfloat16 with about half the error, and the mean joins the factor on the addend.
static double centre(Panels p) {
    double mean = 0;
    for (int64_t i = 0; i < p.rows; i++) mean += vector_at(p, i, i)[i % LANES] / p.rows;
    add_to_diagonal(p, -mean);
    return mean;
}

// out = ab + beta·a in bfloat16, for symmetric matrices that commute. `b` is rounded.
static void symmetric_bfloat16(int threads, Panels out, Panels a, Panels b, double beta,
                               const Panels idle[2]) {
    double mean = centre(b);
    Panels left = operand(threads, a, 1, DOWN, idle[0]), right = operand(threads, b, 1, DOWN, idle[1]);
    multiply(threads, (Product){left, right, out, a, 1, beta + mean, .transposed = true,
                                .symmetric = true, .paired = true});
    add_to_diagonal(b, mean);
}

// `octic` in bfloat16, on `w.r` and `w.z`.
static void octic_bfloat16(int threads, const Octic *o, Workspace w, const Panels idle[2]) {
    Panels r = w.r, z = w.z, y = w.q;
    combine(threads, (Blend){{z, r}, {z, r}, {{1, -o->w}, {1, -o->t}}});
    symmetric_bfloat16(threads, y, z, r, o->y_w, idle);
    combine(threads, (Blend){{y, z, r}, {r, z}, {{1, o->f_w, o->f_t}, {0, o->z_w, o->z_t}}});
    symmetric_bfloat16(threads, y, y, r, o->z_y / o->z_yf, idle);
    combine(threads, (Blend){{y, z}, {z}, {{o->z_yf, 1}}});
}

// X ← scale·X(Z + aI) in bfloat16.
static void apply(int threads, Workspace w, Panels z, double a, double scale) {
    double mean = centre(z);
    Panels right = operand(threads, z, 1, DOWN, w.r), left = operand(threads, w.x, 1, ACROSS, w.next);
    multiply(threads, (Product){left, right, w.x, w.x, scale, scale * (a + mean), .paired = true,
                                .rounded = true});
}

// Both steps are direct. X is clipped before it is first rounded, so that the steps lift less noise.
// The first step's Z is computed in float32, because bfloat16 could round it past its margin.
void iterate_fast_bfloat16(int threads, Workspace w, Workspace thin, Panels extra, const Fast *fast,
                           float scale) {
    const Octic *first = fast->octics, *last = first + 1;
    clip_matrix(threads, w, thin, fast, scale);
    gram_bfloat16(threads, w.r, w.x, 1, w.next);
    apply(threads, w, w.q, first->a, __builtin_sqrt(first_step(threads, w, fast)));

    gram_bfloat16(threads, w.r, w.x, 1, w.next);
    gram_bfloat16(threads, w.z, w.r, 1, w.q);
    octic_bfloat16(threads, last, w, (Panels[]){w.spare, extra});
    apply(threads, w, w.z, last->a, 1);
}
