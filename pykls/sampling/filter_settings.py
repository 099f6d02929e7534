"""What a C filter is built from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykls._checks import check_integer
from pykls._native import Handle, ffi, lib, owned
from pykls.gguf.gains import Gain, KalmanGain, MatrixGain
from pykls.gguf.shards import ModelFile
from pykls.sampling.output_rows import OutputRows

_C_TYPES = {"<i1": "int8_t", "<i2": "int16_t", "<i4": "int32_t", "<f4": "float"}
_NUMBERS = ("rank", "bias_scale", "sharpening", "tail_offset", "limit")


def _new_filter(fields: dict[str, Any], borrowed: object = None) -> Handle:
    def free(state: Handle, _kept_alive: object = borrowed) -> None:
        lib.pykls_filter_free(state)

    return owned(lib.pykls_filter_new(ffi.new("pykls_filter_settings *", fields)), free)


def _check_size(own: int, given: int) -> None:
    if own != given:
        raise ValueError(
            f"the filter has gains for {own:,} tokens, but the vocabulary has {given:,}"
        )


@dataclass(frozen=True, eq=False)
class Smoothing:
    gains: NDArray[np.float32]  # one for all tokens (no dimensions), or one a token
    active: int  # 0 for the whole vocabulary
    warmup: int
    centre: bool

    def build(self, n_vocab: int) -> Handle:
        check_integer("the number of logits", n_vocab, 1, lib.PYKLS_MAX_VOCABULARY)
        if self.gains.ndim:
            _check_size(len(self.gains), n_vocab)
        gains = ffi.from_buffer("float[]", np.full(n_vocab, self.gains, dtype=np.float32))
        return _new_filter(vars(self) | {"n_vocab": n_vocab, "gains": gains})


class Correction:
    """A matrix gain, with the model's output matrix mapped from its file."""

    def __init__(self, gain: MatrixGain, model: ModelFile) -> None:
        self.path = model.path.absolute()
        self._gain = gain
        self._rows = OutputRows(model)
        self._arrays = {
            name: ffi.from_buffer(
                f"{_C_TYPES[dtype]}[]", np.ascontiguousarray(getattr(gain, name), dtype)
            )
            for name, dtype in gain.ARRAYS.items()
        }
        numbers = {name: getattr(gain, name) for name in _NUMBERS}
        sizes = {"anchor_count": len(gain.anchors), "width": self._rows.width}
        self._struct = ffi.new("pykls_matrix_gain *", self._arrays | numbers | sizes)
        self._struct.output_rows = self._rows.start
        self._struct.row_bytes = self._rows.row_bytes
        self._struct.row_to_float = self._rows.to_float

    def build(self, n_vocab: int) -> Handle:
        """Copies of the result may live only as long as it or this object does."""
        _check_size(len(self._gain.bias), n_vocab)
        fields = {"n_vocab": n_vocab, "active": self._gain.active, "matrix": self._struct}
        return _new_filter(fields, borrowed=self)


FilterSettings = Smoothing | Correction


def settings_for(gain: Gain, model: ModelFile) -> FilterSettings:
    if isinstance(gain, KalmanGain):
        return Smoothing(gain.gain[gain.bands], gain.active, gain.warmup, gain.centre)
    return Correction(gain, model)
