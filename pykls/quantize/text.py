"""The text that a quantization fits on, tunes on and is judged on. No document is in two parts."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pykls.backend.arrays import Tokens
from pykls.evaluation.documents import Document
from pykls.evaluation.generation import generate_windows, varied_prompts
from pykls.evaluation.runner import Runner, Window
from pykls.evaluation.windows import by_document, hold_out, sample_windows

WINDOW_TOKENS = 512
FEWEST_TOKENS = 2048

_FEWEST_JUDGED_WINDOWS = 4
_TUNING_SHARE = 1 / 8
_MOST_TUNING_TOKENS = 1536
_SEED = 0


@dataclass(frozen=True)
class Calibration:
    fit: list[Tokens]  # all of one length, as are the next
    tune: list[Tokens]
    judge: list[Window]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.fit + self.tune))


def gather(
    runner: Runner, documents: Sequence[Document] | None, tokens: int, judged: int, length: int
) -> Calibration:
    """Up to `tokens` in windows of `length`, and `judged` more, from documents or the model."""
    # Tokens of one text are alike, so many short texts say more than a few long ones.
    piece = length // 2
    if documents is None:
        prompts = varied_prompts(runner, _SEED)
        windows = generate_windows(runner, tokens + judged, piece, _SEED, prompts)
    else:
        windows = sample_windows(runner, documents, tokens + 2 * judged + 4 * length, piece)
    groups, total = by_document(windows), sum(len(window.tokens) for window in windows)
    # Generated texts come in the order in which they ended, the short ones first.
    remaining = [groups[at] for at in np.random.default_rng(_SEED).permutation(len(groups))]

    judged = min(judged, max(total - tokens, total // 8))
    most_judged = max(len(remaining) // 3, _FEWEST_JUDGED_WINDOWS)
    held = hold_out(remaining, judged, _FEWEST_JUDGED_WINDOWS, most_judged)
    judge = [replace(window, document=at) for at, window in enumerate(held)]

    tuning = min(_TUNING_SHARE * min(tokens, total), _MOST_TUNING_TOKENS)
    tune = _take(runner, remaining, max(1, int(tuning // length)), length)
    fit = _take(runner, remaining, tokens // length - len(tune), length)
    text = Calibration(fit, tune, judge)
    if not fit or text.tokens < FEWEST_TOKENS:
        raise ValueError(
            f"too little text: quantizing needs {_FEWEST_JUDGED_WINDOWS + 2} different documents "
            f"or more, and {FEWEST_TOKENS:,} tokens beside those that it holds out (some 25 kB of "
            f"plain text); this has {len(groups)} documents, with {total:,} tokens"
        )
    return text


def _take(runner: Runner, documents: list[list[Window]], count: int, length: int) -> list[Tokens]:
    """Fills `count` windows from documents that it removes. What overflows a window comes last."""
    vocab = runner.vocab
    start = [vocab.bos] if vocab.adds_bos else []
    queue: deque[list[int]] = deque()
    held = 0
    while documents and held < count * length:
        for window in documents.pop():
            tokens = window.tokens.tolist()
            is_closed = vocab.eos < 0 or vocab.is_eog(tokens[-1])
            queue.append(tokens if is_closed else [*tokens, vocab.eos])
            held += len(queue[-1])
    packed: list[Tokens] = []
    row: list[int] = []
    while queue and len(packed) < count:
        row += queue.popleft()
        if len(row) >= length:
            packed.append(np.array(row[:length], np.intc))
            if rest := row[length:]:
                queue.append(start + rest)
            row = []
    return packed
