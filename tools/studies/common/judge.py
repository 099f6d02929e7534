"""Says whether an answer is degenerate, with nothing of the guard's: no tokens and no n-grams.

An answer is degenerate if some stretch of it tells a compressor almost nothing that the text
before had not. Numbers count as alike, in digits or words, so a loop that counts is a loop, and
the compressor remembers 32 kB, so a long cycle is one too. The length of the stretch and the
limit were set by reading answers to the Vicuna prompts.
"""

import re
import zlib

STRETCH_BYTES = 600
MOST_NEW_BYTES = 30
_STEP_BYTES = 20
_NUMBER = re.compile(
    r"\d{1,6}|\b(?:(?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand)\b[ -]?)+"
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")
_SENTENCE_WORDS = 4


def is_degenerate(text: str) -> bool:
    # One zero for a whole number hides how its length varies, but also shortens the stretch.
    masked = re.sub(r"\d", "0", text.lower()), _NUMBER.sub("0", text.lower())
    return any(_has_empty_stretch(re.sub(r"\s+", " ", each).encode()) for each in masked)


def _has_empty_stretch(data: bytes) -> bool:
    ends = range(len(data), STRETCH_BYTES - 1, -_STEP_BYTES)
    return any(
        _size(data[:end]) - _size(data[: end - STRETCH_BYTES]) <= MOST_NEW_BYTES for end in ends
    )


def repeated_sentences(text: str) -> list[bool]:
    """For each sentence or line of four words or more, whether its words came before."""
    found = (tuple(re.findall(r"[^\W\d]+", each)) for each in _SENTENCE_END.split(text.lower()))
    sentences = [words for words in found if len(words) >= _SENTENCE_WORDS]
    return [words in sentences[:at] for at, words in enumerate(sentences)]


def _size(data: bytes) -> int:
    return len(zlib.compress(data, level=9))
