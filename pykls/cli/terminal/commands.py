"""Lines of a chat that begin with a slash."""

import mimetypes
import os.path
import re
import sys
from collections.abc import Callable, Generator
from difflib import get_close_matches
from pathlib import Path

from pykls._text import read_text
from pykls.chat.conversation import Conversation
from pykls.chat.model import ChatModel
from pykls.chat.saved import Chat, load_chat, save_chat
from pykls.cli.terminal.answers import erased_passages
from pykls.cli.terminal.printing import can_erase, counted, note_row, terminal_size, wrapped_note
from pykls.cli.terminal.questions import MAX_MESSAGE_BYTES, as_message
from pykls.cli.terminal.settings import run_set
from pykls.engine.events import Event
from pykls.guard.early_exit import Budget

HELP = {
    "/set [NAME VALUE]": "show or change the sampling settings",
    "/system [TEXT]": 'show or change the system prompt; "" removes it',
    "/undo": "take back your last message and its answer",
    "/regen": "replace the last answer with a new one",
    "/erased": "show what the guard erased from the last answer",
    "/guard on|off": "turn the guard on or off",
    "/think HOW": "on, off, auto (until the answer settles), N tokens, hide or show",
    "/clear": "start afresh, with the same system prompt",
    "/read FILE": "add a text file to your next message",
    "/save FILE": "save the chat",
    "/load FILE": "go on with a saved chat",
    "/help": "show this",
    "/exit": "end the chat",
}
NAMES = [usage.partition(" ")[0] for usage in HELP]
_ALIASES = {"/quit": "/exit", "/bye": "/exit", "/?": "/help"}
# A second slash makes the first word a path or a comment, and so does a star.
_COMMAND = re.compile(r"(/(?!\*)[^\s/]*)(?:\s+(.*))?", re.DOTALL)
_AS_TEXT = "To send a line that begins with a slash, type a space first."
_SHOWN_CHARS = 200
_THINKING: dict[str, Budget] = {"on": None, "off": 0, "auto": "auto"}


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
        _refuse_slips(line)
        command = _COMMAND.fullmatch(line.rstrip())
        # Pasted text is a message, whatever it begins with. Only a system prompt has lines too.
        if command is None or ("\n" in command[0] and command[1] != "/system"):
            self._ask(line[1:] if line.startswith(" /") and "\n" not in line else line)
            return True
        name, argument = _ALIASES.get(command[1], command[1]), command[2] or ""
        plain = {"/undo": self._undo, "/regen": self._regen, "/erased": self._erased}
        plain |= {"/clear": self._clear}
        with_text = {"/set": self._set, "/system": self._system, "/guard": self._guard}
        with_text |= {"/think": self._think}
        with_file = {"/read": self._read, "/save": self._save, "/load": self._load}
        if name not in NAMES:
            close = get_close_matches(name.lower(), NAMES, n=1, cutoff=0.7)
            hint = f"did you mean {close[0]}?" if close else "/help lists them."
            raise ValueError(f"there is no command {_shortened(name)}; {hint} {_AS_TEXT}")
        if name in with_file:
            with_file[name](_path(name, argument))
        elif name in with_text:
            with_text[name](argument)
        elif name == "/help":
            _help()
        elif argument:
            raise ValueError(f"nothing may follow {command[1]}. {_AS_TEXT}")
        elif name in plain:
            plain[name]()
        return name != "/exit"

    def _ask(self, line: str) -> None:
        question = "\n\n".join([*self._attached, line])
        turns = self._conversation.chat.turns
        before = len(turns)
        try:
            self._show(self._conversation.ask(question))
        finally:
            if len(turns) > before:  # else it failed or was stopped, and the files wait
                self._attached.clear()

    def _set(self, argument: str) -> None:
        run_set(self._conversation, argument)

    def _system(self, text: str) -> None:
        if text:
            self._conversation.set_system(_unquoted(text))
        if not (system := self._conversation.chat.system):
            wrapped_note("[there is no system prompt, unless the template adds its own]")
        elif text:
            wrapped_note("[the system prompt is set, and the chat goes on]")
        else:
            wrapped_note(system, dim=False)

    def _undo(self) -> None:
        if self._attached:
            self._attached.pop()
            wrapped_note("[took back the file that you read last]")
            return
        question = " ".join(_shortened(self._conversation.undo()).split())
        left = counted(len(self._conversation.chat.turns), "turn")
        wrapped_note(f'[took back "{question}" and its answer, which leaves {left}]')

    def _regen(self) -> None:
        self._show(self._conversation.ask_again())

    def _guard(self, state: str) -> None:
        if (state := state.lower()) not in ("on", "off", ""):
            raise ValueError("/guard takes on or off")
        if state:
            self._llm.is_guarded = state == "on"
        wrapped_note(f"[the guard is {'on' if self._llm.is_guarded else 'off'}]")

    def _think(self, how: str) -> None:
        llm, conversation = self._llm, self._conversation
        how = "on" if how == "-1" else how.lower()
        if how in ("hide", "show"):
            conversation.shows_thought = how == "show"
        elif how in _THINKING or how.isdecimal():
            llm.think(_THINKING[how] if how in _THINKING else int(how))
        elif how:
            raise ValueError("/think takes on, off, auto, a number of tokens, hide or show")
        tokens = llm.guard.budget.tokens
        named = (name for name, each in _THINKING.items() if each == tokens)
        state = next(named, f"limited to {tokens} tokens")
        hidden = "" if conversation.shows_thought else ", and hidden"
        remark = "" if llm.template.reasoning else ", but this model's template has no thinking"
        wrapped_note(f"[thinking is {state}{hidden}{remark}]")

    def _erased(self) -> None:
        passages = erased_passages(self._conversation.trace)
        for number, text in enumerate(passages, 1):
            wrapped_note(f"[erased, {number} of {len(passages)}]")
            wrapped_note(text.strip("\n"), dim=False)
        if not passages:
            wrapped_note("[nothing was erased from the last answer]")

    def _clear(self) -> None:
        self._conversation.resume(Chat(self._conversation.chat.system))
        self._attached.clear()
        wrapped_note("[the chat is empty]")

    def _read(self, path: Path) -> None:
        try:
            text = as_message(read_text(path, MAX_MESSAGE_BYTES))
        except ValueError:
            if path.is_file() and _is_binary(path):
                raise ValueError(f"{path} is not a text file, and pykls reads only text") from None
            raise
        if not text:
            raise ValueError(f"{path} is empty")
        self._conversation.check_fits("\n\n".join([*self._attached, text]))
        self._attached.append(text)
        wrapped_note(
            f"[{counted(len(text), 'character')} of {path} will go with your next message]"
        )

    def _save(self, path: Path) -> None:
        chat = self._conversation.chat
        if not chat.turns and os.path.lexists(path):
            raise ValueError(f"the chat is empty, so {path} was left as it is")
        save_chat(chat, path)
        wrapped_note(f"[saved {counted(len(chat.turns), 'turn')} to {path}]")

    def _load(self, path: Path) -> None:
        chat = load_chat(path)
        self._conversation.resume(chat)
        self._attached.clear()
        recap(chat, str(path))


