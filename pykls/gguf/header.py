"""A bounded reader for GGUF headers.

The `gguf` package builds a NumPy view for each array element, which takes seconds on a real
vocabulary. This reader steps over arrays, and checks every count against the file's size.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from gguf.constants import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
)

MAX_ENTRIES = 1_000_000
MAX_ARRAY_STRINGS = 16_000_000
_MAX_DIMENSIONS = 4
_MAX_ALIGNMENT = 2**24
_VERSIONS = (2, 3)
_read_size = struct.Struct("<Q").unpack_from  # of a string

SCALAR_FORMATS: dict[int, str] = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}
# Weights and bytes in a block. The `gguf` package lacks two types, and oversizes Q8_1.
BLOCKS = {int(kind): block for kind, block in GGML_QUANT_SIZES.items()}
BLOCKS |= {int(GGMLQuantizationType.Q8_1): (32, 36), 42: (64, 18), 43: (1, 1)}
TYPE_NAMES = {int(kind): kind.name for kind in GGMLQuantizationType} | {42: "Q2_0", 43: "F8_E4M3"}
_UNSCALED_TYPES = ("F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8")
_TRUNCATED = "is truncated or damaged"
_REFETCH = "download or convert it again"


@dataclass(frozen=True)
class Array:
    """Stands for a metadata array, whose elements are read only on demand."""

    length: int
    element_type: int
    span: range  # of the elements in the file


Value = int | float | bool | str | Array


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]  # in ggml's order: the row length comes first
    ggml_type: int
    offset: int  # from the start of the tensor data

    @property
    def type_name(self) -> str:
        return type_name(self.ggml_type)

    @property
    def shape4(self) -> tuple[int, ...]:
        return (*self.shape, 1, 1, 1, 1)[:_MAX_DIMENSIONS]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def matrices(self) -> int:
        """More than one in a tensor of experts."""
        return math.prod(self.shape[2:])

    @property
    def known_bytes(self) -> int:
        return data_bytes(self.ggml_type, self.elements)


def type_name(ggml_type: int) -> str:
    return TYPE_NAMES.get(ggml_type, f"type {ggml_type}")


def is_quantized(ggml_type: int) -> bool:
    """A type that is newer than we are is taken to be."""
    return type_name(ggml_type) not in _UNSCALED_TYPES


def data_bytes(ggml_type: int, elements: int) -> int:
    """0 for a type that is newer than we are."""
    block_length, block_bytes = BLOCKS.get(ggml_type, (1, 0))
    return elements // block_length * block_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Value]
    tensors: dict[str, Tensor]
    path: Path
    entry_spans: dict[str, range]  # of each key with its value
    tensor_spans: dict[str, range]  # of each entry in the tensor list
    tensor_list_span: range
    alignment: int

    @property
    def data_start(self) -> int:
        return self.tensor_list_span.stop + -self.tensor_list_span.stop % self.alignment

    def read(self, span: range) -> bytes:
        with self.path.open("rb") as file:
            file.seek(span.start)
            return file.read(len(span))

    def strings(self, value: Value | None) -> list[bytes]:
        """Those of an array, or none if the value is anything else."""
        if not isinstance(value, Array) or value.element_type != GGUFValueType.STRING:
            return []
        return list(_split_strings(self.read(value.span)))


@lru_cache(1)  # a command may load files of one vocabulary a dozen times
def _split_strings(data: bytes) -> list[bytes]:
    found, end = [], 0
    while end < len(data):
        start = end + 8
        end = start + _read_size(data, end)[0]
        found.append(data[start:end])
    return found


def read_header(path: Path) -> Header:
    """Read one file's header. Raises ValueError, naming the cause, unless it is a whole GGUF."""
    if path.is_dir():
        raise ValueError(
            f"{path} is a folder, not a GGUF file; `pykls convert` turns safetensors into one"
        )
    if not path.is_file():
        raise ValueError(f"Model path does not exist: {path}")
    with path.open("rb") as file:
        start = file.read(256)
        if not start.startswith(b"GGUF"):
            raise ValueError(f"{path} is not a GGUF file: {_describe_other_file(start)}")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(path, data).header()


