"""A chat on disk. docs/format.md describes it."""

import json
import os.path
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from pykls._text import parse_json, read_text
from pykls.gguf.atomic import atomic_output

MAX_BYTES = 64 * 2**20
_ROLES = ("user", "assistant")


@dataclass
class Chat:
    system: str = ""
    turns: list[tuple[str, str]] = field(default_factory=list)  # questions and their replies


@dataclass
class _Message:
    role: str
    content: str


@dataclass
class _Record:
    pykls_chat: Literal[1]  # the version
    messages: list[_Message]


def save_chat(chat: Chat, path: Path) -> None:
    """Replaces an earlier chat, but no other file."""
    path = Path(os.path.realpath(path))  # Path's own raises RuntimeError on a loop of links
    if path.is_file() and path.stat().st_size:
        try:
            load_chat(path)
        except ValueError as error:
            raise ValueError(f"{error}; it is left as it is, so choose another name") from None
    said = [("system", chat.system)] if chat.system else []
    said += [pair for turn in chat.turns for pair in zip(_ROLES, turn, strict=True)]
    record = asdict(_Record(1, [_Message(*each) for each in said]))
    data = json.dumps(record, ensure_ascii=False, indent=1).encode() + b"\n"
    if len(data) > MAX_BYTES:
        raise ValueError(f"this chat is over the limit of {MAX_BYTES >> 20} MiB for a saved one")
    with atomic_output(path) as pending:
        pending.write_bytes(data)
        if path.exists():
            pending.chmod(path.stat().st_mode)


def load_chat(path: Path) -> Chat:
    from pydantic import TypeAdapter, ValidationError  # slow to load

    text = read_text(path, MAX_BYTES)
    try:
        messages = TypeAdapter(_Record).validate_python(parse_json(text)).messages
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("pykls_chat",) and isinstance(first["input"], int):
            raise ValueError(f"{path} was saved by a newer pykls; upgrade to read it") from None
        place = ".".join(map(str, first["loc"]))
        cause = f"{place}: {first['msg']}" if place else "it is no JSON object"
        raise ValueError(f"{path} is not a saved chat: {cause}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not a saved chat: {error}") from None
    start = int(bool(messages) and messages[0].role == "system")
    for at, message in enumerate(messages[start:]):
        if message.role != (role := _ROLES[at % 2]):
            raise ValueError(f"message {start + at + 1} of {path} should be from the {role}")
    # JSON can spell half a character, which no tokenizer takes.
    contents = [each.content.encode(errors="replace").decode() for each in messages]
    system = contents.pop(0) if start else ""
    if len(contents) % 2:
        raise ValueError(f"the last message of {path} has no reply")
    return Chat(system, list(zip(contents[::2], contents[1::2], strict=True)))