def recap(chat: Chat, origin: str) -> None:
    wrapped_note(f"[loaded {counted(len(chat.turns), 'turn')} from {origin}]")
    for question, reply in chat.turns[-1:]:
        wrapped_note(f"> {_shortened(question)}")
        if can_erase(sys.stderr):
            from pykls.cli.terminal.screen import Screen  # rich is slow to load

            screen = Screen(sys.stderr, lambda: terminal_size(sys.stderr))
            screen.become(reply)
            screen.finish()
        else:
            wrapped_note(_shortened(reply))


def _is_binary(path: Path) -> bool:
    """As opposed to text in an encoding that we do not read, which its owner can save anew."""
    with path.open("rb") as file:
        start = file.read(8192)
    is_named_as_text = (mimetypes.guess_type(path)[0] or "").startswith("text/")
    return not is_named_as_text and (b"\0" in start or start.startswith(b"%PDF"))


def _refuse_slips(text: str) -> None:
    """These are commands, though they look like a path or like pasted text."""
    known, lines = {*NAMES, *_ALIASES}, [each for each in text.splitlines() if each.strip()]
    if len(lines) > 1 and all(each.partition(" ")[0] in known for each in lines):
        raise ValueError("give one command at a time")
    before_slash = re.match(r"/[^/]*(?=/)", text)
    if len(lines) == 1 and before_slash and before_slash[0] in known:
        raise ValueError(f"a space or nothing must follow {before_slash[0]}. {_AS_TEXT}")


def _help() -> None:
    for usage, meaning in HELP.items():
        note_row(f"{usage:19}", meaning)
    wrapped_note("Alt-Enter starts a new line. Tab completes commands and paths.", dim=False)
    wrapped_note(_AS_TEXT, dim=False)


def _path(command: str, argument: str) -> Path:
    """Terminals quote or escape a path that is dropped on them."""
    if not argument:
        example = "notes.txt" if command == "/read" else "chat.json"
        raise ValueError(f"{command} needs a file, as in {command} {example}")
    if len(argument) > 2 and argument[0] == argument[-1] and argument[0] in "'\"":
        argument = argument[1:-1]
    elif os.name != "nt":
        argument = re.sub(r"\\(\W)", r"\1", argument)
    return Path(os.path.expanduser(argument))  # noqa: PTH111 (Path's raises on an unknown user)


def _unquoted(text: str) -> str:
    """Quotes that belong to a part of the text stay."""
    is_quoted = text[0] in "'\"" and text.find(text[0], 1) == len(text) - 1
    return text[1:-1] if is_quoted else text


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARS else text[:_SHOWN_CHARS] + "…"
