"""Lines of a chat that begin with a slash."""

import os.path
import re
from collections.abc import Callable, Generator
from pathlib import Path

from pykls._text import read_text
from pykls.chat.conversation import Conversation
from pykls.chat.model import ChatModel
from pykls.chat.saved import Chat, load_chat, save_chat
from pykls.cli.terminal.answers import erased_passages
from pykls.cli.terminal.printing import counted, note
from pykls.cli.terminal.questions import MAX_MESSAGE_BYTES, as_message
from pykls.engine.events import Event

HELP = {
    "/regen": "write the last answer again",
    "/erased": "show what the guard erased from the last answer",
    "/guard on|off": "turn the guard on or off",
    "/clear": "start afresh, with the same system prompt",
    "/read FILE": "add a text file to your next message",
    "/save FILE": "save the chat",
    "/load FILE": "go on with a saved chat",
    "/help": "show this",
    "/exit": "end the chat",
}
_EXITS = ("/exit", "/quit", "/bye")
# One line, so that neither a path nor pasted code is taken for a command.
_COMMAND = re.compile(r"(/[a-z?]+)(?:[ \t]+(.*))?")
_SHOWN_CHARS = 200


class Commands:
    def __init__(
        self,
        llm: ChatModel,
        conversation: Conversation,
        show: Callable[[Generator[Event, None, None]], object],
    ) -> None:
        self._llm = llm
        self._conversation = conversation
        self._show = show
        self._attached: list[str] = []

    def run(self, line: str) -> bool:
        """Obey a command, or answer a message. False if the chat is over."""
        command = _COMMAND.fullmatch(line.rstrip())
        if command is None:
            self._ask(line)
            return True
        name, argument = command[1], command[2] or ""
        if name in _EXITS and not argument:
            return False
        plain = {"/regen": self._regen, "/clear": self._clear, "/erased": self._erased}
        plain |= {"/help": _help, "/?": _help}
        with_file = {"/read": self._read, "/save": self._save, "/load": self._load}
        if name in with_file:
            with_file[name](_path(name, argument))
        elif name == "/guard":
            self._guard(argument.lower())
        elif argument:  # such as "/tmp is full, why?"
            self._ask(line)
        elif name in plain:
            plain[name]()
        else:
            raise ValueError(f"there is no command {name}; /help lists them")
        return True

    def _ask(self, line: str) -> None:
        question = "\n\n".join([*self._attached, line])
        turns = self._conversation.chat.turns
        before = len(turns)
        try:
            self._show(self._conversation.ask(question))
        finally:
            if len(turns) > before:  # else it failed or was stopped, and the files wait
                self._attached.clear()

    def _regen(self) -> None:
        self._show(self._conversation.ask_again())

    def _guard(self, state: str) -> None:
        if state not in ("on", "off", ""):
            raise ValueError("/guard takes on or off")
        if state:
            self._llm.is_guarded = state == "on"
        note(f"[the guard is {'on' if self._llm.is_guarded else 'off'}]")

    def _erased(self) -> None:
        passages = erased_passages(self._conversation.trace)
        for number, text in enumerate(passages, 1):
            note(f"[erased, {number} of {len(passages)}]")
            note(text.strip("\n"), dim=False)
        if not passages:
            note("[nothing was erased from the last answer]")

    def _clear(self) -> None:
        self._conversation.resume(Chat(self._conversation.chat.system))
        self._attached.clear()
        note("[the chat is empty]")

    def _read(self, path: Path) -> None:
        text = as_message(read_text(path, MAX_MESSAGE_BYTES))
        if not text:
            raise ValueError(f"{path} is empty")
        self._conversation.check_fits("\n\n".join([*self._attached, text]))
        self._attached.append(text)
        note(f"[{counted(len(text), 'character')} of {path} will go with your next message]")

    def _save(self, path: Path) -> None:
        chat = self._conversation.chat
        save_chat(chat, path)
        note(f"[saved {counted(len(chat.turns), 'turn')} to {path}]")

    def _load(self, path: Path) -> None:
        chat = load_chat(path)
        self._conversation.resume(chat)
        note(f"[loaded {counted(len(chat.turns), 'turn')} from {path}]")
        for question, reply in chat.turns[-1:]:
            note(f"> {_shortened(question)}\n{_shortened(reply)}")


def _help() -> None:
    for usage, meaning in HELP.items():
        note(f"{usage:15}{meaning}", dim=False)
    note("Alt-Enter starts a new line. Tab completes commands and paths.", dim=False)


def _path(command: str, argument: str) -> Path:
    """Terminals quote or escape a path that is dropped on them."""
    if not argument:
        raise ValueError(f"{command} needs a file, as in {command} chat.json")
    if len(argument) > 2 and argument[0] == argument[-1] and argument[0] in "'\"":
        argument = argument[1:-1]
    elif os.name != "nt":
        argument = re.sub(r"\\(\W)", r"\1", argument)
    return Path(os.path.expanduser(argument))  # noqa: PTH111 (Path's raises on an unknown user)


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARS else text[:_SHOWN_CHARS] + "…"
