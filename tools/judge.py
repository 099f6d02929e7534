"""Says whether an answer is degenerate, with nothing of the guard's: no tokens and no n-grams.

An answer is degenerate if some stretch of it tells a compressor almost nothing that the text
before had not. Digits count as alike, so a loop that counts is a loop. The length of the stretch
and the limit were set by reading answers to the Vicuna prompts.
"""

import re
import zlib

STRETCH_BYTES = 600
MOST_NEW_BYTES = 30
_STEP_BYTES = 20


def is_degenerate(text: str) -> bool:
    data = re.sub(r"\s+", " ", re.sub(r"\d", "0", text.lower())).encode()
    ends = range(len(data), STRETCH_BYTES - 1, -_STEP_BYTES)
    return any(
        _size(data[:end]) - _size(data[: end - STRETCH_BYTES]) <= MOST_NEW_BYTES for end in ends
    )


def _size(data: bytes) -> int:
    return len(zlib.compress(data, level=9))
