"""Cuts a tensor into runs of weights, so that memory does not grow with it."""

from collections.abc import Iterator

PIECE_WEIGHTS = 2**19
_LONGEST_BLOCK = 256


def pieces(span: range) -> Iterator[range]:
    for start in span[::PIECE_WEIGHTS]:
        yield range(start, min(start + PIECE_WEIGHTS, span.stop))


def sample(span: range, weights: int, places: int) -> Iterator[range]:
    """About `weights` in whole blocks, from evenly spaced places; or all, if that is less."""
    blocks = len(span) // _LONGEST_BLOCK
    each = max(1, weights // places // _LONGEST_BLOCK)
    if blocks <= each * places:
        yield from pieces(span)
        return
    for place in range(places):
        start = span.start + (blocks - each) * place // max(places - 1, 1) * _LONGEST_BLOCK
        yield from pieces(range(start, start + each * _LONGEST_BLOCK))
