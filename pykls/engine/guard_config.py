"""Puts together the guard of one answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pykls.engine.side_questions import SideQuestions
from pykls.guard.calls import CallFinder
from pykls.guard.controller import GuardController
from pykls.guard.cusum import Channels
from pykls.guard.early_exit import EarlyExit, ReasoningBudget, stops_a_statement
from pykls.guard.paper import PaperController
from pykls.guard.reasoning import Delimiters
from pykls.guard.remedy import Controller
from pykls.guard.request import PROMPT, UserRequest
from pykls.guard.settings import Guard, PaperGuard


@dataclass(frozen=True)
class GuardConfig:
    guard: bool | Guard = False
    delimiters: Sequence[Delimiters] = ()  # of a reasoning block
    budget: ReasoningBudget = field(default_factory=ReasoningBudget)
    side_questions: SideQuestions | None = None  # for a model with a chat template
    channels: Channels = field(default_factory=Channels)
    messages: Sequence[Any] = ()  # in OpenAI's format
    schemas: str = ""  # from which a chat handler made the grammar
    new_call_finder: Callable[[], CallFinder] | None = None  # where calls are parsed
    has_tools: bool = False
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

    def early_exit(self, request: UserRequest, has_grammar: bool, stop: Sequence[str]) -> EarlyExit:
        keeps_room = self.rewinds and not self.is_papers
        is_prose = not (has_grammar or self.has_tools or any(map(stops_a_statement, stop)))
        return EarlyExit(self.budget, request, keeps_room, is_prose)
