"""The e-CUSUM detector. csrc/sampling/monitor.c has its arithmetic."""

from dataclasses import asdict, dataclass

from pykls._native import Handle, ffi, lib, owned
from pykls.decoding.checks import Tokens, check_integer, check_number

_MAX_ENTROPY = 1000


@dataclass(frozen=True)
class MonitorSettings:
    """The fields of pykls_monitor_settings. docs/results.md says how they were chosen."""

    ngram: int = 8
    window: int = 128
    prompt_copies: int = 3
    novelty_credit: float = 3.0
    repetition_weight: float = 0.7
    entropy_weight: float = 0.3
    spike_deviations: float = 2.0
    baseline: float = 0.41
    bet: float = 0.5
    threshold: float = 4.6

    def build(self, prompt: Tokens, expected_tokens: int) -> Handle:
        monitor = lib.pykls_monitor_new(
            ffi.new("pykls_monitor_settings *", asdict(self)),
            ffi.from_buffer("int32_t[]", prompt),
            len(prompt),
            expected_tokens,
        )
        return owned(monitor, lib.pykls_monitor_free)


# Sound reasoning restates itself at length, so there only long repeats count.
FOR_REASONING = MonitorSettings(ngram=48, window=512)


class Monitor:
    """The guard's detector alone, for one answer. `Llama.monitor` makes one."""

    def __init__(self, settings: MonitorSettings, prompt: Tokens) -> None:
        self._state = settings.build(prompt, expected_tokens=0)

    def step(self, token: int, entropy: float = 0.0) -> bool:
        """Take the answer's next token, and say whether it raises an alarm.

        `entropy` is in nats, of the distribution that the token came from. After an alarm the
        evidence starts again from zero.
        """
        status = lib.pykls_monitor_step(
            self._state,
            check_integer("token", token, 0),
            # A computed entropy can round to just below zero.
            max(0.0, check_number("entropy", entropy, -1e-3, _MAX_ENTROPY)),
        )
        if status != lib.PYKLS_OK:
            raise MemoryError("the monitor cannot hold more tokens")
        return bool(lib.pykls_monitor_reading(self._state).alarm)

    def rewind(self, length: int) -> None:
        """Return to the state after the first `length` tokens of the answer."""
        length = check_integer("length", length, 0, lib.pykls_monitor_length(self._state))
        lib.pykls_monitor_rewind(self._state, length)
