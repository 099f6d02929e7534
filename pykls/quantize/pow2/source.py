"""Checks that a file holds the weights from which a model was quantized."""

from pathlib import Path

import numpy as np

from pykls.gguf.shards import ModelFile, TensorRef
from pykls.quantize.pow2.encoder import (
    ENCODED_TYPES,
    FLOAT_TYPES,
    ErrorSums,
    float_weights,
    unusable_weights,
)

_COMPARED_WEIGHTS = 2**16
# Less than one step of BF16, and more than any rounding to it or to F16.
_ROUNDING_SHARE = 0.999 * 2**-8
_SMALLEST_HALF = 2**-24
# Q2_K's squared error is about a tenth of the weights' squares. Unrelated weights give twice them.
_MOST_ERROR_SHARE = 0.6
# Weights as small as this may have been rounded to zero.
_NEGLIGIBLE_WEIGHT = 2e-4


def check_source(model: ModelFile, source: ModelFile) -> None:
    """Norms and biases are not quantized, so they tell even a fine-tune from its base."""
    for name, ref in model.tensors.items():
        original = source.tensors.get(name)
        if original is None:
            raise _other_model(ref, source.path, f"it has no tensor {name}")
        if original.tensor.shape4 != ref.tensor.shape4:
            raise _other_model(ref, source.path, f"its {name} has another shape")
        if {ref.tensor.ggml_type, original.tensor.ggml_type} <= set(FLOAT_TYPES):
            _check_floats_agree(ref, original)


def check_precision(ref: TensorRef, original: TensorRef) -> None:
    kinds = f"{ref.name} is {original.tensor.type_name} in the source {original.path}"
    if original.tensor.ggml_type not in (*FLOAT_TYPES, *ENCODED_TYPES):
        raise ValueError(f"{kinds}, which cannot be read; use an F16, BF16 or Q8_0 file")
    if original.tensor.known_bytes < ref.tensor.known_bytes:
        raise ValueError(
            f"{kinds}, which is less precise than the model's {ref.tensor.type_name}; "
            "swap the files, or use an F16 source"
        )


def check_resemblance(ref: TensorRef, original: TensorRef, squares: ErrorSums) -> None:
    if squares.before > _MOST_ERROR_SHARE * squares.weights + squares.count * _NEGLIGIBLE_WEIGHT**2:
        raise _other_model(ref, original.path, f"its {ref.name} holds other weights")


def _check_floats_agree(ref: TensorRef, original: TensorRef) -> None:
    span = range(min(ref.tensor.elements, _COMPARED_WEIGHTS))
    ours, theirs = (float_weights(each, span).astype(np.float64) for each in (ref, original))
    for each, weights in ((ref, ours), (original, theirs)):
        if not np.isfinite(weights).all():
            raise unusable_weights(each)
    larger = np.maximum(np.abs(ours), np.abs(theirs))
    if (np.abs(ours - theirs) > _ROUNDING_SHARE * larger + _SMALLEST_HALF).any():
        raise _other_model(ref, original.path, f"its {ref.name} holds other weights")


def _other_model(ref: TensorRef, source: Path, detail: str) -> ValueError:
    return ValueError(
        f"the source {source} is another model than {ref.path}: {detail}; "
        "give the file that it was quantized from"
    )
