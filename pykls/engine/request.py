"""What a caller asks of the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pykls._native import Handle
from pykls.engine.drafter import Drafter
from pykls.engine.guard_config import GuardConfig
from pykls.guard.reasoning import Delimiters
from pykls.sampling.params import SamplingParams


@dataclass(eq=False)
class Requester:
    """Whoever asks for one or more answers."""

    cache_key: object = None  # prefixes are shared only under equal keys
    is_paused: bool = False


@dataclass(frozen=True, eq=False)
class Request:
    """For one answer. The caller has checked the prompt's token ids."""

    prompt: Sequence[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    guard: GuardConfig = field(default_factory=GuardConfig)
    kls: Handle = None  # a C filter, of which the answer gets a copy
    max_tokens: int | None = None  # as many as fit
    min_tokens: int = 0
    stop: Sequence[str] = ()
    stream: bool = False  # its reader cannot take text back
    logprobs: int | None = None  # with so many of the likeliest tokens
    prompt_logprobs: bool = False
    receipt: bool = False
    opened: Delimiters | None = None  # a reasoning block in which the prompt ends
    reasons_first: Delimiters | None = None  # a block that may come before the grammar binds
    grammar_prefix: Sequence[int] = ()  # the prompt's end, which the grammar has to read first
    drafter: Drafter | None = None
    requester: Requester = field(default_factory=Requester)

    @property
    def can_be_repeated(self) -> bool:
        """A part of the answer can be drawn twice, with the same result and no one the wiser."""
        return not (self.kls or self.sampling.logits_processor or self.sampling.xtc_probability)
