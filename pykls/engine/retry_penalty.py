"""Keeps a retry off the paths that the answer has taken already."""

from collections.abc import Callable, Sequence

from pykls.backend.arrays import Logits, Tokens
from pykls.engine.trace import Penalties
from pykls.guard.remedy import SamplingOverride
from pykls.sampling.demotion import contenders, demote

_SHORT, _LONG = 3, 6  # tokens before the one that is judged
_REMEMBERED_TOKENS = 2048
_NUMBER = b"0"
_LINE_START = (b"\n",)

_Step = tuple[tuple[bytes, ...], bytes]  # some tokens, and the next


class RetryPenalty:
    """A logits processor. It leaves the chance of an ending as it was."""

    def __init__(
        self,
        tried: Sequence[int],
        kept: int,
        n_prompt: int,
        override: SamplingOverride,
        piece: Callable[[int], bytes],
        is_end: Callable[[int], bool],
    ) -> None:
        """`tried` is the answer before the rewind, of which `kept` tokens stay."""
        self._override, self._piece, self._is_end = override, piece, is_end
        self.penalties: Penalties = {}  # all that it has dealt out
        self._taken: set[_Step] = set()
        self._kept = self._read = n_prompt + kept
        self._recent: list[bytes] = []
        self._learn(tried[max(kept - _REMEMBERED_TOKENS, 0) : kept + _REMEMBERED_TOKENS])
        self._recent = [self._kind(token) for token in tried[max(kept - _LONG, 0) : kept]]

    def __call__(self, context: Tokens, logits: Logits) -> Logits:
        self._learn(context[self._read :].tolist())
        self._read = len(context)

        logits = logits.copy()
        among, penalties = contenders(logits, self._is_end), dict[int, float]()
        contexts = self._contexts()
        for token in among.tolist():
            kind = self._kind(token)
            # Indentation has to be right, and so has a number, unless it counts a list's items.
            if not (kind.isspace() or (kind == _NUMBER and not self._starts_line)):
                share = sum(part for each, part in contexts if (each, kind) in self._taken)
                if share:
                    penalties[token] = min(share, 1) * self._override.penalty
        if penalties:
            self.penalties[len(context) - self._kept] = penalties
        demote(logits, among, penalties)
        return logits

    def _kind(self, token: int) -> bytes:
        piece = self._piece(token)
        return _NUMBER if piece.strip().isdigit() else piece.lower()

    @property
    def _starts_line(self) -> bool:
        return bool(self._recent) and self._recent[-1].endswith(b"\n")

    def _contexts(self) -> list[tuple[tuple[bytes, ...], float]]:
        """Each with its share of the penalty."""
        contexts = [(tuple(self._recent[-size:]), 0.5) for size in (_LONG, _SHORT)]
        return [*contexts, (_LINE_START, 0.5)] if self._starts_line else contexts

    def _learn(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            kind = self._kind(token)
            self._taken.update((each, kind) for each, _ in self._contexts())
            self._recent = [*self._recent[1 - _LONG :], kind]
