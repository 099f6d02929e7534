"""Rounds rows a group of columns at a time, so that each makes up for the errors before it.

This is GPTQ (Frantar et al.) in the form that needs one Cholesky factor, LDLQ (Chee et al.).
"""

from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, QK_K
from gguf import GGMLQuantizationType as Type

from pykls._native import ffi, lib
from pykls.backend.arrays import Floats
from pykls.backend.rounding import dequantize_rows, quantize_rows
from pykls.gguf.header import data_bytes
from pykls.quantize.gptq.fit import Fit, Order

_SEARCHED_TYPES = (
    *(Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.IQ4_NL, Type.IQ4_XS),
    *(Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K),
)
CODEBOOK_TYPES = (
    *(Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S),
    *(Type.IQ3_XXS, Type.IQ3_S),
)
COMPENSATED_TYPES = (*_SEARCHED_TYPES, *CODEBOOK_TYPES)

_PANEL = 256  # columns that take the errors of all earlier ones in one product


def group_length(ggml_type: int) -> int:
    return QK_K if ggml_type in CODEBOOK_TYPES else int(lib.pykls_group_length(ggml_type))


def _floats(array: Floats) -> Any:
    return ffi.from_buffer("float[]", array)


class Rounder:
    """For one type and one fit. Any number of threads may round rows at once."""

    def __init__(self, fit: Fit, ggml_type: int, pow2: bool) -> None:
        self._fit, self._type, self._pow2 = fit, ggml_type, pow2
        self._length = length = group_length(ggml_type)
        starts = range(0, len(fit.order), length)
        self._factors = np.tril([fit.factor[at : at + length, at : at + length] for at in starts])
        self._inverses = np.linalg.inv(self._factors.transpose(0, 2, 1))

    def __call__(self, rows: range, weights: Floats) -> bytes:
        order, factor, length = self._fit.order, self._fit.factor, self._length
        encoder: _Codebook | _Search
        if self._type in CODEBOOK_TYPES:
            encoder = _Codebook(self._type, weights)
        else:
            encoder = _Search(self._type, weights, self._pow2)
        errors = self._fit.wanted(rows, weights)  # the rounded weights are taken off as we go
        for start in reversed(range(0, len(order), _PANEL)):
            end = min(start + _PANEL, len(order))
            carried = factor[end:, start:end].T @ errors[end:]
            for at in reversed(range(start, end, length)):
                after = at + length
                pull = factor[after:end, at:after].T @ errors[after:end]
                pull += carried[at - start : after - start]
                wanted = errors[at:after] + self._inverses[at // length] @ pull
                errors[at:after] -= encoder.round(
                    order[at:after], self._factors[at // length], wanted
                )
        return encoder.packed()


class _Codebook:
    """ggml's rounding of a whole block, weighted by what the feedback leaves of each column."""

    def __init__(self, ggml_type: int, weights: Floats) -> None:
        shape = len(weights), weights.shape[1] // QK_K, data_bytes(ggml_type, QK_K)
        self._type, self._blocks = ggml_type, np.empty(shape, np.uint8)

    def round(self, columns: Order, factor: Floats, wanted: Floats) -> Floats:
        places = np.argsort(columns)
        data = quantize_rows(wanted[places].T, self._type, np.square(factor).sum(axis=1)[places])
        self._blocks[:, columns[0] // QK_K] = np.frombuffer(data, np.uint8).reshape(
            wanted.shape[1], -1
        )
        return dequantize_rows(data, self._type, QK_K).T[columns % QK_K]

    def packed(self) -> bytes:
        return self._blocks.tobytes()


class _Search:
    """Our own, which feeds errors back within a group too."""

    def __init__(self, ggml_type: int, weights: Floats, pow2: bool) -> None:
        rows, columns = weights.shape
        self._group = ffi.new("pykls_group *", {"type": ggml_type, "pow2": pow2, "rows": rows})
        d, dmin = scales = np.zeros((2, rows, -(-columns // QK_K)), np.float32)
        if GGML_QUANT_SIZES[Type(ggml_type)][0] == QK_K:
            lib.pykls_choose_block_scales(
                ggml_type, pow2, _floats(weights), d.size, _floats(d), _floats(dmin)
            )
        # Each of these has a value for every row along its last axis.
        self._scales = np.ascontiguousarray(scales.transpose(0, 2, 1))
        self._grids = np.empty((2, columns // group_length(ggml_type), rows), np.float32)
        self._levels = np.empty((columns, rows), np.int8)

    def round(self, columns: Order, factor: Floats, wanted: Floats) -> Floats:
        group, levels = self._group, np.empty(wanted.shape, np.int8)
        group.factor, group.weights = _floats(factor), _floats(wanted)
        group.d, group.dmin = map(_floats, self._scales[:, columns[0] // QK_K])
        group.steps, group.offsets = map(_floats, self._grids[:, columns[0] // len(columns)])
        group.levels = ffi.from_buffer("int8_t[]", levels)
        lib.pykls_round_group(group)
        self._levels[columns] = levels
        return wanted

    def packed(self) -> bytes:
        output = bytearray(data_bytes(self._group.type, self._levels.size))
        lib.pykls_pack_levels(
            self._group.type,
            self._levels.size,
            ffi.from_buffer("int8_t[]", np.ascontiguousarray(self._levels.T)),
            *(_floats(np.ascontiguousarray(each.T)) for each in (*self._grids, *self._scales)),
            ffi.from_buffer(output),
        )
        return bytes(output)
