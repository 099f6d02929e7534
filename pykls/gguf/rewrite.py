"""Copies a GGUF with some keys and tensors replaced. All else keeps its bytes, gaps included."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGUFValueType
from numpy.typing import NDArray

from pykls.gguf.atomic import atomic_outputs, check_free_space, check_output
from pykls.gguf.header import SCALAR_FORMATS, Header, data_bytes, read_header
from pykls.gguf.shards import ModelFile, model_stem, shard_names

NewValue = int | str | list[str] | NDArray[Any]  # an integer is stored as UINT32

_COPY_BYTES = 2**22
_MAGIC_AND_COUNT_OF_TENSORS = range(16)
_TYPE_AND_OFFSET = struct.Struct("<IQ")  # the end of a tensor's entry
_TYPES_BY_DTYPE = {np.dtype(layout): kind for kind, layout in SCALAR_FORMATS.items()}


class NewTensor(NamedTuple):
    ggml_type: int
    data: Iterable[bytes | bytearray]  # read only when its turn in the model comes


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


def rewrite(
    model: ModelFile,
    output: Path,
    prefix: str | None,
    entries: Mapping[str, NewValue],
    tensors: Mapping[str, NewTensor] = {},
) -> Path:
    """Write the model with `entries` and `tensors`, and with no other key that has the `prefix`.

    Returns the first shard. No shard takes its place until all are written.
    """
    paths = output_paths(model, output)
    with atomic_outputs(paths) as pending_paths:
        for shard, path, pending in zip(model.shards, paths, pending_paths, strict=True):
            extents = _extents(shard)
            with shard.path.open("rb") as source, pending.open("wb") as target:
                _write_keys(shard, source, target, prefix, entries if path == paths[0] else {})
                target.write(_tensor_list(shard, extents, tensors))
                _write_data(shard, source, target, extents, tensors)
    return paths[0]


def _extents(shard: Header) -> dict[str, range]:
    """Each tensor's bytes up to the next one, which alone tell the size of an unknown type."""
    starts = [shard.data_start + tensor.offset for tensor in shard.tensors.values()]
    spans = starmap(range, pairwise([*starts, shard.path.stat().st_size]))
    extents = dict(zip(shard.tensors, spans, strict=True))
    for name, extent in extents.items():
        if extent.start + shard.tensors[name].known_bytes > extent.stop:
            raise ValueError(f"{shard.path} is damaged: {name} overlaps another tensor")
    return extents


def _write_keys(
    shard: Header,
    source: BinaryIO,
    target: BinaryIO,
    dropped_prefix: str | None,
    entries: Mapping[str, NewValue],
) -> None:
    kept = [
        span
        for key, span in shard.entry_spans.items()
        if key not in entries and not (dropped_prefix and key.startswith(dropped_prefix))
    ]
    target.writelines(_read(source, _MAGIC_AND_COUNT_OF_TENSORS))
    target.write(struct.pack("<Q", len(kept) + len(entries)))
    for span in kept:
        target.writelines(_read(source, span))
    for key, value in entries.items():
        target.write(_string(key) + _typed(value))


def _tensor_list(
    shard: Header, extents: Mapping[str, range], tensors: Mapping[str, NewTensor]
) -> bytearray:
    entries, shift = bytearray(shard.read(shard.tensor_list_span)), 0
    for name, old in shard.tensors.items():
        kind = tensors[name].ggml_type if name in tensors else old.ggml_type
        end = shard.tensor_spans[name].stop - shard.tensor_list_span.start
        _TYPE_AND_OFFSET.pack_into(entries, end - _TYPE_AND_OFFSET.size, kind, old.offset + shift)
        if kind != old.ggml_type:
            size = data_bytes(kind, old.elements)
            shift += size + -size % shard.alignment - len(extents[name])
    return entries


def _write_data(
    shard: Header,
    source: BinaryIO,
    target: BinaryIO,
    extents: Mapping[str, range],
    tensors: Mapping[str, NewTensor],
) -> None:
    size = shard.path.stat().st_size
    if size >= shard.data_start:  # a file without tensors may lack padding
        target.write(bytes(-target.tell() % shard.alignment))
    first = min((extent.start for extent in extents.values()), default=size)
    target.writelines(_read(source, range(shard.data_start, first)))
    for name, old in shard.tensors.items():
        if name not in tensors:
            target.writelines(_read(source, extents[name]))
            continue
        target.writelines(tensors[name].data)
        if tensors[name].ggml_type == old.ggml_type:
            target.writelines(_read(source, extents[name][old.known_bytes :]))
        else:
            target.write(bytes(-target.tell() % shard.alignment))


def _read(source: BinaryIO, span: range) -> Iterator[bytes]:
    source.seek(span.start)
    for start in span[::_COPY_BYTES]:
        size = min(_COPY_BYTES, span.stop - start)
        if len(data := source.read(size)) != size:
            raise OSError(f"{source.name} became shorter while it was being copied")
        yield data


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
