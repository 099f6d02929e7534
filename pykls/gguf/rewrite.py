"""Copies a GGUF with some metadata replaced. Every other key and tensor keeps its bytes."""

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGUFValueType
from numpy.typing import NDArray

from pykls.gguf.atomic import atomic_outputs, check_free_space, check_output
from pykls.gguf.header import SCALAR_FORMATS, Header, read_header
from pykls.gguf.shards import ModelFile, TensorRef, model_stem, shard_names

NewValue = int | str | list[str] | NDArray[Any]  # an integer is stored as UINT32

_COPY_BYTES = 2**22
_MAGIC_AND_COUNT_OF_TENSORS = range(16)
_TYPE_AND_OFFSET = struct.Struct("<IQ")  # the end of a tensor's entry
_TYPES_BY_DTYPE = {np.dtype(layout): kind for kind, layout in SCALAR_FORMATS.items()}


def shard_paths(output: Path, count: int) -> list[Path]:
    stem = model_stem(output.name) if output.name.endswith(".gguf") else output.name
    names = shard_names(f"{stem}-00001-of-{count:05}.gguf")
    return [output.with_name(name) for name in names] if count > 1 else [output]


def output_paths(model: ModelFile, output: Path, other_inputs: Sequence[Path] = ()) -> list[Path]:
    """One for each shard. Refuses places that cannot take them, before any long work."""
    paths = shard_paths(output, len(model.shards))
    for path in [output, *paths]:
        check_not_input(path, [*(shard.path for shard in model.shards), *other_inputs])
        check_replaceable(path)
    check_free_space(output, model.size_bytes)
    return paths


def check_replaceable(path: Path, kind: str = "model") -> None:
    """An output replaces only a GGUF of its own `general.type`, or one that is damaged."""
    check_output(path)
    if not path.exists() or not path.stat().st_size:
        return
    try:
        is_own = read_header(path).metadata.get("general.type", "model") == kind
    except ValueError:
        with path.open("rb") as file:
            is_own = file.read(4) == b"GGUF"
    if not is_own:
        raise ValueError(f"{path} is no GGUF {kind}; it is left as it is, so choose another name")


def check_not_input(output: Path, inputs: list[Path]) -> None:
    for path in inputs:
        if output.exists() and output.samefile(path):
            raise ValueError(f"the output {output} is the input {path}; choose another")


def rewrite(model: ModelFile, output: Path, prefix: str, entries: Mapping[str, NewValue]) -> Path:
    """Write the model with `entries` in place of all keys that start with `prefix`.

    Returns the first shard. No shard takes its place until all are written.
    """
    paths = output_paths(model, output)
    with atomic_outputs(paths) as pending_paths:
        for shard, path, pending in zip(model.shards, paths, pending_paths, strict=True):
            with shard.path.open("rb") as source, pending.open("wb") as target:
                tensor_list = shard.read(shard.tensor_list_span)
                added = entries if path == paths[0] else {}
                write_header(shard, source, target, prefix, added, tensor_list)
                copy_span(source, target, range(shard.data_start, shard.path.stat().st_size))
    return paths[0]


def replace_tensors(
    model: ModelFile, output: Path, tensors: Mapping[str, TensorRef], added: Mapping[str, NewValue]
) -> Path:
    """As `rewrite`, but with these tensors, whose types may differ. All types must be known."""
    paths = output_paths(model, output)
    with atomic_outputs(paths) as pending_paths:
        for shard, pending in zip(model.shards, pending_paths, strict=True):
            refs = [tensors.get(name, model.tensors[name]) for name in shard.tensors]
            entries, offset = bytearray(shard.read(shard.tensor_list_span)), 0
            for ref in refs:
                place_tensor(shard, entries, ref.name, ref.tensor.ggml_type, offset)
                offset += ref.tensor.known_bytes + -ref.tensor.known_bytes % shard.alignment
            with shard.path.open("rb") as source, pending.open("wb") as target:
                own = added if pending == pending_paths[0] else {}
                write_header(shard, source, target, None, own, bytes(entries))
                for ref in refs:
                    with ref.path.open("rb") as data:
                        copy_span(
                            data, target, range(ref.start, ref.start + ref.tensor.known_bytes)
                        )
                    target.write(bytes(-target.tell() % shard.alignment))
    return paths[0]


def write_header(
    header: Header,
    source: BinaryIO,
    target: BinaryIO,
    dropped_prefix: str | None,
    entries: Mapping[str, NewValue],
    tensor_list: bytes,
) -> None:
    """All that comes before the tensors' data."""
    kept = [
        span
        for key, span in header.entry_spans.items()
        if key not in entries and not (dropped_prefix and key.startswith(dropped_prefix))
    ]
    copy_span(source, target, _MAGIC_AND_COUNT_OF_TENSORS)
    target.write(struct.pack("<Q", len(kept) + len(entries)))
    for span in kept:
        copy_span(source, target, span)
    for key, value in entries.items():
        target.write(_string(key) + _typed(value))
    target.write(tensor_list)
    if header.path.stat().st_size >= header.data_start:  # a file without tensors may lack padding
        target.write(bytes(-target.tell() % header.alignment))


def place_tensor(header: Header, entries: bytearray, name: str, kind: int, offset: int) -> None:
    """Gives it a type and an offset in `entries`, a copy of the header's tensor list."""
    end = header.tensor_spans[name].stop - header.tensor_list_span.start
    _TYPE_AND_OFFSET.pack_into(entries, end - _TYPE_AND_OFFSET.size, kind, offset)


def copy_span(source: BinaryIO, target: BinaryIO, span: range) -> None:
    source.seek(span.start)
    for start in span[::_COPY_BYTES]:
        size = min(_COPY_BYTES, span.stop - start)
        if target.write(source.read(size)) != size:
            raise OSError(f"{source.name} became shorter while it was being copied")


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _typed(value: NewValue) -> bytes:
    if isinstance(value, int):
        return struct.pack("<II", GGUFValueType.UINT32, value)
    if isinstance(value, str):
        return struct.pack("<I", GGUFValueType.STRING) + _string(value)
    if isinstance(value, list):
        head = struct.pack("<IIQ", GGUFValueType.ARRAY, GGUFValueType.STRING, len(value))
        return head + b"".join(map(_string, value))
    kind = _TYPES_BY_DTYPE[value.dtype]
    return struct.pack("<IIQ", GGUFValueType.ARRAY, kind, value.size) + value.tobytes()
