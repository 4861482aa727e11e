// The iterations of the package newton_schulz, on panels. X is kept tall, so X·Q stands for Q·X.
#pragma once

#include "panels.h"

// `ends_run` marks the last step before a restart, and the last of all.
typedef struct {
    double a, b, c, ends_run;
} Step;

typedef struct {
    Panels x, next;         // Tall.
    Panels r, z, q, spare;  // Square, on the short side. `spare` lies in `next`.
    int64_t floats;
} Workspace;

// With NULL it only counts the floats.
Workspace lay_out(float *scratch, int64_t rows, int64_t cols);

// Makes `next` the new X.
INLINE void take_next(Workspace *w) {
    Panels spent = w->x;
    w->x = w->next, w->next = spent, w->spare.data = spent.data;
}

// out = alpha·ab + beta·a, for symmetric matrices that commute.
INLINE void symmetric(int threads, Panels out, Panels a, Panels b, float alpha, float beta) {
    multiply(threads, (Product){a, b, out, a, alpha, beta, .transposed = true, .symmetric = true});
}

// out = alpha·aᵀb, known to be symmetric.
INLINE void gram(int threads, Panels out, Panels a, Panels b, float alpha) {
    multiply(threads, (Product){a, b, out, .alpha = alpha, .transposed = true, .symmetric = true});
}

INLINE void add_to_diagonal(Panels p, double x) {
    for (int64_t i = 0; i < p.rows; i++) vector_at(p, i, i)[i % LANES] += x;
}

// Replaces R by the Q of the steps from `step` to `last`, which are at least two.
void gram_steps(int threads, Workspace w, const Step *step, const Step *last);

// X ← the steps applied to scale·X.
void iterate(int threads, Workspace *w, const Step *steps, int64_t count, float scale);

// Where the terms of a sum lie: down the columns of a right or a transposed operand, and across the
// rows of a left one.
typedef enum { DOWN, ACROSS } Axis;

// scale·`from` in bfloat16, for a `paired` product, in the memory of `idle`. With DOWN, `from`
// itself is scaled and rounded too.
Panels operand(int threads, Panels from, float scale, Axis axis, Panels idle);

// X ← scale·X, rounded to bfloat16; out = XᵀX.
void gram_bfloat16(int threads, Panels out, Panels x, float scale, Panels idle);

// `iterate` in bfloat16, where every step is a direct one.
void iterate_bfloat16(int threads, Workspace w, const Step *steps, int64_t count, float scale);

// Mirrors `Octic` in coefficients.py.
typedef struct {
    double a, w, t, y_w, f_w, f_t, z_yf, z_y, z_w, z_t;
} Octic;

typedef struct {
    const Step *steps;
    int64_t count;
} Steps;

// Mirrors `Fast` in batches.py.
typedef struct {
    int64_t spikes;  // A multiple of LANES, and at most half of the short side.
    Steps basis[2], clip;
    const Octic *octics;
} Fast;

// X ← the fast method applied to scale·X. `thin` is laid out for the short side by `spikes`.
void iterate_fast(int threads, Workspace *w, Workspace thin, const Fast *fast, float scale);

// The same with X in bfloat16. `extra` is one more square.
void iterate_fast_bfloat16(int threads, Workspace w, Workspace thin, Panels extra, const Fast *fast,
                           float scale);
