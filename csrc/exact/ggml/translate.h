// From ggml's nodes to our steps.

#ifndef PYKLS_TRANSLATE_H
#define PYKLS_TRANSLATE_H

#include "../step.h"
#include "layouts.h"

// Some nodes need a preparation, which later nodes may share. Each kind has memory of its own.
enum { PYKLS_FOR_MUL_MAT, PYKLS_FOR_ROPE, PYKLS_PREPARATIONS };

typedef struct {
    const char *refusal; // what we lack, or NULL
    bool has_step;
    int preparation_kind; // -1 for none. Its output, without an address yet, is the step's src[1]
    pykls_step preparation, step;
} pykls_translation;

// `name` is the operation's. Tensors need not have their memory yet.
void pykls_translate(const ggml_tensor *node, const char *name, pykls_translation *to);

#endif
