"""Cuts an answer into lines, sentences or cells, and says how new each is."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_LONGEST_ITEM = 320
# From the coarsest to the finest. Each match ends an item.
_DELIMITERS = [
    re.compile(each)
    for each in (
        rb"""\n\s*\n|\n|(?<=[^\d\s][.!?]) +|(?<=[^\d\s][.!?]["')*]) +"""
        rb"|\xe3\x80\x82|\xef\xbc[\x81\x9f]",  # Chinese and Japanese stops
        rb"\}, *|\], *|</tr>|\\\\",
        rb"[,;|&\t] *|</\w+>|\xe3\x80\x81|\xef\xbc\x8c",
        rb"\s+",
        rb"(?=\xf0\x9f|\xe2[\x98-\x9e]|#)",  # before an emoji or a hashtag
    )
]
_LIST_MARKER = re.compile(rb"^(?:[#*]* ?(\d{1,7})[.)]\**|[-*+]|\xe2\x80\xa2) ")
_TAG = rb"[#@][\w\x80-\xff]+|\xf0\x9f..|\xe2[\x98-\xac].|\xef\xb8\x8f|\xe2\x80\x8d"
_TAGS = re.compile(rb"(?:(?:%s) ?)+" % _TAG)
_NUMBER = re.compile(rb"-?\d+(?:[.,]\d+)*")
_TERMS = re.compile(rb"(0\W{1,4})\1+")  # a sum is the same sum, however long it grows
_PROSE = re.compile(rb"(?:[a-z\x80-\xff']+[,:;]? ){3}")
_WORD = re.compile(rb"[\xe0-\xff][\x80-\xbf]+|[\w\x80-\xdf]+")
_NAME = re.compile(rb"[\xe0-\xff][\x80-\xbf]+|[a-z\x80-\xdf]+")
_SHORT_WORD = 3
_SHORTEST_SENTENCE = 24
_RECENT_BYTES = 4096


class Item(NamedTuple):
    start: int
    end: int
    indent: int
    text: bytes  # without its list marker, case or spacing
    copy: int  # 1 for the first item with this text
    lap: int  # 1 for the first item with this text, numbers and tags apart
    number: int | None  # its marker's
    is_listed: bool
    is_tag: bool  # a hashtag or an emoji
    is_prose: bool
    new_words: int  # numbers included
    has_new_name: bool  # a new word that is no number or tag
    is_echo: bool  # prose, most of whose phrases came before


def split_items(text: bytes, start: int) -> list[Item]:
    copies: Counter[bytes] = Counter()
    laps: Counter[bytes] = Counter()
    seen: set[object] = set()  # words, phrases and names
    items = []
    for first, end in _spans(text, start, len(text), 0):
        raw = text[first:end]
        if not (plain := b" ".join(raw.lower().split())):
            continue
        marker = _LIST_MARKER.match(plain)
        plain = plain[marker.end() :] if marker else plain
        pattern = _TERMS.sub(rb"\1", _NUMBER.sub(b"0", _TAGS.sub(b"#", plain)))
        copies[plain] += 1
        laps[pattern] += 1
        words = _WORD.findall(plain)
        telling = {word for word in words if len(word) > _SHORT_WORD or not word.isalpha()}
        phrases = set(zip(words, words[1:], words[2:], strict=False))
        is_prose = _PROSE.search(plain) is not None
        names = {(name,) for name in _NAME.findall(pattern)}
        items.append(
            Item(
                first,
                end,
                indent=len(raw) - len(raw.lstrip(b" \t")),
                text=plain,
                copy=copies[plain],
                lap=laps[pattern],
                number=int(marker[1]) if marker and marker[1] else None,
                is_listed=marker is not None,
                is_tag=_TAGS.fullmatch(plain) is not None,
                is_prose=is_prose,
                new_words=len(telling - seen),
                has_new_name=not names <= seen,
                is_echo=2 * len(phrases - seen) <= len(words) - 2 and is_prose,
            )
        )
        seen.update(telling, phrases, names)
    return items


def _spans(text: bytes, start: int, end: int, level: int) -> Iterator[tuple[int, int]]:
    if level == len(_DELIMITERS) or (level and end - start <= _LONGEST_ITEM):
        yield start, end
        return
    for found in _DELIMITERS[level].finditer(text, start, end):
        yield from _spans(text, start, found.end(), level + 1)
        start = found.end()
    yield from _spans(text, start, end, level + 1)


def last_number(text: bytearray) -> int:
    """The marker of the last whole line, or 0."""
    end = text.rfind(b"\n", max(len(text) - _LONGEST_ITEM, 0))
    start = text.rfind(b"\n", max(end - _LONGEST_ITEM, 0), max(end, 0)) + 1
    marker = _LIST_MARKER.match(text[start:end][:_LONGEST_ITEM]) if start else None
    return int(marker[1] or 0) if marker else 0


def ends_in_padding(text: bytearray, start: int) -> int | None:
    """Where the last sentence begins, if it has just ended and said next to nothing new."""
    if text[-1:] not in b".!?\n" or text[-2:-1].isdigit() or text.count(b"```", start) % 2:
        return None
    start = max(start, len(text) - _RECENT_BYTES)
    for last in split_items(bytes(text[start:]), 0)[-1:]:
        # An item of a list may well differ from the others in one word.
        is_padding = last.is_echo and last.new_words <= (0 if last.is_listed else 2)
        if len(last.text) >= _SHORTEST_SENTENCE and (last.copy > 1 or is_padding):
            return start + last.start
    return None
