#include "quantized.h"

#include <math.h>

enum { BLOCK = 32, VECTORS = BLOCK / LANES, RUN_BLOCKS = 32 };

#if LANES == 16
INLINE Ints load_codes(const int8_t *from) {
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
}
INLINE void store_codes(int8_t *to, const Ints q[VECTORS]) {
    UNROLL for (int i = 0; i < VECTORS; i++)
        _mm_storeu_si128((__m128i *)to + i, _mm512_cvtepi32_epi8((__m512i)q[i]));
}
INLINE Ints larger(Ints a, Ints b) { return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE Ints smaller(Ints a, Ints b) { return (Ints)_mm512_min_epi32((__m512i)a, (__m512i)b); }
INLINE int32_t largest(Ints x) { return _mm512_reduce_max_epi32((__m512i)x); }
INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
#elif LANES == 8
INLINE Ints load_codes(const int8_t *from) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
}
INLINE void store_codes(int8_t *to, const Ints q[VECTORS]) {
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)q[0], (__m256i)q[1]),
                                       _mm256_packs_epi32((__m256i)q[2], (__m256i)q[3]));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);  // Packing works half by half.
    _mm256_storeu_si256((__m256i *)to, _mm256_permutevar8x32_epi32(bytes, order));
}
INLINE Ints larger(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Ints smaller(Ints a, Ints b) { return (Ints)_mm256_min_epi32((__m256i)a, (__m256i)b); }
INLINE int32_t largest(Ints x) {
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128((__m256i)x),
                                 _mm256_extracti128_si256((__m256i)x, 1));
    half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4E));
    return _mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xB1)));
}
INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
#else
INLINE Ints load_codes(const int8_t *from) { return (Ints){from[0], from[1], from[2], from[3]}; }
INLINE void store_codes(int8_t *to, const Ints q[VECTORS]) {
    for (int i = 0; i < BLOCK; i++) to[i] = q[i / LANES][i % LANES];
}
INLINE Ints larger(Ints a, Ints b) { return (Ints)choose(a > b, (Words)a, (Words)b); }
INLINE Ints smaller(Ints a, Ints b) { return (Ints)choose(a < b, (Words)a, (Words)b); }
INLINE int32_t largest(Ints x) { return max(max(x[0], x[1]), max(x[2], x[3])); }
INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
#endif

// Floats that are not negative are ordered as their bits are, with NaN on top.
typedef union {
    float value;
    int32_t bits;
} Float;

INLINE Ints each(int32_t x) { return (Ints){0} + x; }
INLINE Ints magnitude(Floats x) { return (Ints)x & 0x7FFFFFFF; }
INLINE Ints rounded_down(Floats x) { return __builtin_convertvector(x, Ints); }

INLINE void decode_block(float *to, const int8_t *codes, uint16_t scale) {
    float a = (Float){.bits = (uint32_t)scale << 16}.value, unit = a / 255;
    UNROLL for (int i = 0; i < BLOCK; i += LANES) {
        Floats q = __builtin_convertvector(load_codes(codes + i), Floats), r = (q + 128) * unit;
        store(to + i, a < 0 ? r * r : q / (254 - (Floats)magnitude(q)) * a, LANES);
    }
}

// The scale of a block whose largest size has these bits, rounded up to bfloat16.
INLINE Float scale_for(int32_t peak) {
    return (Float){.bits = (max(peak, (Float){0x1p-100f}.bits) + 0xFFF0) & -0x10000};
}

