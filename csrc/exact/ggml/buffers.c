// ggml's buffers, in an engine's memory. They do not call themselves host memory, so no other
// backend offers to compute in them.

#include "device.h"

enum { ALIGNMENT = 32 }; // that of tensors in a mapped file

static const pykls_device *owner_of(const ggml_buffer *buffer) {
    return buffer->type->context;
}

// ggml gives these hooks no way to fail.
static void check(const ggml_buffer *buffer, bool succeeded) {
    if (!succeeded) {
        pykls_refuse(owner_of(buffer), NULL, "the device failed to copy memory");
    }
}

static void *mapped_base(ggml_buffer *buffer) {
    return buffer->context;
}

// malloc aligns less.
static void *aligned_base(ggml_buffer *buffer) {
    return (uint8_t *)buffer->context +
           (2 * ALIGNMENT - (uintptr_t)buffer->context % (2 * ALIGNMENT));
}

static void release(ggml_buffer *buffer) {
    owner_of(buffer)->engine.release(buffer->context);
}

static void fill_tensor(ggml_buffer *buffer, ggml_tensor *tensor, uint8_t value, size_t offset,
                        size_t bytes) {
    check(buffer, owner_of(buffer)->engine.fill(tensor->data + offset, value, bytes));
}

static void write_tensor(ggml_buffer *buffer, ggml_tensor *tensor, const void *from, size_t offset,
                         size_t bytes) {
    check(buffer, owner_of(buffer)->engine.write(tensor->data + offset, from, bytes));
}

static void read_tensor(ggml_buffer *buffer, const ggml_tensor *tensor, void *to, size_t offset,
                        size_t bytes) {
    check(buffer, owner_of(buffer)->engine.read(to, tensor->data + offset, bytes));
}

static void clear(ggml_buffer *buffer, uint8_t value) {
    check(buffer, owner_of(buffer)->engine.fill(buffer->hooks.base(buffer), value, buffer->size));
}

static ggml_buffer *wrap(pykls_device *owner, void *memory, size_t bytes, bool is_ours) {
    const ggml_buffer_hooks hooks = {.free = is_ours ? release : NULL,
                                     .base = is_ours ? aligned_base : mapped_base,
                                     .fill_tensor = fill_tensor,
                                     .write = write_tensor,
                                     .read = read_tensor,
                                     .clear = clear};
    return owner->ggml.backend_buffer_init(&owner->buffer_type, hooks, memory, bytes);
}

ggml_buffer *pykls_buffer_new(ggml_buffer_type *type, size_t bytes) {
    pykls_device *owner = type->context;
    void *memory = owner->engine.allocate(bytes + 2 * ALIGNMENT);
    return memory ? wrap(owner, memory, bytes, true) : NULL;
}

ggml_buffer *pykls_buffer_around(ggml_device *device, void *memory, size_t bytes, size_t unused) {
    (void)unused;
    return wrap(device->context, memory, bytes, false);
}

size_t pykls_buffer_alignment(ggml_buffer_type *type) {
    (void)type;
    return ALIGNMENT;
}