def _describe_other_file(start: bytes) -> str:
    if not start:
        return f"it is empty; {_REFETCH}"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html")):
        return "it is a web page; download the file that the page links to"
    if start[8:10] == b'{"':
        return "it holds safetensors; run `pykls convert` on its folder"
    return "it does not start with the bytes GGUF"


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = len(b"GGUF")

    def header(self) -> Header:
        self._check_version(self._integer("<I"))
        tensor_count = self._count(bytes_each=24, limit=MAX_ENTRIES)
        key_count = self._count(bytes_each=13, limit=MAX_ENTRIES)
        metadata, spans = {}, {}
        for _ in range(key_count):
            start, key = self._position, self._string()
            if key in metadata:
                raise self._damaged(f"it has the key {key} twice")
            metadata[key] = self._value()
            spans[key] = range(start, self._position)
        list_start = self._position
        tensors, tensor_spans = {}, {}
        for _ in range(tensor_count):
            start, name = self._position, self._string()
            if name in tensors:
                raise self._damaged(f"it has the tensor {name} twice")
            tensors[name] = self._tensor(name)
            tensor_spans[name] = range(start, self._position)
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if (
            not isinstance(alignment, int)
            or not 0 < alignment <= _MAX_ALIGNMENT
            or alignment.bit_count() != 1
        ):
            raise self._damaged(f"its alignment is {alignment}")
        tensor_list = range(list_start, self._position)
        header = Header(metadata, tensors, self._path, spans, tensor_spans, tensor_list, alignment)
        if tensors:
            self._check_tensor_data(header)
        return header

    def _check_version(self, version: int) -> None:
        if version in _VERSIONS:
            return
        if version >> 24 in _VERSIONS:
            raise ValueError(f"{self._path} is big-endian; get the little-endian file")
        raise ValueError(f"{self._path} has GGUF version {version}; versions 2 and 3 are supported")

    def _check_tensor_data(self, header: Header) -> None:
        end = header.data_start + max(
            each.offset + each.known_bytes for each in header.tensors.values()
        )
        if end > len(self._data):
            raise self._damaged(f"it has {len(self._data):,} of {end:,} bytes")

    def _damaged(self, detail: str) -> ValueError:
        return ValueError(f"{self._path} {_TRUNCATED}: {detail}; {_REFETCH}")

    def _advance(self, size: int) -> int:
        start = self._position
        self._position += size
        if self._position > len(self._data):
            raise self._damaged("it ends inside its header")
        return start

    def _scalar(self, layout: str) -> int | float | bool:
        start = self._advance(struct.calcsize(layout))
        value: int | float | bool = struct.unpack_from(layout, self._data, start)[0]
        return value

    def _integer(self, layout: str) -> int:
        return int(self._scalar(layout))

    def _count(self, bytes_each: int, limit: float = math.inf) -> int:
        count = self._integer("<Q")
        if count * bytes_each > len(self._data) - self._position:
            raise self._damaged(f"its header counts {count:,} items, more than the file holds")
        if count > limit:
            raise self._damaged(f"its header counts {count:,} items, and the limit is {limit:,}")
        return count

    def _string(self) -> str:
        start = self._advance(self._count(bytes_each=1))
        return self._data[start : self._position].decode(errors="replace")

    def _scalar_format(self, value_type: int) -> str:
        if value_type not in SCALAR_FORMATS:
            raise self._damaged(f"it has a value of unknown type {value_type}")
        return SCALAR_FORMATS[value_type]

    def _value(self) -> Value:
        value_type = self._integer("<I")
        if value_type == GGUFValueType.STRING:
            return self._string()
        if value_type == GGUFValueType.ARRAY:
            return self._array()
        return self._scalar(self._scalar_format(value_type))

    def _array(self) -> Array:
        element_type = self._integer("<I")
        if element_type == GGUFValueType.ARRAY:
            raise ValueError(f"{self._path} has nested arrays, which llama.cpp cannot load")
        if element_type == GGUFValueType.STRING:
            length = self._count(bytes_each=8, limit=MAX_ARRAY_STRINGS)
            start = self._skip_strings(length)
        else:
            size = struct.calcsize(self._scalar_format(element_type))
            length = self._count(bytes_each=size)
            start = self._advance(length * size)
        return Array(length, element_type, range(start, self._position))

    def _skip_strings(self, length: int) -> int:
        # Nearly all of the reader's time goes here, hence the locals and the single bounds check.
        read_size, data, position = _read_size, self._data, self._position
        try:
            for _ in range(length):
                position += 8 + read_size(data, position)[0]
        except (struct.error, OverflowError):
            position = len(data) + 1
        return self._advance(position - self._position)

    def _tensor(self, name: str) -> Tensor:
        dimensions = self._integer("<I")
        if dimensions > _MAX_DIMENSIONS:
            raise self._damaged(f"it has a tensor of {dimensions} dimensions")
        shape = tuple(self._integer("<Q") for _ in range(dimensions))
        tensor = Tensor(shape, ggml_type=self._integer("<I"), offset=self._integer("<Q"))
        if tensor.shape4[0] % BLOCKS.get(tensor.ggml_type, (1, 0))[0]:
            raise self._damaged(f"the rows of {name} are no whole number of blocks")
        return tensor
