"""Large matrix products, in BF16 where that is faster: its error is far below a quant's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykls._native import ffi, lib
from pykls.backend.arrays import Floats

STRIPE = 5 * lib.PYKLS_BF16_LANES  # rows, which an operand can be cut into
_LINE = 64


@dataclass(frozen=True)
class Operand:
    """A matrix whose rows are to be multiplied with another's rows."""

    data: NDArray[Any]  # floats, or packed for the C core
    rows: int
    terms: int

    @classmethod
    def of(cls, matrix: Floats) -> "Operand":
        rows, terms = matrix.shape
        if not lib.pykls_has_bf16():
            return cls(matrix, rows, terms)
        shape = rows + -rows % lib.PYKLS_BF16_LANES, (terms + -terms % lib.PYKLS_BF16_TERMS) // 2
        room = np.empty(4 * shape[0] * shape[1] + _LINE, np.uint8)
        packed = np.ndarray(shape, np.uint32, room, -room.ctypes.data % _LINE)
        is_transposed = matrix.flags.f_contiguous
        dense = np.ascontiguousarray(matrix.T if is_transposed else matrix, np.float32)
        lib.pykls_bf16_pack(_pointer(dense), rows, terms, is_transposed, _pointer(packed))
        return cls(packed, rows, terms)

    def cut(self, start: int, stop: int) -> "Operand":
        """`start` is a multiple of STRIPE."""
        return Operand(self.data[start:stop], min(stop, self.rows) - start, self.terms)

    def __matmul__(self, other: "Operand") -> Floats:
        if self.data.dtype != np.uint32:
            return np.asarray(self.data @ other.data.T)
        return self._multiply(other, np.empty((self.rows, other.rows), np.float32), False)

    def add_product(self, other: "Operand", sums: Floats) -> None:
        if self.data.dtype != np.uint32:
            sums += self @ other
        else:
            self._multiply(other, sums, True)

    def _multiply(self, other: "Operand", sums: Floats, adds: bool) -> Floats:
        if (self.rows, other.rows, self.terms) != (*sums.shape, other.terms):
            raise RuntimeError("the shapes of a product do not match")
        pointers = _pointer(self.data), _pointer(other.data), _pointer(sums)
        sizes = *sums.shape, self.terms, sums.strides[0] // sums.itemsize
        lib.pykls_bf16_multiply(ffi.new("pykls_bf16_product *", (*pointers, *sizes, adds)))
        return sums


def _pointer(array: NDArray[Any]) -> Any:
    return ffi.cast("void *", array.ctypes.data)
