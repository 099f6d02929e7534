"""What a policy may ask of the decoder, and what it is told."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from pykls.decoding.answer import Answer
from pykls.decoding.chain import Processor
from pykls.decoding.detector import Finding
from pykls.decoding.sampling import Picking


@dataclass(frozen=True)
class Detour:
    """Pick another way for this many tokens."""

    tokens: int
    picking: Picking
    seed: int
    steering: Processor | None = None


@dataclass(frozen=True)
class Remedy:
    """Keep `keep` tokens and write `insertion`. Then end, if there is a cause, or go on."""

    name: str
    keep: int
    insertion: tuple[int, ...] = ()
    detour: Detour | None = None
    stop_cause: str | None = None


@dataclass(frozen=True)
class Situation:
    """What does not change during an answer."""

    answer: Answer
    picking: Picking
    seed_material: bytes
    tokenize: Callable[[bytes], list[int]] | None  # None under a grammar, which allows no insertion

    def seed(self, attempt: int) -> int:
        digest = hashlib.sha256(bytes([attempt]) + self.seed_material).digest()
        # 31 bits, since llama.cpp takes 2**32 - 1 as a request for a random seed.
        return int.from_bytes(digest[:4], "little") >> 1

    def insertion(self, text: bytes, keep: int) -> tuple[int, ...]:
        """Its tokens; or none, if they are not allowed or would not leave room for another."""
        tokens = tuple(self.tokenize(text)) if self.tokenize and text else ()
        return tokens if keep + len(tokens) < self.answer.max_tokens else ()


class Policy(Protocol):
    def react(self, finding: Finding, sent: int, discarded: int) -> Remedy | None:
        """Called after each token that was picked. No remedy may keep fewer than `sent`."""
