// The matrix product on panels. Each element is summed in one fixed order, however the work is cut.
#include "panels.h"
#include "threads.h"

enum {
    // A tile's sums, a row of `b` and one element of `a` fill the registers.
    TILE_ROWS = LANES == 16 ? 8 : 4,
    TILE_VECTORS = 3,
    TILE_COLS = TILE_VECTORS * LANES,
    // A tile of one vector needs more rows to keep the multipliers busy.
    NARROW_ROWS = LANES == 4 ? 4 : 8,
    // This much of `b` stays in the level-2 cache while the rows of `a` stream past it.
    BLOCK_DEPTH = 384,
    BLOCK_COLS = LANES == 16 ? 192 : 96,
    BLOCK_ROWS = 1024,
    UNROLLED_TERMS = LANES == 16 ? 2 : 4,
    // Less work than this is done before a second thread has woken.
    SHARED_MULTIPLY_ADDS = 1 << 20,
    BLOCKS_PER_THREAD = 8,
};

// Each combination gets its own unrolled loop.
typedef struct {
    int rows, vectors;
    bool transposed, paired;
} TileShape;

typedef Floats Sums[NARROW_ROWS][TILE_VECTORS];

// AVX2 has no register to spare. Left alone, GCC reloads `b` for every row and loses a fifth.
#if LANES == 8
#define KEEP_IN_REGISTER(x) __asm__ volatile("" : "+x"(x))
#else
#define KEEP_IN_REGISTER(x)
#endif

// Adds LANES terms to each sum. `ahead` is a later block of `a`.
INLINE void accumulate(Sums sums, const float *a, const float *ahead, const float *b,
                       int64_t b_stride, TileShape tile) {
    ROLLED for (int part = 0; part < LANES / UNROLLED_TERMS; part++) {
        UNROLL for (int k = 0; k < UNROLLED_TERMS; k++, b += LANES) {
            Floats right[TILE_VECTORS];
            UNROLL for (int j = 0; j < tile.vectors; j++) {
                right[j] = load(b + j * b_stride, LANES);
                KEEP_IN_REGISTER(right[j]);
                if (LANES == LINE_FLOATS) prefetch(b + j * b_stride, 512);
            }
            // A transposed `a` is read in sequence. With narrower vectors, the hardware keeps up.
            if (tile.transposed && LANES == LINE_FLOATS) prefetch(a, 2048);
            if (!tile.transposed && k * LANES % LINE_FLOATS == 0) {
                prefetch(ahead, 0);
                ahead += LINE_FLOATS * tile.rows / LANES;
            }
            UNROLL for (int i = 0; i < tile.rows; i++) {
                Floats left = splat(tile.transposed ? a[i] : a[i * LANES]);
                UNROLL for (int j = 0; j < tile.vectors; j++) {
                    sums[i][j] = tile.paired ? fmadd_pairs(left, right[j], sums[i][j])
                                             : fmadd(left, right[j], sums[i][j]);
                    KEEP_IN_REGISTER(sums[i][j]);
                }
            }
            a += tile.transposed ? LANES : 1;
        }
    }
}

static void round_tile(float *tile, int64_t stride, int rows, int vectors) {
    for (float *panel = tile; panel < tile + vectors * stride; panel += stride) {
        for (float *at = panel; at < panel + rows * LANES; at += LANES)
            store(at, rounded_to_bfloat16(load(at, LANES)), LANES);
    }
}

// Adds the terms from `first` to `first + depth` to one tile of the result.
INLINE void multiply_tile(const Product *p, int64_t row, int64_t col, int64_t first, int64_t depth,
                          TileShape tile) {
    const float *a =
        tile.transposed ? vector_at(p->a, first, row) + row % LANES : vector_at(p->a, row, first);
    const float *b = vector_at(p->b, first, col);
    int64_t a_step = tile.transposed ? LANES * LANES : p->a.stride, stride = p->out.stride;
    float *out = vector_at(p->out, row, col);
    const float *addend = first ? out : p->addend.data ? vector_at(p->addend, row, col) : NULL;

    Sums sums;
    UNROLL for (int j = 0; j < tile.vectors; j++) {
        UNROLL for (int i = 0; i < tile.rows; i++) {
            sums[i][j] = splat(0);
            if (i * LANES % LINE_FLOATS) continue;
            int64_t at = j * stride + i * LANES;
            if (depth >= 8 * LANES) {
                prefetch_far(out + at);
                if (addend) prefetch_far(addend + at);
            } else if (addend) {  // So short a sum ends before its own addend could arrive.
                prefetch(addend + at, 4 * LANES * LANES);
            }
        }
    }
    for (int64_t block = 0; block < depth / LANES; block++, a += a_step, b += LANES * LANES)
        accumulate(sums, a, a + 4 * a_step, b, p->b.stride, tile);

    Floats alpha = splat(p->alpha), beta = splat(first ? 1 : p->beta);
    UNROLL for (int j = 0; j < tile.vectors; j++) {
        UNROLL for (int i = 0; i < tile.rows; i++) {
            Floats x = alpha * sums[i][j];
            if (addend) x = fmadd(beta, load(addend + j * stride + i * LANES, LANES), x);
            store(out + j * stride + i * LANES, x, LANES);
        }
    }
    if (p->rounded && first + depth == p->b.rows) round_tile(out, stride, tile.rows, tile.vectors);
}

