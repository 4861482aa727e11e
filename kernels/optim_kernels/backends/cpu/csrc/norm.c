// The global norm, in one read of the gradients.
#include "chunks.h"
#include "squares.h"
#include "updates.h"

// One core reads several distant streams faster than it reads one.
enum { STREAMS = 4 };

INLINE double sum_squares_of(Array array, int64_t count) {
    Doubles sums[STREAMS][2] = {0};
    int64_t length = count / (STREAMS * LANES) * LANES;
    for (int64_t at = 0; at < length; at += LANES) {
        UNROLL for (int s = 0; s < STREAMS; s++)
            add_squares(sums[s], read_array(array, s * length + at, LANES));
    }
    for (int64_t at = STREAMS * length; at < count; at += LANES)
        add_squares(sums[0], read_array(array, at, min(LANES, count - at)));
    Doubles lanes = {0};
    UNROLL for (int s = 0; s < STREAMS; s++) lanes += sums[s][0] + sums[s][1];
    return sum_of_lanes(lanes);
}

double sum_squares(Array array, int64_t count) {
    if (array.format == FLOAT32) return sum_squares_of((Array){array.data, FLOAT32}, count);
    if (array.format == BFLOAT16) return sum_squares_of((Array){array.data, BFLOAT16}, count);
    return sum_squares_of((Array){array.data, FLOAT16}, count);
}

typedef struct {
    int64_t size;
    Array array;
} Gradient;

static Sums sum_chunk(const void *context, Chunk chunk) {
    const Gradient *gradient = (const Gradient *)context + chunk.row;
    return (Sums){sum_squares(skip(gradient->array, chunk.begin), chunk.end - chunk.begin)};
}

EXPORT double total_squares(int threads, int64_t count, const Gradient *rows, Sums *by_row) {
    return sum_over_chunks(threads, count, rows, sizeof *rows, sum_chunk, rows, by_row)[0];
}
