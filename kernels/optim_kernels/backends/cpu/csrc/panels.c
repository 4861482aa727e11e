// Moves matrices into and out of panels, through a tile that stays in cache. Muon's momentum, the
// norm, the transposition and the weight update all happen on the way.
#include "panels.h"

#include "threads.h"

enum { TILE_COLS = 1024, TILE_FLOATS = LANES * TILE_COLS };

typedef struct {
    Matrix matrix;
    Panels panels;
    int64_t tile_rows, tiles_across, tiles;
    double *squares;  // One sum a tile.
} Transfer;

typedef struct {
    int64_t top, left, rows, cols;
    float *data;  // Row-major and dense.
} Tile;

static Transfer plan_transfer(Matrix matrix, Panels panels) {
    int64_t rows = max(1, TILE_COLS / matrix.cols) * LANES;
    int64_t across = divide_up(matrix.cols, TILE_COLS);
    return (Transfer){matrix, panels, rows, across, divide_up(matrix.rows, rows) * across, NULL};
}

static Tile tile_at(const Transfer *t, int64_t index, float *data) {
    int64_t top = index / t->tiles_across * t->tile_rows;
    int64_t left = index % t->tiles_across * TILE_COLS;
    return (Tile){top, left, min(t->tile_rows, t->matrix.rows - top),
                  min(TILE_COLS, t->matrix.cols - left), data};
}

static void exchange_with_matrix(const Matrix *m, Tile tile, bool packing) {
    int64_t size = tile.rows * tile.cols, run = tile.cols == m->cols ? size : tile.cols;
    int64_t at = m->begin + tile.top * m->cols + tile.left;
    for (float *part = tile.data; part < tile.data + size; part += run, at += m->cols) {
        if (m->shard && packing)
            muon_direction_range(m->shard, m->rule, at, run, (Array){part, FLOAT32});
        else if (m->shard)
            muon_descend_range(m->shard, m->rule, at, run, (Array){part, FLOAT32});
        else if (packing)
            memcpy(part, m->data + at, run * sizeof(float));
        else
            memcpy(m->data + at, part, run * sizeof(float));
    }
}

// One square of vectors, of which `rows` × `cols` lie inside the tile. `gains` are the square's own.
INLINE void exchange_block(const Matrix *m, float *packed, float *plain, int64_t stride, int rows,
                           int cols, const float *gains, bool packing) {
    Floats block[LANES];
    UNROLL for (int i = 0; i < LANES; i++) {
        if (packing)
            block[i] = i < rows ? load(plain + i * stride, cols) : splat(0);
        else
            block[i] = load(packed + i * LANES, LANES);
    }
    if (m->transposed) transpose(block);
    if (gains && m->inputs_first) {
        UNROLL for (int i = 0; i < LANES; i++) block[i] *= load(gains, LANES);
    } else if (gains) {
        UNROLL for (int i = 0; i < LANES; i++) block[i] *= gains[i];
    }
    UNROLL for (int i = 0; i < LANES; i++) {
        if (packing)
            store(packed + i * LANES, block[i], LANES);
        else if (i < rows)
            store(plain + i * stride, block[i], cols);
    }
}

INLINE void exchange_with_panels(const Transfer *t, Tile tile, bool packing) {
    const Matrix m = t->matrix;
    bool transposed = m.transposed;
    for (int64_t row = 0; row < tile.rows; row += LANES) {
        for (int64_t col = 0; col < tile.cols; col += LANES) {
            float *plain = tile.data + row * tile.cols + col;
            float *packed = transposed ? vector_at(t->panels, tile.left + col, tile.top + row)
                                       : vector_at(t->panels, tile.top + row, tile.left + col);
            int64_t ahead = 2 * (transposed ? LANES * LANES : t->panels.stride);
            for (int i = 0; i < LANES * LANES; i += LINE_FLOATS) prefetch(packed, 4 * (ahead + i));
            int rows = min(LANES, tile.rows - row), cols = min(LANES, tile.cols - col);
            int64_t output = m.inputs_first ? tile.left + col : tile.top + row;
            const float *gains = m.gains && !packing ? m.gains + output : NULL;
            if (cols == LANES)
                exchange_block(&m, packed, plain, tile.cols, rows, LANES, gains, packing);
            else
                exchange_block(&m, packed, plain, tile.cols, rows, cols, gains, packing);
        }
    }
}

static void pack_tile(const void *context, int64_t index) {
    const Transfer *t = context;
    _Alignas(64) float data[TILE_FLOATS];
    Tile tile = tile_at(t, index, data);
    exchange_with_matrix(&t->matrix, tile, true);
    t->squares[index] = sum_squares((Array){data, FLOAT32}, tile.rows * tile.cols);
    exchange_with_panels(t, tile, true);
}

static void unpack_tile(const void *context, int64_t index) {
    const Transfer *t = context;
    _Alignas(64) float data[TILE_FLOATS];
    Tile tile = tile_at(t, index, data);
    exchange_with_panels(t, tile, false);
    exchange_with_matrix(&t->matrix, tile, false);
}

double pack(int threads, Matrix from, Panels to, Panels spare) {
    Transfer transfer = plan_transfer(from, to);
    transfer.squares = (double *)spare.data;
    parallel_for(threads, transfer.tiles, pack_tile, &transfer);
    double total = 0;
    for (int64_t i = 0; i < transfer.tiles; i++) total += transfer.squares[i];
    return __builtin_sqrt(total);
}

void unpack(int threads, Panels from, Matrix to) {
    Transfer transfer = plan_transfer(to, from);
    parallel_for(threads, transfer.tiles, unpack_tile, &transfer);
}
