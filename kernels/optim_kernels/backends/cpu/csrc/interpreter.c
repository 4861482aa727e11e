// Runs a user's formula from a list of instructions. See packing.py.
//
// An instruction covers a tile of elements. That repays its dispatch, and yet all tiles stay in the
// level-1 cache, so that a formula of any length makes one pass over memory.
#include "chunks.h"
#include "packing.h"
#include "quantized.h"

enum { TILE = 1024, LINE_BYTES = 4 * LINE_FLOATS };

// `Opcode` in packing.py. A condition is 0 or 1.
enum {
    READ, BORROW, WRITE, CONSTANT, READ_SUM, ADD_UP,
    ADD, MULTIPLY, DIVIDE, MULTIPLY_ADD, LERP, SQRT, ABS, SIGN, MINIMUM, MAXIMUM,
    LESS, LESS_EQUAL, EQUAL, WHERE, SECOND,
};

// `out` is a register, and so are the operands of arithmetic. Otherwise `a` names a stream or a sum.
typedef struct {
    int32_t opcode, out, a, b, c;
    double constant;
} Instruction;

typedef struct {
    int64_t size, row;
} Member;

typedef struct {
    const Table *table;
    const Member *members;
    int64_t count;
    const Instruction *instructions;
    int64_t length;
    const Sums *sums;  // `count` of them from each pass.
    int64_t registers;
    uint64_t reads;  // A bit for each stream.
} Job;

typedef Floats Vector __attribute__((aligned(4), may_alias));

typedef struct {
    Floats tile[TILE / LANES];
    Vector *vectors;  // Its tile, or the borrowed elements of a float32 tensor.
    int64_t stride;  // 0 where all elements are equal, and only the first vector is set.
} Register;

INLINE Floats where(Ints mask, Floats yes, Floats no) { return (Floats)choose(mask, (Words)yes, (Words)no); }
INLINE Floats truth(Ints mask) { return (Floats)(mask & (Ints)splat(1)); }
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }

// As torch's, it starts from the nearer end.
INLINE Floats lerp(Floats start, Floats end, Floats weight) {
    Ints is_small = magnitude(weight) < 0.5f;
    return fmadd(where(is_small, weight, weight - 1), end - start, where(is_small, start, end));
}

INLINE void calculate(const Instruction *in, Register *registers, int64_t vectors) {
    const Register *x = registers + in->a, *y = registers + in->b, *z = registers + in->c;
    const Vector *a = x->vectors, *b = y->vectors, *c = z->vectors;
    const int64_t next_a = x->stride, next_b = y->stride, next_c = z->stride;
    Vector *out = registers[in->out].vectors;
    const int64_t count = (registers[in->out].stride = next_a | next_b | next_c) ? vectors : 1;
#define EACH(opcode, formula)                                                                \
    case opcode:                                                                             \
        FOURFOLD for (int64_t i = 0; i < count; i++, a += next_a, b += next_b, c += next_c) \
            out[i] = (formula);                                                              \
        return
    switch (in->opcode) {
        EACH(ADD, *a + *b);
        EACH(MULTIPLY, *a * *b);
        EACH(DIVIDE, *a / *b);
        EACH(MULTIPLY_ADD, fmadd(*a, *b, *c));
        EACH(LERP, lerp(*a, *b, *c));
        EACH(SQRT, root(*a));
        EACH(ABS, magnitude(*a));
        EACH(SIGN, truth(*a > 0) - truth(*a < 0));
        EACH(MINIMUM, where((*a < *b) | (*a != *a), *a, *b));
        EACH(MAXIMUM, where((*a > *b) | (*a != *a), *a, *b));
        EACH(LESS, truth(*a < *b));
        EACH(LESS_EQUAL, truth(*a <= *b));
        EACH(EQUAL, truth(*a == *b));
        EACH(WHERE, where(*a != 0, *b, *c));
        EACH(SECOND, *b);
    }
}

INLINE double total(const Register *terms, int64_t count) {
    if (!terms->stride) return (double)terms->vectors[0][0] * count;
    Floats lanes = load((const float *)(terms->vectors + count / LANES), count % LANES);
    for (int64_t i = 0; i < count / LANES; i++) lanes += terms->vectors[i];
    double sum = 0;
    for (int i = 0; i < LANES; i++) sum += lanes[i];
    return sum;
}

