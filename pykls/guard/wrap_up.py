"""Ends an answer that has run away, so that what is kept reads and parses as whole."""

import re
from collections.abc import Iterable
from itertools import islice

from pykls.guard.endings import boundaries, fence_closer
from pykls.guard.json_endings import Ending, json_endings
from pykls.guard.remedy import END, Grammar, PolicyContext, Remedy

_CLAUSE_END = re.compile(rb"(?<=[a-z\x80-\xbf])(?:[,;] |(?P<wide>\xef\xbc\x8c))")
_LOOK_BACK = 400
_LOOK_AHEAD = 2048
_LONGEST_FORCED_ENDING = 32
_PLACES_SEARCHED = 4


def wrap_up(context: PolicyContext, cut: int, is_boundary: bool = False) -> Remedy | None:
    """Near `cut`. None if there is no such place, or the grammar requires all that is there."""
    text, start, floor = context.text, context.start, max(context.sent, context.start)
    cut = max(cut, floor)
    found = json_endings(text, start, cut)
    endings = None if found is None else (each for each in found if each.keep >= floor)
    if context.grammar:
        if endings is None:
            return _end_by_grammar(context, context.grammar, boundary_near(text, cut, floor) or cut)
        return _close_by_grammar(context, context.grammar, endings)
    if endings is not None:
        ending = next(endings, None)
    else:
        keep = cut if is_boundary else boundary_near(text, cut, floor)
        if keep is None:
            return _end_at_a_clause(context, cut)
        ending = Ending(keep, b"") if text[start:keep].strip() else None
    if ending is None:
        return None
    kept = text[start : ending.keep]
    insertion = _laid_out(kept, ending.closers)
    if ending.closers and kept.count(b"<tool_call>") > kept.count(b"</tool_call>"):
        insertion += b"\n</tool_call>"
    insertion += fence_closer(kept + insertion)
    if insertion and not context.can_write(ending.keep, insertion):
        return None
    return Remedy("wrap_up", ending.keep, insertion, stop_cause="wrapped_up")


def boundary_near(text: bytes, cut: int, floor: int) -> int | None:
    """The last shortly before `cut`, else the first after it."""
    cut = min(cut, len(text) - 1)
    before = boundaries(text, max(floor, cut - _LOOK_BACK), cut)
    after = (
        [] if before else boundaries(text, max(floor, cut), min(cut + _LOOK_AHEAD, len(text) - 1))
    )
    return before[-1] if before else next(iter(after), None)


def _end_at_a_clause(context: PolicyContext, cut: int) -> Remedy | None:
    """For a sentence that never ends."""
    text = context.text
    comma = _CLAUSE_END.search(text, max(cut - len(b", "), context.sent), cut + _LOOK_BACK)
    if comma is None or fence_closer(text[context.start : cut]):
        return None
    stop = "\u3002".encode() if comma["wide"] else b"."
    if not context.can_write(comma.start(), stop):
        return None
    return Remedy("wrap_up", comma.start(), stop, stop_cause="wrapped_up")


def _laid_out(kept: bytes, closers: bytes) -> bytes:
    """On lines of their own, if the last value has one."""
    line = kept.rpartition(b"\n")[2]
    indent = line[: len(line) - len(line.lstrip())]
    quote, brackets = (closers[:1], closers[1:]) if closers[:1] == b'"' else (b"", closers)
    if not indent or not brackets or len(indent) % len(brackets):
        return closers
    step = len(indent) // len(brackets)
    return quote + b"".join(
        b"\n" + indent[: -step * (depth + 1)] + brackets[depth : depth + 1]
        for depth in range(len(brackets))
    )


def _close_by_grammar(
    context: PolicyContext, grammar: Grammar, endings: Iterable[Ending]
) -> Remedy | None:
    """Where more is required after the closers, the model writes it: we invent no value."""
    for keep, closers in endings:
        if grammar.next_bytes(keep, closers[:1]) is None:
            continue
        for size in range(len(closers), 0, -1):
            following = grammar.next_bytes(keep, closers[:size])
            if following is not None and context.can_write(keep, closers[:size]):
                cause = "wrapped_up" if END in following else None
                return Remedy("wrap_up" if cause else "close", keep, closers[:size], None, cause)
    return None


def _end_by_grammar(context: PolicyContext, grammar: Grammar, cut: int) -> Remedy | None:
    text = context.text
    places = dict.fromkeys([cut, cut + 1, *boundaries(text, cut, len(text) - 1)])
    for keep in [*islice(places, _PLACES_SEARCHED), len(text)]:
        insertion = _forced_ending(grammar, keep)
        if insertion is not None and context.can_write(keep, insertion):
            return Remedy("wrap_up", keep, insertion, stop_cause="wrapped_up")
    return None


def _forced_ending(grammar: Grammar, keep: int) -> bytes | None:
    """The shortest ending that leaves no choice after its first character."""
    firsts = grammar.next_bytes(keep, b"") or b""
    if END in firsts:
        return b""
    paths = [bytes([first]) for first in firsts]
    for _ in range(_LONGEST_FORCED_ENDING):
        longer = []
        for path in paths:
            following = grammar.next_bytes(keep, path) or b""
            if END in following:
                return path
            if len(following) == 1:
                longer.append(path + following)
        paths = longer
    return None