INLINE uint16_t encode_block(int8_t *codes, const float *from, float threshold) {
    Floats x[VECTORS];
    Ints sizes[VECTORS], q[VECTORS], peak = {0}, negative = {0};
    UNROLL for (int i = 0; i < VECTORS; i++) {
        x[i] = load(from + i * LANES, LANES);
        negative |= x[i] < 0;
    }
    bool is_signed = any(negative);
    UNROLL for (int i = 0; i < VECTORS; i++) {
        sizes[i] = smaller(magnitude(x[i]), each((Float){0x1p118f}.bits));
        if (!is_signed) sizes[i] = (Ints)root((Floats)sizes[i]);
        peak = larger(peak, sizes[i]);
    }
    Float a = scale_for(largest(peak));
    float gain = 1 / a.value * 255;
    UNROLL for (int i = 0; i < VECTORS; i++) {
        Floats size = (Floats)sizes[i];
        if (is_signed) {
            Ints code = smaller(rounded_down(254 * size / (a.value + size) + threshold), each(127));
            Ints sign = (Ints)x[i] >> 31;
            q[i] = (code ^ sign) - sign;
        } else {
            Ints code = larger(rounded_down(size * gain + threshold), smaller(sizes[i], each(1)));
            q[i] = smaller(code, each(255)) - 128;
        }
    }
    store_codes(codes, q);
    return a.bits >> 16 | !is_signed << 15;
}

// Consecutive blocks. Block i holds the elements from `starts[i]` to `starts[i + 1]`.
typedef struct {
    int64_t first, count, starts[RUN_BLOCKS + 1];
} Run;

static void decode(float *to, const int8_t *codes, const uint16_t *scales, const Run *run) {
    for (int64_t i = 0; i < run->count; i++) {
        int64_t at = run->starts[i], size = run->starts[i + 1] - at;
        int8_t padded[BLOCK];
        if (size < BLOCK) memcpy(memset(padded, 0, BLOCK), codes + at, size);
        prefetch(codes, at + RUN_BLOCKS * BLOCK);
        decode_block(to + at - run->starts[0], size < BLOCK ? padded : codes + at,
                     scales[run->first + i]);
    }
}

static void encode(int8_t *codes, uint16_t *scales, const float *from, const Run *run,
                   float threshold) {
    for (int64_t i = 0; i < run->count; i++) {
        int64_t at = run->starts[i], size = run->starts[i + 1] - at;
        const float *values = from + at - run->starts[0];
        float padded[BLOCK];
        int8_t spare[BLOCK];
        if (size < BLOCK) values = memcpy(memset(padded, 0, sizeof padded), values, 4 * size);
        scales[run->first + i] = encode_block(size < BLOCK ? spare : codes + at, values, threshold);
        if (size < BLOCK) memcpy(codes + at, spare, size);
    }
}

INLINE int64_t block_of(int64_t element, int64_t width) {
    return element / width * divide_up(width, BLOCK) + element % width / BLOCK;
}

void step_range(const ParamShard *shard, Range *range, const void *context, int64_t begin,
                int64_t end) {
    const int64_t width = shard->width;
    if (!width) return range(shard, context, begin, end);
    _Alignas(64) float floats[2][(RUN_BLOCKS + 1) * BLOCK];
    const float threshold = (*shard->step % 4096 * 2531 % 4096 + 0.5f) / 4096;
    int64_t column = begin % width / BLOCK * BLOCK, at = begin - begin % width + column;
    Run run = {.first = block_of(begin, width)};
    for (int64_t last = block_of(end, width); run.first < last; run.first += run.count) {
        run.count = min(RUN_BLOCKS, last - run.first), run.starts[0] = at;
        for (int64_t i = 1; i <= run.count; i++) {
            run.starts[i] = at += min(BLOCK, width - column);
            column = column + BLOCK < width ? column + BLOCK : 0;
        }
        ParamShard decoded = *shard;
        for (int i = 0; i < 2 && shard->scales[i]; i++) {
            decode(floats[i], shard->moments[i].data, shard->scales[i], &run);
            // The formulas count from the start of the shard.
            decoded.moments[i] = (Array){(void *)((uintptr_t)floats[i] - 4 * run.starts[0]), FLOAT32};
        }
        range(&decoded, context, run.starts[0], at);
        for (int i = 0; i < 2 && shard->scales[i]; i++)
            encode(shard->moments[i].data, shard->scales[i], floats[i], &run, threshold);
    }
}
