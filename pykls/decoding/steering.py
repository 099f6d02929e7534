"""Keeps a retry off the paths that the answer has taken already."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from pykls._native import ffi, lib
from pykls.decoding.checks import Logits, Tokens

_CANDIDATES = 48
# In nats, for each time that a token has followed the same tokens before, by their number.
_PENALTIES = {3: 1.0, 6: 2.0}
_LINE_PENALTY = 3.0  # for each line that began the same way
_MOST_PENALTY = 10.0
_REMEMBERED_TOKENS = 2048
_NUMBER = b"0"
_LINE_START = (b"\n",)


def _best_tokens(logits: Logits) -> Tokens:
    """In the order of their ids, with ties settled the same way by every NumPy."""
    count = min(_CANDIDATES, len(logits))
    least = np.partition(logits, -count)[-count]
    above = np.flatnonzero(logits > least)
    tied = np.flatnonzero(logits == least)[: count - len(above)]
    return np.sort(np.concatenate([above, tied])).astype(np.intc)


def _log_sum_exp(logits: Logits) -> float:
    """NumPy's exponential differs from one CPU to the next."""
    return float(lib.pykls_log_sum_exp(ffi.from_buffer("float[]", logits), len(logits)))


class Steering:
    """A logits processor. It leaves the chance of an ending as it was."""

    def __init__(
        self,
        tried: Sequence[int],
        piece: Callable[[int], bytes],
        is_end: Callable[[int], bool],
    ) -> None:
        """`tried` is the answer with its loop, before the rewind."""
        self._piece, self._is_end = piece, is_end
        self._counts: Counter[tuple[tuple[bytes, ...], bytes]] = Counter()
        self._recent: list[bytes] = []
        self._read: int | None = None
        self._learn(tried[-_REMEMBERED_TOKENS:])

    def __call__(self, context: Tokens, logits: Logits) -> Logits:
        if self._read is None:
            self._recent = [self._kind(token) for token in context[-max(_PENALTIES) :].tolist()]
        else:
            self._learn(context[self._read :].tolist())
        self._read = len(context)

        logits = logits.copy()
        best = _best_tokens(logits)
        ends = np.array([self._is_end(token) for token in best.tolist()], dtype=bool)
        others = best[~ends]
        if not np.isfinite(before := _log_sum_exp(logits[others])):
            return logits
        contexts = self._contexts()
        for token in others.tolist():
            kind = self._kind(token)
            # Indentation has to be right, and so has a number, unless it counts a list's items.
            is_exempt = kind.isspace() or (kind == _NUMBER and not self._starts_line)
            penalty = 0 if is_exempt else sum(n * self._counts[each, kind] for each, n in contexts)
            logits[token] -= np.float32(min(penalty, _MOST_PENALTY))
        # What the penalties took goes back to the same tokens, and none of it to an ending.
        logits[others] -= np.float32(_log_sum_exp(logits[others]) - before)
        return logits

    def _kind(self, token: int) -> bytes:
        piece = self._piece(token)
        return _NUMBER if piece.strip().isdigit() else piece.lower()

    @property
    def _starts_line(self) -> bool:
        return bool(self._recent) and self._recent[-1].endswith(b"\n")

    def _contexts(self) -> list[tuple[tuple[bytes, ...], float]]:
        contexts = [(tuple(self._recent[-size:]), nats) for size, nats in _PENALTIES.items()]
        if self._starts_line:
            contexts.append((_LINE_START, _LINE_PENALTY))
        return contexts

    def _learn(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            kind = self._kind(token)
            self._counts.update((each, kind) for each, _ in self._contexts())
            self._recent = [*self._recent[1 - max(_PENALTIES) :], kind]
