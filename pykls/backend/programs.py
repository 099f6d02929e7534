"""Has ggml's CPU backend compute in NumPy's arrays, on the calling thread, without the GIL."""

import ctypes
import itertools
from functools import cache
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from pykls.backend.arrays import Floats
from pykls.backend.binding import ggml, ggml_address
from pykls.backend.graph import COMPUTE_FLAG, TENSOR, Buffer, Node

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", _SIZE), ("mem_buffer", _POINTER), ("no_alloc", ctypes.c_bool))


class _Ggml:
    def __init__(self) -> None:
        self.init = ggml("init", _POINTER, _InitParams)
        self.free = ggml("free", None, _POINTER)
        self.graph_bytes = ggml("graph_overhead_custom", _SIZE, _SIZE, ctypes.c_bool)
        self.new_graph = ggml("new_graph_custom", _POINTER, _POINTER, _SIZE, ctypes.c_bool)
        self.add_node = ggml("graph_add_node", None, _POINTER, _POINTER)
        self.new_backend = ggml("backend_dev_init", _POINTER, _POINTER, _POINTER)
        self.free_backend = ggml("backend_free", None, _POINTER)
        self.compute = ggml("backend_graph_compute", ctypes.c_int, _POINTER, _POINTER)
        self.cpu = ggml("backend_dev_by_type", _POINTER, ctypes.c_int)(0)
        registry = ggml("backend_dev_backend_reg", _POINTER, _POINTER)(self.cpu)
        find = ggml("backend_reg_get_proc_address", _POINTER, _POINTER, ctypes.c_char_p)
        signature = ctypes.CFUNCTYPE(None, _POINTER, ctypes.c_int)
        name_of = ggml("op_name", ctypes.c_char_p, ctypes.c_int)
        self.mul_mat = next(op for op in itertools.count() if name_of(op) == b"MUL_MAT")
        self.set_threads = signature(find(registry, b"ggml_backend_set_n_threads"))


_functions = cache(_Ggml)


class Program:
    """Steps as ggml's structs, which get their pointers anew for each run."""

    def __init__(self, steps: list[Node]) -> None:
        self._count = len(steps)
        operands = (source for step in steps for source in step.sources if source)
        self._nodes = list(dict.fromkeys([*steps, *operands]))
        self.owners = {node.owner for node in self._nodes}
        places = {node: place for place, node in enumerate(self._nodes)}
        self._table = np.array([node.fields for node in self._nodes], TENSOR)
        for name in ("buffer", "view_src", "extra"):
            self._table[name] = 0
        self._table["src"][self._count :] = 0
        sources = [[places[each or step] for each in step.sources] for step in steps]
        self._sources = np.array(sources, np.int64)

    def run(self, buffers: dict[int, Buffer]) -> None:
        if not self._count:
            return
        table = self._table.copy()
        pointers = table["src"][: self._count]
        pointers[:] = np.where(pointers, table.ctypes.data + self._sources * TENSOR.itemsize, 0)
        table["data"] = [buffers[node.owner].ctypes.data + node.offset for node in self._nodes]
        _compute(table, self._count)


class Multiplication:
    """Multiplies by a matrix. In BF16 where that is faster: its error is far below a quant's."""

    def __init__(self, weights: Floats) -> None:
        self._weights = _to_bf16(weights) if _has_bf16() else weights

    def __call__(self, inputs: Floats) -> Floats:
        if self._weights.dtype == np.float32:
            return inputs @ self._weights.T
        outputs = np.empty((len(inputs), len(self._weights)), np.float32)
        table = np.zeros(3, TENSOR)
        operands = (outputs, self._weights, _to_bf16(inputs))
        for tensor, array in zip(table, operands, strict=True):
            tensor["type"] = Type.F32 if array is outputs else Type.BF16
            tensor["ne"] = (*array.shape[::-1], 1, 1)
            tensor["nb"] = (*array.strides[::-1], array.nbytes, array.nbytes)
            tensor["data"] = array.ctypes.data
        table["op"][0], table["flags"][0] = _functions().mul_mat, COMPUTE_FLAG
        table["src"][0, :2] = table[1:].ctypes.data, table[2:].ctypes.data
        _compute(table, 1)
        return outputs


@cache
def _has_bf16() -> bool:
    address = ggml_address("cpu_has_avx512_bf16")
    return bool(address and ctypes.CFUNCTYPE(ctypes.c_int)(address)())


def _to_bf16(values: Floats) -> NDArray[Any]:
    values, result = np.ascontiguousarray(values), np.empty(values.shape, np.uint16)
    convert = ggml("cpu_fp32_to_bf16", None, _POINTER, _POINTER, ctypes.c_int64)
    convert(values.ctypes.data, result.ctypes.data, values.size)
    return result


def _compute(table: NDArray[np.void], count: int) -> None:
    """The first `count` tensors, in order."""
    call = _functions()
    context = call.init(_InitParams(call.graph_bytes(count, False), None, True))
    backend = call.new_backend(call.cpu, None)
    try:
        graph = call.new_graph(context, count, False)
        for place in range(count):
            call.add_node(graph, table.ctypes.data + place * TENSOR.itemsize)
        call.set_threads(backend, 1)
        if call.compute(backend, graph):
            raise MemoryError("ggml could not compute a layer")
    finally:
        call.free_backend(backend)
        call.free(context)
