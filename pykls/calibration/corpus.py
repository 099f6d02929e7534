"""The text of a calibration, split by document into the parts that fit, tune and judge."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pykls.decoding.loading import trained_context
from pykls.evaluation.generation import generate_windows
from pykls.evaluation.runner import Runner, Window, count_targets
from pykls.evaluation.windows import document_windows
from pykls.files.documents import Document

FEWEST_TOKENS = 4096
FEWEST_DOCUMENTS = 8

_WINDOW_TOKENS = 256
_SEED = 0
# Shares of the text. Both parts keep whole rows of logits, so they are also capped.
_JUDGE_SHARE, _MOST_JUDGE_TOKENS, _FEWEST_JUDGE_DOCUMENTS = 0.2, 8192, 4
_TUNE_SHARE, _MOST_TUNE_TOKENS = 0.1, 3072
_WINDOWS_PER_DOCUMENT = 64


@dataclass(frozen=True)
class Corpus:
    fit: list[Window]
    tune: list[Window]
    judge: list[Window]
    is_generated: bool


def build_corpus(runner: Runner, documents: Sequence[Document] | None, tokens: int) -> Corpus:
    """About `tokens` of the documents, or without any, of text that the model writes."""
    length = min(_WINDOW_TOKENS, trained_context(runner.file))
    if documents is None:
        windows = generate_windows(runner, tokens, length, _SEED)
    else:
        windows = _sample(runner, documents, tokens, length)
    by_document: dict[int, list[Window]] = {}
    for window in windows:
        by_document.setdefault(window.document, []).append(window)
    total = count_targets(windows)
    if total < FEWEST_TOKENS or len(by_document) < FEWEST_DOCUMENTS:
        raise ValueError(
            f"too little text: calibration needs at least {FEWEST_TOKENS:,} tokens (some 20 kB) in "
            f"{FEWEST_DOCUMENTS} different documents or sections, and this gives {total:,} tokens "
            f"in {len(by_document)}"
        )

    remaining = list(by_document.values())
    judge_tokens = min(_JUDGE_SHARE * total, _MOST_JUDGE_TOKENS)
    judge = _take(remaining, judge_tokens, _FEWEST_JUDGE_DOCUMENTS, leave=2)
    tune = _take(remaining, min(_TUNE_SHARE * total, _MOST_TUNE_TOKENS), 1, leave=1)
    return Corpus([window for each in remaining for window in each], tune, judge, documents is None)


def _take(documents: list[list[Window]], tokens: float, fewest: int, leave: int) -> list[Window]:
    """Remove documents from the end of the list, until they hold enough."""
    taken: list[list[Window]] = []
    while len(documents) > leave and (len(taken) < fewest or tokens > 0):
        taken.append(documents.pop())
        tokens -= count_targets(taken[-1])
    return [window for each in taken for window in each]


def _sample(
    runner: Runner, documents: Sequence[Document], tokens: int, length: int
) -> list[Window]:
    """The first window of documents in random order, then the second, and so on."""
    order = np.random.default_rng(_SEED).permutation(len(documents)).tolist()
    sources: list[Iterator[Window]] = [
        document_windows(runner.llm, documents[number], number, length, _WINDOWS_PER_DOCUMENT)
        for number in order[: 2 * tokens]
    ]
    windows: list[Window] = []
    while sources and tokens > 0:
        unfinished = []
        for source in sources:
            if tokens > 0 and (window := next(source, None)):
                windows.append(window)
                tokens -= len(window.targets)
                unfinished.append(source)
        sources = unfinished
    return windows
