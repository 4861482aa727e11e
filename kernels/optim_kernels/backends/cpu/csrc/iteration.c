// Quintic steps, direct or on the Gram matrix.
#include "iteration.h"

Workspace lay_out(float *scratch, int64_t rows, int64_t cols) {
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

// Z = aI + bR + cR², R ← ZRZ, Q ← QZ. `z` leaves out aI, which each product adds.
void gram_steps(int threads, Workspace w, const Step *step, const Step *last) {
    for (const Step *first = step; step <= last; step++) {
        Panels z = step == first ? w.q : w.z;
        symmetric(threads, z, w.r, w.r, step->c, step->b);
        if (step < last) {
            symmetric(threads, w.spare, w.r, z, 1, step->a);
            symmetric(threads, w.r, w.spare, z, 1, step->a);
        }
        if (step == first) {
            add_to_diagonal(w.q, step->a);
        } else if (step < last) {
            Panels q = w.q;
            symmetric(threads, w.spare, q, z, 1, step->a);
            w.q = w.spare, w.spare = q;
        } else {  // R is spent, and unlike `spare` it never lies where the next X goes.
            symmetric(threads, w.r, w.q, z, 1, step->a);
        }
    }
}

// `next` ← the steps from `step` to `last` applied to scale·X.
static void run_steps(int threads, Workspace w, const Step *step, const Step *last, float scale) {
    gram(threads, w.r, w.x, w.x, scale * scale);
    if (step == last) {  // A direct step: X ← aX + X(bR + cR²).
        symmetric(threads, w.z, w.r, w.r, step->c, step->b);
        multiply(threads, (Product){w.x, w.z, w.next, w.x, scale, scale * step->a, false, false});
    } else {
        gram_steps(threads, w, step, last);
        multiply(threads, (Product){w.x, w.r, w.next, .alpha = scale});
    }
}

void iterate(int threads, Workspace *w, const Step *steps, int64_t count, float scale) {
    for (const Step *first = steps, *last = steps; last < steps + count; last++) {
        if (!last->ends_run) continue;
        run_steps(threads, *w, first, last, scale);
        take_next(w);
        first = last + 1, scale = 1;
    }
}
