"""Calibrated filters in GGUF metadata, under `pykls.*`. docs/format.md defines the keys."""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykls._text import parse_json
from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.gains import Gain, KalmanGain, MatrixGain
from pykls.gguf.header import SCALAR_FORMATS, Array
from pykls.gguf.rewrite import NewValue, rewrite
from pykls.gguf.shards import ModelFile

VERSION = 2
PREFIX = "pykls.filter."
# The hub's GGUF viewer refuses longer arrays.
MAX_ARRAY_LENGTH = 1_000_000

_KINDS: dict[str, type[Gain]] = {kind.METHOD: kind for kind in (KalmanGain, MatrixGain)}
_PREFIXES = (PREFIX, f"{PREFIX}second.")
_SAMPLED_TENSORS = 1024
_SAMPLE_BYTES = 256


class UnusableTableError(ValueError):
    """The file has a table, but it is damaged, stale, or from a later release."""


@dataclass(frozen=True)
class Table:
    gain: Gain
    fitted_on: Arithmetic
    # For each kind that it was judged under. All but `helped` is for people.
    verdicts: dict[Arithmetic, dict[str, Any]]
    diagnostics: dict[str, Any]
    exact: bool = False  # whether the calibration was asked for exact mode

    @property
    def helped(self) -> bool:
        """Under any arithmetic."""
        return any(map(self.helps, self.verdicts))

    def helps(self, in_use: Arithmetic) -> bool:
        return all(self.verdicts.get(kind, {}).get("helped") is True for kind in in_use.kinds)

    def failed_under(self, in_use: Arithmetic) -> Arithmetic | None:
        """A kind that it needs, and under which the gate has refused it."""
        judged = (kind for kind in in_use.kinds if kind in self.verdicts)
        return next((kind for kind in judged if not self.helps(kind)), None)


def write_tables(model: ModelFile, tables: Sequence[Table], output: Path) -> Path:
    """Copy the model to `output`, with one or two tables in place of any others."""
    entries: dict[str, NewValue] = {PREFIX + "version": VERSION}
    for prefix, table in zip(_PREFIXES[: len(tables)], tables, strict=True):
        entries |= {prefix + key: value for key, value in _entries(model, table).items()}
    return rewrite(model, output, PREFIX, entries)


def read_tables(model: ModelFile) -> list[Table]:
    """The file's tables, fully checked."""
    prefixes = [each for each in _PREFIXES if any(key.startswith(each) for key in model.metadata)]
    if not prefixes:
        return []
    subject = f"the filter table in {model.path}"
    version = model.metadata.get(PREFIX + "version")
    if isinstance(version, int) and version > VERSION:
        raise UnusableTableError(f"{subject} has version {version}; upgrade pykls to use it")
    try:
        if version not in range(1, VERSION + 1):
            raise ValueError(f"its version is {version}")
        parsed = [_parse(model, prefix, version == 1) for prefix in prefixes]
        weights = fingerprint(model)
        if all(fitted_to == weights for _, fitted_to in parsed):
            for table, _ in parsed:
                table.gain.check(model)
            return [table for table, _ in parsed]
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UnusableTableError(f"{subject} is damaged ({cause}); calibrate again") from None
    raise UnusableTableError(f"{subject} was fitted to other weights; calibrate again")


def table_bytes(model: ModelFile) -> int:
    spans = model.shards[0].entry_spans
    return sum(len(span) for key, span in spans.items() if key.startswith(PREFIX))


