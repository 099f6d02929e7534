"""Places where prose or code can be cut and still read as whole."""

import codecs
import re

_LOOK_BYTES = 200
_CHARACTER_BYTES = 4
_SENTENCE = re.compile(r"""[.!?…]["'”’)\]*_`]*$|[#@]\w+$|[\U0001f000-\U0001faff]$""")  # noqa: RUF001
_UNSPACED_SENTENCE = re.compile(r"[。！？।؟][」』）”]*$")  # noqa: RUF001
# A heading, a list's bare number or bullet, or a line that announces more.
_OPENS_MORE = re.compile(
    r"(?:^#+(?: .*)?|^\W*\d+[.)]|^[-*+]|^(?:\d+[.)] |[-*+] )?\*\*[^*]*\*\*|[:,(\[{]\**|^```\w+"
    r"|<tool_call>)$"
)
_GAP = re.compile(rb"(?<=\S)(?=\s)|(?<=[\x80-\xbf])(?=[^\x80-\xbf])")
_FENCE = re.compile(rb"^([ \t]*)(`{3,}|~{3,})([^`\n]*)$", re.MULTILINE)


def boundaries(text: bytes, start: int, end: int) -> list[int]:
    """The lengths from `start` to `end` at which a sentence or a line ends."""
    start = max(start, 0)
    gaps = [start, *(gap.start() for gap in _GAP.finditer(text, start, end + 1))]
    return [at for at in dict.fromkeys(gaps) if at <= end and ends_whole(text, at)]


def ends_whole(text: bytes, length: int) -> bool:
    """The next byte must be known."""
    before = text[max(0, length - _LOOK_BYTES) : length].decode(errors="replace")
    after = text[length : length + 1]
    kept = before.rstrip()
    line = kept.rpartition("\n")[2].strip()
    if not line or _OPENS_MORE.search(line):
        return False
    if after == b"\n" or "\n" in before[len(kept) :]:
        return True
    is_spaced = after.isspace() or kept != before or after == b"\xf0"
    return bool(_UNSPACED_SENTENCE.search(line) or (is_spaced and _SENTENCE.search(line)))


def fence_closer(text: bytes) -> bytes:
    """What closes the code fence that the text leaves open, if any."""
    closer, marks = b"", b""
    for indent, found, rest in _FENCE.findall(text):
        if not closer:
            closer, marks = indent + found, found
        elif found.startswith(marks) and not rest.strip():
            closer = b""
    return closer if not closer or text.endswith(b"\n") else b"\n" + closer


def ends_character(text: bytes | bytearray, length: int) -> bool:
    last = text[max(0, length - _CHARACTER_BYTES) : length]
    return codecs.utf_8_decode(last, "ignore", False)[1] == len(last)


def character_start(text: bytes, length: int, floor: int) -> int:
    """`length`, or a little less if that would split a character."""
    lengths = range(length, max(length - _CHARACTER_BYTES, floor - 1), -1)
    return next((each for each in lengths if ends_character(text, each)), length)
