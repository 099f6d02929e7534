"""The text of a calibration, split by document into the parts that fit, tune and judge."""

from collections.abc import Sequence
from dataclasses import dataclass

from pykls.backend.limits import trained_context
from pykls.evaluation.documents import Document
from pykls.evaluation.generation import generate_windows
from pykls.evaluation.runner import Runner, Window, count_targets
from pykls.evaluation.windows import by_document, hold_out, sample_windows

FEWEST_TOKENS = 4096
FEWEST_DOCUMENTS = 16

_WINDOW_TOKENS = 256
_SEED = 0


@dataclass(frozen=True)
class _Part:
    share: float
    most_tokens: int  # these parts keep whole rows of logits
    fewest_documents: int


_JUDGE = _Part(share=0.2, most_tokens=8192, fewest_documents=6)
_TUNE = _Part(share=0.1, most_tokens=3072, fewest_documents=2)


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
        windows = sample_windows(runner, documents, tokens, length)
    remaining, total = by_document(windows), count_targets(windows)
    if total < FEWEST_TOKENS or len(remaining) < FEWEST_DOCUMENTS:
        raise ValueError(
            f"too little text: calibration needs at least {FEWEST_TOKENS:,} tokens in "
            f"{FEWEST_DOCUMENTS} different documents (some 40 kB of plain text), and this gives "
            f"{total:,} tokens in {len(remaining)}"
        )

    judge, tune = (_take(remaining, part, total) for part in (_JUDGE, _TUNE))
    fit = [window for each in remaining for window in each]
    if min(count_targets(fit) // 4, count_targets(judge)) < FEWEST_TOKENS // 8:
        raise ValueError(
            "too little text outside a few long documents: calibration needs "
            f"{FEWEST_DOCUMENTS} documents of some hundred tokens each"
        )
    return Corpus(fit, tune, judge, documents is None)


def _take(documents: list[list[Window]], part: _Part, total: int) -> list[Window]:
    wanted = min(part.share * total, part.most_tokens)
    windows_each = max(1, int(wanted / part.fewest_documents / _WINDOW_TOKENS))
    most_documents = max(part.fewest_documents, int(2 * part.share * len(documents)))
    return hold_out(documents, wanted, part.fewest_documents, most_documents, windows_each)
