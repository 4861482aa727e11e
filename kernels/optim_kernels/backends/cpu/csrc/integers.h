// The operations on vectors of integers that C has no operator for.
#pragma once

#include "simd.h"

// Twice as many lanes, of 16 bits each.
typedef uint16_t Halves __attribute__((vector_size(4 * LANES)));

// So many bytes are stored or tested at once.
enum { BYTES = 32 };

INLINE Ints each(int32_t x) { return (Ints){0} + x; }
INLINE Ints either(Ints mask, Ints yes, Ints no) { return (mask & yes) | (~mask & no); }
INLINE Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints low(Halves x) { return (Ints)x & 0xFFFF; }
INLINE Ints high(Halves x) { return (Ints)((Words)x >> 16); }

#if LANES == 16
#define X86(name, a, b) _mm512_##name((__m512i)(a), (__m512i)(b))
#elif LANES == 8
#define X86(name, a, b) _mm256_##name((__m256i)(a), (__m256i)(b))
#endif

// `excess` is a − b, or zero if that is negative.
#ifdef X86
INLINE Ints larger(Ints a, Ints b) { return (Ints)X86(max_epi32, a, b); }
INLINE Ints smaller(Ints a, Ints b) { return (Ints)X86(min_epi32, a, b); }
INLINE Halves larger_halves(Halves a, Halves b) { return (Halves)X86(max_epu16, a, b); }
INLINE Halves excess(Halves a, Halves b) { return (Halves)X86(subs_epu16, a, b); }
// With a count for each lane. The operators would put one count in a register, which is slower.
INLINE Ints shift_left(Ints x, int32_t count) { return (Ints)X86(sllv_epi32, x, each(count)); }
INLINE Ints shift_right(Ints x, int32_t count) { return (Ints)X86(srav_epi32, x, each(count)); }
INLINE bool all_above(const int8_t bytes[BYTES], uint8_t bound) {
    __m256i x = _mm256_loadu_si256((const __m256i *)bytes);
    return _mm256_movemask_epi8(_mm256_adds_epu8(x, _mm256_set1_epi8(127 - bound))) == -1;
}
#else
INLINE Ints larger(Ints a, Ints b) { return either(a > b, a, b); }
INLINE Ints smaller(Ints a, Ints b) { return either(a < b, a, b); }
INLINE Halves excess(Halves a, Halves b) { return (a - b) & (Halves)(a > b); }
INLINE Halves larger_halves(Halves a, Halves b) { return excess(a, b) + b; }
INLINE Ints shift_left(Ints x, int32_t count) { return (Ints)((Words)x << count); }
INLINE Ints shift_right(Ints x, int32_t count) { return x >> count; }
INLINE bool all_above(const int8_t bytes[BYTES], uint8_t bound) {
    uint8_t least = UINT8_MAX;
    for (int i = 0; i < BYTES; i++) least = (uint8_t)bytes[i] < least ? bytes[i] : least;
    return least > bound;
}
#endif

// `any` takes the result of a comparison. The values for `store_bytes` must fit in a byte.
#if LANES == 16
INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE Ints absolute(Ints x) { return (Ints)_mm512_abs_epi32((__m512i)x); }
INLINE Ints load_bytes(const int8_t from[LANES], bool is_signed) {
    __m128i x = _mm_loadu_si128((const __m128i *)from);
    return (Ints)(is_signed ? _mm512_cvtepi8_epi32(x) : _mm512_cvtepu8_epi32(x));
}
INLINE void store_bytes(int8_t to[BYTES], const Ints x[2], bool is_signed) {
    __m128i first = _mm512_cvtepi32_epi8((__m512i)x[0]);
    _mm256_storeu_si256((__m256i *)to, _mm256_set_m128i(_mm512_cvtepi32_epi8((__m512i)x[1]), first));
}
#elif LANES == 8
INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE Ints absolute(Ints x) { return (Ints)_mm256_abs_epi32((__m256i)x); }
INLINE Ints load_bytes(const int8_t from[LANES], bool is_signed) {
    __m128i x = _mm_loadl_epi64((const __m128i *)from);
    return (Ints)(is_signed ? _mm256_cvtepi8_epi32(x) : _mm256_cvtepu8_epi32(x));
}
INLINE void store_bytes(int8_t to[BYTES], const Ints x[4], bool is_signed) {
    __m256i first = X86(packs_epi32, x[0], x[1]), second = X86(packs_epi32, x[2], x[3]);
    __m256i bytes = is_signed ? X86(packs_epi16, first, second) : X86(packus_epi16, first, second);
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);  // Packing works half by half.
    _mm256_storeu_si256((__m256i *)to, _mm256_permutevar8x32_epi32(bytes, order));
}
#else
INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
INLINE Ints absolute(Ints x) { return (x ^ x >> 31) - (x >> 31); }
INLINE Ints load_bytes(const int8_t from[LANES], bool is_signed) {
    return (Ints){from[0], from[1], from[2], from[3]} & (is_signed ? -1 : UINT8_MAX);
}
INLINE void store_bytes(int8_t to[BYTES], const Ints x[8], bool is_signed) {
    for (int i = 0; i < BYTES; i++) to[i] = x[i / LANES][i % LANES];
}
#endif

// Negates x where y is negative. Where y is zero, x must be zero.
INLINE Ints with_sign_of(Ints x, Ints y) {
#if LANES == 8
    return (Ints)X86(sign_epi32, x, y);
#else
    return (x ^ y >> 31) - (y >> 31);
#endif
}
