"""Puts together what watches one answer, and what acts on it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pykls.engine.answer import Answer
from pykls.gguf.shards import ModelFile
from pykls.gguf.thresholds import read_thresholds
from pykls.guard.calls import CallFinder, CallKey
from pykls.guard.cusum import Channels
from pykls.guard.detector import Detector
from pykls.guard.finding import Watcher
from pykls.guard.paper import PaperMonitor, PaperPolicy
from pykls.guard.policy import Escalation
from pykls.guard.reasoning import Delimiters
from pykls.guard.remedy import Policy, PolicyContext
from pykls.guard.settings import Guard, PaperGuard

# Tokens kept free for an answer: a quarter of the cap, if that is worth having.
_LEAST_RESERVE = 32
_MOST_RESERVE = 1024


@dataclass(frozen=True)
class GuardConfig:
    guard: bool | Guard = False
    channels: Channels = field(default_factory=Channels)
    delimiters: Sequence[Delimiters] = ()  # of a reasoning block
    reasoning_budget: int | None = None
    stuck_calls: frozenset[CallKey] = frozenset()  # of an agent's earlier turns
    new_call_finder: Callable[[], CallFinder] | None = None  # for a model's own syntax
    only_watches: bool = False

    @property
    def rewinds(self) -> bool:
        return bool(self.guard) and not self.only_watches

    @property
    def settings(self) -> Guard:
        return self.guard if isinstance(self.guard, Guard) else Guard()

    @property
    def is_papers(self) -> bool:
        return isinstance(self.guard, PaperGuard)

    def watcher(self, prompt: bytes) -> Watcher:
        if isinstance(self.guard, PaperGuard):
            return PaperMonitor(self.guard)
        sensitivity = float(self.settings.sensitivity)
        finder = self.new_call_finder() if self.new_call_finder else None
        return Detector(prompt, self.channels, sensitivity, self.stuck_calls, finder)

    def policy(self, watcher: Watcher, context: PolicyContext) -> Policy:
        if isinstance(self.guard, PaperGuard):
            return PaperPolicy(self.guard, context)
        assert isinstance(watcher, Detector)
        return Escalation(self.settings, context, watcher)

    def has_reasoned_enough(self, answer: Answer) -> bool:
        """By the caller's budget, or because little room is left for the answer itself."""
        budget = self.reasoning_budget
        if budget is not None and len(answer) - answer.block.start >= budget:
            return True
        reserve = min(answer.max_tokens // 4, _MOST_RESERVE)
        keeps_room = self.rewinds and not self.is_papers and reserve >= _LEAST_RESERVE
        return keeps_room and len(answer) >= answer.max_tokens - reserve


def stored_channels(model: ModelFile) -> Channels:
    try:
        stored = read_thresholds(model)
    except ValueError as error:
        warnings.warn(f"{error}. Using the defaults.", stacklevel=3)
        stored = None
    return Channels().calibrated(stored.plain, stored.reasoning) if stored else Channels()
