// The 8-bit format of ops/quantization.py, for a run of blocks at a time.
#pragma once

#include "formats.h"
#include "integers.h"

enum { BLOCK = BYTES, BLOCKS = 32, RUN = BLOCKS * BLOCK };

// The constants for each block of a run. They are worked out a vector at a time.
typedef struct {
    int32_t shift[BLOCKS], tail_shift[BLOCKS], offset[BLOCKS];
    float knee[BLOCKS], factor[BLOCKS];
} Constants;

// At most BLOCKS blocks of one moment, both as they are stored and as floats.
typedef struct {
    _Alignas(64) float floats[RUN];
    Constants constants;
    int8_t *codes;
    uint16_t *scales;
    int64_t count;
} Blocks;

// It comes before `decode_block`.
void read_scales(Blocks *blocks);

// Encodes the first `size` floats, and zeros for the rest of their last block. Memory is idle
// meanwhile, so it fetches the next run of quantized values, and as many elements of `next`.
void encode_blocks(Blocks *blocks, int64_t size, int64_t step, Array next);

// An unsigned block's level goes by its smallest element, so its tail holds little but zeros. Most
// such blocks have no element there, and take half the arithmetic.
typedef enum { SIGNED, UNSIGNED, ABOVE_TAIL } Kind;

INLINE bool has_sign(uint16_t scale) { return scale < 0x8000; }

// Whether all of an unsigned block's quantized values stand for more than one unit.
INLINE bool is_above_tail(const int8_t *codes) { return all_above(codes, 32); }

// Sizes are negated here, and the factor undoes that. The smaller integer is then always the formula
// that applies: above the tail it is nearer to zero than the tail's, and within it is not negative.
INLINE void decode_as(Kind kind, float *to, const int8_t *codes, const Constants *k, int64_t b) {
    const int32_t shift = k->shift[b], offset = k->offset[b];
    const float knee = k->knee[b], factor = k->factor[b];
    UNROLL for (int i = 0; i < BLOCK; i += LANES) {
        Ints q = load_bytes(codes + i, kind == SIGNED), code = kind == SIGNED ? absolute(q) : q;
        Ints size = (Ints)(knee - (Floats)(shift_left(code, shift) + offset));
        // Read as a float's exponent, it gives the tail's powers of two, and zero for 0.
        Floats tail = (Floats)(code << 23) * (kind == SIGNED ? -0x1p111f : -0x1p95f);
        if (kind != ABOVE_TAIL) size = smaller(size, (Ints)tail);
        if (kind == SIGNED) size ^= q & INT32_MIN;
        store(to + i, (Floats)size * factor, LANES);
    }
}

INLINE void decode_block(Blocks *blocks, int64_t b) {
    float *to = blocks->floats + b * BLOCK;
    const int8_t *codes = blocks->codes + b * BLOCK;
    if (has_sign(blocks->scales[b]))
        decode_as(SIGNED, to, codes, &blocks->constants, b);
    else if (is_above_tail(codes))
        decode_as(ABOVE_TAIL, to, codes, &blocks->constants, b);
    else
        decode_as(UNSIGNED, to, codes, &blocks->constants, b);
}
