// Reads tensors' metadata through DLPack's C exchange table, several times faster than Python can.
// The table is a published C interface, so this links to neither torch nor Python.
#include "formats.h"

// DLPack 1.x: `DLTensor`, and `DLPackExchangeAPI` as far as the one function that is called.
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} View;

typedef struct {
    uint32_t major, minor;
    void *others[4];
    int (*view)(void *object, View *out);
} Exchange;

enum { DEVICE_CPU = 1 };
enum { CODE_INT = 0, CODE_FLOAT = 2, CODE_BFLOAT = 4 };

static int64_t format_of(const View *v) {
    if (v->code == CODE_FLOAT) return v->bits == 32 ? FLOAT32 : v->bits == 16 ? FLOAT16 : UNUSABLE;
    if (v->code == CODE_INT && v->bits == 8) return INT8;
    if (v->code == CODE_INT) return v->bits == 64 ? INT64 : v->bits == 16 ? INT16 : UNUSABLE;
    return v->code == CODE_BFLOAT && v->bits == 16 ? BFLOAT16 : UNUSABLE;
}

EXPORT bool knows_exchange(const Exchange *exchange) {
    return exchange->major == 1 && exchange->minor >= 2 && exchange->view;
}

typedef void *GetItem(void *tuple, intptr_t index);  // PyTuple_GetItem.

// Fills a `Column` of columns.py. Needs the GIL, and stops where torch raises an exception.
EXPORT void describe(const Exchange *exchange, GetItem *item, void *tuple, int64_t count,
                     int64_t *addresses, int64_t *sizes, int64_t *formats) {
    View v;
    for (int64_t i = 0; i < count && exchange->view(item(tuple, i), &v) == 0; i++) {
        bool usable = v.data && v.device_type == DEVICE_CPU && v.lanes == 1;
        int64_t size = 1;
        for (int dim = v.ndim - 1; dim >= 0; size *= v.shape[dim--])
            usable &= !v.strides || v.shape[dim] == 1 || v.strides[dim] == size;
        addresses[i] = (uintptr_t)v.data + v.byte_offset;
        sizes[i] = size;
        formats[i] = usable && size ? format_of(&v) : UNUSABLE;
    }
}
