"""The guard's settings."""

from dataclasses import dataclass
from typing import Any

from pykls._checks import check_integer, check_number
from pykls._native import lib

SENSITIVITIES = (0.1, 10)
MAX_RETRIES = 100
MAX_MARKER_CHARS = 1000

_MAX_TOKENS = 1_000_000


@dataclass(frozen=True)
class GuardLimits:
    """All the thresholds of the controller's rules."""

    # Bytes with no new word, which the sensitivity divides.
    suspect: float = 96
    padding: float = 200  # after a retry, even with no phrase twice
    loop: float = 2000  # prose that nobody vouches for, or data that the model disowns
    doubtful_loop: float = 8192  # prose that may be the task itself, or that has a cue to end by
    ceiling: float = 32_768  # anything else
    # Counts.
    repetitions: int = 3  # past the first
    counts: tuple[int, int] = (10, 1000)  # no other number in a request is taken to count copies
    items: int = 20  # at which a list may end unasked
    copies: int = 150  # the same, if the list may be the task itself
    equal_calls: int = 12  # in one answer
    fruitless_calls: int = 4  # in an agent's turns
    fruitless_alike_calls: int = 16  # the same, where numbers in them or their results differ
    # Retries.
    penalties: tuple[float, ...] = (4.0, 8.0)  # nats, for each retry that gains less than a `loop`
    penalty_on_a_call: float = 20.0  # that the model disowns
    retry_tokens: int = 1024
    reasoning_temperatures: tuple[float, ...] = (0.6, 0.9, 0.9)
    lead_in: int = 400  # bytes before a loop, or before trouble in reasoning, that may go with it
    longest_rewind: int = 8192  # trouble that began earlier in reasoning is no one wrong turn


@dataclass(frozen=True)
class ExitLimits:
    """Those of the early exit from reasoning. All but the last two count tokens."""

    reserve: tuple[int, int] = (48, 1024)  # for the answer: a quarter of the cap, within these
    sentence: int = 48  # how far back a closing goes for a sentence's end
    derivation: int = 256  # with no more room, even a guess is stated
    conclusion: int = 24  # for the result of an answer that is cut off
    trial_gap: int = 64
    gap_per_failure: int = 16
    afterthought: int = 256  # bytes of an answer that a stream holds, in case they are thought
    strays: int = 3  # tags after our closing, before the answer is cut at one


@dataclass(frozen=True, kw_only=True)
class Guard:
    """Settings of the guard.

    Attributes:
        sensitivity: From 0.1 to 10. At 2 an alarm takes half the repeats, at 0.5 twice as many.
        max_retries: How often one answer may be tried again. The next alarm wraps it up.
        marker: Written into an open reasoning block when resampling has failed; None for none.
    """

    sensitivity: float = 1.0
    max_retries: int = 8
    marker: str | None = "Wait, let me re-check..."

    def __post_init__(self) -> None:
        check_number("sensitivity", self.sensitivity, *SENSITIVITIES)
        check_integer("max_retries", self.max_retries, 0, MAX_RETRIES)
        if not isinstance(self.marker, str | None):
            raise TypeError(f"marker must be a string or None, got {self.marker!r}")
        check_integer("the length of marker", len(self.marker or ""), 0, MAX_MARKER_CHARS)

    @staticmethod
    def paper(**constants: Any) -> "Guard":
        """The controller of the e-CUSUM paper.

        Args:
            w_rep: 0.7, the weight of repetition in the score.
            w_ent: 0.3, the weight of an entropy spike.
            mu0: 0.41, the baseline.
            bet: 0.5, the paper's lambda.
            tau: 4.6, the threshold of the floored statistic, which guarantees nothing.
            delta: If given, the raw e-process takes its place, with Ville's threshold 1 / delta.
                That bounds false alarms by delta only if a healthy score's expectation, given
                all that came before, never exceeds mu0.
            ngram: 6 tokens.
            window: 64 tokens.
            rewind: 96 tokens.
            max_retries: 3. Later alarms are only reported.
            marker: Written from the second retry on, in a reasoning block or not.
        """
        return PaperGuard(**constants)


@dataclass(frozen=True, kw_only=True)
class PaperGuard(Guard):
    """The paper gives the weights, the baseline and the marker. The other defaults are ours."""

    max_retries: int = 3
    w_rep: float = 0.7
    w_ent: float = 0.3
    mu0: float = 0.41
    bet: float = 0.5
    tau: float = 4.6
    delta: float | None = None
    ngram: int = 6
    window: int = 64
    rewind: int = 96

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("w_rep", self.w_rep, 0, 1000)
        check_number("w_ent", self.w_ent, 0, 1000)
        check_number("mu0", self.mu0, 0, 0.999)
        check_number("bet", self.bet, 1e-6, 1)
        check_number("tau", self.tau, 1e-6, 1e9)
        if self.delta is not None:
            check_number("delta", self.delta, 1e-300, 0.999)
        check_integer("ngram", self.ngram, 1, lib.PYKLS_MAX_NGRAM)
        check_integer("window", self.window, 1, _MAX_TOKENS)
        check_integer("rewind", self.rewind, 1, _MAX_TOKENS)
