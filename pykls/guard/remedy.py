"""What a policy is told, and what it may ask for. Positions count bytes of the answer's text."""

from dataclasses import dataclass
from typing import Protocol

from pykls.guard.finding import Finding

END = b"\0"  # among a grammar's next bytes: the text may end here


@dataclass(frozen=True)
class SamplingOverride:
    """Sample another way for this many tokens. What is None stays as the caller set it."""

    tokens: int
    attempt: int  # each draws other random numbers
    temperature: float | None = None
    min_p: float | None = None
    penalty: float = 0.0  # in nats, on going the way of the text that was erased
    may_count_on: bool = True  # if not, a list's next number is penalised too


@dataclass(frozen=True)
class Remedy:
    """Keep `keep` bytes and write `insertion`. Then end, if there is a cause, or go on."""

    name: str
    keep: int
    insertion: bytes = b""
    override: SamplingOverride | None = None
    stop_cause: str | None = None


class Grammar(Protocol):
    def next_bytes(self, keep: int, insertion: bytes) -> bytes | None:
        """The ASCII characters that may follow, and END. None if `insertion` is ruled out."""


class PolicyContext(Protocol):
    """The answer as it stands."""

    @property
    def text(self) -> bytes: ...

    @property
    def sent(self) -> int:
        """No remedy may keep less."""

    @property
    def start(self) -> int:
        """Of the open reasoning block's content, or else of the answer proper."""

    @property
    def way_out(self) -> bytes | None:
        """What closes the reasoning block, or None if none is open."""

    @property
    def grammar(self) -> Grammar | None: ...

    @property
    def temperature(self) -> float: ...

    @property
    def max_tokens(self) -> int: ...

    @property
    def decoded_tokens(self) -> int:
        """Kept and discarded."""

    def tokens_in(self, keep: int | None = None) -> int:
        """How many tokens the first `keep` bytes take, or the whole text."""

    def can_write(self, keep: int, insertion: bytes) -> bool:
        """Whether it would fit under the cap."""


class Policy(Protocol):
    def react(self, finding: Finding) -> Remedy | None:
        """Called after each token that the model chose."""
