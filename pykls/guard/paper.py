"""The e-CUSUM paper's controller. csrc/guard/monitor.c has its detector's arithmetic."""

from collections.abc import Iterator

from pykls._native import ffi, lib, owned
from pykls.guard.remedy import MAX_HELD_BYTES, Controller, Finding, Host, Remedy, SamplingOverride
from pykls.guard.settings import PaperGuard

_SPIKE_DEVIATIONS = 2.0
# The paper changes min-p and leaves the temperature alone, which at 0 would change nothing.
_MIN_P = 0.02
_TEMPERATURE_FOR_GREEDY = 0.6


class PaperController(Controller):
    def __init__(self, guard: PaperGuard) -> None:
        tau = guard.tau if guard.delta is None else -lib.pykls_natural_log(guard.delta)
        self._threshold = tau / float(guard.sensitivity)
        self._guard, self._tries = guard, 0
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
        return Finding((reading.score,), reading.statistic / self._threshold)

    def remedies(self, host: Host, ending: str | None) -> Iterator[Remedy]:
        if ending == "eos" or not lib.pykls_monitor_reading(self._state).alarm:
            return
        if self._tries < self._guard.max_retries:
            self._tries += 1
            keep = max(self._onset, host.sent)
            temperature = max(host.temperature, 0) or _TEMPERATURE_FOR_GREEDY
            override = SamplingOverride(host.max_tokens, self._tries, temperature, _MIN_P)
            marker = f" {self._guard.marker}".encode(errors="replace")
            is_due = self._guard.marker and self._tries > 1 and not host.grammar
            if is_due and host.can_write(keep, marker):
                yield Remedy("marker", keep, marker, override, rule="paper")
            yield Remedy("resample", keep, override=override, rule="paper")
        yield Remedy("none", self._ends[-1], rule="paper")

    @property
    def _onset(self) -> int:
        return self._ends[max(0, len(self._ends) - 1 - self._guard.rewind)]

    def suspect_from(self) -> int:
        is_suspect = lib.pykls_monitor_reading(self._state).statistic > 0
        return max(self._onset, self._ends[-1] - MAX_HELD_BYTES) if is_suspect else self._ends[-1]

    def rewind(self, length: int) -> None:
        lib.pykls_monitor_rewind(self._state, length)
        del self._ends[length + 1 :]
