"""Rounds rows a group of columns at a time, so that each makes up for the errors before it.

This is GPTQ (Frantar et al.) in the form that needs one Cholesky factor, LDLQ (Chee et al.).
"""

from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from pykls._native import ffi, lib
from pykls.backend.arrays import Floats
from pykls.gguf.header import data_bytes
from pykls.quantize.gptq.fit import Fit

COMPENSATED_TYPES = (
    *(Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.IQ4_NL, Type.IQ4_XS),
    *(Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K),
)

_PANEL = 256  # columns that take the errors of all earlier ones in one product
_K_BLOCK = 256


def group_length(ggml_type: int) -> int:
    return int(lib.pykls_group_length(ggml_type))


def _floats(array: Floats) -> Any:
    return ffi.from_buffer("float[]", array)


class Rounder:
    """For one type and one fit. Any number of threads may round rows at once."""

    def __init__(self, fit: Fit, ggml_type: int, pow2: bool) -> None:
        self._fit, self._type, self._pow2 = fit, ggml_type, pow2
        self._length = length = group_length(ggml_type)
        starts = range(0, len(fit.order), length)
        self._factors = np.array([fit.factor[at : at + length, at : at + length] for at in starts])
        self._inverses = np.linalg.inv(self._factors.transpose(0, 2, 1))

    def __call__(self, rows: range, weights: Floats) -> bytes:
        order, factor, length = self._fit.order, self._fit.factor, self._length
        d, dmin = self._block_scales(weights)
        d_by_block, dmin_by_block = np.ascontiguousarray(d.T), np.ascontiguousarray(dmin.T)
        errors = self._fit.wanted(rows, weights)  # the rounded weights are taken off as we go
        levels = np.empty(errors.shape, np.int8)
        steps, offsets = np.empty((2, len(order) // length, len(rows)), np.float32)
        group = ffi.new("pykls_group *", {"type": self._type, "pow2": self._pow2})
        group.rows = len(rows)
        for start in reversed(range(0, len(order), _PANEL)):
            end = min(start + _PANEL, len(order))
            carried = factor[end:, start:end].T @ errors[end:]
            for at in reversed(range(start, end, length)):
                after, column = at + length, order[at]
                pull = factor[after:end, at:after].T @ errors[after:end]
                pull += carried[at - start : after - start]
                wanted = errors[at:after] + self._inverses[at // length] @ pull
                group.factor, group.weights = _floats(self._factors[at // length]), _floats(wanted)
                group.d = _floats(d_by_block[column // _K_BLOCK])
                group.dmin = _floats(dmin_by_block[column // _K_BLOCK])
                group.steps = _floats(steps[column // length])
                group.offsets = _floats(offsets[column // length])
                group.levels = ffi.from_buffer("int8_t[]", levels[at:after])
                lib.pykls_round_group(group)
                errors[at:after] -= wanted

        output = bytearray(data_bytes(self._type, weights.size))
        lib.pykls_pack_levels(
            self._type,
            weights.size,
            ffi.from_buffer("int8_t[]", np.ascontiguousarray(levels[np.argsort(order)].T)),
            *(_floats(np.ascontiguousarray(each)) for each in (steps.T, offsets.T, d, dmin)),
            ffi.from_buffer(output),
        )
        return bytes(output)

    def _block_scales(self, weights: Floats) -> tuple[Floats, Floats]:
        rows, columns = weights.shape
        d, dmin = np.zeros((2, rows, -(-columns // _K_BLOCK)), np.float32)
        if GGML_QUANT_SIZES[Type(self._type)][0] == _K_BLOCK:
            lib.pykls_choose_block_scales(
                self._type, self._pow2, _floats(weights), d.size, _floats(d), _floats(dmin)
            )
        return d, dmin
