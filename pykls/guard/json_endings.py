"""Places where JSON that has run away can be closed."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_START = re.compile(rb"[\[{]")
_CHARACTER = rb'[^"\\\x80-\xff]|[\xc0-\xff][\x80-\xbf]+|\\u[dD][89abAB]..\\u....|\\u....|\\[^u]'
_TOKEN = re.compile(
    rb'\s*(?:(?P<mark>[\[\]{},:])|(?P<string>"[^"\\\n]*(?:\\.[^"\\\n]*)*(?P<quote>")?)'
    rb"|(?P<scalar>[-+.\w]+))",
    re.DOTALL,
)
_SCALAR = re.compile(rb"true|false|null|-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")
_WORD = re.compile(rb"\s?(?:(?!\s)(?:%s)){1,16}|\s" % _CHARACTER, re.DOTALL)
_CONTENT = re.compile(rb"[\w\x80-\xff]")
_DEEPEST = 256


class Ending(NamedTuple):
    """Keep so many bytes, and write the closers, innermost first."""

    keep: int
    closers: bytes


class _Scan(NamedTuple):
    stops: list[Ending]  # after each opening bracket and each whole value
    last: re.Match[bytes] | None  # the token that the text ends in or after
    closers: bytes  # at the end; a colon leads them while a key is being written


def json_endings(text: bytes, start: int, cut: int) -> Iterator[Ending] | None:
    """From the best to the latest, for JSON that repeats from `cut` on. None if it is no JSON.

    Each closes the one structure that runs away, and so leaves the values within it whole.
    """
    while found := _START.search(text, start):
        scan, start = _scan(text, found.start())
        if scan and found.start() <= max(cut, (cut + len(text)) // 2):
            return _endings(text, scan, cut)
    return None


def _scan(text: bytes, at: int) -> tuple[_Scan | None, int]:
    """None, and where to look on, if the JSON ends or breaks before the text does."""
    stops: list[Ending] = []
    closers, last, expected = b"", None, "value"
    while (token := _TOKEN.match(text, at)) and len(closers) < _DEEPEST:
        last, at, mark = token, token.end(), token["mark"]
        if at >= len(text) - 1 and not mark and not token["quote"]:
            return _Scan(stops, last, (b":" if expected == "key" else b"") + closers), len(text)
        if mark in (b"[", b"{") and expected == "value":
            closers = (b"]" if mark == b"[" else b"}") + closers
            expected = "value" if mark == b"[" else "key"
            stops.append(Ending(at, closers))
        elif mark == b"," and expected == "comma":
            expected = "value" if closers[:1] == b"]" else "key"
        elif token["quote"] and expected == "key":
            expected = "colon"
        elif mark == b":" and expected == "colon":
            expected = "value"
        elif (mark == closers[:1] and text[stops[-1].keep : at - 1].strip() == b"") or (
            expected == "value" and (token["quote"] or _SCALAR.fullmatch(token["scalar"] or b""))
        ):
            closers, expected = closers[1:] if mark else closers, "comma"
            if not closers:
                return None, at
            stops.append(Ending(at, closers))
        else:
            return None, token.start()
    is_open = len(closers) >= _DEEPEST or not text[at:].strip()
    return (_Scan(stops, last, closers) if is_open else None), at


def _endings(text: bytes, scan: _Scan, cut: int) -> Iterator[Ending]:
    middle = (cut + len(text)) // 2
    stops, last = scan.stops, scan.last
    if last and last.start() <= middle and not last["quote"] and scan.closers[:1] != b":":
        if last["string"]:
            yield from _in_string(text, last.start("string") + 1, cut, b'"' + scan.closers)
            return
        if last["scalar"] and _SCALAR.fullmatch(last["scalar"].rstrip(b".eE+-")):
            for digit in re.compile(rb"\d").finditer(text, max(cut - 1, last.start("scalar"))):
                yield Ending(digit.end(), scan.closers)
            return
    depths = [len(stop.closers) for stop in stops if stop.keep > middle]
    if depths and depths.count(min(depths)) > 1:
        depth = min(depths)
        outside = [at for at, stop in enumerate(stops) if len(stop.closers) < depth]
        inside = stops[outside[-1] + 1 :] if outside else stops
        stops = [stop for stop in inside if len(stop.closers) == depth]
    before = [stop for stop in stops if stop.keep <= cut][-1:]
    after = [stop for stop in stops if stop.keep > cut]
    # An element that began before the cut is sound, and is kept whole.
    if not after or (before and not _CONTENT.search(text, before[0].keep, cut)):
        yield from before
    yield from after


def _in_string(text: bytes, start: int, cut: int, closers: bytes) -> Iterator[Ending]:
    keep = start
    while word := _WORD.match(text, keep):
        if word.end() > cut and (keep > start or cut <= start):
            yield Ending(keep, closers)
        keep = word.end()
