"""Token-by-token measurements of a model, with and without filters."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pykls._progress import progress_bar
from pykls.backend.arrays import Logits
from pykls.evaluation.recording import Recording
from pykls.evaluation.runner import Runner, Window, count_targets
from pykls.sampling.filter import Filter

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Scores:
    """One value for each scored token. Without a reference, the last two are None."""

    documents: NDArray[np.int64]
    surprise: Values  # in nats; the perplexity is the exponential of its mean
    kl: Values | None
    agrees: Values | None  # 1 where the likeliest token is the reference's


def log_probabilities(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def score(
    runner: Runner,
    windows: Sequence[Window],
    filters: Sequence[Filter],
    reference: Recording | None,
) -> list[Scores]:
    """The scores with no filter, and then with each. `reference` is read from where it stands."""
    total = count_targets(windows)
    values = np.zeros((1 + len(filters), 3, total))
    done = 0
    with progress_bar(f"Measuring {runner.file.path.name}", total) as progress:
        for window, part, logits in runner.predictions(windows):
            if part.start == 0:
                for kls in filters:
                    kls.reset()
            # A row at a time stays in the processor's cache.
            for raw, target in zip(logits, window.targets[part], strict=True):
                variants = np.stack([raw, *(kls.step(raw) for kls in filters)])
                expected = reference.read(1)[0] if reference else None
                values[:, :, done] = _measure(variants, int(target), expected)
                done += 1
            progress.update(len(logits))
    documents = documents_of(windows)
    return [
        Scores(documents, surprise, kl if reference else None, agrees if reference else None)
        for surprise, kl, agrees in values
    ]


def documents_of(windows: Sequence[Window]) -> NDArray[np.int64]:
    """For each scored token."""
    return np.repeat([each.document for each in windows], [len(each.targets) for each in windows])


def _measure(variants: Logits, target: int, expected: Logits | None) -> Values:
    found = log_probabilities(variants)
    results = np.zeros((len(variants), 3))
    results[:, 0] = -found[:, target]
    if expected is not None:
        expected = log_probabilities(expected)
        results[:, 1] = ((expected - found) * np.exp(expected)).sum(axis=1)
        results[:, 2] = found.argmax(axis=1) == expected.argmax()
    return results
