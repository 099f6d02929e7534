"""The e-CUSUM channels and their settings. csrc/guard/detector.c has the arithmetic."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pykls._native import Handle, lib, owned

Limits = Sequence[tuple[float, float]]  # a baseline and a threshold for each channel


@dataclass(frozen=True)
class CusumChannel:
    """The fields of pykls_channel."""

    ngram: int
    repeats: int
    reads_numbers: bool = False
    baseline: float = 0.0
    threshold: float = 0.0

    @property
    def patience(self) -> float:
        """How many words of pure repetition reach the threshold."""
        return self.threshold / float(lib.pykls_natural_log(2 - self.baseline))

    def with_limits(self, baseline: float, patience: float) -> "CusumChannel":
        return replace(
            self, baseline=baseline, threshold=patience * lib.pykls_natural_log(2 - baseline)
        )


CHANNEL_NAMES = ("phrases", "passages", "cycles", "drift")
_PLAIN = (
    CusumChannel(3, 1).with_limits(0.85, 50),
    CusumChannel(8, 1).with_limits(0.6, 50),
    CusumChannel(8, 5).with_limits(0.8, 25),
    CusumChannel(8, 1).with_limits(0.9, 3000),
)
# Sound reasoning restates itself at length, and tries one case after another.
_REASONING = (
    CusumChannel(3, 1).with_limits(0.9, 750),
    CusumChannel(8, 1, reads_numbers=True).with_limits(0.5, 550),
    CusumChannel(8, 3, reads_numbers=True).with_limits(0.85, 80),
    CusumChannel(8, 1).with_limits(0.2, 3600),
)


@dataclass(frozen=True)
class Channels:
    plain: tuple[CusumChannel, ...] = _PLAIN
    reasoning: tuple[CusumChannel, ...] = _REASONING

    def calibrated(self, plain: Limits | None, reasoning: Limits | None) -> "Channels":
        return Channels(_with_limits(self.plain, plain), _with_limits(self.reasoning, reasoning))


def _with_limits(usual: tuple[CusumChannel, ...], given: Limits | None) -> tuple[CusumChannel, ...]:
    pairs = zip(usual, given or (), strict=bool(given))
    return tuple(replace(each, baseline=mu, threshold=tau) for each, (mu, tau) in pairs) or usual


class Cusum:
    """Over an answer's pieces of text. `found` is a pykls_finding, whose positions count those."""

    def __init__(self, channels: Channels, sensitivity: float = 1.0) -> None:
        both = [
            [vars(each) | {"threshold": each.threshold / sensitivity} for each in kind]
            for kind in (channels.plain, channels.reasoning)
        ]
        handle = lib.pykls_detector_new(*both)
        self._state = owned(handle, lib.pykls_detector_free)
        self.text = bytearray()
        self.ends = [0]  # of the text, after each number of pieces
        self.found: Handle = lib.pykls_detector_finding(self._state)

    def step(self, piece: bytes, is_reasoning: bool) -> Handle:
        self.text += piece
        self.ends.append(len(self.text))
        if not piece.isascii():
            piece = self._with_ascii_digits(self.ends[-2])
        if lib.pykls_detector_step(self._state, piece, len(piece), is_reasoning) != lib.PYKLS_OK:
            raise MemoryError("the detector cannot hold more tokens")
        self.found = lib.pykls_detector_finding(self._state)
        return self.found

    def _with_ascii_digits(self, start: int) -> bytes:
        """The characters that the text from `start` on completes."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(self.text[max(start - 3, 0) : start])
        completed = decoder.decode(self.text[start:])
        return re.sub(r"\d", lambda digit: str(int(digit[0])), completed).encode()

    def restart(self) -> None:
        lib.pykls_detector_restart(self._state)
        self.found = lib.pykls_detector_finding(self._state)

    def rewind(self, length: int) -> None:
        lib.pykls_detector_rewind(self._state, length)
        del self.text[self.ends[length] :], self.ends[length + 1 :]
        self.found = lib.pykls_detector_finding(self._state)
