"""Finds the repeats that an answer ends with, and how many of them the prompt allows."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from pykls.guard.allowance import Allowance
from pykls.guard.items import Item, split_items

_CLOSER = re.compile(rb"[\W_]*$|</|end\b|fi$|done$")
_LABEL = re.compile(rb"\W*([^:*]{2,40}?)\**(?::| -)")
_BYTES_FOR_A_NAME = 600
_FEW_VALUES = 5  # such as labels, one for each line of the prompt
_LABEL_BYTES = 20
_MOST_GIVEN = 4  # as in "Ha! Ha! Ha!", a hundred times
_FREE_TAGS = 8
_NEW_WEIGHT = 3  # losing sound text is worse than keeping a repeat
_MOST_DOUBTFUL_COPIES = 100
_VERBATIM_SHARE = 0.8


class Repeats(NamedTuple):
    start: int
    unasked_from: int  # past those that the prompt asks for
    doubtless_from: int  # also past those that it may mean
    laps: int
    is_verbatim: bool
    is_tags: bool
    is_prose: bool
    is_growing: bool  # alike sections or items, each about something new


def find_repeats(text: bytes, start: int, stale_from: int, allowance: Allowance) -> Repeats:
    """The answer begins at `start`, and has said next to nothing new since `stale_from`."""
    items = split_items(text, start)[:-1]  # the last may be unfinished
    middle = (stale_from + len(text)) // 2
    recent = [item for item in items if item.end > middle]
    copies = [item for item in recent if item.copy > 1 and not item.is_tag]
    is_verbatim = _size(copies) >= _VERBATIM_SHARE * _size(recent)
    is_prose = 2 * _size([item for item in recent if item.is_prose]) > _size(recent)
    repeats = _final_repeats(items, is_verbatim)
    if not repeats or repeats[0].start > middle:
        # Variations that never come twice, or text with no place to cut it.
        repeats = [item for item in items if item.start >= stale_from]
        if not repeats or repeats[0].start > middle:
            return Repeats(stale_from, stale_from, stale_from, len(text), True, False, False, False)
    repeats = _from_outermost(repeats)
    ordinals = _ordinals(items, repeats)
    laps = sorted(item.lap for item in recent)
    pairs = list(zip(repeats, ordinals, strict=True))
    names = sum(
        item.has_new_name and (item.is_listed or not is_prose or _is_named(item, allowance))
        for item in recent
    )
    values = {item.text for item in recent}
    has_few_values = len(values) <= _FEW_VALUES and all(
        len(each) <= _LABEL_BYTES for each in values
    )
    times_given = cache(allowance.text.count)  # a loop asks about the same few items
    unasked_from = _past(
        pairs, [_is_asked(*pair, is_prose, times_given, allowance) for pair in pairs]
    )
    unmeant_from = _past(
        pairs, [_may_be_meant(*pair, is_prose, has_few_values, allowance) for pair in pairs]
    )
    return Repeats(
        start=repeats[0].start,
        unasked_from=unasked_from,
        doubtless_from=max(unasked_from, unmeant_from),
        laps=laps[len(laps) // 2] if laps else 0,
        is_verbatim=is_verbatim,
        is_tags=repeats[-1].is_tag,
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
    if repeats[-1].is_tag and repeats[-1].number is None:
        return list(range(2, len(repeats) + 2))
    ordinals, number = [], 0
    for item in repeats:
        number = item.number or number
        ordinals.append(max(number, item.lap))
    return ordinals


def _is_asked(
    item: Item,
    ordinal: int,
    is_prose: bool,
    times_given: Callable[[str], int],
    allowance: Allowance,
) -> bool:
    if item.lap == 1:
        return False
    if item.copy == 1 or item.is_tag:
        return ordinal <= max(allowance.items, _FREE_TAGS if item.is_tag else 0)
    own = item.text.decode(errors="ignore").strip("\"'.,!\u3002")
    given = times_given(own) if own else 0
    if item.copy <= min(given, _MOST_GIVEN) * allowance.own_copies:
        return True
    if ordinal > allowance.items:
        return False
    # A count may well ask again for a value, a line of code or the user's own words.
    is_filler = not is_prose or (given > 0 and item.is_prose)
    return item.copy <= allowance.copies or (is_filler and not allowance.wants_distinct)


def _may_be_meant(
    item: Item, ordinal: int, is_prose: bool, has_few_values: bool, allowance: Allowance
) -> bool:
    if item.lap == 1:
        return False
    if item.copy == 1:
        return ordinal <= allowance.most_differing
    most = 0 if allowance.wants_distinct else min(allowance.most_items, _MOST_DOUBTFUL_COPIES)
    if not is_prose:
        most = max(allowance.most_items, allowance.given_items if has_few_values else 0)
    return ordinal <= most


def _is_named(item: Item, allowance: Allowance) -> bool:
    """It begins with a word of the prompt, as a verdict on each of its lines would."""
    label = _LABEL.match(item.text)
    return label is not None and label[1].decode(errors="ignore") in allowance.text


def _past(pairs: list[tuple[Item, int]], are_allowed: list[bool]) -> int:
    """Where the lap of the last allowed item ends."""
    last = max((index for index, is_allowed in enumerate(are_allowed) if is_allowed), default=None)
    if last is None:
        return pairs[0][0].start
    later = (item for item, ordinal in pairs[last + 1 :] if ordinal > pairs[last][1])
    return next((item.start for item in later), pairs[-1][0].end)
