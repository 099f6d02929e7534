"""What lasts from one chat to the next: its turns, and what was typed. See docs/format.md."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

from pykls._text import parse_json, read_text
from pykls.chat.saved import Chat, load_chat, save_chat
from pykls.cli.terminal.printing import wrapped_note
from pykls.gguf.atomic import atomic_output

_CHAT, _TYPED = "last-chat.json", "history.json"
_VERSION = 1
_MOST_LINES = 1000
_LONGEST_LINE = 10_000  # the file is written anew for each line, so it must stay small


def state_folder() -> Path:
    chosen = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (chosen if chosen.is_absolute() else Path.home() / ".local" / "state") / "pykls"


def last_chat() -> Chat:
    path = state_folder() / _CHAT
    if not path.exists():
        raise ValueError(f"there is no chat to continue, since {path} does not exist")
    return load_chat(path)


class History:
    """A file that cannot be read or written is left alone, with a notice, and the chat goes on."""

    def __init__(self, is_on: bool, resumed: Chat | None = None) -> None:
        self._files = {_CHAT, _TYPED} if is_on else set()
        self._stored = deepcopy(resumed)

    def typed(self) -> list[str]:
        if _TYPED in self._files:
            with self._trying(_TYPED) as path:
                return _load_typed(path)
        return []

    def add_typed(self, line: str) -> None:
        if _TYPED in self._files and len(line) <= _LONGEST_LINE:
            with self._trying(_TYPED) as path, _private_output(path) as pending:
                # Read again, since a chat in another window may have added to it.
                lines = [*(each for each in _load_typed(path) if each != line), line]
                record = {"pykls_history": _VERSION, "lines": lines[-_MOST_LINES:]}
                pending.write_text(json.dumps(record, ensure_ascii=False, indent=1), "utf-8")

    def store(self, chat: Chat) -> None:
        """A new chat replaces the last one only once it has a turn."""
        if _CHAT in self._files and chat != self._stored and (chat.turns or self._stored):
            with self._trying(_CHAT) as path, _private_output(path) as pending:
                if path.exists():
                    load_chat(path)  # a newer pykls may have written it
                save_chat(chat, pending)
                self._stored = deepcopy(chat)

    def say_how_to_resume(self) -> None:
        if _CHAT in self._files and self._stored:
            wrapped_note("[--continue goes on from the last whole turn]")

    @contextmanager
    def _trying(self, name: str) -> Iterator[Path]:
        try:
            yield state_folder() / name
        except (ValueError, OSError, RuntimeError) as error:  # the last, if there is no home
            self._files.remove(name)
            what = "this chat" if name == _CHAT else "what you type"
            wrapped_note(f"[{what} will not be stored: {error}]")


@contextmanager
def _private_output(path: Path) -> Iterator[Path]:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with atomic_output(path) as pending:  # whose own folder is private
        yield pending
        pending.chmod(0o600)


def _load_typed(path: Path) -> list[str]:
    if not path.exists():
        return []
    text = read_text(path)
    try:
        record = parse_json(text)
    except ValueError:
        record = None
    match record:
        case {"pykls_history": int(version)} if version > _VERSION:
            raise ValueError(f"{path} was saved by a newer pykls; upgrade to read it")
        case {"pykls_history": int(), "lines": list(lines)} if all(type(x) is str for x in lines):
            return lines
    raise ValueError(f"{path} is not a history of typed lines; remove it to start afresh")