// LANES rows by `vectors` vectors.
static void multiply_tiles(const Product *p, int64_t top, int64_t col, int64_t first, int64_t depth,
                           int vectors) {
    UNROLL for (int v = 1; v <= TILE_VECTORS; v++) {
        int rows = v == 1 ? NARROW_ROWS : TILE_ROWS;
        for (int64_t row = top; v == vectors && row < top + LANES; row += rows) {
            if (HAS_PAIRS && p->paired && p->transposed)
                multiply_tile(p, row, col, first, depth, (TileShape){rows, v, true, true});
            else if (HAS_PAIRS && p->paired)
                multiply_tile(p, row, col, first, depth, (TileShape){rows, v, false, true});
            else if (p->transposed)
                multiply_tile(p, row, col, first, depth, (TileShape){rows, v, true});
            else
                multiply_tile(p, row, col, first, depth, (TileShape){rows, v, false});
        }
    }
}

// Copies a square of vectors across the diagonal. One on the diagonal keeps its lower half.
static void mirror(Panels p, int64_t row, int64_t col) {
    const float *from = vector_at(p, row, col);
    float *to = vector_at(p, col, row);
    Floats block[LANES];
    UNROLL for (int i = 0; i < LANES; i++) block[i] = load(from + i * LANES, LANES);
    transpose(block);
    UNROLL for (int i = 0; i < LANES; i++) {
        Floats x = block[i];
        if (row == col)
            x = (Floats)choose((Ints){LANE_INDICES} > i, (Words)x,
                               (Words)load(to + i * LANES, LANES));
        store(to + i * LANES, x, LANES);
    }
}

typedef struct {
    Product product;
    int64_t depth, rows, cols, blocks_down;
} Blocks;

static void multiply_block(const void *context, int64_t index) {
    const Blocks *blocks = context;
    const Product *p = &blocks->product;
    int64_t top = index % blocks->blocks_down * blocks->rows;
    int64_t left = index / blocks->blocks_down * blocks->cols;
    int64_t bottom = min(top + blocks->rows, p->out.rows);
    int64_t right = min(left + blocks->cols, p->out.cols);
    for (int64_t first = 0; first < blocks->depth; first += BLOCK_DEPTH) {
        int64_t depth = min(BLOCK_DEPTH, blocks->depth - first);
        bool mirrors = p->symmetric && first + depth == blocks->depth;
        for (int64_t row = top; row < bottom; row += LANES) {
            int64_t end = p->symmetric ? min(right, row + LANES) : right;
            for (int64_t col = left; col < end; col += TILE_COLS) {
                int vectors = min(TILE_VECTORS, (end - col) / LANES);
                multiply_tiles(p, row, col, first, depth, vectors);
                for (int j = 0; mirrors && j < vectors; j++) mirror(p->out, row, col + j * LANES);
            }
        }
    }
}

void multiply(int threads, Product product) {
    int64_t rows = product.out.rows, cols = product.out.cols, depth = product.b.rows;
    if (rows * cols * depth < SHARED_MULTIPLY_ADDS) threads = 1;
    Blocks blocks = {product, depth, BLOCK_ROWS, BLOCK_COLS, 0};
    // Cut finer until the threads can finish together.
    while (threads > 1 && blocks.rows > LANES &&
           divide_up(rows, blocks.rows) * divide_up(cols, blocks.cols) <
               BLOCKS_PER_THREAD * threads)
        blocks.rows /= 2;
    blocks.blocks_down = divide_up(rows, blocks.rows);
    parallel_for(threads, blocks.blocks_down * divide_up(cols, blocks.cols), multiply_block,
                 &blocks);
}
