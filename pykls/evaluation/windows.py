"""Cuts text into the windows that a model is run on."""

from collections.abc import Iterator, Sequence

import numpy as np

from pykls.backend.vocab import Vocab
from pykls.evaluation.documents import Document
from pykls.evaluation.runner import Runner, Window, count_targets

_MOST_CHARS_PER_TOKEN = 16
# A model's first prediction has next to no context, and is unlike all later ones.
_UNSCORED_START = 2
_WINDOWS_PER_DOCUMENT = 64
# Windows whose scored text starts alike, as under a licence header, count as copies.
_OPENING_TOKENS = 32


def stream_windows(vocab: Vocab, text: str, length: int, limit: int) -> list[Window]:
    """As llama-perplexity cuts a file: whole chunks, of which the second half is scored."""
    start = _start_tokens(vocab)
    tokens = start + _leading_tokens(vocab, text.removesuffix("\n"), length * limit)
    count = min(limit, len(tokens) // length)
    chunks = np.array(tokens[: count * length], dtype=np.intc).reshape(count, length)
    chunks[:, : len(start)] = start
    return [Window(chunk, length // 2 + 1, number) for number, chunk in enumerate(chunks)]


def document_windows(
    runner: Runner, document: Document, number: int, length: int, limit: int
) -> Iterator[Window]:
    """Up to `limit` windows of `length` tokens. A chat gives one, in which the reply is scored."""
    vocab = runner.vocab
    tokens = _leading_tokens(vocab, document.text, length * limit)
    if document.prompt:
        messages = [{"role": role, "content": content} for role, content in document.prompt]
        prompt = shortened(
            vocab, runner.template.prompt(messages), max(length // 2, length - len(tokens))
        )
        parts = [(prompt + tokens, len(prompt))]
    else:
        start = _start_tokens(vocab)
        step = length - len(start)
        offsets = range(0, len(tokens), step)[:limit]
        parts = [(start + tokens[at : at + step], _UNSCORED_START) for at in offsets]
    for part, first in parts:
        if 0 < first < len(part):
            yield Window(np.array(part[:length], dtype=np.intc), first, number)


def sample_windows(
    runner: Runner, documents: Sequence[Document], tokens: int, length: int
) -> list[Window]:
    """The first window of documents in random order, then the second, and so on."""
    order = np.random.default_rng(0).permutation(len(documents)).tolist()
    sources: list[Iterator[Window]] = [
        document_windows(runner, documents[number], number, length, _WINDOWS_PER_DOCUMENT)
        for number in order[: 2 * tokens]
    ]
    windows: dict[bytes, Window] = {}
    while sources and tokens > 0:
        unfinished = []
        for source in sources:
            if tokens > 0 and (window := next(source, None)):
                unfinished.append(source)
                if windows.setdefault(window.targets[:_OPENING_TOKENS].tobytes(), window) is window:
                    tokens -= len(window.targets)
        sources = unfinished
    return list(windows.values())


def by_document(windows: Sequence[Window]) -> list[list[Window]]:
    groups: dict[int, list[Window]] = {}
    for window in windows:
        groups.setdefault(window.document, []).append(window)
    return list(groups.values())


def hold_out(
    documents: list[list[Window]], tokens: float, fewest: int, most: int, windows_each: int = 1
) -> list[Window]:
    """Takes whole documents off the list's end, so that none is in two parts of a corpus.

    Only the first windows of each are used, so that an interval rests on several documents.
    """
    taken: list[list[Window]] = []
    while documents and (len(taken) < fewest or (tokens > 0 and len(taken) < most)):
        taken.append(documents.pop()[:windows_each])
        tokens -= count_targets(taken[-1])
    return [window for each in taken for window in each]


def shortened(vocab: Vocab, prompt: list[int], length: int) -> list[int]:
    """The end of a long prompt, behind the start token that many models cannot do without."""
    start = prompt[:1] if prompt[:1] == [vocab.bos] else []
    return prompt if len(prompt) <= length else start + prompt[len(start) - length :]


def _start_tokens(vocab: Vocab) -> list[int]:
    return [vocab.bos] if vocab.adds_bos else []


def _leading_tokens(vocab: Vocab, text: str, wanted: int) -> list[int]:
    """At least the first `wanted`, without tokenizing all of a long text."""
    return vocab.tokenize(text[: wanted * _MOST_CHARS_PER_TOKEN].encode(), add_special=False)
