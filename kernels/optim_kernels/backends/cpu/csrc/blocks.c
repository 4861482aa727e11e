#include "blocks.h"

// A positive float's bits, as an integer, are a logarithm that is linear within each octave.
enum { OCTAVE = 1 << 23, SIXTEENTH = OCTAVE / 16, ONE = 127 * OCTAVE, REACH = 32 * OCTAVE };
enum { SMALLEST = ONE - 88 * OCTAVE, LARGEST = ONE + 118 * OCTAVE };

// The formats of LANES blocks, with one block in each lane.
typedef struct {
    Ints tail;
    Ints shift;   // Above the tail, one quantized value more adds 2^shift to the bits of knee + size.
    Ints origin;  // What those bits would be for a quantized value of 0.
    Floats knee;
} Formats;

INLINE Formats formats_of(Ints is_signed, Ints level) {
    Ints mantissa = 7 + is_signed - level;
    Ints tail = 31 - (is_signed & 16), shift = 23 - mantissa, knee = ONE + mantissa * OCTAVE;
    return (Formats){tail, shift, knee - (tail << shift), (Floats)knee};
}

INLINE void set_constants(Constants *k, int b, Formats formats, Ints offset, Floats factor) {
    Ints tail_shift = 23 - formats.shift;
    memcpy(k->shift + b, &formats.shift, sizeof(Ints));
    memcpy(k->tail_shift + b, &tail_shift, sizeof(Ints));
    memcpy(k->offset + b, &offset, sizeof(Ints));
    store(k->knee + b, formats.knee, LANES), store(k->factor + b, factor, LANES);
}

void read_scales(Blocks *blocks) {
    const int64_t count = blocks->count;
    for (int b = 0; b < count; b += LANES) {
        Ints scales = (Ints)widen(count - b < LANES ? load_shorts(blocks->scales, b, count - b)
                                                    : load_shorts(blocks->scales, b, LANES));
        Formats f = formats_of(scales < 0x8000, scales & 7);
        set_constants(&blocks->constants, b, f, f.origin, -(Floats)((scales & 0x7FF8) << 16));
    }
}

// What the scales of LANES blocks depend on. Like `Halves`, it counts in the high half of a float.
typedef struct {
    Ints is_signed, peak;
    Ints depth, count;  // Their ratio is how far below the peak the level must reach.
} Survey;

enum { PAIRS = BLOCK / 2 };

INLINE Ints largest_of(const Halves x[PAIRS]) {
    Halves largest = x[0];
    UNROLL for (int i = 1; i < PAIRS; i++) largest = larger_halves(largest, x[i]);
    return larger(low(largest), high(largest));
}

// Brings the sizes in LANES blocks down to LARGEST, infinities and NaN among them.
static void clamp(float *x) {
    for (int i = 0; i < LANES * BLOCK; i += LANES) {
        Ints bits = (Ints)load(x + i, LANES);
        store(x + i, (Floats)(smaller(bits & INT32_MAX, each(LARGEST)) | (bits & INT32_MIN)), LANES);
    }
}

// The blocks are transposed first, so that no sum or maximum crosses lanes.
INLINE Survey survey(const float *x) {
    Halves sizes[PAIRS];
    UNROLL for (int i = 0; i < PAIRS; i += LANES) {
        Floats pairs[LANES];
        UNROLL for (int b = 0; b < LANES; b++) {
            const float *at = x + b * BLOCK + 2 * i;
            pairs[b] = (Floats)pairs_of((Words)load(at, LANES), (Words)load(at + LANES, LANES));
        }
        transpose(pairs);
        UNROLL for (int j = 0; j < LANES; j++) sizes[i + j] = (Halves)pairs[j];
    }
    Ints peak = largest_of(sizes), is_signed = peak > INT16_MAX, depth = {0}, count = each(1);
    if (any(is_signed)) {
        UNROLL for (int i = 0; i < PAIRS; i++) sizes[i] &= INT16_MAX;
        peak = largest_of(sizes);
    }
    peak = larger(peak, each(SMALLEST >> 16));
    Ints limit = peak - (REACH >> 16);  // Only the elements above it have a say.
    Halves limits = (Halves)(limit | limit << 16);
    if (any(is_signed)) {
        Halves heights = {0}, counts = heights + PAIRS;
        UNROLL for (int i = 0; i < PAIRS; i++) {
            Halves height = excess(sizes[i], limits);
            heights += height, counts += (Halves)(height == 0);
        }
        Halves depths = counts * (REACH >> 16) - heights;
        depth = low(depths) + high(depths);
        count = larger(is_signed & (low(counts) + high(counts)), count);
    }
    if (any(~is_signed)) {
        // The difference wraps around above the limit, so the lowest element there gives the largest.
        UNROLL for (int i = 0; i < PAIRS; i++) sizes[i] = limits - sizes[i];
        depth = either(is_signed, depth, largest_of(sizes) - 0x10000 + (REACH >> 16));
    }
    return (Survey){is_signed, peak, depth, count};
}

