// Products in bfloat16. The panels stay float32; each is rounded when it becomes an operand.
#include "iteration.h"
#include "threads.h"

typedef struct {
    Panels from, to;
    float scale;
    Axis axis;
} Rounding;

// Beyond the matrix there are zeros.
INLINE Words round_vector(const Rounding *r, int64_t row, int64_t col) {
    if (row >= r->from.rows || col >= r->from.cols) return (Words){0};
    float *at = vector_at(r->from, row, col);
    Floats rounded = rounded_to_bfloat16(r->scale * load_floats(at, 0, LANES));
    if (r->axis == DOWN) store(at, rounded, LANES);
    return (Words)rounded;
}

// Terms may be paired in any way that both operands share. LANES apart, none has to change lanes.
static void copy_panel(const void *context, int64_t panel) {
    const Rounding r = *(const Rounding *)context;
    int64_t col = panel * LANES;
    for (int64_t row = 0; row < r.to.rows; row++) {
        Words x;
        if (!HAS_PAIRS) {
            x = round_vector(&r, row, col);
        } else if (r.axis == DOWN) {
            int64_t first = row + row / LANES * LANES;
            x = round_vector(&r, first, col) >> 16 | round_vector(&r, first + LANES, col);
        } else {
            x = round_vector(&r, row, 2 * col) >> 16 | round_vector(&r, row, 2 * col + LANES);
        }
        store(vector_at(r.to, row, col), (Floats)x, LANES);
    }
}

Panels operand(int threads, Panels from, float scale, Axis axis, Panels idle) {
    int64_t rows = from.rows >> (HAS_PAIRS && axis == DOWN);
    int64_t cols = from.cols >> (HAS_PAIRS && axis == ACROSS);
    Rounding r = {from, borrow(idle, rows, cols), scale, axis};
    parallel_for(threads, r.to.cols / LANES, copy_panel, &r);
    return r.to;
}

void gram_bfloat16(int threads, Panels out, Panels x, float scale, Panels idle) {
    Panels both = operand(threads, x, scale, DOWN, idle);
    multiply(threads, (Product){both, both, out, .alpha = 1, .transposed = true, .symmetric = true,
                                .paired = true});
}

// Direct steps: X ← aX + X(bR + cR²).
void iterate_bfloat16(int threads, Workspace w, const Step *steps, int64_t count, float scale) {
    for (const Step *step = steps; step < steps + count; step++, scale = 1) {
        gram_bfloat16(threads, w.r, w.x, scale, w.next);
        Panels r = operand(threads, w.r, 1, DOWN, w.q);
        multiply(threads, (Product){r, r, w.r, w.r, step->c, step->b, .transposed = true,
                                    .symmetric = true, .paired = true});
        Panels z = operand(threads, w.r, 1, DOWN, w.q), x = operand(threads, w.x, 1, ACROSS, w.next);
        multiply(threads, (Product){x, z, w.x, w.x, 1, step->a, .paired = true, .rounded = true});
    }
}
