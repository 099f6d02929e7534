"""What a controller and its host tell each other. Positions count bytes of the answer's text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from pykls.guard.reasoning import Delimiters, ReasoningState
from pykls.guard.trials import Trial

MAX_HELD_BYTES = 4096  # of text, by a stream


class Opinion(Enum):
    """The model's own word on whether the request calls for repetition."""

    ASKED = auto()
    UNASKED = auto()
    UNKNOWN = auto()


class Finding(NamedTuple):
    scores: Sequence[float]
    suspicion: float  # the largest statistic, as a share of its threshold


@dataclass(frozen=True)
class SamplingOverride:
    """Sample another way for this many tokens. What is None stays as the caller set it."""

    tokens: int
    attempt: int  # each draws other random numbers
    temperature: float | None = None
    min_p: float | None = None
    penalty: float = 0.0  # in nats, on repeating the answer or what was erased from it
    forbids_calls: bool = False


@dataclass(frozen=True)
class Remedy:
    """Keep `keep` bytes and write `insertion`. Then end, if there is a cause, or go on."""

    name: str
    keep: int
    insertion: bytes = b""
    override: SamplingOverride | None = None
    stop_cause: str | None = None
    rule: str = ""
    lead: bytes = b""  # written after the insertion, as a part of the answer proper


class Question(NamedTuple):
    """Set the host's `opinion`: now, or later if this answer's tokens are still wanted."""

    is_last: bool  # they are not


Steps = Iterator[Remedy | Question | Trial]


class Grammar(Protocol):
    def may_end(self, keep: int, insertion: bytes) -> bool | None:
        """After this text. False if more must follow, and None if it is ruled out."""


class Host:
    """The answer as it stands. By default, that of a host which can only watch."""

    opinion: Opinion | None = Opinion.UNKNOWN  # None until the model has been asked
    temperature: float = 0.0
    max_tokens: int = 2**31
    discarded_tokens: int = 0
    can_try: bool = False  # it can go on as before after a `Trial`
    text: bytearray

    def __init__(self, block: ReasoningState | None = None) -> None:
        self.block = block or ReasoningState((), b"")

    @property
    def sent(self) -> int:
        """No remedy may keep less."""
        return 0

    @property
    def start(self) -> int:
        """Of the open reasoning block's content, or else of the answer proper."""
        return 0

    @property
    def way_out(self) -> bytes | None:
        """What closes the reasoning block, or None if none is open."""
        return self.block.way_out if self.block.is_open else None

    @property
    def delimiters(self) -> Delimiters | None:
        """Of the reasoning block, open or not."""
        return self.block.delimiters

    @property
    def grammar(self) -> Grammar | None:
        return None

    def tokens_in(self, keep: int | None = None) -> int:
        """How many tokens the first `keep` bytes take, or the whole text."""
        return 0

    def can_write(self, keep: int, insertion: bytes) -> bool:
        """Whether it would fit under the cap."""
        return False


class Controller(Protocol):
    """Guards one answer."""

    @property
    def looks_ahead(self) -> bool:
        """The next tokens are expected to repeat, and may be read in batches."""
        return False

    def step(self, piece: bytes, is_reasoning: bool, token: int, entropy: float) -> Finding: ...

    def remedies(self, host: Host, ending: str | None) -> Steps:
        """After each token that the model chose. The host carries out the first that it can.

        `ending` is "eos" or "length" after the last. The last remedy needs no new token.
        """

    def rewind(self, length: int) -> None:
        """Return to the state after so many pieces."""

    def suspect_from(self) -> int:
        """How many bytes a stream can send, and not want back."""
