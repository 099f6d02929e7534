"""How an answer came about."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from pykls.backend.arrays import Logits
from pykls.engine.answer import Answer
from pykls.engine.events import Alarm
from pykls.guard.remedy import Finding
from pykls.sampling.params import SamplingParams

# For a draw, by its distance from where the guard rewound to: the nats that some tokens lost.
Penalties = dict[int, dict[int, float]]


@dataclass(frozen=True)
class Resampling:
    tokens: int  # the most that it lasts, inserted ones included
    sampling: SamplingParams  # of which only the way of picking counts
    penalties: Penalties


@dataclass(frozen=True)
class GuardAction:
    """What the guard did, and not why. So a receipt depends on no detector and no policy."""

    remedy: str
    keep: int
    erased: list[int]
    inserted: int  # so many of the tokens that follow were not drawn
    resampling: Resampling | None


class LogitsDigest:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, row: Logits) -> None:
        self._hash.update(np.ascontiguousarray(row, "<f4").data)

    def __str__(self) -> str:
        return self._hash.hexdigest()


@dataclass
class DecodeTrace:
    """It holds no sampler and no memory of the model's, so it may outlive its sequence."""

    answer: Answer
    prompt_tokens: int
    cached_tokens: int | None = None  # of the prompt, once it has a slot
    drafted: int = 0  # tokens that were read on a guess
    accepted: int = 0  # those of them that the sampler picked too
    # By time.perf_counter: when it got a slot, its first token, and its latest.
    started: float = 0.0
    prefilled: float = 0.0
    ended: float = 0.0
    # For each token that was decoded, the answer's length and what the detector made of it.
    findings: list[tuple[int, Finding]] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    alarm_steps: list[int] = field(default_factory=list)  # the number of findings before each
    erased: list[bytes] = field(default_factory=list)  # the visible text that each took back
    actions: list[GuardAction] = field(default_factory=list)  # of those that changed something
