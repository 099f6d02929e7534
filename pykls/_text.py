"""Text as people save it."""

import json
import os
import re
import shlex
import subprocess
from itertools import accumulate
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 512 * 2**20
MAX_JSON_DEPTH = 256
_NOT_STRUCTURE = re.compile(r'[^][{}"]+')

# For a command that the user may paste.
shell_line = subprocess.list2cmdline if os.name == "nt" else shlex.join


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    if path.is_dir() or not path.exists():
        raise ValueError(f"{path} {'is a folder' if path.exists() else 'does not exist'}")
    with path.open("rb") as file:
        too_large = path.stat().st_size > max_bytes
        data = b"" if too_large else file.read(max_bytes + 1)
    if too_large or len(data) > max_bytes:
        raise ValueError(f"{path} is over the limit of {max_bytes >> 20} MiB; use a part of it")
    return decode_text(data, str(path))


def decode_text(data: bytes, origin: str) -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 with a byte order mark, and make all line ends LF."""
    # It names a byte order only where it guesses from NULs, which `find -print0` also writes.
    encoding = json.detect_encoding(data)
    try:
        text = data.decode("utf-8" if encoding.endswith(("-le", "-be")) else encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{origin} is not {error.encoding.upper()} text (at byte {error.start}); "
            "save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{origin} holds NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(
    text: str | bytes,
    max_depth: int = MAX_JSON_DEPTH,
    strict: bool = True,
    unique_keys: bool = False,
) -> Any:
    """Refuses deep nesting unparsed, since finalizers that run at the recursion limit fail."""
    if isinstance(text, bytes):
        text = text.decode(json.detect_encoding(text), "surrogatepass")  # as json.loads does
    marks = _NOT_STRUCTURE.sub("", text.replace("\\\\", "").replace('\\"', ""))
    brackets = "".join(marks.split('"')[::2])
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    if any(depth > max_depth for depth in depths):
        raise ValueError(f"it nests deeper than {max_depth} levels")
    return json.loads(text, strict=strict, object_pairs_hook=_unique if unique_keys else None)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the field {key!a:.60} comes twice")
        found[key] = value
    return found
