"""Places where an answer can be cut and still read as whole."""

import codecs
import re
from collections.abc import Iterable

from pykls.decoding.answer import Answer

_LOOK_BYTES = 200
_CHARACTER_BYTES = 4
_SENTENCE = re.compile(r"""[.!?…]["'”’)\]*_`]*$""")  # noqa: RUF001
_UNSPACED_SENTENCE = re.compile(r"[。！？।؟][」』）”]*$")  # noqa: RUF001
# A heading, a list's bare number or bullet, or a line that announces more.
_OPENS_MORE = re.compile(r"(?:^#.*|^\W*\d+[.)]|^[-*+]|^\*\*[^*]*\*\*|[:,(\[{]\**)$")
_FENCE = re.compile(rb"^([ \t]*)(`{3,}|~{3,})([^`\n]*)$", re.MULTILINE)


def first_boundary(answer: Answer, lengths: Iterable[int]) -> int | None:
    return next((length for length in lengths if ends_whole(answer, length)), None)


def ends_whole(answer: Answer, length: int) -> bool:
    """Whether the first `length` tokens end a sentence or a line. The next token must be known."""
    end = answer.offset(length)
    before = answer.data[max(0, end - _LOOK_BYTES) : end].decode(errors="replace")
    after = answer.data[end : end + 1]
    text = before.rstrip()
    line = text.rpartition("\n")[2].strip()
    if not line or _OPENS_MORE.search(line):
        return False
    if after == b"\n" or "\n" in before[len(text) :]:
        return True
    is_spaced = after.isspace() or text != before
    return bool(_UNSPACED_SENTENCE.search(line) or (is_spaced and _SENTENCE.search(line)))


def fence_closer(answer: Answer, length: int) -> bytes:
    """What closes the code fence that the first `length` tokens leave open, if any."""
    text = answer.data[answer.offset(answer.block.extent) : answer.offset(length)]
    closer, marks = b"", b""
    for indent, found, rest in _FENCE.findall(text):
        if not closer:
            closer, marks = indent + found, found
        elif found.startswith(marks) and not rest.strip():
            closer = b""
    return closer if not closer or text.endswith(b"\n") else b"\n" + closer


def ends_character(answer: Answer, length: int) -> bool:
    end = answer.offset(length)
    last = answer.data[max(0, end - _CHARACTER_BYTES) : end]
    return codecs.utf_8_decode(last, "ignore", False)[1] == len(last)


def character_start(answer: Answer, length: int, floor: int) -> int:
    """`length`, or a little less if that would split a character."""
    lengths = range(length, max(length - _CHARACTER_BYTES, floor - 1), -1)
    return next((each for each in lengths if ends_character(answer, each)), length)
