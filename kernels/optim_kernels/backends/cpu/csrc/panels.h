// The layout in which Newton-Schulz keeps its matrices from start to end.
//
// A panel is LANES columns of every row, so one vector a row. The product reads both of its
// operands and writes its result in this form, and never has to pack one as a BLAS does.
#pragma once

#include "updates.h"

// `rows` and `cols` are whole multiples of LANES; the padding holds zeros.
typedef struct {
    float *data;
    int64_t rows, cols;
    int64_t stride;  // Floats from one panel to the next.
} Panels;

// Lays a matrix out `*used` floats into `scratch`, and counts it. With NULL it only counts.
INLINE Panels take_panels(float *scratch, int64_t *used, int64_t rows, int64_t cols) {
    rows = round_up(rows, LANES), cols = round_up(cols, LANES);
    // An odd number of blocks apart, panels do not compete for the same cache sets.
    Panels p = {scratch ? scratch + *used : NULL, rows, cols, (rows | LANES) * LANES};
    *used += cols / LANES * p.stride;
    return p;
}

// Panels of another shape, in the memory of idle ones that are at least as large.
INLINE Panels borrow(Panels idle, int64_t rows, int64_t cols) {
    return take_panels(idle.data, &(int64_t){0}, rows, cols);
}

// The vector that starts at an element; `col` is a multiple of LANES.
INLINE float *vector_at(Panels p, int64_t row, int64_t col) {
    return p.data + col / LANES * p.stride + row * LANES;
}

// A row-major matrix outside the panels: plain floats, or part of a shard under Muon. Reading the
// shard advances its momentum and yields the direction; writing to it updates the weight.
typedef struct {
    int64_t rows, cols;
    bool transposed;  // Whether the panels hold its transpose.
    int64_t begin;    // Its first element in `data` or `shard`.
    float *data;
    const ParamShard *shard;
    const Muon *rule;
    bool inputs_first;   // Whether its outputs are its columns, and not its rows.
    const float *gains;  // Optional: `unpack` multiplies each output by its gain.
} Matrix;

// Returns the Frobenius norm. `spare`, as large as `to`, is overwritten.
double pack(int threads, Matrix from, Panels to, Panels spare);
void unpack(int threads, Panels from, Matrix to);

// Advances NorMuon's `variances`. `gains` gets one factor for each output, in whole vectors.
void output_gains(int threads, Panels x, Matrix matrix, float *variances, double beta2,
                  float *gains);

// out = alpha·ab + beta·addend. `out` may be `addend`, but neither `a` nor `b`.
typedef struct {
    Panels a, b, out;
    Panels addend;  // Optional; shaped like `out`.
    float alpha, beta;
    bool transposed;  // Take the transpose of `a`.
    bool symmetric;   // Compute the lower triangle, and mirror it.
    bool paired;      // `a` and `b` are for `fmadd_pairs`.
    bool rounded;     // Round the result to bfloat16, as it would be on the way to another rank.
} Product;

INLINE Floats rounded_to_bfloat16(Floats x) {
    return (Floats)(carried(x, to_nearest_even(x)) & 0xFFFF0000);
}

void multiply(int threads, Product product);
