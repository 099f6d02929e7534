"""One calibration: a pass over the reference, then a fit and a verdict for each model."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from pykls._progress import progress_bar
from pykls.calibration.corpus import Corpus, build_corpus
from pykls.calibration.gate import judge
from pykls.calibration.moments import Moments, MomentSettings
from pykls.calibration.paired import fit_paired, reference_logits
from pykls.evaluation.documents import Document
from pykls.evaluation.recording import new_recording
from pykls.evaluation.reference import check_same_model, record
from pykls.evaluation.runner import Machine, Runner, count_targets
from pykls.evaluation.scores import score
from pykls.gguf.gains import Gain, KalmanGain
from pykls.gguf.shards import ModelFile
from pykls.gguf.tables import Table, fingerprint
from pykls.sampling.filter import Filter
from pykls.sampling.filter_settings import settings_for
from pykls.sampling.output_rows import OutputRows


@dataclass(frozen=True)
class CalibrationPlan:
    methods: Sequence[str]  # "paired" or "moments"
    tokens: int = 32_768
    moments: MomentSettings = field(default_factory=MomentSettings)
    machine: Machine = field(default_factory=Machine)


def calibrate(
    models: Sequence[ModelFile],
    reference: ModelFile | None,
    documents: Sequence[Document] | None,
    plan: CalibrationPlan,
) -> Generator[list[Table], None, None]:
    """For each model, a table by each method. Only one file is loaded at a time."""
    _check(models, reference, plan)
    with ExitStack() as stack:
        with closing(Runner(reference or models[0], plan.machine)) as runner:
            corpus = build_corpus(runner, documents, plan.tokens)
            expected = paired = None
            if reference:
                rows = count_targets(corpus.judge)
                expected = stack.enter_context(new_recording(rows, runner.n_vocab))
                if "paired" in plan.methods:
                    paired = stack.enter_context(reference_logits(runner, corpus))
                record(runner, corpus.judge, expected)

        for model in models:
            with closing(Runner(model, plan.machine)) as runner:
                fits: list[tuple[Gain, dict[str, Any]]] = [
                    fit_paired(runner, corpus, paired)
                    if paired and method == "paired"
                    else _fit_moments(runner, corpus, plan.moments)
                    for method in plan.methods
                ]
                if expected:
                    expected.rewind()
                # The gate judges the very filter that will run.
                filters = [Filter(settings_for(gain, model)) for gain, _ in fits]
                plain, *filtered = score(runner, corpus.judge, filters, expected)
            origin = {
                "fitted_tokens": count_targets(corpus.fit + corpus.tune),
                "reference": reference and reference.path.name,
            }
            yield [
                Table(
                    gain,
                    *judge(plain, scores, corpus.is_generated),
                    diagnostics | origin,
                    plan.machine.exact,
                )
                for (gain, diagnostics), scores in zip(fits, filtered, strict=True)
            ]


def _check(models: Sequence[ModelFile], reference: ModelFile | None, plan: CalibrationPlan) -> None:
    check_same_model(reference or models[0], models)
    for model in models:
        if reference and fingerprint(reference) == fingerprint(model):
            raise ValueError(
                f"{model.path} has the reference's own weights; calibrate a quantized file"
            )
        if reference and _weight_bytes(reference) < _weight_bytes(model):
            raise ValueError(
                f"the reference {reference.path} is less precise than {model.path}; swap them"
            )
        if "paired" in plan.methods:
            if reference is None:
                raise ValueError(
                    "--method paired needs --reference: an F16 or Q8_0 file of the model"
                )
            OutputRows(model)  # raises now if it would later


def _weight_bytes(model: ModelFile) -> int:
    return model.size_bytes - model.shards[0].data_start


def _fit_moments(
    runner: Runner, corpus: Corpus, settings: MomentSettings
) -> tuple[KalmanGain, dict[str, Any]]:
    windows, moments = corpus.fit + corpus.tune, Moments(runner.n_vocab, settings)
    with progress_bar(f"Fitting {runner.file.path.name}", count_targets(windows)) as progress:
        for window, part, logits in runner.predictions(windows):
            if part.start == 0:
                moments.start_sequence()
            moments.add(logits, window.targets[part])
            progress.update(len(logits))
    return moments.fit()
