"""One calibration: a pass over the reference, then fits and verdicts for each model."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from pykls._progress import progress_bar
from pykls.calibration.corpus import Corpus, build_corpus
from pykls.calibration.gate import judge
from pykls.calibration.moments import Moments, MomentSettings
from pykls.calibration.paired import ReferenceLogits, fit_paired, reference_logits
from pykls.calibration.runners import Runners
from pykls.evaluation.documents import Document
from pykls.evaluation.recording import Recording, new_recording
from pykls.evaluation.reference import check_same_model, record
from pykls.evaluation.runner import Runner, RuntimeOptions, count_targets
from pykls.evaluation.scores import score
from pykls.gguf.arithmetic import Arithmetic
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
    machine: RuntimeOptions = field(default_factory=RuntimeOptions)


def calibrate(
    models: Sequence[ModelFile],
    reference: ModelFile | None,
    documents: Sequence[Document] | None,
    plan: CalibrationPlan,
) -> Generator[list[list[Table]], None, None]:
    """For each model and each method, a table for each arithmetic that it was fitted under.

    `worth_storing` picks among those. Only one file is loaded at a time.
    """
    _check(models, reference, plan)
    with ExitStack() as stack:
        with (
            Runners(reference or models[0], plan.machine) as runners,
            runners.open(_first_arithmetic(runners, is_reference=bool(reference))) as runner,
        ):
            corpus = build_corpus(runner, documents, plan.tokens)
            expected = paired = None
            if reference:
                rows = count_targets(corpus.judge)
                expected = stack.enter_context(new_recording(rows, runner.n_vocab))
                if "paired" in plan.methods:
                    paired = stack.enter_context(reference_logits(runner, corpus))
                record(runner, corpus.judge, expected)

        fitter = _Fitter(corpus, plan, reference, paired, expected)
        for model in models:
            with Runners(model, plan.machine) as runners:
                tables = fitter.tables(runners)
            yield tables


def _first_arithmetic(runners: Runners, is_reference: bool) -> Arithmetic:
    """Floats for a reference, or else tables would learn how its own activations are rounded."""
    return runners.requested or (runners.kinds[0] if is_reference else Arithmetic.INT8)


@dataclass(frozen=True)
class _Fitter:
    corpus: Corpus
    plan: CalibrationPlan
    reference: ModelFile | None
    paired: ReferenceLogits | None
    expected: Recording | None  # the reference's logits for the judging text

    def tables(self, runners: Runners) -> list[list[Table]]:
        tables = []
        for kind in [runners.requested] if runners.requested else runners.kinds:
            with runners.open(kind) as runner:
                tables += [self._fit(runner, kind, method) for method in self.plan.methods]
        # The gate judges the very filter that will run.
        filters = [Filter(settings_for(table.gain, runners.model)) for table in tables]
        for kind in runners.kinds:
            if self.expected:
                self.expected.rewind()
            with runners.open(kind) as runner:
                plain, *filtered = score(runner, self.corpus.judge, filters, self.expected)
            for table, scores in zip(tables, filtered, strict=True):
                table.verdicts[kind] = judge(plain, scores, self.corpus.is_generated)
        return [
            [table for table in tables if method == table.gain.METHOD]
            for method in self.plan.methods
        ]

    def _fit(self, runner: Runner, kind: Arithmetic, method: str) -> Table:
        gain: Gain
        if self.paired and method == "paired":
            gain, diagnostics = fit_paired(runner, self.corpus, self.paired)
        else:
            gain, diagnostics = _fit_moments(runner, self.corpus, self.plan.moments)
        origin = {
            "fitted_tokens": count_targets(self.corpus.fit + self.corpus.tune),
            "reference": self.reference and self.reference.path.name,
        }
        return Table(gain, kind, {}, diagnostics | origin, self.plan.machine.exact)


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
