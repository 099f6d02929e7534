"""The matrix gain, fitted to the differences between a model and its reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykls._progress import progress_bar
from pykls.calibration.corpus import Corpus
from pykls.calibration.mixture import Mixture, Weights
from pykls.calibration.regression import Matrix, Regression, Solution, count_probes
from pykls.evaluation.recording import Recording, new_recording
from pykls.evaluation.runner import Runner, count_targets
from pykls.evaluation.scores import log_probabilities
from pykls.gguf.gains import MatrixGain, output_width
from pykls.gguf.tables import MAX_ARRAY_LENGTH
from pykls.sampling.output_rows import OutputRows

_ACTIVE = 512
_LIMIT_NATS = 8.0
_MOST_RANK = 256
_LEAST_RANK = 16
_SHARE_OF_FILE = 0.01  # for each of a file's two tables
_INFO_BYTES = 4096
_WINDOWS_THAT_CHOOSE_PROBES = 6


@dataclass(frozen=True)
class ReferenceLogits:
    """What a fit needs of the reference. One pass serves any number of quantized files."""

    probes: NDArray[np.intp]
    at_probes: Recording  # over the fitting text
    means: Matrix  # by token, over the same
    for_tuning: Recording  # whole rows


@contextmanager
def reference_logits(runner: Runner, corpus: Corpus) -> Iterator[ReferenceLogits]:
    probes = _likeliest_tokens(runner, corpus)
    fitting, tuning = count_targets(corpus.fit), count_targets(corpus.tune)
    totals = np.zeros(runner.n_vocab)
    with (
        new_recording(fitting, len(probes)) as at_probes,
        new_recording(tuning, runner.n_vocab) as for_tuning,
    ):
        with progress_bar(f"Running {runner.file.path.name}", fitting + tuning) as progress:
            for _, _, logits in runner.predictions(corpus.fit):
                at_probes.append(logits[:, probes])
                totals += logits.sum(axis=0)
                progress.update(len(logits))
            for _, _, logits in runner.predictions(corpus.tune):
                for_tuning.append(logits)
                progress.update(len(logits))
        yield ReferenceLogits(probes, at_probes, totals / fitting, for_tuning)


def _likeliest_tokens(runner: Runner, corpus: Corpus) -> NDArray[np.intp]:
    totals = np.zeros(runner.n_vocab)
    for _, _, logits in runner.predictions(corpus.fit[:_WINDOWS_THAT_CHOOSE_PROBES]):
        totals += log_probabilities(logits).sum(axis=0)
    count = count_probes(output_width(runner.file), runner.n_vocab)
    return np.argsort(-totals, kind="stable")[:count]


def fit_paired(
    runner: Runner, corpus: Corpus, reference: ReferenceLogits
) -> tuple[MatrixGain, dict[str, Any]]:
    """The gain, and its diagnostics."""
    rows, active = OutputRows(runner.file), min(_ACTIVE, runner.n_vocab)
    reference.at_probes.rewind()
    reference.for_tuning.rewind()
    total = count_targets(corpus.fit + corpus.tune)
    with progress_bar(f"Fitting {runner.file.path.name}", total) as progress:
        regression = Regression(rows, reference.probes, runner.n_vocab)
        for _, _, logits in runner.predictions(corpus.fit):
            regression.add(logits, reference.at_probes.read(len(logits)))
            progress.update(len(logits))
        solution = regression.solve(reference.means)
        mixture = Mixture(solution, rows, active)
        for _, _, logits in runner.predictions(corpus.tune):
            mixture.add(logits, reference.for_tuning.read(len(logits)))
            progress.update(len(logits))
    rank = _affordable_rank(
        runner.file.size_bytes, runner.n_vocab, len(solution.anchors), rows.width
    )
    gain = _compress(solution, mixture.solve(), rank, active)
    return gain, {"anchors": len(gain.anchors), "rank": gain.rank}


def _affordable_rank(file_bytes: int, n_vocab: int, anchors: int, width: int) -> int:
    fixed = _INFO_BYTES + 2 * n_vocab + 8 * anchors + 4 * width
    affordable = int(_SHARE_OF_FILE * file_bytes - fixed) // (anchors + width + 4)
    return min(max(affordable, _LEAST_RANK), _MOST_RANK, anchors, width, MAX_ARRAY_LENGTH // width)


def _compress(solution: Solution, weights: Weights, rank: int, active: int) -> MatrixGain:
    """Keep the directions that move likely tokens' logits most, in eight bits."""
    variances, axes = np.linalg.eigh(solution.row_covariance)
    # In these coordinates, shifts of equal length move the logits equally far.
    weighted = weights.map @ (axes * np.sqrt(np.abs(variances)))
    directions = np.linalg.eigh(weighted.T @ solution.feature_covariance @ weighted)[1]
    projection = (weighted @ directions[:, ::-1][:, :rank]).T

    codes, scales = _to_integers(projection, np.int8)
    # Fitting the second matrix to the rounded first one absorbs most of the rounding.
    rounded = codes * scales[:, None].astype(np.float64)
    covariance = rounded @ solution.feature_covariance
    deviations = np.sqrt(np.maximum(np.einsum("ra,ra->r", covariance, rounded), 1e-18))
    factors = np.linalg.lstsq(covariance @ rounded.T, covariance @ weights.map, rcond=1e-12)[0]
    expansion, expansion_scales = _to_integers(factors.T * deviations, np.int8)
    bias, bias_scale = _to_integers(weights.bias[None], np.int16)
    return MatrixGain(
        anchors=solution.anchors.astype(np.int32),
        anchor_means=solution.anchor_means.astype(np.float32),
        projection=codes.ravel(),
        projection_scales=(scales / deviations).astype(np.float32),
        expansion=expansion.ravel(),
        expansion_scales=expansion_scales,
        bias=bias[0],
        bias_scale=float(bias_scale[0]),
        sharpening=weights.sharpening,
        tail_offset=weights.tail_offset,
        limit=_LIMIT_NATS,
        active=active,
    )


def _to_integers(rows: Matrix, dtype: Any) -> tuple[NDArray[Any], NDArray[np.float32]]:
    scales = np.maximum(np.abs(rows).max(axis=1), 1e-20) / np.iinfo(dtype).max
    return np.rint(rows / scales[:, None]).astype(dtype), scales.astype(np.float32)
