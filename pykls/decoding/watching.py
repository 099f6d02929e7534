"""Puts together what watches one answer, and what acts on it."""

import warnings
from dataclasses import dataclass

from pykls.decoding.answer import Answer
from pykls.decoding.detector import Detector, Scales, Watcher
from pykls.decoding.guard import Guard, PaperGuard
from pykls.decoding.paper import PaperMonitor, PaperPolicy
from pykls.decoding.policy import Escalation
from pykls.decoding.remedy import Policy, Situation
from pykls.files.shards import ModelFile
from pykls.files.thresholds import read_thresholds

# Tokens kept free for an answer: a quarter of the cap, if that is worth having.
_LEAST_RESERVE = 32
_MOST_RESERVE = 1024


@dataclass(frozen=True)
class Oversight:
    """What a Llama asks of every answer."""

    guard: bool | Guard
    scales: Scales
    reasoning_budget: int | None = None

    @property
    def settings(self) -> Guard:
        return self.guard if isinstance(self.guard, Guard) else Guard()

    @property
    def is_papers(self) -> bool:
        return isinstance(self.guard, PaperGuard)

    @property
    def _scales(self) -> Scales:
        sensitivity = float(self.settings.sensitivity)
        return self.scales.keener(sensitivity, sensitivity)

    def watcher(self, prompt: bytes) -> Watcher:
        if isinstance(self.guard, PaperGuard):
            return PaperMonitor(self.guard)
        return Detector(self._scales, prompt)

    def policy(self, watcher: Watcher, situation: Situation) -> Policy:
        if isinstance(self.guard, PaperGuard):
            return PaperPolicy(self.guard, situation)
        assert isinstance(watcher, Detector)
        return Escalation(self.settings, situation, watcher, self._scales)

    def has_reasoned_enough(self, answer: Answer, may_act: bool) -> bool:
        """By the caller's budget, or because little room is left for the answer itself."""
        budget = self.reasoning_budget
        if budget is not None and len(answer) - answer.block.start >= budget:
            return True
        reserve = min(answer.max_tokens // 4, _MOST_RESERVE)
        keeps_room = may_act and not self.is_papers and reserve >= _LEAST_RESERVE
        return keeps_room and len(answer) >= answer.max_tokens - reserve


def stored_scales(model: ModelFile) -> Scales:
    try:
        return Scales().calibrated(read_thresholds(model))
    except ValueError as error:
        warnings.warn(f"{error}. Using the defaults.", stacklevel=3)
        return Scales()
