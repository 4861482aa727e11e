// Reads tensors' metadata through torch's C shim, twenty times faster than Python can.
// It is handed the functions that it calls, so it links to neither torch nor Python. Where a tensor
// lies in its Python object is no stable interface, so the answers are checked when it loads.
#include "formats.h"

typedef const void *Handle;  // `AtenTensorHandle`: the address of an `at::Tensor`.
typedef int32_t GetSmall(Handle, int32_t *);
typedef int32_t GetNumber(Handle, int64_t *);
typedef int32_t GetArray(Handle, const int64_t **);

// `_interface` in backends/metadata.py fills it. The getters return 0 on success.
typedef struct {
    GetSmall *dtype, *device_type, *device_index;
    GetNumber *dim, *storage_offset, *storage_size, *data_ptr;
    GetArray *sizes, *strides;
    GetSmall *layout;  // NULL in older releases.
    bool (*is_neg)(Handle);
    const char *(*list_item)(void *list, intptr_t index);
    const void *none, *plain_types[2];
    int64_t type_offset, tensor_offset;  // Within a Python object.
    int64_t strided, dtypes[FORMATS];
} Interface;

typedef struct {
    int64_t address, size, format, shape;
} Facts;

enum { LEAD = 4 };

static const int64_t item_bytes[FORMATS] = {4, 2, 2, 2, 8, 1};

static bool has_plain_type(const Interface *torch, const char *object) {
    const void *type = *(const void **)(object + torch->type_offset);
    return type == torch->plain_types[0] || type == torch->plain_types[1];
}

static bool is_plain(const Interface *torch, const char *object) {
    if (!has_plain_type(torch, object)) return false;
    int32_t layout = torch->strided;
    if (torch->layout && torch->layout(object + torch->tensor_offset, &layout)) return false;
    return layout == torch->strided;
}

static int64_t device_of(const Interface *torch, Handle tensor) {
    int32_t type, index;
    if (torch->device_type(tensor, &type) || torch->device_index(tensor, &index)) return -1;
    return (int64_t)type << 32 | (uint32_t)index;
}

static Facts facts_of(const Interface *torch, const char *object, int64_t device) {
    const Facts unusable = {.format = UNUSABLE};
    if (object == torch->none) return (Facts){.format = ABSENT};
    Handle tensor = object + torch->tensor_offset;
    if (!is_plain(torch, object) || device_of(torch, tensor) != device) return unusable;

    int32_t dtype;
    int64_t dim, offset, held;
    const int64_t *sizes, *strides;
    if (torch->dtype(tensor, &dtype) || torch->storage_size(tensor, &held) ||
        torch->storage_offset(tensor, &offset) || torch->dim(tensor, &dim) ||
        torch->sizes(tensor, &sizes) || torch->strides(tensor, &strides) || torch->is_neg(tensor))
        return unusable;

    Facts facts = {.size = 1};
    while (torch->dtypes[facts.format] != dtype)
        if (++facts.format == FORMATS) return unusable;
    for (int64_t i = dim - 1; i >= 0; facts.size *= sizes[i--]) {
        if (sizes[i] != 1 && strides[i] != facts.size) return unusable;
        uint64_t mixed = ((uint64_t)facts.shape + sizes[i] + 1) * 0x9E3779B97F4A7C15;
        facts.shape = mixed ^ mixed >> 32;
    }
    if (!facts.size || held < (offset + facts.size) * item_bytes[facts.format]) return unusable;
    return torch->data_ptr(tensor, &facts.address) || !facts.address ? unusable : facts;
}

// Waiting for memory would take most of the time: an object leads to a `TensorImpl`, and that to its
// storage. So each is asked for some items early. These are hints, and a wrong guess only costs time.
INLINE void look_ahead(const Interface *torch, const int64_t *objects) {
    enum { IMPL_BYTES = 192, STORAGE_WORD = 2 };
    const char *near = (void *)objects[LEAD], *next = (void *)objects[2 * LEAD];
    prefetch((void *)objects[3 * LEAD], 0), prefetch((void *)objects[3 * LEAD], torch->tensor_offset);
    if (has_plain_type(torch, next)) {
        const void *impl = *(const void **)(next + torch->tensor_offset);
        for (int at = 0; at <= IMPL_BYTES; at += 64) prefetch(impl, at);
    }
    if (has_plain_type(torch, near)) {
        const void **impl = *(const void ***)(near + torch->tensor_offset);
        prefetch(impl[STORAGE_WORD], 0), prefetch(impl[STORAGE_WORD], 64);
    }
}

// Fills a `Column` of ops/columns.py, for the device of the tensor `like`. Returns a bit for each
// format that it found. Needs the GIL.
EXPORT int64_t describe(const Interface *torch, void *list, int64_t count, const char *like,
                        int64_t *addresses, int64_t *sizes, int64_t *formats, int64_t *shapes) {
    int64_t device = device_of(torch, like + torch->tensor_offset), found = 0;
    // Until it is read, each object stands in the place of its address.
    for (int64_t i = 0; i < count; i++) addresses[i] = (intptr_t)torch->list_item(list, i);
    for (int64_t i = 0; i < count; i++) {
        if (i + 3 * LEAD < count) look_ahead(torch, addresses + i);
        Facts facts = facts_of(torch, (const char *)addresses[i], device);
        addresses[i] = facts.address, sizes[i] = facts.size;
        formats[i] = facts.format, shapes[i] = facts.shape;
        found |= 1 << (facts.format - ABSENT);
    }
    return found;
}
