"""The guard's detector and its settings. csrc/guard/detector.c has the arithmetic."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple, Protocol

from pykls._native import Handle, ffi, lib, owned
from pykls.files.thresholds import Thresholds


class Finding(NamedTuple):
    """What a detector makes of the answer so far."""

    alarm: bool
    scores: Sequence[float]
    suspicion: float  # the statistic, as a share of its threshold
    onset: int  # how many tokens precede the trouble
    suspect_from: int  # how many are safe to send


class Watcher(Protocol):
    def step(self, token: int, piece: bytes, entropy: float, is_reasoning: bool) -> Finding: ...

    def rewind(self, length: int) -> None: ...


@dataclass(frozen=True)
class Scale:
    """The fields of pykls_scale."""

    ngram: int
    repeats: int
    reads_numbers: bool
    memory: float
    baseline: float
    threshold: float
    trust: float
    token_weight: float

    @property
    def patience(self) -> float:
        """How many words of pure repetition reach the threshold."""
        return self.threshold / float(lib.pykls_natural_log(2 - self.baseline))

    def with_limits(self, baseline: float, patience: float) -> "Scale":
        return replace(
            self, baseline=baseline, threshold=patience * lib.pykls_natural_log(2 - baseline)
        )


def _scale(
    ngram: int,
    repeats: int,
    baseline: float,
    patience: float,
    *,
    reads_numbers: bool = False,
    trust: float = 0,
    token_weight: float = 0,
) -> Scale:
    scale = Scale(ngram, repeats, reads_numbers, _MEMORY_WORDS, 0, 0, trust, token_weight)
    return scale.with_limits(baseline, patience)


_MEMORY_WORDS = 10
SCALE_NAMES = ("phrases", "passages", "cycles", "drift")
# docs/guard.md says what each is for, and docs/results.md how they were chosen.
_PLAIN = (
    _scale(3, 1, 0.85, 50, reads_numbers=True, trust=1),
    _scale(8, 1, 0.6, 50, reads_numbers=True, trust=1),
    _scale(8, 5, 0.8, 25, reads_numbers=True, token_weight=0.4),
    _scale(8, 1, 0.9, 3000),
)
# Sound reasoning restates itself at length, and tries one case after another.
_REASONING = (
    _scale(3, 1, 0.9, 750),
    _scale(8, 1, 0.5, 550, reads_numbers=True),
    _scale(8, 3, 0.85, 80, reads_numbers=True),
    _scale(8, 1, 0.2, 3600),
)


@dataclass(frozen=True)
class Scales:
    plain: tuple[Scale, ...] = _PLAIN
    reasoning: tuple[Scale, ...] = _REASONING

    def keener(self, plain: float, reasoning: float) -> "Scales":
        """With the thresholds divided by these."""
        return Scales(
            tuple(replace(each, threshold=each.threshold / plain) for each in self.plain),
            tuple(replace(each, threshold=each.threshold / reasoning) for each in self.reasoning),
        )

    def calibrated(self, stored: Thresholds | None) -> "Scales":
        if stored is None:
            return self
        plain, reasoning = (
            tuple(
                replace(scale, baseline=baseline, threshold=threshold)
                for scale, (baseline, threshold) in zip(scales, limits, strict=True)
            )
            if limits
            else scales
            for scales, limits in ((self.plain, stored.plain), (self.reasoning, stored.reasoning))
        )
        return Scales(plain, reasoning)

    def for_c(self) -> list[Handle]:
        both = (self.plain, self.reasoning)
        return [ffi.new("pykls_scale[]", list(map(asdict, scales))) for scales in both]


class Detector:
    def __init__(self, scales: Scales, prompt: bytes) -> None:
        handle = lib.pykls_detector_new(*scales.for_c(), prompt, len(prompt))
        self._state = owned(handle, lib.pykls_detector_free)

    def step(self, token: int, piece: bytes, entropy: float, is_reasoning: bool) -> Finding:
        if lib.pykls_detector_step(self._state, piece, len(piece), is_reasoning) != lib.PYKLS_OK:
            raise MemoryError("the detector cannot hold more tokens")
        found = lib.pykls_detector_finding(self._state)
        scores = tuple(found.scores)
        return Finding(found.alarm, scores, found.suspicion, found.onset, found.suspect_from)

    def rewind(self, length: int) -> None:
        lib.pykls_detector_rewind(self._state, length)

    def set_scales(self, scales: Scales) -> None:
        lib.pykls_detector_set_scales(self._state, *scales.for_c())
