#include "quantized.h"

#include <math.h>

enum { BLOCK = 32, VECTORS = BLOCK / LANES, RUN = 32 * BLOCK };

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

// A block's scale. It leaves in `x` what is to be quantized: the clamped values, or their roots.
INLINE uint16_t measure_block(float *x) {
    const Ints limit = each((Float){0x1p118f}.bits);
    Floats values[VECTORS];
    Ints peak = {0}, negative = {0};
    UNROLL for (int i = 0; i < VECTORS; i++) {
        values[i] = load(x + i * LANES, LANES);
        negative |= values[i] < 0;
    }
    bool is_signed = any(negative);
    UNROLL for (int i = 0; i < VECTORS; i++) {
        Ints size = smaller(magnitude(values[i]), limit);
        if (!is_signed) size = (Ints)root((Floats)size);
        store(x + i * LANES, (Floats)(is_signed ? size | ((Ints)values[i] & INT32_MIN) : size), LANES);
        peak = larger(peak, size);
    }
    return (max(largest(peak), (Float){0x1p-100f}.bits) + 0xFFF0) >> 16 | !is_signed << 15;
}

INLINE void encode_block(int8_t *codes, const float *x, uint16_t scale, float threshold) {
    float a = (Float){.bits = (scale & 0x7FFF) << 16}.value;
    Ints q[VECTORS];
    if (scale >> 15) {
        float gain = 1 / a * 255;
        UNROLL for (int i = 0; i < VECTORS; i++) {
            Floats size = load(x + i * LANES, LANES);
            Ints least = smaller((Ints)size, each(1));
            q[i] = smaller(larger(rounded_down(size * gain + threshold), least) - 128, each(127));
        }
    } else {
        UNROLL for (int i = 0; i < VECTORS; i++) {
            Floats value = load(x + i * LANES, LANES), size = (Floats)magnitude(value);
            Ints code = smaller(rounded_down(254 * size / (a + size) + threshold), each(127));
            Ints sign = (Ints)value >> 31;
            q[i] = (code ^ sign) - sign;
        }
    }
    store_codes(codes, q);
}

// The same for the last block of a row, of which only `size` elements exist.
static uint16_t encode_short_block(int8_t *codes, const float *x, int64_t size, float threshold) {
    float padded[BLOCK] = {0};
    int8_t spare[BLOCK];
    uint16_t scale = measure_block(memcpy(padded, x, 4 * size));
    encode_block(spare, padded, scale, threshold);
    memcpy(codes, spare, size);
    return scale;
}

static void decode(float *x, const int8_t *codes, const uint16_t *scales, int64_t size) {
    int64_t whole = size / BLOCK, rest = size % BLOCK;
    for (int64_t i = 0; i < whole; i++) decode_block(x + i * BLOCK, codes + i * BLOCK, scales[i]);
    int8_t padded[BLOCK] = {0};
    if (rest) decode_block(x + size - rest, memcpy(padded, codes + size - rest, rest), scales[whole]);
}

// Two loops, so that no block waits for its own scale. Memory is idle meanwhile, so it fetches the
// next run of quantized values, and of one more array.
static void encode(int8_t *codes, uint16_t *scales, float *x, int64_t size, float threshold,
                   Array next) {
    int64_t whole = size / BLOCK, rest = size % BLOCK;
    for (int64_t i = 0; i < whole; i++) scales[i] = measure_block(x + i * BLOCK);
    for (int64_t i = 0; i < whole; i++) {
        prefetch(codes, size + i * BLOCK);
        prefetch(skip(next, i * BLOCK).data, 0), prefetch(skip(next, i * BLOCK + BLOCK / 2).data, 0);
        encode_block(codes + i * BLOCK, x + i * BLOCK, scales[i], threshold);
    }
    if (rest) scales[whole] = encode_short_block(codes + size - rest, x + size - rest, rest, threshold);
}

INLINE int64_t block_of(int64_t element, int64_t width) {
    return element / width * divide_up(width, BLOCK) + element % width / BLOCK;
}

static void visit(const ParamShard *shard, Range *range, const void *context, int64_t begin,
                  int64_t end, bool writes) {
    const int64_t width = shard->width;
    if (!width) return range(shard, context, begin, end);
    _Alignas(64) float floats[2][RUN];
    const float threshold = (*shard->step % 4096 * 2531 % 4096 + 0.5f) / 4096;
    ParamShard decoded = *shard;
    end -= end % width % BLOCK;
    for (int64_t at = begin - begin % width % BLOCK, size; at < end; at += size) {
        // Only a run's last block may be short, so rows that end in one go one at a time.
        size = min(min(RUN, end - at), width % BLOCK ? width - at % width : RUN);
        int64_t block = block_of(at, width);
        for (int i = 0; i < 2 && shard->scales[i]; i++) {
            decode(floats[i], (int8_t *)shard->moments[i].data + at, shard->scales[i] + block, size);
            // The formulas count from the start of the shard.
            decoded.moments[i] = (Array){(void *)((uintptr_t)floats[i] - 4 * at), FLOAT32};
        }
        range(&decoded, context, at, at + size);
        for (int i = 0; writes && i < 2 && shard->scales[i]; i++) {
            int8_t *codes = (int8_t *)shard->moments[i].data + at;
            encode(codes, shard->scales[i] + block, floats[i], size, threshold,
                   skip(i ? shard->weight : shard->grad, at + size));
        }
    }
}

void step_range(const ParamShard *shard, Range *range, const void *context, int64_t begin,
                int64_t end) {
    visit(shard, range, context, begin, end, true);
}

void read_range(const ParamShard *shard, Range *range, const void *context, int64_t begin,
                int64_t end) {
    visit(shard, range, context, begin, end, false);
}
