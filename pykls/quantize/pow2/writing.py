"""Writes the files of a plan."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import Keys

from pykls._progress import progress_bar
from pykls.backend.rounding import weights_of
from pykls.gguf.atomic import check_free_space
from pykls.gguf.rewrite import NewTensor, NewValue, output_paths, rewrite
from pykls.gguf.shards import ModelFile
from pykls.gguf.tables import PREFIX
from pykls.quantize.pow2.encoder import FLOAT_TYPES, ErrorSums, unusable_weights
from pykls.quantize.pow2.pieces import pieces
from pykls.quantize.pow2.plan import Plan, Step
from pykls.quantize.pow2.workers import add_up, encode_in_order


def write(plan: Plan, output: Path, threads: int) -> tuple[list[Path], dict[str, ErrorSums]]:
    """The shards, and the errors of each tensor that was requantized."""
    model, work, file_type = plan.model, plan.work, plan.new_file_type
    paths = output_paths(model, output, plan.inputs)
    check_free_space(output, plan.size_bytes)
    _check_floats(model)
    entries: dict[str, NewValue] = {}
    if file_type is not None and Keys.General.FILE_TYPE in model.metadata:
        entries[Keys.General.FILE_TYPE] = int(file_type)
    errors: dict[str, ErrorSums] = {}

    def data(step: Step) -> Iterator[bytearray]:
        squares, left = [], step.ref.tensor.elements
        while left:
            piece = next(encoded)
            squares.append(piece.squares)
            left -= piece.squares.count
            bar.update(piece.squares.count)
            yield piece.data
        errors[step.ref.name] = add_up(step, squares)

    with (
        progress_bar("Requantizing", sum(s.ref.tensor.elements for s in work), "weights") as bar,
        closing(encode_in_order(work, lambda _, span: pieces(span), threads)) as encoded,
    ):
        tensors = {step.ref.name: NewTensor(step.new_type, data(step)) for step in work}
        rewrite(model, output, PREFIX if work else None, entries, tensors)
    return paths, errors


def _check_floats(model: ModelFile) -> None:
    """They are only copied, so no encoder sees them."""
    for ref in model.tensors.values():
        is_float = ref.tensor.ggml_type in FLOAT_TYPES
        if is_float and not all(np.isfinite(each).all() for each in weights_of(ref)):
            raise unusable_weights(ref)
