"""The model that others are compared with."""

from collections.abc import Sequence

import numpy as np

from pykls._progress import progress_bar
from pykls.evaluation.recording import Recording
from pykls.evaluation.runner import Runner, Window, count_targets
from pykls.evaluation.scores import Scores, documents_of, log_probabilities
from pykls.gguf.shards import ModelFile


def check_same_model(first: ModelFile, others: Sequence[ModelFile]) -> None:
    """Files that share one pass over a text must be versions of one model."""
    expected = _identity(first)
    for other in others:
        for name, value in _identity(other).items():
            if value != expected[name]:
                raise ValueError(
                    f"{other.path} and {first.path} are not the same model: they differ in {name}"
                )


def _identity(model: ModelFile) -> dict[str, object]:
    return {
        "architecture": model.metadata.get("general.architecture"),
        "width": model.setting("embedding_length"),
        "depth": model.setting("block_count"),
        "vocabulary": model.vocabulary and model.shards[0].read(model.vocabulary.span),
    }


def record(runner: Runner, windows: Sequence[Window], recording: Recording) -> Scores:
    """Returns the reference's own scores."""
    surprise: list[float] = []
    with progress_bar(f"Running {runner.file.path.name}", count_targets(windows)) as progress:
        for window, part, logits in runner.predictions(windows):
            recording.append(logits)
            for row, target in zip(logits, window.targets[part], strict=True):
                surprise.append(-float(log_probabilities(row)[target]))
            progress.update(len(logits))
    return Scores(documents_of(windows), np.array(surprise), None, None)
