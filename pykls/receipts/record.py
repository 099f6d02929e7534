"""A receipt as plain JSON, and on disk. Writing one needs no pydantic, which is slow to load."""

import hashlib
import json
import os.path
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from pykls._text import parse_json, read_text
from pykls.gguf.atomic import atomic_output, check_output
from pykls.sampling.params import SamplingParams

Record = dict[str, Any]

VERSION = 2
MAX_BYTES = 8 * 2**20
_MAX_DEPTH = 16

_APART = ("seed", "logit_bias", "grammar", "logits_processor")
SETTINGS = [each.name for each in fields(SamplingParams) if each.name not in _APART]
_MIROSTAT = ("mirostat_mode", "mirostat_tau", "mirostat_eta")
_PENALTIES = ("repeat_penalty", "frequency_penalty", "presence_penalty", "last_n_tokens_size")
V1_PICKING = ["temperature", "top_k", "top_p", "min_p", "typical_p", *_MIROSTAT]
V1_SETTINGS = [*V1_PICKING, *_PENALTIES]


def normalized(value: Any) -> Any:
    """With whole numbers as integers, which is how jq and JavaScript write them."""
    if isinstance(value, dict):
        return {name: normalized(each) for name, each in value.items()}
    if isinstance(value, list):
        return [normalized(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def checksum(record: Record) -> str:
    """Of the values, however a tool has laid them out. It is no signature."""
    content = normalized({name: value for name, value in record.items() if name != "checksum"})
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def read_record(path: Path) -> Record:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
    record = parse_json(read_text(path, MAX_BYTES), _MAX_DEPTH, unique_keys=True)
    if isinstance(record, dict) and "pykls_receipt" in record:
        return record
    if isinstance(record, dict) and "choices" in record:
        raise ValueError("it is a server's whole response; save only choices[0].receipt")
    raise ValueError("it is no JSON object with a field pykls_receipt")


def check_can_save(path: Path) -> None:
    """A receipt replaces an earlier one, but no other file."""
    check_output(path)
    with suppress(ValueError):
        if not path.exists() or not path.stat().st_size or read_record(path):
            return
    raise ValueError(f"{path} is not a receipt; it is left as it is, so choose another name")


def save_receipt(record: Record, path: Path) -> None:
    """A field to a line, in ASCII, which no editor's encoding and no terminal can misread."""
    path = Path(os.path.realpath(path))  # Path's own raises RuntimeError on a loop of links
    check_can_save(path)
    lines = (f' "{name}": {json.dumps(value)}' for name, value in record.items())
    with atomic_output(path) as pending:
        pending.write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())
        if path.exists():
            pending.chmod(path.stat().st_mode)
