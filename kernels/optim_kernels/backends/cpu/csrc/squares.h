// Sums of squares in float64, where the square of a float is exact, fused or not.
#pragma once

#include "simd.h"

typedef double Doubles __attribute__((vector_size(4 * LANES)));

INLINE Doubles plus_square(Doubles sum, Doubles x) {
#if LANES == 16
    return _mm512_fmadd_pd(x, x, sum);
#elif LANES == 8
    return _mm256_fmadd_pd(x, x, sum);
#else
    return sum + x * x;
#endif
}

INLINE void add_squares(Doubles sums[2], Floats x) {
    typedef double Wide __attribute__((vector_size(8 * LANES)));
    union {
        Wide all;
        Doubles halves[2];
    } wide = {__builtin_convertvector(x, Wide)};
    UNROLL for (int i = 0; i < 2; i++) sums[i] = plus_square(sums[i], wide.halves[i]);
}

INLINE double sum_of_lanes(Doubles x) {
    double total = 0;
    for (int i = 0; i < LANES / 2; i++) total += x[i];
    return total;
}
