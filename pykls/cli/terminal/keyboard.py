"""What the user types in a chat."""

import sys
from collections.abc import Callable, Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from pykls.cli.sampling import SETTINGS
from pykls.cli.terminal.commands import HELP, NAMES
from pykls.engine.events import Event


class _CommandCompleter(Completer):
    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if space and f"{name} FILE" in HELP:
            yield from PathCompleter(expanduser=True).get_completions(Document(argument), event)
        elif name == "/set" and space:
            yield from _completions(argument.rpartition(" ")[2], SETTINGS)
        elif name.startswith("/") and not space:
            yield from _completions(name, NAMES)


def _completions(start: str, words: Iterable[str]) -> list[Completion]:
    return [Completion(each, -len(start)) for each in words if each.startswith(start)]


def watching_for_tab(events: Iterable[Event], on_tab: Callable[[], None]) -> Iterator[Event]:
    """Other keys wait for the next prompt."""
    keyboard = create_input()
    for event in events:
        for press in keyboard.read_keys():
            if press.key == Keys.Tab:
                on_tab()
            else:
                store_typeahead(keyboard, [press])
        yield event


def typed_lines(earlier: list[str]) -> Iterator[str]:
    """Pasted text comes whole, however many lines it has."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        "> ",
        history=InMemoryHistory(earlier),
        key_bindings=keys,
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
        completer=_CommandCompleter(),
        complete_while_typing=False,
        complete_style=CompleteStyle.READLINE_LIKE,  # a menu has no room in the last row
    )
    while True:
        try:
            line = session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if line.strip():
            # Windows' console gives an emoji as two halves.
            yield line.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
