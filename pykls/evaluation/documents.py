"""Text files for calibrating and measuring: plain, or JSON Lines of documents or chats."""

import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pykls._text import parse_json

# Plain text marks no documents, so runs of lines of this length stand in for them.
SECTION_CHARS = 2000

_TEXT_FIELDS = ("text", "content", "document", "generated_text")
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Document:
    text: str
    # For a chat, the roles and contents of the messages that `text` answers.
    prompt: tuple[tuple[str, str], ...] = ()


def is_json_lines(path: Path, text: str) -> bool:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return True
    try:
        return isinstance(parse_json(text.lstrip().partition("\n")[0]), dict)
    except ValueError:
        return False


def split_documents(path: Path, text: str) -> list[Document]:
    """In order, without copies, which would carry fitted text into the part that judges it."""
    found = _records(path, text) if is_json_lines(path, text) else _sections(text)
    return list(dict.fromkeys(document for document in found if document.text.strip()))


def _sections(text: str) -> Iterator[Document]:
    # Blank lines and spaces at line ends depend on who saved the file.
    lines = (line.replace("\N{NO-BREAK SPACE}", " ").rstrip() for line in text.split("\n"))
    text = unicodedata.normalize("NFC", "\n".join(filter(None, lines)))
    start = 0
    while start < len(text):
        least, most = start + SECTION_CHARS, start + 4 * SECTION_CHARS
        breaks = (text.find(mark, least, most) for mark in "\n ")
        end = next((at for at in breaks if at >= 0), most)
        yield Document(text[start:end].lstrip("\n"))
        start = end


def _records(path: Path, text: str) -> Iterator[Document]:
    whole_file = path.suffix.lower() == ".json" and text.lstrip().startswith("[")
    for number, line in enumerate([text] if whole_file else text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            parsed = parse_json(line)
            for record in parsed if whole_file else [parsed]:
                yield _document(record)
        except json.JSONDecodeError as error:
            place = error.lineno if whole_file else number
            raise ValueError(f"{path}, line {place}, is not valid JSON: {error.msg}") from None
        except ValueError as error:
            raise ValueError(f"{path}{'' if whole_file else f', line {number}'}: {error}") from None


def _document(record: object) -> Document:
    if isinstance(record, dict):
        fields = {str(name).strip().lower(): value for name, value in record.items()}
        name = next((name for name in _CHAT_FIELDS + _TEXT_FIELDS if name in fields), None)
        if name is None:
            raise ValueError(
                f'expected "text" or "messages", found {", ".join(record) or "nothing"}'
            )
        record = fields[name]
    if not isinstance(record, list):
        return Document(_text(record))
    messages = [_message(each) for each in record]
    while messages and messages[-1][0] != "assistant":
        messages.pop()
    if not messages:
        raise ValueError("the chat has no assistant's message to measure")
    return Document(messages[-1][1], tuple(messages[:-1]))


def _message(message: object) -> tuple[str, str]:
    if not isinstance(message, dict) or not ("role" in message or "from" in message):
        raise ValueError('each message needs "role" and "content"')
    role = _text(message.get("role", message.get("from"))).strip().lower()
    content = message.get("content", message.get("value"))
    if isinstance(content, list):  # parts, of which only text can be read
        content = "".join(_text(part.get("text")) for part in content if isinstance(part, dict))
    return _SHAREGPT_ROLES.get(role, role), _text(content)


def _text(value: object) -> str:
    if value is not None and not isinstance(value, str):
        raise ValueError(f"expected text, found {type(value).__name__}")
    # JSON can spell half of a character, which no tokenizer takes.
    text = (value or "").encode(errors="replace").decode().replace("\r\n", "\n")
    return unicodedata.normalize("NFC", text)
