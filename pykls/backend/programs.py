"""Has ggml's CPU backend compute in NumPy's arrays, on the calling thread, without the GIL."""

import ctypes
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pykls.backend.binding import ggml
from pykls.backend.graph import TENSOR, Buffer, Node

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