// Chooses the scales of LANES blocks, and sets their constants for encoding.
INLINE Shorts choose_scales(Constants *k, int b, Survey s, int32_t threshold) {
    Floats octaves = as_floats(s.count * (OCTAVE >> 16));
    Floats spread = (as_floats(s.depth) - octaves) / (0.75f * octaves);
    Ints level = smaller((larger((Ints)spread, each(ONE)) - ONE) >> 23, each(4));
    Formats f = formats_of(s.is_signed, level);

    Floats top = (Floats)(((8 * f.tail + 7) << f.shift) + f.origin) - f.knee;
    Floats bound = (Floats)((smaller(s.peak, each(LARGEST >> 16)) + 1) << 16);
    Ints spare = either(s.is_signed, each(SIXTEENTH - 1), each(OCTAVE - 1));
    Ints unit = ((Ints)(bound / top) + spare) & ~spare;
    set_constants(k, b, f, (threshold << (f.shift - 16)) - f.origin, 1 / (Floats)unit);
    return narrow((Words)(unit >> 16 | level | (~s.is_signed & 0x8000)));
}

INLINE void encode_as(Kind kind, int8_t *codes, const float *x, const Constants *k, int64_t b) {
    Ints q[BLOCK / LANES];
    UNROLL for (int i = 0; i < BLOCK / LANES; i++) {
        Ints bits = (Ints)load(x + i * LANES, LANES);
        Ints size = kind == SIGNED ? bits & INT32_MAX : bits;
        Ints in_units = (Ints)((Floats)size * k->factor[b]);
        Ints raised = kind == ABOVE_TAIL ? in_units : larger(in_units, each(ONE));
        Ints tail = kind == ABOVE_TAIL ? each(0) : shift_right(in_units - raised, k->tail_shift[b]);
        q[i] = shift_right((Ints)((Floats)raised + k->knee[b]) + tail + k->offset[b], k->shift[b]);
        if (kind == SIGNED) q[i] = with_sign_of(larger(q[i], each(0)), bits);
        if (kind == UNSIGNED) q[i] = larger(q[i], smaller(size, each(1)));
    }
    store_bytes(codes, q, kind == SIGNED);
}

// Three loops, so that no block waits for its own scale.
void encode_blocks(Blocks *blocks, int64_t size, int64_t step, Array next) {
    const int32_t count = blocks->count, threshold = step % 65536 * 40503 % 65536;
    float *x = blocks->floats;
    int8_t *codes = blocks->codes;
    Constants *k = &blocks->constants;
    Survey surveys[BLOCKS / LANES];
    uint16_t chosen[BLOCKS], *scales = blocks->scales;
    if (size < RUN) memset(x + size, 0, (round_up(size, LANES * BLOCK) - size) * sizeof *x);
    for (int b = 0; b < count; b += LANES) {
        surveys[b / LANES] = survey(x + b * BLOCK);
        if (any(surveys[b / LANES].peak >= LARGEST >> 16)) clamp(x + b * BLOCK);
    }
    for (int b = 0; b < count; b += LANES)
        store_shorts(chosen, b, choose_scales(k, b, surveys[b / LANES], threshold), LANES);
    for (int64_t b = 0; b < count; b++, x += BLOCK, codes += BLOCK, next = skip(next, BLOCK)) {
        prefetch(codes, RUN), prefetch(next.data, 0), prefetch(skip(next, BLOCK / 2).data, 0);
        scales[b] = chosen[b];
        if (has_sign(chosen[b])) {
            encode_as(SIGNED, codes, x, k, b);
        } else {
            encode_as(ABOVE_TAIL, codes, x, k, b);
            if (!is_above_tail(codes)) encode_as(UNSIGNED, codes, x, k, b);
        }
    }
}
