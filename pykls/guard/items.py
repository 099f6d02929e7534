"""Cuts an answer into lines, sentences or cells, and finds where its sound part ends."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pykls.guard.allowance import Allowance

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
_PROSE = re.compile(rb"(?:[a-z\x80-\xff']+[,:;]? ){3}")
_CLOSER = re.compile(rb"[\W_]*$|</|end\b|fi$|done$")
_WORD = re.compile(rb"[\xe0-\xff][\x80-\xbf]+|[\w\x80-\xdf]+")
_NAME = re.compile(rb"[\xe0-\xff][\x80-\xbf]+|[a-z\x80-\xdf]+")
_BYTES_FOR_A_NAME = 600
_SHORT_WORD = 3
_SHORTEST_SENTENCE = 24
_RECENT_BYTES = 4096
_FEW_VALUES = 5  # such as labels, one for each line of the prompt
_FREE_TAGS = 8
_NEW_WEIGHT = 3  # losing sound text is worse than keeping a repeat
_MOST_DOUBTFUL_COPIES = 100
_VERBATIM_SHARE = 0.8


class Item(NamedTuple):
    start: int
    end: int
    indent: int
    text: bytes  # without its list marker, case or spacing
    copy: int  # 1 for the first item with this text
    lap: int  # 1 for the first item with this text, numbers and tags apart
    number: int | None  # its marker's
    is_listed: bool
    new_words: int  # numbers included
    has_new_name: bool  # a new word that is no number or tag
    is_echo: bool  # prose, most of whose phrases came before


class Repeats(NamedTuple):
    """The repeats that an answer ends with."""

    start: int
    unasked_from: int  # past those that the prompt asks for
    doubtless_from: int  # also past those that it may mean
    laps: int
    is_verbatim: bool
    is_prose: bool
    is_growing: bool  # alike sections or items, each about something new


def split_items(text: bytes, start: int) -> list[Item]:
    copies: Counter[bytes] = Counter()
    laps: Counter[bytes] = Counter()
    words: set[bytes] = set()
    names: set[bytes] = set()
    phrases: set[tuple[bytes, ...]] = set()
    items = []
    for first, end in _spans(text, start, len(text), 0):
        raw = text[first:end]
        if plain := b" ".join(raw.lower().split()):
            marker = _LIST_MARKER.match(plain)
            plain = plain[marker.end() :] if marker else plain
            pattern = _NUMBER.sub(b"0", _TAGS.sub(b"#", plain))
            copies[plain] += 1
            laps[pattern] += 1
            number = int(marker[1]) if marker and marker[1] else None
            indent = len(raw) - len(raw.lstrip(b" \t"))
            counts = copies[plain], laps[pattern]
            own = _WORD.findall(plain)
            known = len(words), len(phrases)
            words.update(word for word in own if len(word) > _SHORT_WORD or not word.isalpha())
            phrases.update(zip(own, own[1:], own[2:], strict=False))
            is_echo = 2 * (len(phrases) - known[1]) <= len(own) - 2 and bool(_PROSE.search(plain))
            own_names = set(_NAME.findall(pattern))
            novelty = len(words) - known[0], not own_names <= names, is_echo
            names |= own_names
            items.append(Item(first, end, indent, plain, *counts, number, bool(marker), *novelty))
    return items


def _spans(text: bytes, start: int, end: int, level: int) -> Iterator[tuple[int, int]]:
    if level == len(_DELIMITERS) or (level and end - start <= _LONGEST_ITEM):
        yield start, end
        return
    for found in _DELIMITERS[level].finditer(text, start, end):
        yield from _spans(text, start, found.end(), level + 1)
        start = found.end()
    yield from _spans(text, start, end, level + 1)


def find_repeats(text: bytes, start: int, stale_from: int, allowance: Allowance) -> Repeats:
    """The answer begins at `start`, and has said next to nothing new since `stale_from`."""
    items = split_items(text, start)[:-1]  # the last may be unfinished
    middle = (stale_from + len(text)) // 2
    recent = [item for item in items if item.end > middle]
    copies = [item for item in recent if item.copy > 1 and not _TAGS.fullmatch(item.text)]
    is_verbatim = _size(copies) >= _VERBATIM_SHARE * _size(recent)
    is_prose = 2 * _size(list(filter(_is_prose, recent))) > _size(recent)
    repeats = _final_repeats(items, is_verbatim)
    if not repeats or repeats[0].start > middle:
        # Variations that never come twice, or text with no place to cut it.
        repeats = [item for item in items if item.start >= stale_from]
        if not repeats or repeats[0].start > middle:
            return Repeats(stale_from, stale_from, stale_from, len(text), True, False, False)
    repeats = _from_outermost(repeats)
    ordinals = _ordinals(items, repeats)
    laps = sorted(item.lap for item in recent)
    pairs = list(zip(repeats, ordinals, strict=True))
    names = sum(item.has_new_name and (item.is_listed or not is_prose) for item in recent)
    has_few_values = len({item.text for item in recent}) <= _FEW_VALUES
    unasked_from = _past(pairs, [_is_asked(*pair, is_prose, allowance) for pair in pairs])
    unmeant_from = _past(
        pairs, [_may_be_meant(*pair, is_prose, has_few_values, allowance) for pair in pairs]
    )
    return Repeats(
        start=repeats[0].start,
        unasked_from=unasked_from,
        doubtless_from=max(unasked_from, unmeant_from),
        laps=laps[len(laps) // 2] if laps else 0,
        is_verbatim=is_verbatim,
        is_prose=is_prose,
        is_growing=names > 1 and names * _BYTES_FOR_A_NAME >= len(text) - middle,
    )


def _size(items: list[Item]) -> int:
    return sum(len(item.text) for item in items)


def _final_repeats(items: list[Item], is_verbatim: bool) -> list[Item]:
    """The ending in which repeats most outweigh new text."""
    lead, best, first = 0, 0, len(items)
    for index in reversed(range(len(items))):
        item = items[index]
        is_repeat = (item.copy if is_verbatim else item.lap) > 1
        is_repeat |= item.is_echo and not item.new_words
        lead += len(item.text) * (1 if is_repeat else -_NEW_WEIGHT)
        if lead > best:
            best, first = lead, index
    return items[first:]


def _from_outermost(repeats: list[Item]) -> list[Item]:
    """The last lines of a sound block may equal those of earlier blocks."""
    indent = min(item.indent for item in repeats[len(repeats) // 2 :])
    for index, item in enumerate(repeats[: len(repeats) // 2]):
        if item.indent <= indent and not _CLOSER.match(item.text):
            return repeats[index:]
    return repeats


def _ordinals(items: list[Item], repeats: list[Item]) -> list[int]:
    """Where each repeat stands among the items that a count in the prompt would count."""
    if all(item.is_listed and item.number is None for item in repeats):
        before = sum(item.is_listed for item in items[: -len(repeats)])
        return list(range(before + 1, before + 1 + len(repeats)))
    ordinals, number = [], 0
    for item in repeats:
        number = item.number or number
        ordinals.append(max(number, item.lap))
    return ordinals


def _is_asked(item: Item, ordinal: int, is_prose: bool, allowance: Allowance) -> bool:
    if _TAGS.fullmatch(item.text):
        return item.lap <= max(_FREE_TAGS, allowance.items)
    if ordinal > allowance.items or item.lap == 1:
        return False
    if item.copy <= max(allowance.copies, 1):
        return True
    # A count may well ask again for a value, a line of code or the user's own words.
    is_given = item.text.decode(errors="ignore").strip("\"'.!") in allowance.text
    return not allowance.wants_distinct and (not is_prose or (is_given and _is_prose(item)))


def _may_be_meant(
    item: Item, ordinal: int, is_prose: bool, has_few_values: bool, allowance: Allowance
) -> bool:
    if item.lap == 1:
        return False
    if item.copy == 1 or not is_prose:
        is_value = item.copy == 1 or has_few_values
        return ordinal <= max(allowance.most_items, allowance.given_items if is_value else 0)
    most = 0 if allowance.wants_distinct else min(allowance.most_items, _MOST_DOUBTFUL_COPIES)
    return ordinal <= most


def _is_prose(item: Item) -> bool:
    return _PROSE.search(item.text) is not None


def _past(pairs: list[tuple[Item, int]], are_allowed: list[bool]) -> int:
    """Where the lap of the last allowed item ends."""
    last = max((index for index, is_allowed in enumerate(are_allowed) if is_allowed), default=None)
    if last is None:
        return pairs[0][0].start
    later = (item for item, ordinal in pairs[last + 1 :] if ordinal > pairs[last][1])
    return next((item.start for item in later), pairs[-1][0].end)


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
