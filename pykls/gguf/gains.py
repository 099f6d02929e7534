"""The two kinds of gain that a table can hold. docs/format.md says what each field means."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from pykls._native import lib
from pykls.gguf.shards import ModelFile

Floats = NDArray[np.float32]

_LARGEST_NUMBER = 1e6


@dataclass(frozen=True, eq=False)
class KalmanGain:
    METHOD: ClassVar = "moments"
    ARRAYS: ClassVar = {"gain": "<f4", "q": "<f4", "r": "<f4", "bands": "<u4"}

    gain: Floats  # these three by band
    q: Floats
    r: Floats
    bands: NDArray[np.uint32]  # by token
    active: int
    warmup: int
    centre: bool

    def check(self, model: ModelFile) -> None:
        _check_length("bands", self.bands, vocabulary_size(model))
        for name in ("q", "r"):
            _check_length(name, getattr(self, name), len(self.gain))
        _require("bands", self.bands.max() < len(self.gain))
        _require("gain", ((self.gain > 0) & (self.gain <= 1)).all())
        _require("active", _is_count(self.active) and self.active > 0)
        _require("warmup", _is_count(self.warmup))
        _require("centre", isinstance(self.centre, bool))


@dataclass(frozen=True, eq=False)
class MatrixGain:
    METHOD: ClassVar = "paired"
    ARRAYS: ClassVar = {
        "anchors": "<i4",
        "anchor_means": "<f4",
        "projection": "<i1",
        "projection_scales": "<f4",
        "expansion": "<i1",
        "expansion_scales": "<f4",
        "bias": "<i2",
    }

    anchors: NDArray[np.int32]
    anchor_means: Floats
    projection: NDArray[np.int8]  # both matrices are flat, a row after a row
    projection_scales: Floats
    expansion: NDArray[np.int8]
    expansion_scales: Floats
    bias: NDArray[np.int16]
    bias_scale: float
    sharpening: float
    tail_offset: float
    limit: float
    active: int

    @property
    def rank(self) -> int:
        return len(self.projection_scales)

    def check(self, model: ModelFile) -> None:
        """C trusts these lengths."""
        n_vocab, width = vocabulary_size(model), output_width(model)
        _require("anchors", 0 < len(self.anchors) <= lib.PYKLS_MAX_ANCHORS)
        _require("anchors", ((self.anchors >= 0) & (self.anchors < n_vocab)).all())
        _require("projection_scales", 0 < self.rank <= lib.PYKLS_MAX_ANCHORS)
        _check_length("anchor_means", self.anchor_means, len(self.anchors))
        _check_length("projection", self.projection, self.rank * len(self.anchors))
        _check_length("expansion", self.expansion, width * self.rank)
        _check_length("expansion_scales", self.expansion_scales, width)
        _check_length("bias", self.bias, n_vocab)
        for name in ("anchor_means", "projection_scales", "expansion_scales"):
            _require(name, (np.abs(getattr(self, name)) <= _LARGEST_NUMBER).all())
        for name in ("bias_scale", "sharpening", "tail_offset", "limit"):
            value = getattr(self, name)
            _require(name, isinstance(value, int | float) and abs(value) <= _LARGEST_NUMBER)
        _require("limit", self.limit >= 1 / _LARGEST_NUMBER)
        _require("active", _is_count(self.active) and self.active > 0)


Gain = KalmanGain | MatrixGain


def vocabulary_size(model: ModelFile) -> int:
    if model.vocabulary is None or not model.vocabulary.length:
        raise ValueError(f"{model.path} has no vocabulary")
    return model.vocabulary.length


def output_width(model: ModelFile) -> int:
    matrix = model.output_matrix
    if matrix is None or matrix.tensor.shape[1:] != (vocabulary_size(model),):
        raise ValueError(f"{model.path} has no output matrix with a row for each token")
    return matrix.tensor.shape[0]


def _is_count(value: object) -> bool:
    return isinstance(value, int) and 0 <= value < 2**31


def _require(name: str, holds: Any) -> None:
    if not holds:
        raise ValueError(f"{name} is out of range")


def _check_length(name: str, values: NDArray[Any], expected: int) -> None:
    if values.shape != (expected,):
        raise ValueError(f"{name} has {values.size:,} values, not {expected:,}")
