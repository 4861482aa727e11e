// Moves tensors into one flat buffer and back, for a rule that has no kernel here. See packing.py.
#include "packing.h"

#include "quantized.h"
#include "threads.h"

enum { PERIOD = 4093, PIECE = 1 << 13, LEAD = 4 };

// Copies bytes. torch would take a microsecond for each tensor.
EXPORT void copy_packed(int64_t count, char *const *tensors, const int64_t *sizes,
                        int64_t item_bytes, char *flat, bool unpacks) {
    for (int64_t i = 0; i < count; i++) {
        int64_t bytes = sizes[i] * item_bytes;
        if (i + LEAD < count) __builtin_prefetch(tensors[i + LEAD]);
        memcpy(unpacks ? tensors[i] : flat, unpacks ? flat : tensors[i], bytes);
        flat += bytes;
    }
}

// One stream of one row. `floats` is indexed like the row's elements.
typedef struct {
    const Table *table;
    const Row *row;
    int stream;
    float *floats;
} Transfer;

// The formats are constants at each call, which gives each a loop of its own.
INLINE void widen_loop(const Transfer *t, Array array, void *master, int64_t begin, int64_t end) {
    float *const floats = t->floats, scale = t->stream == GRAD ? t->table->grad_scale : 1;
    Cursor c = {.shard = {.weight = array, .master = master}, .at = begin, .count = LANES};
    FOURFOLD for (; c.at + LANES <= end; c.at += LANES) store(floats + c.at, read_weight(&c) * scale, LANES);
    if ((c.count = end - c.at) > 0) store(floats + c.at, read_weight(&c) * scale, c.count);
}

INLINE void narrow_loop(const Transfer *t, Array array, void *master, int64_t begin, int64_t end) {
    const float *const floats = t->floats;
    Cursor c = {.shard = {.weight = array, .master = master}, .at = begin, .count = LANES};
    for (; c.at + LANES <= end; c.at += LANES) write_weight(&c, load(floats + c.at, LANES));
    if ((c.count = end - c.at) > 0) write_weight(&c, load(floats + c.at, c.count));
}

INLINE void round_vector(void *to, int64_t at, const float *x, const float *noise, Words word, int count) {
    Words bits = (Words)load(noise, count) ^ word;
    store_shorts(to, at, to_bfloat16(load(x + at, count), bits), count);
}

// It rounds with the portable kernels' noise, so that a result does not depend on the path.
static void round_stochastically(const Transfer *t, void *to, int64_t at, int64_t end) {
    const Row *row = t->row;
    const float *floats = t->floats, *noise = t->table->noise + (row->noise_offset + at) % PERIOD;
    Words word = mix((Words){0} + (uint32_t)(4 * *row->step + t->stream - WEIGHT));
    word = mix(word + (uint32_t)row->noise_key) & 0xFFFF;
    FOURFOLD for (; at + LANES <= end; at += LANES, noise += LANES)
        round_vector(to, at, floats, noise, word, LANES);
    if (at < end) round_vector(to, at, floats, noise, word, end - at);
}

static void widen_array(const Transfer *t, Array array, void *master, int64_t begin, int64_t end) {
    if (array.format == FLOAT32)
        widen_loop(t, (Array){array.data, FLOAT32}, NULL, begin, end);
    else if (array.format == BFLOAT16 && !master)
        widen_loop(t, (Array){array.data, BFLOAT16}, NULL, begin, end);
    else
        widen_loop(t, array, master, begin, end);
}

static void narrow_array(const Transfer *t, Array array, void *master, int64_t begin, int64_t end) {
    if (array.format == FLOAT32)
        narrow_loop(t, (Array){array.data, FLOAT32}, NULL, begin, end);
    else if (array.format == BFLOAT16 && t->row->stochastic)
        round_stochastically(t, array.data, begin, end);
    else
        narrow_loop(t, array, master, begin, end);
}

static void widen_decoded(const ParamShard *shard, const void *t, int64_t begin, int64_t end) {
    widen_array(t, shard->moments[0], NULL, begin, end);
}

static void narrow_decoded(const ParamShard *shard, const void *t, int64_t begin, int64_t end) {
    narrow_array(t, shard->moments[0], NULL, begin, end);
}

void transfer_range(const Table *table, const Row *row, int stream, float *floats, int64_t origin,
                    int64_t begin, int64_t end, bool narrows) {
    const Transfer transfer = {table, row, stream, (float *)((uintptr_t)floats - 4 * origin)};
    const Stream stored = row->streams[stream];
    if (!stored.scales) {
        void *master = stream == WEIGHT ? row->master : NULL;
        return (narrows ? narrow_array : widen_array)(&transfer, stored.array, master, begin, end);
    }
    const ParamShard shard = {
        .step = row->step,
        .weight = row->streams[WEIGHT].array,
        .grad = row->streams[GRAD].array,
        .moments = {stored.array},
        .width = row->width,
        .scales = {stored.scales},
    };
    if (narrows)
        write_range(&shard, narrow_decoded, &transfer, begin, end);
    else
        read_range(&shard, widen_decoded, &transfer, begin, end);
}

// `_Window` in packing.py: the elements from `begin` to `end` of each of some rows.
typedef struct {
    const Table *table;
    float *flat;  // One run of `stride` floats for each stream.
    int64_t stride;
    const int64_t *members, *starts;
    int64_t count, begin, end;
} Window;

typedef struct {
    const Window *window;
    int64_t pieces;  // Of each row.
    const bool *chosen;  // For each stream.
    bool narrows;
} Job;

static void transfer_piece(const void *context, int64_t index) {
    const Job *job = context;
    const Window *w = job->window;
    const int64_t member = index / job->pieces;
    const Row *row = row_of(w->table, w->members[member]);
    const int64_t begin = w->begin + index % job->pieces * PIECE;
    const int64_t end = min(begin + PIECE, min(w->end, row->size));
    for (int stream = 0; begin < end && stream < w->table->streams; stream++) {
        float *floats = w->flat + stream * w->stride + w->starts[member];
        if (job->chosen[stream])
            transfer_range(w->table, row, stream, floats, w->begin, begin, end, job->narrows);
    }
}

// Converts the chosen streams to float32, or back to how they are stored.
EXPORT void transfer_window(int threads, const Window *window, const bool *chosen, bool narrows) {
    Job job = {window, divide_up(window->end - window->begin, PIECE), chosen, narrows};
    threads = window->starts[window->count] < 1 << 14 ? 1 : threads;
    parallel_for(threads, window->count * job.pieces, transfer_piece, &job);
}
