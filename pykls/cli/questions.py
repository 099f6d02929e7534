"""Where the user's messages come from."""

import os
import sys
import unicodedata
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from pykls.files.text import decode_text

MAX_PIPED_BYTES = 32 * 2**20

_EXIT_COMMANDS = ("/exit", "/quit", "/bye")


def argument_text(value: str, flag: str) -> str:
    """Python lets bytes that are not text through in arguments, but no tokenizer takes them."""
    try:
        value.encode()
    except UnicodeEncodeError:
        return decode_text(os.fsencode(value), flag)
    return value


def single_question(prompt: str | None) -> str | None:
    """The `-p` text and piped input as one message, or None if the user is there to type."""
    piped = sys.stdin is not None and not sys.stdin.isatty()
    if prompt is None and not piped:
        return None
    parts = [argument_text(prompt or "", "-p")]
    if piped:
        data = sys.stdin.buffer.read(MAX_PIPED_BYTES + 1)
        if len(data) > MAX_PIPED_BYTES:
            raise ValueError(f"the piped input is over the limit of {MAX_PIPED_BYTES >> 20} MiB")
        text = unicodedata.normalize("NFC", decode_text(data, "the piped input"))
        parts.append(text.strip("\n").rstrip())
    question = "\n\n".join(part for part in parts if part.strip())
    if not question:
        raise ValueError("the prompt is empty; give one with -p, or pipe one in")
    return question


def typed_questions() -> Iterator[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=output)
    while True:
        try:
            line = session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if line.strip() in _EXIT_COMMANDS:
            return
        if line.strip():
            yield line
