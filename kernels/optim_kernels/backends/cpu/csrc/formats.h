// Arrays of 32- and 16-bit floats, read and written as float32. They round like ops/precision.py.
#pragma once

#include "simd.h"

enum { ABSENT = -2, UNUSABLE, FLOAT32, BFLOAT16, FLOAT16, INT16, INT64, INT8, FORMATS };

typedef struct {
    void *data;
    int64_t format;
} Array;

// The hardware's own prefetcher stops at each page, and leaves a core well short of its bandwidth.
// The AVX-512 distance was tuned on a Zen 4, where 1024 is a sixth slower; the other on a Zen 3.
enum { PREFETCH_BYTES = LANES == 16 ? 384 : 1024 };

INLINE Floats load_floats(const void *data, int64_t at, int count) {
    prefetch(data, 4 * at + PREFETCH_BYTES);
    return load((const float *)data + at, count);
}

INLINE Shorts load_shorts(const void *data, int64_t at, int count) {
    prefetch(data, 2 * at + PREFETCH_BYTES);
    Shorts x = {0};
    memcpy(&x, (const uint16_t *)data + at, 2 * count);
    return x;
}

INLINE void store_shorts(void *data, int64_t at, Shorts x, int count) {
    memcpy((uint16_t *)data + at, &x, 2 * count);
}

// `narrow` takes words below 2¹⁶. float16 rounds to nearest, ties to even.
#if LANES == 16
INLINE Words widen(Shorts x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE Shorts narrow(Words x) { return __builtin_convertvector(x, Shorts); }
INLINE Floats from_float16(Shorts x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Shorts to_float16(Floats x) { return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif LANES == 8
INLINE Words widen(Shorts x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE Shorts narrow(Words x) {
    __m256i both = (__m256i)x;
    return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128(both),
                                    _mm256_extracti128_si256(both, 1));
}
INLINE Floats from_float16(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Shorts to_float16(Floats x) { return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#else
INLINE Words widen(Shorts x) { return __builtin_convertvector(x, Words); }
INLINE Shorts narrow(Words x) { return __builtin_convertvector(x, Shorts); }

INLINE Floats from_float16(Shorts x) {
    Words half = widen(x), magnitude = half & 0x7FFF;
    Words normal = (magnitude << 13) + ((127 - 15) << 23);
    Words subnormal = (Words)(__builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f);
    Words bits = choose((Ints)magnitude < 0x0400, subnormal, normal);
    return (Floats)(choose((Ints)magnitude >= 0x7C00, normal | 0x7F800000, bits) |
                    (half & 0x8000) << 16);
}

INLINE Shorts to_float16(Floats x) {
    Words bits = (Words)x & 0x7FFFFFFF;
    Floats magnitude = (Floats)bits;
    Words normal = (bits - ((127 - 15) << 23) + 0x0FFF + (bits >> 13 & 1)) >> 13;
    // Floats just above one half are spaced like float16's subnormals, so the sum rounds for us.
    Words subnormal = (Words)(magnitude + 0.5f) - (Words)splat(0.5f);
    Words half = choose(magnitude < 0x1p-14f, subnormal, normal);
    half = choose(magnitude >= 0x1p16f, (Words){0} + 0x7C00, half);
    return narrow(choose(x != x, (Words){0} + 0x7E00, half | ((Words)x >> 16 & 0x8000)));
}
#endif

// bfloat16 is the high half of a float32. AVX2 moves those halves fastest as bytes.
#if LANES == 8
#define HALF(i) 2 * i, 2 * i + 1
#define NONE -1, -1
INLINE Floats from_bfloat16(Shorts x) {
    __m256i order = _mm256_setr_epi8(NONE, HALF(0), NONE, HALF(1), NONE, HALF(2), NONE, HALF(3),
                                     NONE, HALF(4), NONE, HALF(5), NONE, HALF(6), NONE, HALF(7));
    return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)x), order);
}
INLINE Shorts high_halves(Words x) {
    __m256i order = _mm256_setr_epi8(HALF(1), HALF(3), HALF(5), HALF(7), NONE, NONE, NONE, NONE,
                                     NONE, NONE, NONE, NONE, HALF(1), HALF(3), HALF(5), HALF(7));
    __m256i both = _mm256_shuffle_epi8((__m256i)x, order);
    return (Shorts)(_mm256_castsi256_si128(both) | _mm256_extracti128_si256(both, 1));
}
#else
INLINE Floats from_bfloat16(Shorts x) { return (Floats)(widen(x) << 16); }
INLINE Shorts high_halves(Words x) { return narrow(x >> 16); }
#endif

// Adds `carry` to the low 16 bits, which are then dropped. A NaN out of arithmetic is quiet, so it stays
// one as long as nothing is carried into it.
INLINE Words carried(Floats x, Words carry) { return (Words)x + (carry & (Words)(x == x)); }
INLINE Shorts to_bfloat16(Floats x, Words carry) { return high_halves(carried(x, carry)); }
INLINE Words to_nearest_even(Floats x) { return 0x7FFF + ((Words)x >> 16 & 1); }

// A vector of words is also two vectors of bfloat16, its even elements and its odd ones. Taken so,
// they widen and narrow without crossing lanes.
INLINE Floats read_alternate(const void *data, int64_t at, bool odd) {
    Words pairs;
    if (!odd) prefetch(data, 2 * at + PREFETCH_BYTES);
    memcpy(&pairs, (const uint16_t *)data + at, sizeof pairs);
    return (Floats)(odd ? pairs & 0xFFFF0000 : pairs << 16);
}

INLINE Words pairs_of(Words even, Words odd) {
#if LANES == 8
    return (Words)_mm256_blend_epi16((__m256i)(even >> 16), (__m256i)odd, 0xAA);
#else
    return even >> 16 | (odd & 0xFFFF0000);
#endif
}

INLINE void write_pairs(void *data, int64_t at, Words even, Words odd) {
    Words pairs = pairs_of(even, odd);
    memcpy((uint16_t *)data + at, &pairs, sizeof pairs);
}

INLINE Floats read_array(Array array, int64_t at, int count) {
    if (array.format == FLOAT32) return load_floats(array.data, at, count);
    Shorts x = load_shorts(array.data, at, count);
    return array.format == BFLOAT16 ? from_bfloat16(x) : from_float16(x);
}

INLINE void write_array(Array array, int64_t at, Floats x, int count) {
    if (array.format == FLOAT32)
        store((float *)array.data + at, x, count);
    else if (array.format == BFLOAT16)
        store_shorts(array.data, at, to_bfloat16(x, to_nearest_even(x)), count);
    else
        store_shorts(array.data, at, to_float16(x), count);
}

INLINE Array skip(Array array, int64_t count) {
    return (Array){(char *)array.data + count * (array.format == FLOAT32 ? 4 : 2), array.format};
}
