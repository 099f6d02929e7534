"""A calibrated filter in GGUF metadata, under `pykls.*`. docs/format.md defines the keys."""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykls._text import parse_json
from pykls.gguf.gains import Gain, KalmanGain, MatrixGain
from pykls.gguf.header import SCALAR_FORMATS, Array
from pykls.gguf.rewrite import NewValue, rewrite
from pykls.gguf.shards import ModelFile

VERSION = 1
PREFIX = "pykls.filter."
# The hub's GGUF viewer refuses longer arrays.
MAX_ARRAY_LENGTH = 1_000_000

_KINDS: dict[str, type[Gain]] = {kind.METHOD: kind for kind in (KalmanGain, MatrixGain)}
_SAMPLED_TENSORS = 1024
_SAMPLE_BYTES = 256


class UnusableTableError(ValueError):
    """The file has a table, but it is damaged, stale, or from a later release."""


@dataclass(frozen=True)
class Table:
    gain: Gain
    helped: bool
    # For people: how it was fitted, and what the gate measured. No run depends on these.
    verdict: dict[str, Any]
    diagnostics: dict[str, Any]
    exact: bool = False  # whether it was fitted and judged in exact mode


def write_table(model: ModelFile, table: Table, output: Path) -> Path:
    """Copy the model to `output`, with this table in place of any other."""
    gain = table.gain
    gain.check(model)
    arrays = {name: getattr(gain, name).astype(dtype) for name, dtype in gain.ARRAYS.items()}
    if max(array.size for array in arrays.values()) > MAX_ARRAY_LENGTH:
        raise ValueError(f"a table's arrays may hold {MAX_ARRAY_LENGTH:,} values at most")
    info = json.dumps(
        {
            "method": gain.METHOD,
            "fingerprint": fingerprint(model),
            "helped": table.helped,
            **({"exact": True} if table.exact else {}),
            "settings": {name: getattr(gain, name) for name in _setting_names(type(gain))},
            "verdict": table.verdict,
            "diagnostics": table.diagnostics,
        },
        allow_nan=False,
    )
    entries: dict[str, NewValue] = {"version": VERSION, "info": info, **arrays}
    entries["checksum"] = _checksum(info, arrays.values())
    return rewrite(model, output, PREFIX, {PREFIX + key: value for key, value in entries.items()})


def read_table(model: ModelFile) -> Table | None:
    """The file's table, fully checked, or None if it has none."""
    if not any(key.startswith(PREFIX) for key in model.metadata):
        return None
    subject = f"the filter table in {model.path}"
    version = model.metadata.get(PREFIX + "version")
    if isinstance(version, int) and version > VERSION:
        raise UnusableTableError(f"{subject} has version {version}; upgrade pykls to use it")
    try:
        if version != VERSION:
            raise ValueError(f"its version is {version}")
        table, fitted_to = _parse(model)
        is_stale = fitted_to != fingerprint(model)
        if not is_stale:
            table.gain.check(model)
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UnusableTableError(f"{subject} is damaged ({cause}); calibrate again") from None
    if is_stale:
        raise UnusableTableError(f"{subject} was fitted to other weights; calibrate again")
    return table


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


def _parse(model: ModelFile) -> tuple[Table, str]:
    text = model.metadata[PREFIX + "info"]
    if not isinstance(text, str):
        raise TypeError("info is not a string")
    info = parse_json(text)
    kind = _KINDS[info["method"]]
    arrays = {name: _read_array(model, name, dtype) for name, dtype in kind.ARRAYS.items()}
    if _checksum(text, arrays.values()) != model.metadata[PREFIX + "checksum"]:
        raise ValueError("its checksum is wrong")
    settings: dict[str, Any] = {name: info["settings"][name] for name in _setting_names(kind)}
    settings.update(arrays)
    gain = kind(**settings)
    notes = dict(info["verdict"]), dict(info["diagnostics"])
    table = Table(gain, info["helped"] is True, *notes, exact=info.get("exact") is True)
    return table, info["fingerprint"]


def _read_array(model: ModelFile, name: str, dtype: str) -> NDArray[Any]:
    array = model.metadata[PREFIX + name]
    if not isinstance(array, Array) or array.length > MAX_ARRAY_LENGTH:
        raise ValueError(f"{name} is not an array of a fitting size")
    if np.dtype(SCALAR_FORMATS.get(array.element_type, "O")) != np.dtype(dtype):
        raise ValueError(f"{name} has the wrong type")
    return np.frombuffer(model.shards[0].read(array.span), dtype=dtype)
