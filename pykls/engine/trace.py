"""How an answer came about."""

from dataclasses import dataclass, field

from pykls.engine.answer import Answer
from pykls.engine.events import Alarm
from pykls.engine.receipt import GuardAction
from pykls.guard.remedy import Finding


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