INLINE void read_tile(const Job *job, const Row *row, const Instruction *in, Register *out, int64_t at,
                      int64_t end) {
    const Array array = row->streams[in->a].array;
    out->stride = 1, out->vectors = out->tile;
    if (in->opcode == BORROW && array.format == FLOAT32 && (end - at) % LANES == 0) {
        out->vectors = skip(array, at).data;
        return;
    }
    out->tile[(end - at - 1) / LANES] = splat(1);  // Stale values in the spare lanes could be slow.
    transfer_range(job->table, row, in->a, (float *)out->tile, at, at, end, false);
}

INLINE void fetch(const Job *job, const Row *row, int64_t begin, int64_t end) {
    for (uint64_t left = job->reads; left; left &= left - 1) {
        const Array array = row->streams[__builtin_ctzll(left)].array;
        const int bytes = array.format == FLOAT32 ? 4 : array.format == INT8 ? 1 : 2;
        for (int64_t at = begin * bytes; at < end * bytes; at += LINE_BYTES) prefetch(array.data, at);
    }
}

static Sums run_tile(const Job *job, int64_t member, Register *registers, int64_t at, int64_t end) {
    const Row *row = row_of(job->table, job->members[member].row), *next_row = row;
    // Memory would be idle during the arithmetic, so each loop fetches a share of the next tile.
    int64_t next = end, share = round_up(divide_up(3 * TILE, job->length), BLOCK);
    if (end == row->size && member + 1 < job->count)
        next = 0, next_row = row_of(job->table, job->members[member + 1].row);
    const int64_t next_end = min(next + TILE, next_row->size);
    Sums sums = {0};
    for (const Instruction *in = job->instructions; in < job->instructions + job->length; in++) {
        Register *out = registers + in->out;
        switch (in->opcode) {
            case READ:
            case BORROW:
                read_tile(job, row, in, out, at, end);
                break;
            case WRITE:
                if (out->vectors == out->tile)
                    transfer_range(job->table, row, in->a, (float *)out->tile, at, at, end, true);
                break;
            case CONSTANT:
                out->stride = 0, out->tile[0] = splat(in->constant);
                break;
            case READ_SUM:
                out->stride = 0, out->tile[0] = splat(job->sums[in->a / 2 * job->count + member][in->a % 2]);
                break;
            case ADD_UP:
                sums[in->a % 2] += total(out, end - at);
                break;
            default:
                calculate(in, registers, divide_up(end - at, LANES));
                if (out->stride && next < next_end) fetch(job, next_row, next, next + share), next += share;
        }
    }
    return sums;
}

// A quantized block must be read and written whole.
INLINE int64_t block_start(const Row *row, int64_t at) {
    return row->width ? at - at % row->width % BLOCK : at;
}

static Sums run_chunk(const void *context, Chunk chunk) {
    const Job *job = context;
    const Row *row = row_of(job->table, job->members[chunk.row].row);
    Register registers[job->registers];
    for (int64_t i = 0; i < job->registers; i++) registers[i].vectors = registers[i].tile;
    Sums sums = {0};
    const int64_t last = block_start(row, chunk.end);
    for (int64_t at = block_start(row, chunk.begin), end; at < last; at = end) {
        end = block_start(row, min(at + TILE, last));
        sums += run_tile(job, chunk.row, registers, at, end);
    }
    return sums;
}

// One pass: runs the instructions on every element of the members, and adds up two sums for each.
EXPORT void interpret(int threads, const Table *table, const Member *members, int64_t count,
                      const Instruction *instructions, int64_t length, Sums *sums, int64_t pass) {
    Job job = {table, members, count, instructions, length, sums};
    for (const Instruction *in = instructions; in < instructions + length; in++) {
        job.registers = max(job.registers, in->out + 1);
        if (in->opcode <= BORROW && in->a < 64) job.reads |= 1ull << in->a;
    }
    if (length) sum_over_chunks(threads, count, members, sizeof(Member), run_chunk, &job, sums + pass * count);
}
