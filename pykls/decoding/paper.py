"""The e-CUSUM paper's controller. csrc/guard/monitor.c has its detector's arithmetic."""

from pykls._native import ffi, lib, owned
from pykls.decoding.detector import Finding
from pykls.decoding.guard import PaperGuard
from pykls.decoding.remedy import Detour, Remedy, Situation
from pykls.decoding.sampling import Picking

_SPIKE_DEVIATIONS = 2.0
# The paper changes min-p and leaves the temperature alone, which at 0 would change nothing.
_MIN_P = 0.02
_TEMPERATURE_FOR_GREEDY = 0.6
_TOP_K = 40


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
        self._length = 0

    def step(self, token: int, piece: bytes, entropy: float, is_reasoning: bool) -> Finding:
        if lib.pykls_monitor_step(self._state, token, entropy) != lib.PYKLS_OK:
            raise MemoryError("the monitor cannot hold more tokens")
        self._length += 1
        reading = lib.pykls_monitor_reading(self._state)
        onset = max(0, self._length - self._rewind)
        suspect_from = onset if reading.statistic > 0 else self._length
        suspicion = reading.statistic / self._threshold
        return Finding(reading.alarm, (reading.score,), suspicion, onset, suspect_from)

    def rewind(self, length: int) -> None:
        lib.pykls_monitor_rewind(self._state, length)
        self._length = length


class PaperPolicy:
    def __init__(self, guard: PaperGuard, situation: Situation) -> None:
        self._guard = guard
        self._situation = situation
        self._tries = 0

    def react(self, finding: Finding, sent: int, discarded: int) -> Remedy | None:
        situation = self._situation
        if not finding.alarm:
            return None
        if self._tries >= self._guard.max_retries:
            return Remedy("none", len(situation.answer))
        self._tries += 1
        keep = max(finding.onset, sent)
        marker = f" {self._guard.marker}" if self._guard.marker and self._tries > 1 else ""
        insertion = situation.insertion(marker.encode(errors="replace"), keep)
        temperature = max(situation.picking.temp, 0) or _TEMPERATURE_FOR_GREEDY
        picking = Picking(temp=temperature, top_k=_TOP_K, top_p=1.0, min_p=_MIN_P)
        detour = Detour(situation.answer.max_tokens, picking, situation.seed(self._tries))
        return Remedy("marker" if insertion else "resample", keep, insertion, detour)
