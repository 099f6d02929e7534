"""The guard's settings, and what it does about an alarm."""

import hashlib
from dataclasses import dataclass, replace
from typing import NoReturn

from pykls.decoding.checks import check_integer, check_number
from pykls.decoding.monitor import FOR_REASONING, MonitorSettings
from pykls.decoding.sampling import Picking

MAX_RETRIES = 100

_REASONING_MARKS = ("</think>", "<think>", "[THINK]", "<|channel", "enable_thinking")
_LOOK_BACK = 24
_DETOUR_TOKENS = 512
_DETOUR_TEMPERATURE = 0.8
_DETOUR_TOP_K = 40
_DETOUR_MIN_P = (0.02, 0.01)
# The monitor is lenient, so as to leave sound answers alone. An answer that has run away
# once is held to stricter limits, except on the last tries: only a plain loop makes us give up.
_WARY_BASELINE = 0.18
_WARY_SHARE_OF_THRESHOLD = 0.4
_LENIENT_LAST_TRIES = 2


@dataclass(frozen=True, kw_only=True)
class Guard:
    """Settings of the guard.

    Attributes:
        sensitivity: From 0.1 to 10. At 2 an alarm takes half the evidence, at 0.5 twice as much.
        max_retries: How often one answer may be rewound. The next alarm ends it.
        marker: Reserved for a correction marker, which this release does not have.
    """

    sensitivity: float = 1.0
    max_retries: int = 8
    marker: str | None = None

    def __post_init__(self) -> None:
        check_number("sensitivity", self.sensitivity, 0.1, 10)
        check_integer("max_retries", self.max_retries, 0, MAX_RETRIES)
        if self.marker is not None:
            raise NotImplementedError("this release has no correction marker")

    @classmethod
    def paper(cls, **constants: object) -> NoReturn:
        """Reserved for the e-CUSUM paper's controller, which this release does not have."""
        raise NotImplementedError("this release has no Guard.paper; use Guard()")


def monitor_settings(guard: Guard, chat_template: str) -> MonitorSettings:
    reasons = any(mark in chat_template for mark in _REASONING_MARKS)
    settings = FOR_REASONING if reasons else MonitorSettings()
    return replace(settings, threshold=settings.threshold / float(guard.sensitivity))


@dataclass(frozen=True)
class Retry:
    """Keep `keep` tokens, then pick the next `tokens` ones another way."""

    keep: int
    tokens: int
    picking: Picking
    seed: int
    monitor: MonitorSettings  # from here on


class Policy:
    """Spends one answer's retries."""

    def __init__(
        self, guard: Guard, monitor: MonitorSettings, picking: Picking, seed_material: bytes
    ) -> None:
        self._max_retries = guard.max_retries
        self._picking = picking
        self._seed_material = seed_material
        self._tries = 0
        self._usual = monitor
        self._last_keep: int | None = None

    @property
    def is_wary(self) -> bool:
        return 0 < self._tries <= self._max_retries - _LENIENT_LAST_TRIES

    def retry(self, onset: int) -> Retry | None:
        """The next try, or None when the budget is spent."""
        if self._tries >= self._max_retries:
            return None
        min_p = _DETOUR_MIN_P[min(self._tries, len(_DETOUR_MIN_P) - 1)]
        self._tries += 1
        temperature = max(self._picking.temp, _DETOUR_TEMPERATURE)
        picking = Picking(temp=temperature, top_k=_DETOUR_TOP_K, top_p=1.0, min_p=min_p)
        return Retry(self._keep(onset), _DETOUR_TOKENS, picking, self._seed(), self._monitor())

    def _keep(self, onset: int) -> int:
        keep = max(0, onset - _LOOK_BACK)
        # A try that relapses before its detour is over has failed as a whole.
        if self._last_keep is not None and keep < self._last_keep + _DETOUR_TOKENS:
            keep = min(keep, self._last_keep)
        self._last_keep = keep
        return keep

    def _monitor(self) -> MonitorSettings:
        if not self.is_wary:
            return self._usual
        threshold = self._usual.threshold * _WARY_SHARE_OF_THRESHOLD
        return replace(self._usual, baseline=_WARY_BASELINE, threshold=threshold)

    def _seed(self) -> int:
        digest = hashlib.sha256(bytes([self._tries]) + self._seed_material).digest()
        # 31 bits, since llama.cpp takes 2**32 - 1 as a request for a random seed.
        return int.from_bytes(digest[:4], "little") >> 1
