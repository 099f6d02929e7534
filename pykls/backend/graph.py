"""The graph that llama.cpp builds for a batch, copied without computing it."""

import ctypes
from contextlib import closing
from dataclasses import dataclass

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from pykls.backend.binding import ggml, refuse
from pykls.backend.log import quiet_log
from pykls.backend.model import Model
from pykls.gguf.shards import ModelFile

Buffer = NDArray[np.uint8]

TENSOR = np.dtype(
    [
        ("type", np.int32),
        ("buffer", np.uintp),
        ("ne", np.int64, 4),
        ("nb", np.uintp, 4),
        ("op", np.int32),
        ("op_params", np.int32, 16),
        ("flags", np.int32),
        ("src", np.uintp, 10),
        ("view_src", np.uintp),
        ("view_offs", np.uintp),
        ("data", np.uintp),
        ("name", "S64"),
        ("extra", np.uintp),
        ("padding", "V8"),
    ],
    align=True,
)
_OBJECT_BYTES = 32  # that ggml keeps before each tensor
COMPUTE_FLAG = 16
_VIEWS = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
_POINTER = ctypes.c_void_p


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor of the graph. Its bytes lie in those of the node whose number is `owner`."""

    fields: np.void  # of TENSOR; its pointers are dead
    op: str
    sources: tuple["Node | None", ...]  # less itself, which a cast names as a source
    number: int
    owner: int
    size: int

    @property
    def name(self) -> str:
        return bytes(self.fields["name"]).partition(b"\0")[0].decode(errors="replace")

    @property
    def shape(self) -> tuple[int, ...]:
        """In ggml's order: the row length comes first."""
        return tuple(self.fields["ne"].tolist())

    @property
    def offset(self) -> int:
        return int(self.fields["view_offs"])

    @property
    def reads(self) -> set[int]:
        return {source.owner for source in self.sources if source}

    def within(self, buffer: Buffer, dtype: type[np.generic]) -> NDArray[np.generic]:
        strides = self.fields["nb"][::-1].tolist()
        return np.ndarray(self.shape[::-1], dtype, buffer.data, self.offset, strides)


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]  # by number
    steps: list[Node]  # those that compute, in order
    constants: dict[int, Buffer]  # inputs that are the same for every text, such as the mask
    token_inputs: list[int]
    weights: dict[int, str]  # tensors of the file


def trace(file: ModelFile, length: int) -> Graph:
    """For one sequence of `length` tokens from its start, with logits for all of them."""
    refuse([] if _knows_tensors() else ["ggml_tensor"])
    tracer = _Tracer()
    with quiet_log(), closing(Model(file.path, use_extra_bufts=False)) as model:
        callback = llama_cpp.ggml_backend_sched_eval_callback(tracer.observe)
        context = model.new_context(length, length, 1, flash_attn="on", cb_eval=callback)
        context.check_can_generate()
        tokens = np.random.default_rng(0).integers(model.vocab.n_tokens, size=length)
        context.decode([(token, at, 0, True) for at, token in enumerate(tokens.tolist())])
        return tracer.graph(file, tokens.astype(np.int32))


def _knows_tensors() -> bool:
    blank = np.zeros(1, TENSOR)
    return bool(
        ggml("tensor_overhead", ctypes.c_size_t)() == TENSOR.itemsize + _OBJECT_BYTES
        and ggml("get_name", _POINTER, _POINTER)(blank.ctypes.data) == blank["name"].ctypes.data
    )


def _live(address: int, size: int) -> Buffer:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class _Tracer:
    def __init__(self) -> None:
        self._nodes: dict[int, Node] = {}
        self._steps: list[Node] = []
        self._error: BaseException | None = None
        self._op_name = ggml("op_name", ctypes.c_char_p, ctypes.c_int)
        self._size = ggml("nbytes", ctypes.c_size_t, _POINTER)

    def observe(self, address: int, _: bool, __: object) -> bool:
        try:
            node = self._copy(address)
            if node.op not in _VIEWS and node.fields["flags"] & COMPUTE_FLAG and node.size:
                self._steps.append(node)
        except BaseException as error:  # ctypes would swallow it, Ctrl-C included
            self._error = error
        # ggml skips a node without this flag, so the inputs are still there at the end.
        _live(address, TENSOR.itemsize).view(TENSOR)["flags"] &= ~COMPUTE_FLAG
        return False

    def _copy(self, address: int) -> Node:
        if address not in self._nodes:
            fields = _live(address, TENSOR.itemsize).copy().view(TENSOR)[0]
            sources = tuple(
                None if each in (0, address) else self._copy(each)
                for each in fields["src"].tolist()
            )
            viewed = self._copy(int(fields["view_src"])) if fields["view_src"] else None
            op, number = self._op_name(int(fields["op"])).decode(), len(self._nodes)
            owner = viewed.number if viewed else number
            self._nodes[address] = Node(fields, op, sources, number, owner, self._size(address))
        return self._nodes[address]

    def graph(self, file: ModelFile, tokens: NDArray[np.int32]) -> Graph:
        if self._error:
            raise self._error
        graph = Graph(list(self._nodes.values()), self._steps, {}, [], {})
        if any("CUSTOM" in step.op for step in self._steps):
            raise ValueError(f"{file.path} needs operations that only run inside llama.cpp")
        read = set().union(*(step.reads for step in self._steps))
        for number in sorted(read - {step.owner for step in self._steps}):
            node = graph.nodes[number]
            if node.name in file.tensors:
                graph.weights[number] = node.name
                continue
            address = int(node.fields["data"])
            content = _live(address, node.size).copy() if address else np.zeros(node.size, np.uint8)
            if content.tobytes() == tokens.tobytes():
                graph.token_inputs.append(number)
            else:
                graph.constants[number] = content
        if not graph.token_inputs:
            raise ValueError(f"{file.path} does not read its tokens as a language model does")
        return graph
