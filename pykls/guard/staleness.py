"""How long an answer must say nothing new before the guard is sure.

The measure is stale bytes: each byte adds one, and each new pattern of three words takes some away.
"""

import math
import re
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from pykls._native import Handle
from pykls.guard.allowance import Allowance
from pykls.guard.repeats import Repeats

RELAPSE = 240
TIGHT_LOOP = 600
LOOP = 1800
LIST = 2400
_WIDE_LIST = 8000
LOOP_AT_LIMIT = 250
_PASSAGE_AT_LIMIT = 550
_FIGURES_AT_LIMIT = 900

_NEW_PATTERN_BYTES = 30
# At the cap, a single new word in each lap is enough to leave the text alone.
NEW_PATTERN_BYTES_AT_LIMIT = 90

_FEWEST_LAPS = 3
LIST_LAPS = 10
_TIGHT_LAPS = 32
_WIDE_RECORD_BYTES = 96
_COUNTED_NUMBERS = 64
_GRID_ROWS = 40
_GRID_MARKS = 16


class Case(NamedTuple):
    repeats: Repeats
    text: bytes  # of the repeats
    earlier_bytes: int
    stale: int
    is_suspect: bool  # the e-CUSUM has reached its threshold
    allowance: Allowance
    patience: float
    leniency: float  # of calibrated thresholds, which hold for lists too
    was_restored: bool


def advance(stale: int, size: int, new_patterns: int, cost: int = _NEW_PATTERN_BYTES) -> int:
    return max(stale + size - cost * new_patterns, 0)


def needed(case: Case) -> float:
    repeats, allowance = case.repeats, case.allowance
    if repeats.is_growing:
        return math.inf
    # What is far longer than all before it is no mere second version of that.
    is_long = len(case.text) > 2 * case.earlier_bytes
    if case.is_suspect and (repeats.laps >= _FEWEST_LAPS or is_long):
        spare = repeats.laps - 2 * max(allowance.most_items, allowance.given_items)
        return TIGHT_LOOP if repeats.is_verbatim and spare >= _TIGHT_LAPS * case.patience else LOOP
    lap = len(case.text) // max(repeats.laps, 1)
    is_wide = lap > _WIDE_RECORD_BYTES and b"}" in case.text[-2 * lap :]
    return case.leniency * (_WIDE_LIST if is_wide or repeats.laps < LIST_LAPS else LIST)


def needed_at_limit(case: Case) -> float:
    repeats = case.repeats
    if repeats.is_growing or (not repeats.is_prose and _is_grid(case.text)):
        return math.inf
    is_rambling = repeats.is_prose and not repeats.is_verbatim
    if case.is_suspect:
        # Sections of a sound answer may be alike, but are then few, and word for word the same.
        is_long = is_rambling and case.stale >= _PASSAGE_AT_LIMIT * case.patience
        return LOOP_AT_LIMIT if repeats.laps > _FEWEST_LAPS or is_long else _PASSAGE_AT_LIMIT
    if case.allowance.is_short_question and _is_counting(case.text):
        return _PASSAGE_AT_LIMIT * case.leniency
    if is_rambling or repeats.is_tags:
        return _FIGURES_AT_LIMIT * case.leniency
    # It has had its extra time. Only a count that we misread could still excuse it.
    is_spent = case.was_restored and not case.allowance.most_items
    return LIST * case.leniency if is_spent else math.inf


def _is_grid(text: bytes) -> bool:
    has_words = re.search(rb"[A-Za-z]{2}", text)
    return 1 < text.count(b"\n") <= _GRID_ROWS and len(set(text)) < _GRID_MARKS and not has_words


def _is_counting(text: bytes) -> bool:
    numbers = [int(each) for each in re.findall(rb"\d{1,9}", text)[-_COUNTED_NUMBERS - 1 : -1]]
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    return len(numbers) == _COUNTED_NUMBERS and steps == {1}


def peak_evidence(findings: Iterable[tuple[bool, Handle]]) -> float:
    """The factor on all patience that spares a text, from `Cusum`'s findings in it."""
    peak, stale = 0.0, 0
    for is_reasoning, found in findings:
        stale = 0 if is_reasoning else advance(stale, found.pattern_bytes, found.new_patterns)
        peak = max(peak, found.suspicion, stale / LIST)
    return peak
