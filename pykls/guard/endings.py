"""Ends an answer that has run away, so that what is kept reads and parses as whole."""

import codecs
import re
from collections.abc import Iterator
from itertools import islice

from pykls.guard.calls import parsed
from pykls.guard.remedy import Host, Remedy

_SENTENCE_END = re.compile(
    rb"""\n\s*\n|\n|(?<=[^\d\s])[.!?]["')*]* +(?!\s)|(?:%s)(?!\n)""" % "。|！|？|। |؟ ".encode()  # noqa: RUF001
)
_FENCE = re.compile(rb"^([ \t]*)(`{3,}|~{3,})([^`\n]*)$", re.MULTILINE)
_JSON_TOKEN = re.compile(rb'"(?:[^"\\\n]+|\\.?)*("?)|[\[\]{},]')

Text = bytes | bytearray


def sentence_starts(text: Text, first: int, last: int) -> Iterator[int]:
    """Those of lines too, from `first` to `last`."""
    ends = _SENTENCE_END.finditer(text, max(first - 8, 0), last + 8)
    return (each.end() for each in ends if first <= each.end() <= last)


def ends_character(text: Text, length: int) -> bool:
    last = text[max(0, length - 4) : length]
    return codecs.utf_8_decode(last, "ignore", False)[1] == len(last)


def fence_closer(text: Text) -> bytes:
    """What closes the code fence that the text leaves open, if any."""
    closer, marks = b"", b""
    for indent, found, rest in _FENCE.findall(text):
        if not closer:
            closer, marks = indent + found, found
        elif found.startswith(marks) and not rest.strip():
            closer = b""
    return closer if not closer or text.endswith(b"\n") else b"\n" + closer


def json_endings(text: Text, start: int, cut: int) -> list[tuple[int, bytes]]:
    """How much to keep of JSON that is open and repeats from `cut` on, and what closes it."""
    cut = next((at for at in range(cut, len(text)) if ends_character(text, at)), len(text))
    if not ends_character(text, cut):
        return []
    origin, closers, stops = start, b"", list[tuple[int, bytes]]()
    for token in _JSON_TOKEN.finditer(text, start):
        if token[0] in (b"[", b"{"):
            origin, stops = (origin, stops) if closers else (token.start(), [])
            closers = (b"]" if token[0] == b"[" else b"}") + closers[:255]
        elif token[0] in (b"]", b"}"):
            closers = closers[1:]
        elif token[0] == b"," and token.start() >= cut:
            stops.append((token.start(), closers))
        elif token[1] == b"" and token.end() == len(text) and token.start() < cut:
            stops = [(max(text.find(b" ", cut), cut), b'"' + closers)]
    # Only the structure that runs away is cut short, so the values within it stay whole.
    depth = min((len(each) for _, each in stops[len(stops) // 2 :]), default=0)
    places = [stop for stop in stops if len(stop[1]) == depth] or [(len(text.rstrip()), closers)]
    # Prose and code have brackets too.
    first = (text[origin : places[0][0]] + places[0][1]).decode(errors="ignore")
    is_json = closers and parsed(first) is not None
    return [(max(keep, cut), ending) for keep, ending in places if is_json]


def wrap_ups(text: Text, host: Host, cut: int) -> Iterator[Remedy]:
    """At `cut` or soon after it, from the best to one that is always possible."""
    start, grammar = host.start, host.grammar
    endings = json_endings(text, start, cut)
    if not endings:
        places = sentence_starts(text, cut, len(text)) if text[cut:].strip() else [cut]
        endings = [(max(len(text[:at].rstrip()), host.sent), b"") for at in islice(places, 1)]
    for keep, closers in endings:
        insertion = closers + fence_closer(text[start:keep] + closers)
        fits = not insertion or host.can_write(keep, insertion)
        if fits and (not grammar or grammar.may_end(keep, insertion)):
            yield Remedy("wrap_up", keep, insertion, stop_cause="wrapped_up")
        elif fits and grammar and closers and grammar.may_end(keep, closers[:1]) is False:
            yield Remedy("close", keep, closers[:1])  # the model writes what is still required
    yield Remedy("give_up", cut, stop_cause="gave_up")
