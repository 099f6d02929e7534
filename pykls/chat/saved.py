"""A chat on disk. docs/format.md describes it."""

import json
import os.path
from dataclasses import dataclass, field
from pathlib import Path

from pykls._text import parse_json, read_text
from pykls.gguf.atomic import atomic_output

MAX_BYTES = 64 * 2**20
_VERSION_KEY = "pykls_chat"
_VERSION = 1
_ROLES = ("user", "assistant")


@dataclass
class Chat:
    system: str = ""
    turns: list[tuple[str, str]] = field(default_factory=list)  # questions and their replies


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
    messages = [{"role": role, "content": content} for role, content in said]
    record = {_VERSION_KEY: _VERSION, "messages": messages}
    data = json.dumps(record, ensure_ascii=False, indent=1).encode() + b"\n"
    if len(data) > MAX_BYTES:
        raise ValueError(f"this chat is over the limit of {MAX_BYTES >> 20} MiB for a saved one")
    with atomic_output(path) as pending:
        pending.write_bytes(data)
        if path.exists():
            pending.chmod(path.stat().st_mode)


def load_chat(path: Path) -> Chat:
    text = read_text(path, MAX_BYTES)
    try:
        record = parse_json(text)
    except ValueError as error:
        raise ValueError(f"{path} is not a saved chat: {error}") from None
    version = record.get(_VERSION_KEY) if isinstance(record, dict) else None
    if not isinstance(version, int) or not isinstance(record.get("messages"), list):
        raise ValueError(f"{path} is not a saved chat")
    if version > _VERSION:
        raise ValueError(f"{path} was saved by a newer pykls; upgrade to read it")
    messages = record["messages"]
    has_system = bool(messages) and _content(messages[0], "system") is not None
    contents = []
    for index, message in enumerate(messages):
        role = "system" if index < has_system else _ROLES[(index - has_system) % 2]
        if (content := _content(message, role)) is None:
            raise ValueError(f"message {index + 1} of {path} should be text from the {role}")
        contents.append(content)
    system = contents.pop(0) if has_system else ""
    if len(contents) % 2:
        raise ValueError(f"the last message of {path} has no reply")
    return Chat(system, list(zip(contents[::2], contents[1::2], strict=True)))


def _content(message: object, role: str) -> str | None:
    if not isinstance(message, dict) or message.get("role") != role:
        return None
    content = message.get("content")
    # JSON can spell half a character, which no tokenizer takes.
    return content.encode(errors="replace").decode() if isinstance(content, str) else None
