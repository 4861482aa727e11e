#include "quantized.h"

enum { BLOCK = 32, VECTORS = BLOCK / LANES, BLOCKS = 32, RUN = BLOCKS * BLOCK };

// A positive float's bits, as an integer, are a logarithm that is linear within each octave.
enum { OCTAVE = 1 << 23, SIXTEENTH = OCTAVE / 16, ONE = 127 * OCTAVE, REACH = 32 * OCTAVE };
enum { SMALLEST = ONE - 88 * OCTAVE, LARGEST = ONE + 118 * OCTAVE };

// The high halves of two vectors of floats, which is all that a block's scale depends on.
typedef int16_t Halves __attribute__((vector_size(4 * LANES)));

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
INLINE Halves larger_halves(Halves a, Halves b) {
    return (Halves)_mm512_max_epi16((__m512i)a, (__m512i)b);
}
INLINE Ints absolute(Ints x) { return (Ints)_mm512_abs_epi32((__m512i)x); }
#elif LANES == 8
INLINE Ints load_codes(const int8_t *from) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
}
INLINE void store_codes(int8_t *to, const Ints q[VECTORS]) {
    __m256i low = _mm256_packs_epi32((__m256i)q[0], (__m256i)q[1]), mask = _mm256_set1_epi16(255);
    __m256i high = _mm256_packs_epi32((__m256i)q[2], (__m256i)q[3]);
    __m256i bytes = _mm256_packus_epi16(low & mask, high & mask);
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);  // Packing works half by half.
    _mm256_storeu_si256((__m256i *)to, _mm256_permutevar8x32_epi32(bytes, order));
}
INLINE Ints larger(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Ints smaller(Ints a, Ints b) { return (Ints)_mm256_min_epi32((__m256i)a, (__m256i)b); }
INLINE Halves larger_halves(Halves a, Halves b) {
    return (Halves)_mm256_max_epi16((__m256i)a, (__m256i)b);
}
INLINE Ints absolute(Ints x) { return (Ints)_mm256_abs_epi32((__m256i)x); }
#else
INLINE Ints load_codes(const int8_t *from) { return (Ints){from[0], from[1], from[2], from[3]}; }
INLINE void store_codes(int8_t *to, const Ints q[VECTORS]) {
    for (int i = 0; i < BLOCK; i++) to[i] = q[i / LANES][i % LANES];
}
INLINE Ints larger(Ints a, Ints b) { return (Ints)choose(a > b, (Words)a, (Words)b); }
INLINE Ints smaller(Ints a, Ints b) { return (Ints)choose(a < b, (Words)a, (Words)b); }
INLINE Halves larger_halves(Halves a, Halves b) {
    return (Halves)choose((Ints)(a > b), (Words)a, (Words)b);
}
INLINE Ints absolute(Ints x) { return (x ^ x >> 31) - (x >> 31); }
#endif

INLINE Ints each(int32_t x) { return (Ints){0} + x; }
INLINE Ints either(Ints mask, Ints yes, Ints no) { return (mask & yes) | (~mask & no); }
INLINE Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints low(Halves x) { return (Ints)x & 0xFFFF; }
INLINE Ints high(Halves x) { return (Ints)((Words)x >> 16); }

// What the scales of LANES blocks say, with one block in each lane.
typedef struct {
    Ints tail;
    Ints shift;   // Above the tail, one quantized value more adds 2^shift to the bits of knee + size.
    Ints origin;  // What those bits would be for a quantized value of 0.
    Floats knee, unit;
} Formats;

INLINE Formats formats_of(Ints scales) {
    Ints is_unsigned = scales >> 15, mantissa = 6 + is_unsigned - (scales & 7);
    Ints tail = 15 + 16 * is_unsigned, shift = 23 - mantissa, knee = ONE + mantissa * OCTAVE;
    Floats unit = (Floats)((scales & 0x7FF8) << 16);
    return (Formats){tail, shift, knee - (tail << shift), (Floats)knee, unit};
}

// The constants for each block of a run. They are worked out a vector at a time.
typedef struct {
    int32_t shift[BLOCKS], tail_shift[BLOCKS], offset[BLOCKS];
    float knee[BLOCKS], factor[BLOCKS];
} Constants;

INLINE void set_constants(Constants *k, int b, Formats formats, Ints offset, Floats factor) {
    Ints tail_shift = 23 - formats.shift;
    memcpy(k->shift + b, &formats.shift, sizeof(Ints));
    memcpy(k->tail_shift + b, &tail_shift, sizeof(Ints));
    memcpy(k->offset + b, &offset, sizeof(Ints));
    store(k->knee + b, formats.knee, LANES), store(k->factor + b, factor, LANES);
}

INLINE void decode_block(float *to, const int8_t *codes, const Constants *k, int64_t b, bool is_signed) {
    const int32_t shift = k->shift[b], offset = k->offset[b];
    const float knee = k->knee[b], unit = k->factor[b];
    const int32_t first = is_signed ? 16 : 32;  // The quantized value of one unit.
    const float to_units = is_signed ? 0x1p111f : 0x1p95f;
    UNROLL for (int i = 0; i < BLOCK; i += LANES) {
        Ints q = load_codes(codes + i), code = is_signed ? absolute(q) : q & 255;
        // Read as a float's exponent, it gives the tail's powers of two, and zero for 0.
        Floats tail = (Floats)(smaller(code, each(first)) << 23) * to_units;
        Ints size = larger((Ints)((Floats)((code << shift) + offset) - knee), (Ints)tail);
        store(to + i, (Floats)(is_signed ? size | (q & INT32_MIN) : size) * unit, LANES);
    }
}

INLINE void encode_block(int8_t *codes, const float *x, const Constants *k, int64_t b, bool is_signed) {
    Ints q[VECTORS];
    UNROLL for (int i = 0; i < VECTORS; i++) {
        Ints bits = (Ints)load(x + i * LANES, LANES), sign = bits >> 31;
        Ints size = smaller(is_signed ? bits & INT32_MAX : bits, each(LARGEST));
        Ints in_units = (Ints)((Floats)size * k->factor[b]);
        Ints body = (Ints)((Floats)larger(in_units, each(ONE)) + k->knee[b]);
        Ints tail = smaller(in_units, each(ONE)) >> k->tail_shift[b];
        Ints code = (body + tail + k->offset[b]) >> k->shift[b];
        q[i] = is_signed ? (larger(code, each(0)) ^ sign) - sign : larger(code, smaller(size, each(1)));
    }
    store_codes(codes, q);
}

// The scales of LANES blocks. They are transposed first, so that no sum or maximum crosses lanes.
INLINE Ints scales_for(const float *x) {
    enum { PAIRS = BLOCK / 2 };
    Floats pairs[PAIRS];
    UNROLL for (int i = 0; i < PAIRS; i += LANES) {
        UNROLL for (int b = 0; b < LANES; b++) {
            const float *at = x + b * BLOCK + 2 * i;
            Words first = (Words)load(at, LANES), second = (Words)load(at + LANES, LANES);
            pairs[i + b] = (Floats)(first >> 16 | (second & 0xFFFF0000));
        }
        transpose(pairs + i);
    }
    const Halves zero = {0};
    Halves sizes[PAIRS], signs = zero, peaks = zero + (SMALLEST >> 16);
    UNROLL for (int i = 0; i < PAIRS; i++) {
        signs |= (Halves)pairs[i];
        sizes[i] = (Halves)pairs[i] & INT16_MAX;
        peaks = larger_halves(peaks, sizes[i]);
    }
    Ints peak = larger(low(peaks), high(peaks)), is_signed = (low(signs) | high(signs)) > INT16_MAX;

    Halves deepest = zero, sums = zero, counts = zero;
    UNROLL for (int i = 0; i < PAIRS; i++) {
        Halves depth = (Halves)(peak | peak << 16) - sizes[i], is_near = depth < (REACH >> 16);
        deepest = larger_halves(deepest, depth & is_near), sums += depth & is_near, counts -= is_near;
    }
    Ints total = either(is_signed, low(sums) + high(sums), larger(low(deepest), high(deepest)));
    Ints count = larger(is_signed & (low(counts) + high(counts)), each(1));
    Floats octaves = as_floats(count * (OCTAVE >> 16));
    Floats spread = (as_floats(total) - octaves) / (0.75f * octaves);
    Ints level = smaller((larger((Ints)spread, each(ONE)) - ONE) >> 23, each(4));
    Ints scales = level | (~is_signed & 0x8000);

    Formats f = formats_of(scales);
    Floats top = (Floats)(((8 * f.tail + 7) << f.shift) + f.origin) - f.knee;
    Ints grain = either(is_signed, each(SIXTEENTH), each(OCTAVE));
    Floats bound = (Floats)((smaller(peak, each(LARGEST >> 16)) + 1) << 16);
    return scales | (((Ints)(bound / top) + grain - 1) & -grain) >> 16;
}

static void decode(float *x, const int8_t *codes, const uint16_t *scales, int64_t blocks) {
    Constants k;
    for (int b = 0; b < blocks; b += LANES) {
        Shorts some = blocks - b < LANES ? load_shorts(scales, b, blocks - b)
                                         : load_shorts(scales, b, LANES);
        Formats formats = formats_of((Ints)widen(some));
        set_constants(&k, b, formats, formats.origin, formats.unit);
    }
    for (int64_t b = 0; b < blocks; b++, x += BLOCK, codes += BLOCK)
        scales[b] >> 15 ? decode_block(x, codes, &k, b, false) : decode_block(x, codes, &k, b, true);
}

// Two loops, so that no block waits for its own scale. Memory is idle meanwhile, so it fetches the
// next run of quantized values, and of one more array.
static void encode(int8_t *codes, uint16_t *scales, const float *x, int64_t blocks, int32_t threshold,
                   Array next) {
    Constants k;
    uint16_t found[BLOCKS];
    for (int b = 0; b < blocks; b += LANES) {
        Ints some = scales_for(x + b * BLOCK);
        Formats formats = formats_of(some);
        Ints dither = threshold << (formats.shift - 16);
        Ints offset = dither - formats.origin - (ONE >> (23 - formats.shift));
        set_constants(&k, b, formats, offset, 1 / formats.unit);
        store_shorts(found, b, narrow((Words)some), LANES);
    }
    for (int64_t b = 0; b < blocks; b++, x += BLOCK, codes += BLOCK, next = skip(next, BLOCK)) {
        prefetch(codes, RUN), prefetch(next.data, 0), prefetch(skip(next, BLOCK / 2).data, 0);
        found[b] >> 15 ? encode_block(codes, x, &k, b, false) : encode_block(codes, x, &k, b, true);
    }
    memcpy(scales, found, 2 * blocks);
}

INLINE int64_t block_of(int64_t element, int64_t width) {
    return element / width * divide_up(width, BLOCK) + element % width / BLOCK;
}

static void visit(const ParamShard *shard, Range *range, const void *context, int64_t begin,
                  int64_t end, bool writes) {
    const int64_t width = shard->width;
    if (!width) return range(shard, context, begin, end);
    _Alignas(64) float floats[2][RUN] = {0};
    const int32_t threshold = *shard->step % 65536 * 40503 % 65536;
    ParamShard decoded = *shard;
    end -= end % width % BLOCK;
    for (int64_t at = begin - begin % width % BLOCK, size; at < end; at += size) {
        // Only a run's last block may be short, so rows that end in one go one at a time.
        size = min(min(RUN, end - at), width % BLOCK ? width - at % width : RUN);
        const int64_t block = block_of(at, width), blocks = divide_up(size, BLOCK);
        int8_t padded[RUN];  // Stands for the quantized values where the last block is short.
        for (int i = 0; i < 2 && shard->scales[i]; i++) {
            int8_t *codes = (int8_t *)shard->moments[i].data + at;
            if (size % BLOCK) codes = memcpy(memset(padded, 0, blocks * BLOCK), codes, size);
            decode(floats[i], codes, shard->scales[i] + block, blocks);
            // The formulas count from the start of the shard.
            decoded.moments[i] = (Array){(void *)((uintptr_t)floats[i] - 4 * at), FLOAT32};
        }
        range(&decoded, context, at, at + size);
        for (int i = 0; writes && i < 2 && shard->scales[i]; i++) {
            int8_t *codes = (int8_t *)shard->moments[i].data + at;
            encode(size % BLOCK ? padded : codes, shard->scales[i] + block, floats[i], blocks, threshold,
                   skip(i ? shard->weight : shard->grad, at + size));
            if (size % BLOCK) memcpy(codes, padded, size);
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
