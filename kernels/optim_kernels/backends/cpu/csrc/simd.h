// One vector of floats, as wide as the instruction set that this build targets.
//
// Every source file is compiled once for each set. Contraction is off and fused multiply-adds are
// spelled out, so an element gets the same bits from whichever copy of a loop handles it.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define LINE_FLOATS 16

#define ROLLED _Pragma("GCC unroll 1")
#ifdef __clang__  // Given a count, it unrolls before inlining has made the bounds constant.
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define LANE_INDICES 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#define fmadd _mm512_fmadd_ps
#define root _mm512_sqrt_ps
#elif defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#define LANES 8
#define LANE_INDICES 0, 1, 2, 3, 4, 5, 6, 7
#define fmadd _mm256_fmadd_ps
#define root _mm256_sqrt_ps
#else
#define LANES 4
#define LANE_INDICES 0, 1, 2, 3
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));

#if LANES == 4
INLINE Floats fmadd(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
    UNROLL for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

INLINE Floats root(Floats x) {
    UNROLL for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
    return x;
}
#endif

// Where `HAS_PAIRS`, each lane of `a` and `b` holds two bfloat16, and both products are added.
#ifdef __AVX512BF16__
enum { HAS_PAIRS = true };
#define fmadd_pairs(a, b, c) _mm512_dpbf16_ps(c, (__m512bh)(a), (__m512bh)(b))
#else
enum { HAS_PAIRS = false };
#define fmadd_pairs fmadd
#endif

#ifdef __clang__
#define SHUFFLE(a, b, indices) __builtin_shufflevector(a, b, indices)
#else
#define SHUFFLE(a, b, indices) __builtin_shuffle(a, b, (Ints){indices})
#endif

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

INLINE Floats splat(float x) { return x - (Floats){0}; }

// `mask` is the result of a comparison.
INLINE Words choose(Ints mask, Words yes, Words no) {
    return ((Words)mask & yes) | (~(Words)mask & no);
}

// The first `count` lanes, from any alignment; the others are zero.
INLINE Floats load(const float *from, int count) {
    Floats x = {0};
    memcpy(&x, from, count * sizeof(float));
    return x;
}

INLINE void store(float *to, Floats x, int count) { memcpy(to, &x, count * sizeof(float)); }

// A hint, so the address may lie outside the array.
INLINE void prefetch(const void *base, int64_t bytes) {
    __builtin_prefetch((const void *)((uintptr_t)base + bytes));
}

// The same, into the level-2 cache only.
INLINE void prefetch_far(const void *address) { __builtin_prefetch(address, 0, 2); }

#if LANES == 8
// AVX2 zips only within each half of a vector. So it transposes the four quarters, then swaps two.
INLINE void transpose(Floats block[LANES]) {
    UNROLL for (int round = 0; round < 2; round++) {
        Floats zipped[LANES];
        UNROLL for (int i = 0; i < LANES; i += 2) {
            const Floats *from = block + i / 4 * 4 + i % 4 / 2;
            zipped[i] = (Floats)_mm256_unpacklo_epi32((__m256i)from[0], (__m256i)from[2]);
            zipped[i + 1] = (Floats)_mm256_unpackhi_epi32((__m256i)from[0], (__m256i)from[2]);
        }
        UNROLL for (int i = 0; i < LANES; i++) block[i] = zipped[i];
    }
    UNROLL for (int i = 0; i < 4; i++) {
        Floats upper = block[i], lower = block[i + 4];
        block[i] = _mm256_permute2f128_ps(upper, lower, 0x20);
        block[i + 4] = _mm256_permute2f128_ps(upper, lower, 0x31);
    }
}
#else
INLINE void transpose(Floats block[LANES]) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        Floats zipped[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(block[i], block[i + LANES / 2], ZIP_LOW);
            zipped[2 * i + 1] = SHUFFLE(block[i], block[i + LANES / 2], ZIP_HIGH);
        }
        UNROLL for (int i = 0; i < LANES; i++) block[i] = zipped[i];
    }
}
#endif
