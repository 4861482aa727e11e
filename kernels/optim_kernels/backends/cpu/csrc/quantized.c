#include "quantized.h"

// What a visit does to each run.
typedef struct {
    bool decodes, encodes;
    Interleaved *interleaved;
    Range *range;
    const void *context;
} Visit;

INLINE int64_t block_of(int64_t element, int64_t width) {
    return element / width * divide_up(width, BLOCK) + element % width / BLOCK;
}

INLINE void visit_run(const ParamShard *shard, Run *run, const Visit *v) {
    const int64_t at = run->begin, size = run->end - at, count = divide_up(size, BLOCK);
    const int64_t first = block_of(at, shard->width), moments = shard->scales[1] ? 2 : 1;
    int8_t padded[2][RUN];  // Stands for the quantized values where the last block is short.
    for (int i = 0; i < moments; i++) {
        Blocks *blocks = run->moments + i;
        int8_t *codes = (int8_t *)shard->moments[i].data + at;
        blocks->codes = size % BLOCK ? memcpy(memset(padded[i], 0, count * BLOCK), codes, size) : codes;
        blocks->scales = shard->scales[i] + first, blocks->count = count;
        if (v->decodes) read_scales(blocks);
        // The formulas count from the start of the shard.
        run->decoded.moments[i] = (Array){(void *)((uintptr_t)blocks->floats - 4 * at), FLOAT32};
    }
    const int64_t done = v->interleaved && moments == 2 ? v->interleaved(run, v->context) : 0;
    for (int i = 0; v->decodes && i < moments; i++)
        for (int64_t b = done; b < count; b++) decode_block(run->moments + i, b);
    if (done < count) v->range(&run->decoded, v->context, at + done * BLOCK, run->end);
    for (int i = 0; v->encodes && i < moments; i++) {
        Array next = skip(i ? shard->weight : shard->grad, run->end);
        encode_blocks(run->moments + i, size, *shard->step, next);
        if (size % BLOCK) memcpy((int8_t *)shard->moments[i].data + at, padded[i], size);
    }
}

static void visit(const ParamShard *shard, int64_t begin, int64_t end, const Visit *v) {
    const int64_t width = shard->width;
    if (!width) return v->range(shard, v->context, begin, end);
    Run run;
    run.decoded = *shard;
    end -= end % width % BLOCK;
    for (int64_t at = begin - begin % width % BLOCK; at < end; at = run.end) {
        // Only a run's last block may be short, so rows that end in one go one at a time.
        int64_t size = min(min(RUN, end - at), width % BLOCK ? width - at % width : RUN);
        run.begin = at, run.end = at + size;
        visit_run(shard, &run, v);
    }
}

void step_interleaved(const ParamShard *shard, Interleaved *interleaved, Range *range,
                      const void *context, int64_t begin, int64_t end) {
    visit(shard, begin, end, &(Visit){.decodes = true, .encodes = true, interleaved, range, context});
}

void step_range(const ParamShard *shard, Range *range, const void *context, int64_t begin,
                int64_t end) {
    step_interleaved(shard, NULL, range, context, begin, end);
}

void read_range(const ParamShard *shard, Range *range, const void *context, int64_t begin,
                int64_t end) {
    visit(shard, begin, end, &(Visit){.decodes = true, .range = range, context});
}

void write_range(const ParamShard *shard, Range *range, const void *context, int64_t begin,
                 int64_t end) {
    visit(shard, begin, end, &(Visit){.encodes = true, .range = range, context});
}