def fingerprint(model: ModelFile) -> str:
    """Identifies the weights from at most 256 KiB of them, however the file is split."""
    names = sorted(model.tensors, key=str.encode)
    stride = -(-len(names) // _SAMPLED_TENSORS)
    digest = hashlib.sha256()
    with ExitStack() as stack:
        files = {
            shard.path: stack.enter_context(shard.path.open("rb", buffering=0))
            for shard in model.shards
        }
        for index, name in enumerate(names):
            ref = model.tensors[name]
            tensor = ref.tensor
            digest.update(name.encode() + struct.pack("<xI4Q", tensor.ggml_type, *tensor.shape4))
            if index % stride == 0:
                # A size that depends on the type would change as the gguf package learns types.
                files[ref.path].seek(ref.start + tensor.elements // 16)
                digest.update(files[ref.path].read(min(_SAMPLE_BYTES, tensor.elements // 16)))
    return digest.hexdigest()


def _setting_names(kind: type[Gain]) -> list[str]:
    return [field.name for field in fields(kind) if field.name not in kind.ARRAYS]


def _checksum(info: str, arrays: Iterable[NDArray[Any]]) -> int:
    checksum = zlib.crc32(info.encode())
    for array in arrays:
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum


def _entries(model: ModelFile, table: Table) -> dict[str, NewValue]:
    gain = table.gain
    gain.check(model)
    arrays = {name: getattr(gain, name).astype(dtype) for name, dtype in gain.ARRAYS.items()}
    if max(array.size for array in arrays.values()) > MAX_ARRAY_LENGTH:
        raise ValueError(f"a table's arrays may hold {MAX_ARRAY_LENGTH:,} values at most")
    info = json.dumps(
        {
            "method": gain.METHOD,
            "fingerprint": fingerprint(model),
            "fitted_on": table.fitted_on.value,
            **({"exact": True} if table.exact else {}),
            "settings": {name: getattr(gain, name) for name in _setting_names(type(gain))},
            "verdicts": {kind.value: verdict for kind, verdict in table.verdicts.items()},
            "diagnostics": table.diagnostics,
        },
        allow_nan=False,
    )
    return {"info": info, **arrays, "checksum": _checksum(info, arrays.values())}


def _parse(model: ModelFile, prefix: str, is_version_1: bool) -> tuple[Table, str]:
    text = model.metadata[prefix + "info"]
    if not isinstance(text, str):
        raise TypeError("info is not a string")
    info = parse_json(text)
    kind = _KINDS[info["method"]]
    arrays = {name: _read_array(model, prefix, name, dtype) for name, dtype in kind.ARRAYS.items()}
    if _checksum(text, arrays.values()) != model.metadata[prefix + "checksum"]:
        raise ValueError("its checksum is wrong")
    if is_version_1:
        info |= _from_version_1(info)
    settings: dict[str, Any] = {name: info["settings"][name] for name in _setting_names(kind)}
    settings.update(arrays)
    stored = dict(info["verdicts"])
    verdicts = {
        each: dict(stored[each.value]) for each in Arithmetic.MIXED.kinds if each.value in stored
    }
    fitted_on, diagnostics = Arithmetic(info["fitted_on"]), dict(info["diagnostics"])
    table = Table(kind(**settings), fitted_on, verdicts, diagnostics, info.get("exact") is True)
    return table, info["fingerprint"]


def _from_version_1(info: dict[str, Any]) -> dict[str, Any]:
    """It was judged only where it was fitted. Outside exact mode, we take that for a CPU."""
    kind = (Arithmetic.FLOAT if info.get("exact") is True else Arithmetic.INT8).value
    verdict = dict(info["verdict"]) | {"helped": info["helped"] is True}
    return {"fitted_on": kind, "verdicts": {kind: verdict}}


def _read_array(model: ModelFile, prefix: str, name: str, dtype: str) -> NDArray[Any]:
    array = model.metadata[prefix + name]
    if not isinstance(array, Array) or array.length > MAX_ARRAY_LENGTH:
        raise ValueError(f"{name} is not an array of a fitting size")
    if np.dtype(SCALAR_FORMATS.get(array.element_type, "O")) != np.dtype(dtype):
        raise ValueError(f"{name} has the wrong type")
    return np.frombuffer(model.shards[0].read(array.span), dtype=dtype)
