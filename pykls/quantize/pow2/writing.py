"""Writes the files of a plan. Bytes that it does not replace stay as they are, gaps included."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import Keys

from pykls._progress import progress_bar
from pykls.gguf.atomic import atomic_outputs, check_free_space
from pykls.gguf.header import Header
from pykls.gguf.rewrite import NewValue, copy_span, output_paths, place_tensor, write_header
from pykls.gguf.tables import PREFIX
from pykls.quantize.pow2.encoder import FLOAT_TYPES, ErrorSums, float_weights, unusable_weights
from pykls.quantize.pow2.pieces import pieces
from pykls.quantize.pow2.plan import Plan, Step
from pykls.quantize.pow2.workers import Encoded, add_up, encode_in_order

Extent = tuple[Step, range]  # a tensor, and its bytes in the old file up to the next one


def write(plan: Plan, output: Path, threads: int) -> tuple[list[Path], dict[str, ErrorSums]]:
    """The shards, and the errors of each tensor that was requantized."""
    model = plan.model
    paths = output_paths(model, output, plan.inputs)
    check_free_space(output, plan.size_bytes)
    layouts = [_extents(plan, shard) for shard in model.shards]
    work = [step for extents in layouts for step, _ in extents if step.action == "requantized"]
    file_type = plan.new_file_type
    errors: dict[str, ErrorSums] = {}
    with (
        atomic_outputs(paths) as pending_paths,
        progress_bar("Requantizing", sum(s.ref.tensor.elements for s in work), "weights") as bar,
        closing(encode_in_order(work, lambda _, span: pieces(span), threads)) as encoded,
    ):
        for shard, extents, pending in zip(model.shards, layouts, pending_paths, strict=True):
            entries: dict[str, NewValue] = {}
            if file_type is not None and Keys.General.FILE_TYPE in shard.metadata:
                entries[Keys.General.FILE_TYPE] = int(file_type)
            with shard.path.open("rb") as old, pending.open("wb") as new:
                dropped = PREFIX if work else None
                write_header(shard, old, new, dropped, entries, _tensor_list(shard, extents))
                first = extents[0][1].start if extents else shard.path.stat().st_size
                copy_span(old, new, range(shard.data_start, first))
                for step, extent in extents:
                    if step.action == "requantized":
                        errors[step.ref.name] = add_up(step, _drain(step, encoded, new, bar))
                    _write_rest(step, extent, old, new, shard.alignment)
    return paths, errors


def _extents(plan: Plan, shard: Header) -> list[Extent]:
    """The size of a tensor of unknown type can only be told from where the next one starts."""
    steps = [plan.steps[name] for name in shard.tensors]
    steps.sort(key=lambda step: (step.ref.start, step.ref.tensor.elements))
    borders = [*(step.ref.start for step in steps), shard.path.stat().st_size]
    extents = [(step, range(*borders[at : at + 2])) for at, step in enumerate(steps)]
    for step, extent in extents:
        if len(extent) < step.ref.tensor.known_bytes:
            raise ValueError(f"{shard.path} is damaged: {step.ref.name} overlaps another tensor")
    return extents


def _new_length(step: Step, extent: range, alignment: int) -> int:
    if step.new_type == step.ref.tensor.ggml_type:
        return len(extent)
    size = step.ref.tensor.known_bytes + step.growth(step.new_type)
    return size + -size % alignment


def _tensor_list(shard: Header, extents: list[Extent]) -> bytes:
    entries, shift = bytearray(shard.read(shard.tensor_list_span)), 0
    for step, extent in extents:
        offset = step.ref.tensor.offset + shift
        place_tensor(shard, entries, step.ref.name, step.new_type, offset)
        shift += _new_length(step, extent, shard.alignment) - len(extent)
    return bytes(entries)


def _drain(step: Step, encoded: Iterator[Encoded], new: BinaryIO, bar: Any) -> Iterator[ErrorSums]:
    left = step.ref.tensor.elements
    while left:
        piece = next(encoded)
        new.write(piece.data)
        bar.update(piece.squares.count)
        left -= piece.squares.count
        yield piece.squares


def _write_rest(step: Step, extent: range, old: BinaryIO, new: BinaryIO, alignment: int) -> None:
    """All of a tensor that is copied, or the padding of one that was encoded."""
    tensor = step.ref.tensor
    if tensor.ggml_type in FLOAT_TYPES:
        for span in pieces(range(tensor.elements)):
            if not np.isfinite(float_weights(step.ref, span)).all():
                raise unusable_weights(step.ref)
    if step.action != "requantized":
        copy_span(old, new, extent)
    elif step.new_type == tensor.ggml_type:
        copy_span(old, new, extent[tensor.known_bytes :])
    else:
        new.write(bytes(-new.tell() % alignment))
