"""A reasoning block: its delimiters, and where an answer stands towards it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from os.path import commonprefix


@dataclass(frozen=True)
class Delimiters:
    opening: bytes
    closing: bytes
    way_out: bytes  # what we write to close the block and begin the answer
    handover: bytes = b""  # ends a header that stands between the block and the answer
    header: bytes = b""  # begins an answer that has no block
    way_in: bytes = b""  # the opening with the space around it, if that is known


_TAIL_BYTES = 64
_LONGEST_HEADER = 128  # that of a call may never come to the handover


def opened_by(prompt: bytes, candidates: Sequence[Delimiters]) -> Delimiters | None:
    ending = prompt[-4 * _TAIL_BYTES :].rstrip()
    return next((each for each in candidates if ending.endswith(each.opening)), None)


class _Phase(Enum):
    UNDECIDED = auto()
    OPEN = auto()
    HEADER = auto()


@dataclass(frozen=True)
class _Position:
    phase: _Phase
    tail: bytes
    delimiters: Delimiters | None = None


class ReasoningState:
    """Follows an answer's tokens. A block opens at the prompt's end or the answer's start."""

    def __init__(
        self, candidates: Sequence[Delimiters], prompt: bytes, opened: Delimiters | None = None
    ) -> None:
        """`opened` is for a prompt that ends in the middle of a block."""
        self._candidates = candidates
        opened = opened or opened_by(prompt, candidates)
        # One for each length of the answer, until the block is over or cannot open any more.
        self._states = [_Position(_Phase.OPEN if opened else _Phase.UNDECIDED, b"", opened)]
        self._length = 0

    @property
    def _state(self) -> _Position | None:
        return self._states[-1] if self._length < len(self._states) else None

    @property
    def is_open(self) -> bool:
        return self._state is not None and self._state.phase is _Phase.OPEN

    @property
    def is_under_way(self) -> bool:
        """The answer proper has not begun: a block is open, or may yet open."""
        return self._state is not None

    @property
    def extent(self) -> int:
        """How many tokens are reasoning, delimiters included."""
        return min(self._length, len(self._states)) if self._states[-1].delimiters else 0

    @property
    def start(self) -> int:
        """How many tokens it took to open the block."""
        return next((at for at, state in enumerate(self._states) if state.delimiters), 0)

    @property
    def delimiters(self) -> Delimiters | None:
        return self._states[-1].delimiters

    @property
    def has_opened(self) -> bool:
        """False for an answer that skipped its reasoning."""
        return self._states[self.start].phase is _Phase.OPEN

    @property
    def way_out(self) -> bytes:
        return self.delimiters.way_out if self.delimiters else b""

    def append(self, piece: bytes) -> None:
        if self._state and (following := self._follow(self._state, self._state.tail + piece)):
            self._states.append(following)
        self._length += 1

    def truncate(self, length: int) -> None:
        del self._states[length + 1 :]
        self._length = length

    def _follow(self, state: _Position, text: bytes) -> _Position | None:
        delimiters = state.delimiters
        if delimiters is None:
            return self._decide(text.lstrip())
        if state.phase is _Phase.HEADER:
            is_over = delimiters.handover in text or len(text) > _LONGEST_HEADER
            return None if is_over else _Position(_Phase.HEADER, text, delimiters)
        if delimiters.closing not in text:
            return _Position(_Phase.OPEN, text[-_TAIL_BYTES:], delimiters)
        return _Position(_Phase.HEADER, b"", delimiters) if delimiters.handover else None

    def _decide(self, text: bytes) -> _Position | None:
        for each in self._candidates:
            if text.startswith(each.opening):
                return _Position(_Phase.OPEN, text[len(each.opening) :], each)
        if any(each.opening.startswith(text) for each in self._candidates):
            return _Position(_Phase.UNDECIDED, text)
        # The answer may skip its reasoning, and begin with its own header.
        for each in self._candidates:
            lead = commonprefix([each.opening, each.header.lstrip()])  # noqa: RUF071
            if each.handover and lead and text.startswith(lead):
                return _Position(_Phase.HEADER, text, each)
        return None
