"""Messages that come from arguments, pipes and files."""

import os
import sys
import unicodedata

from pykls._text import decode_text

MAX_MESSAGE_BYTES = 32 * 2**20


def as_message(file_text: str) -> str:
    """Spaces within it stay, since they matter in code."""
    return unicodedata.normalize("NFC", file_text).strip("\n").rstrip()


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
        data = sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 1)
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"the piped input is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
        parts.append(as_message(decode_text(data, "the piped input")))
    question = "\n\n".join(part for part in parts if part.strip())
    if not question:
        raise ValueError("the prompt is empty; give one with -p, or pipe one in")
    return question
