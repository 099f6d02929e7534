"""The e-CUSUM paper's controller. csrc/guard/monitor.c has its detector's arithmetic."""

from pykls._native import ffi, lib, owned
from pykls.guard.finding import Cause, Finding, Runaway
from pykls.guard.remedy import PolicyContext, Remedy, SamplingOverride
from pykls.guard.settings import PaperGuard

_SPIKE_DEVIATIONS = 2.0
# The paper changes min-p and leaves the temperature alone, which at 0 would change nothing.
_MIN_P = 0.02
_TEMPERATURE_FOR_GREEDY = 0.6


class PaperMonitor:
    def __init__(self, guard: PaperGuard) -> None:
        tau = guard.tau if guard.delta is None else -lib.pykls_natural_log(guard.delta)
        self._threshold = tau / float(guard.sensitivity)
        self._rewind = guard.rewind
        settings = {
            "ngram": guard.ngram,
            "window": guard.window,
            "repetition_weight": guard.w_rep,
            "entropy_weight": guard.w_ent,
            "spike_deviations": _SPIKE_DEVIATIONS,
            "baseline": guard.mu0,
            "bet": guard.bet,
            "threshold": self._threshold,
            "floored": guard.delta is None,
        }
        handle = lib.pykls_monitor_new(ffi.new("pykls_monitor_settings *", settings))
        self._state = owned(handle, lib.pykls_monitor_free)
        self._ends = [0]  # of the text, after each number of tokens

    def step(self, piece: bytes, is_reasoning: bool, token: int, entropy: float) -> Finding:
        if lib.pykls_monitor_step(self._state, token, entropy) != lib.PYKLS_OK:
            raise MemoryError("the monitor cannot hold more tokens")
        self._ends.append(self._ends[-1] + len(piece))
        reading = lib.pykls_monitor_reading(self._state)
        runaway = Runaway(Cause.LOOP, self._onset) if reading.alarm else None
        return Finding(runaway, (reading.score,), reading.statistic / self._threshold)

    @property
    def _onset(self) -> int:
        return self._ends[max(0, len(self._ends) - 1 - self._rewind)]

    def at_limit(self) -> None:
        """The paper's controller knows nothing of a cap."""

    def suspect_from(self) -> int:
        is_suspect = lib.pykls_monitor_reading(self._state).statistic > 0
        return self._onset if is_suspect else self._ends[-1]

    def rewind(self, length: int) -> None:
        lib.pykls_monitor_rewind(self._state, length)
        del self._ends[length + 1 :]


class PaperPolicy:
    def __init__(self, guard: PaperGuard, context: PolicyContext) -> None:
        self._guard = guard
        self._context = context
        self._tries = 0

    def react(self, finding: Finding) -> Remedy | None:
        context = self._context
        if finding.runaway is None:
            return None
        if self._tries >= self._guard.max_retries:
            return Remedy("none", len(context.text))
        self._tries += 1
        keep = max(finding.runaway.onset, context.sent)
        temperature = max(context.temperature, 0) or _TEMPERATURE_FOR_GREEDY
        override = SamplingOverride(context.max_tokens, self._tries, temperature, _MIN_P)
        marker = f" {self._guard.marker}".encode(errors="replace")
        is_due = self._guard.marker and self._tries > 1 and not context.grammar
        if is_due and context.can_write(keep, marker):
            return Remedy("marker", keep, marker, override)
        return Remedy("resample", keep, override=override)
