"""What a detector reports."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol


class Cause(Enum):
    LOOP = auto()
    SURPLUS = auto()  # what was asked for is complete, and more follows
    REPEATED_CALL = auto()
    STUCK_CALL = auto()  # earlier turns made it, and always got the same result


class Runaway(NamedTuple):
    cause: Cause
    onset: int  # how many bytes are sound
    may_be_data: bool = False  # no two items are the same


class Finding(NamedTuple):
    """What a detector makes of the answer so far."""

    runaway: Runaway | None
    scores: Sequence[float]
    suspicion: float  # the largest statistic, as a share of its threshold


class Watcher(Protocol):
    def step(self, piece: bytes, is_reasoning: bool, token: int, entropy: float) -> Finding: ...

    def rewind(self, length: int) -> None:
        """Return to the state after so many pieces."""

    def at_limit(self) -> Runaway | None:
        """For an answer that has met its cap. It will not end by itself, so less will do."""

    def suspect_from(self) -> int:
        """How many bytes a stream can send, and not want back."""
