"""Tells from the tensors themselves whether their scales are powers of two."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from pykls._native import ffi, lib
from pykls.gguf.shards import ModelFile, TensorRef
from pykls.quantize.pow2.encoder import ENCODED_TYPES
from pykls.quantize.pow2.pieces import pieces, sample

_SURVEYED_WEIGHTS = 2**28
_SURVEYED_PLACES = 4
_GLANCE_WEIGHTS = 4096


@dataclass(frozen=True)
class Survey:
    """Counts of the quantized tensors."""

    powers_of_two: int
    ordinary: int
    unread: int  # of types that have no encoder
    sampled: bool


def has_power_of_two_scales(ref: TensorRef, spans: Iterable[range] | None = None) -> bool:
    """Reads `spans`, or else all of the tensor, up to the first piece with another scale."""
    whole = range(ref.tensor.elements)
    for span in itertools.chain([whole[:_GLANCE_WEIGHTS]], spans or pieces(whole)):
        data = ffi.from_buffer(ref.read(span))
        if not lib.pykls_scales_are_powers_of_two((ref.tensor.ggml_type, data), len(data)):
            return False
    return True


def survey(model: ModelFile) -> Survey:
    """Reads every scale of a small model, and a bounded sample of each tensor of a large one."""
    quantized = model.quantized_tensors
    known = [ref for ref in quantized if ref.tensor.ggml_type in ENCODED_TYPES]
    sampled = sum(ref.tensor.elements for ref in known) > _SURVEYED_WEIGHTS
    powers = 0
    for ref in known:
        whole = range(ref.tensor.elements)
        spans = sample(whole, _SURVEYED_WEIGHTS // len(known), _SURVEYED_PLACES)
        powers += has_power_of_two_scales(ref, spans if sampled else None)
    return Survey(powers, len(known) - powers, len(quantized) - len(known), sampled and powers > 0)
