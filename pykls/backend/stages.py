"""Runs a traced graph a stage at a time, so that many texts can wait at the same layer.

A stage is the products of one input with weights. Its caller computes those, and ggml's CPU backend
computes everything up to the next stage.
"""

from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from pykls.backend.arrays import Floats, Tokens
from pykls.backend.graph import Buffer, Graph, Node
from pykls.backend.programs import Program
from pykls.gguf.shards import ModelFile

State = dict[int, Buffer]  # of one text before a stage: the bytes that later steps need

LOOKUP, DENSE, EXPERTS = "GET_ROWS", "MUL_MAT", "MUL_MAT_ID"


@dataclass(eq=False)
class Stage:
    op: str
    input: Node
    routing: Node | None  # which experts each token goes to
    products: list[Node] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the weights, one for each product
    steps: list[Node] = field(default_factory=list)  # that follow
    residual: Node | None = None  # what the only product is added to
    live: set[int] = field(default_factory=set)  # the keys of a state before it
    state_bytes: int = 0
    is_last: bool = False

    def inputs(self, state: State) -> Floats:
        """A row for each token, or for each of a token's experts if their inputs differ."""
        return _rows(self.input, state, np.float32)

    def ids(self, state: State) -> NDArray[np.int32]:
        """The rows that a lookup reads, or each token's experts."""
        return _rows(self.routing or self.input, state, np.int32)

    def residuals(self, state: State) -> Floats | None:
        return _rows(self.residual, state, np.float32) if self.residual else None


def _rows(node: Node, state: State, dtype: type[np.generic]) -> NDArray[Any]:
    return node.within(state[node.owner], dtype).reshape(-1, node.shape[0])


class Stages:
    """Any number of threads may advance different states at once."""

    def __init__(self, graph: Graph, file: ModelFile) -> None:
        self._graph = graph
        self._opening, self.all = _split(graph)
        self.all[-1].is_last = True
        self.looked_up = {n for each in self.all if each.op == LOOKUP for n in each.names}
        self.multiplied = {n for each in self.all if each.op != LOOKUP for n in each.names}
        _find_live(graph, self.all)
        for stage in self.all:
            stage.residual = _residual(graph, stage)
        files = {shard.path: np.memmap(shard.path, np.uint8, "r") for shard in file.shards}
        self._fixed = dict(graph.constants)
        for number, name in graph.weights.items():
            self._fixed[number] = files[file.tensors[name].path][file.tensors[name].start :]
        self._programs = [Program(self._opening), *(Program(s.steps) for s in self.all)]

    def close(self) -> None:
        """Unmaps the file, which Windows would not let anyone remove."""
        self._fixed.clear()

    def start(self, tokens: Tokens) -> State:
        data = np.ascontiguousarray(tokens, np.int32).view(np.uint8)
        return self._run(0, dict.fromkeys(self._graph.token_inputs, data))

    def advance(self, index: int, state: State, outputs: list[Floats]) -> State:
        """From before stage `index`, given its products, to before the next. Uses up `state`."""
        for node, output in zip(self.all[index].products, outputs, strict=True):
            state[node.number] = np.ascontiguousarray(output, np.float32).reshape(-1).view(np.uint8)
            if len(state[node.number]) != node.size:
                raise RuntimeError(f"the product {node.name} has the wrong size")
        return self._run(index + 1, state)

    def _run(self, following: int, state: State) -> State:
        program = self._programs[following]
        buffers = self._fixed | state
        for number in program.owners - buffers.keys():
            node = self._graph.nodes[number]
            # What no step makes is a cache, which starts empty.
            buffers[number] = (np.zeros if node.op == "NONE" else np.empty)(node.size, np.uint8)
        program.run(buffers)
        return {number: buffers[number] for number in self.all[following].live}


def _split(graph: Graph) -> tuple[list[Node], list[Stage]]:
    opening: list[Node] = []
    stages: dict[tuple[str, Node, Node | None], Stage] = {}
    steps = opening
    for step in graph.steps:
        if not _is_product(graph, step):
            steps.append(step)
            continue
        weight, source, routing = cast(tuple[Node, Node, Node | None], step.sources[:3])
        key = (step.op, source, routing)
        if key not in stages:
            stages[key] = Stage(*key)
            steps = stages[key].steps
        stages[key].products.append(step)
        stages[key].names.append(graph.weights[weight.number])
    return opening, list(stages.values())


def _is_product(graph: Graph, step: Node) -> bool:
    if step.op not in (LOOKUP, DENSE, EXPERTS) or step.fields["type"] != Type.F32:
        return False
    weight, source = cast(tuple[Node, Node], step.sources[:2])
    is_whole = weight.number in graph.weights and (step.op == EXPERTS or weight.shape[2] == 1)
    is_fixed = source.owner in graph.constants or source.owner in graph.weights
    return is_whole and not is_fixed and (step.op == LOOKUP or source.fields["type"] == Type.F32)


def _find_live(graph: Graph, stages: list[Stage]) -> None:
    first_written = dict.fromkeys(graph.token_inputs, -1)
    written_by_stages = [stage.products + stage.steps for stage in stages]
    later = {step.number for steps in written_by_stages for step in steps}
    first_written |= {step.owner: -1 for step in graph.steps if step.number not in later}
    for index, steps in enumerate(written_by_stages):
        for step in steps:
            first_written.setdefault(step.owner, index)
    needed: set[int] = set()
    for index in reversed(range(len(stages))):
        needed.update(*(step.reads for step in written_by_stages[index]))
        needed = {number for number in needed if first_written.get(number, index) < index}
        stages[index].live = set(needed)
        stages[index].state_bytes = sum(graph.nodes[number].size for number in needed)


def _residual(graph: Graph, stage: Stage) -> Node | None:
    if stage.op != DENSE or len(stage.products) > 1:
        return None
    result = stage.products[0]
    for step in stage.steps:
        if step.op == "ADD" and result in step.sources:
            other = cast(Node, step.sources[step.sources[0] is result])
            if other.owner in stage.live and other.shape == result.shape:
                return other if other.fields["type"] == Type.F32 else None
            if other.number not in graph.weights:  # a bias may come first
                return None
            result = step
    return None
