"""Trial answers: the model is made to stop reasoning on the side, and to give a short answer."""

import math
import re
from collections.abc import Generator

# Models learn this box from their training problems, and it belongs to no language.
TRIAL_LEAD = b"\\boxed{"
MOST_TRIAL_TOKENS = 10
SURE = -0.105  # the logprob of nine in ten

_RESULT = re.compile(rb"(\\[a-z]*|[-$({])*(\d|[A-J][)}]*$)")


class Trial:
    """The host keeps `keep` bytes, writes `insertion` and `TRIAL_LEAD`, and decodes greedily.

    It then takes all that back. A host that cannot do so does nothing.
    """

    def __init__(self, text: bytes | bytearray, keep: int, way_out: bytes, least: float) -> None:
        """It fails at the first token whose logprob is below `least`."""
        self.keep, self.insertion = keep, joined(text[:keep], way_out)
        self.answer: bytes | None = None
        self.logprob = 0.0  # of its least likely token
        self._least, self._heard, self._tokens = least, b"", 0

    @property
    def result(self) -> bytes | None:
        """The answer if it is a number or an option's letter. Anything else looks odd in a box."""
        return self.answer if _RESULT.match(self.answer or b"") else None

    def hear(self, piece: bytes, logprob: float = -math.inf) -> bool:
        """Whether it wants another token."""
        self._tokens += 1
        for byte in piece:
            if byte == ord("}") and self._heard.count(b"{") == self._heard.count(b"}"):
                # The brace alone does not count, since many spellings share its probability.
                if self.logprob >= self._least:
                    self.answer = self._heard.strip() or None
                return False
            self._heard += bytes([byte])
            self.logprob = min(self.logprob, logprob)
        return bool(piece) and self.logprob >= self._least and self._tokens < MOST_TRIAL_TOKENS


def joined(text: bytes | bytearray, way_out: bytes) -> bytes:
    """The way out, with no line break too many after this text."""
    return way_out.lstrip(b"\n") if text.endswith(b"\n") else way_out


def agree(text: bytearray, places: list[int], way_out: bytes) -> Generator[Trial, None, bool]:
    """Whether the model is sure of one answer at all these places."""
    answers = set[bytes | None]()
    for keep in places:
        yield (trial := Trial(text, keep, way_out, SURE))
        answers.add(trial.answer)
        if None in answers:
            return False
    return len(answers) == 1
