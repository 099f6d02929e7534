"""Puts together the guard of one answer."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pykls.engine.answer import Answer
from pykls.engine.side_questions import SideQuestions
from pykls.gguf.shards import ModelFile
from pykls.gguf.thresholds import read_thresholds
from pykls.guard.calls import CallFinder
from pykls.guard.controller import GuardController
from pykls.guard.cusum import Channels
from pykls.guard.paper import PaperController
from pykls.guard.reasoning import Delimiters
from pykls.guard.remedy import Controller
from pykls.guard.request import PROMPT, UserRequest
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
    side_questions: SideQuestions | None = None  # for a model with a chat template
    messages: Sequence[Any] = ()  # in OpenAI's format
    schemas: str = ""  # from which a chat handler made the grammar
    new_call_finder: Callable[[], CallFinder] | None = None  # where calls are parsed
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

    def controller(self, request: UserRequest) -> Controller:
        settings = self.settings if self.rewinds else replace(self.settings, max_retries=0)
        if isinstance(settings, PaperGuard):
            return PaperController(settings)
        finder = self.new_call_finder() if self.new_call_finder else None
        return GuardController(settings, request, self.channels, finder)

    def user_request(self, prompt: bytes, grammar: str = "") -> UserRequest:
        said = [{"role": PROMPT, "content": prompt.decode(errors="ignore")}]
        return UserRequest(self.messages or said, grammar and grammar + self.schemas)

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
