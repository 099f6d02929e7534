"""The falsification plan of the Kalman paper, on quantized files of one model and its reference.

    python -m tools.studies.kalman QUANTIZED.gguf... --reference F16.gguf --work FOLDER
        --c4 c4.txt --wiki-valid wiki.valid.raw --wiki-test wiki.test.raw
        [--hellaswag hellaswag_val.jsonl] [--arc ARC-Challenge-Test.jsonl]
        [--gsm8k test.jsonl train.jsonl] [--prompts 12]

The data is public; C4 may be plain text or JSON Lines. Filters are fitted on C4, less its last
documents, which test them. The EMA is tuned on WikiText's validation split. Tasks and decoding use
the first file. FOLDER keeps each stage's results, so a run can be resumed, or widened.
"""

import argparse
import json
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pykls._text import read_text
from pykls.backend.devices import arithmetic_of
from pykls.backend.log import quiet_log
from pykls.calibration.calibrate import CalibrationPlan, calibrate
from pykls.calibration.corpus import build_corpus
from pykls.evaluation.documents import split_documents
from pykls.evaluation.runner import Runner, RuntimeOptions, Window
from pykls.evaluation.scores import Scores, score
from pykls.evaluation.windows import document_windows, stream_windows
from pykls.gguf.gains import Gain
from pykls.gguf.shards import ModelFile, open_model
from pykls.gguf.tables import fingerprint
from pykls.sampling.filter_choice import nearest_table
from tools.studies.kalman import decoding, report, tasks
from tools.studies.kalman.conditions import Fitted, fit_kalman, tune_alpha
from tools.studies.kalman.work import Work

_WINDOW, _PROMPT = 256, 24


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.work = options, Work(options.work)
        self.machine = RuntimeOptions(options.threads, options.gpu_layers)
        self.reference = open_model(options.reference)
        self.models = [open_model(path) for path in options.models]
        documents = split_documents(options.c4, read_text(options.c4))
        held_out = max(options.chunks, options.prompts, len(documents) // 10)
        self.fitting, self.held_out = documents[:-held_out], documents[-held_out:]

    def once(
        self, name: str, model: ModelFile, inputs: object, compute: Callable[[Runner], Any]
    ) -> Any:
        def with_runner() -> Any:
            with closing(Runner(model, self.machine)) as runner:
                return compute(runner)

        options = self.options
        fitted_on = (fingerprint(self.reference), options.c4.name, options.tokens)
        return self.work.once(name, (fingerprint(model), fitted_on, inputs), with_runner)

    def wiki(self, runner: Runner, path: Path, chunks: int) -> list[Window]:
        windows = stream_windows(runner.vocab, read_text(path), _WINDOW, chunks)
        return [Window(each.tokens, 2, each.document) for each in windows]

    def c4(self, runner: Runner, count: int, length: int) -> list[Window]:
        documents = enumerate(self.held_out[:count])
        return [w for n, each in documents for w in document_windows(runner, each, n, length, 1)]

    @cached_property
    def _paired_gains(self) -> list[Gain]:
        plan = CalibrationPlan(["paired"], self.options.tokens, machine=self.machine)
        fitted = calibrate(self.models, self.reference, self.fitting, plan)
        in_use = arithmetic_of(may_use_gpu=False)
        return [nearest_table(tables, in_use).gain for (tables,) in fitted]

    def fit(self, model: ModelFile) -> Fitted:
        def compute(runner: Runner) -> Fitted:
            corpus = build_corpus(runner, self.fitting, self.options.tokens)
            alpha = tune_alpha(runner, self.wiki(runner, self.options.wiki_valid, 2))
            paired = self._paired_gains[self.models.index(model)]
            return Fitted(fit_kalman(runner, corpus.fit + corpus.tune), alpha, paired)

        fitted: Fitted = self.once("fit", model, self.options.wiki_valid.name, compute)
        return fitted

    def _scores(self, filters: dict[str, Any], runner: Runner) -> dict[str, list[Scores]]:
        chunks = self.options.chunks
        texts = {
            "WikiText": self.wiki(runner, self.options.wiki_test, chunks),
            "C4": self.c4(runner, chunks, _WINDOW),
        }
        return {
            name: score(runner, each, list(filters.values()), None) for name, each in texts.items()
        }

    def texts(self, model: ModelFile) -> report.Texts:
        filters, inputs = (
            self.fit(model).filters(model),
            (self.options.wiki_test.name, self.options.chunks),
        )
        best = self.once("texts", self.reference, inputs, partial(self._scores, {}))
        found = self.once("texts", model, inputs, partial(self._scores, filters))
        names = ["quantized", *filters, "F16"]
        return {text: dict(zip(names, found[text] + best[text], strict=True)) for text in found}

    def _both(self, name: str, inputs: object, run: Callable[[Runner, tasks.Filters], Any]) -> Any:
        """On the reference, and on the first file with the main filters."""
        model = self.models[0]
        filters = self.fit(model).main_filters(model)
        best = self.once(name, self.reference, inputs, lambda runner: run(runner, {"F16": None}))
        return best | self.once(name, model, inputs, lambda runner: run(runner, filters))

    def multiple_choice(self, path: Path) -> Any:
        items = list(map(tasks.as_item, tasks.sample_records(path, self.options.items)))
        return self._both("choices", items, lambda runner, each: tasks.choose(runner, items, each))

    def gsm8k(self, test: Path, train: Path) -> Any:
        data = tasks.sample_records(test, self.options.problems), tasks.sample_records(train, 8)
        threads = self.options.threads
        return self._both(
            "gsm8k", data, lambda runner, each: tasks.solve(runner.file, *data, each, threads)
        )

    def print_decoding(self) -> None:
        def generate(runner: Runner, filters: tasks.Filters) -> Any:
            windows = self.c4(runner, self.options.prompts, _PROMPT)
            return decoding.generate(runner, [each.tokens.tolist() for each in windows], filters)

        def judge(runner: Runner) -> Any:
            return {key: decoding.surprises(runner, run) for key, run in runs.items()}

        runs = self._both("decoding", (self.options.prompts, self.machine), generate)
        runs = dict(sorted(runs.items(), key=lambda each: decoding.MODES.index(each[0][0])))
        report.print_decoding(runs, self.once("judged", self.reference, runs, judge))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    for flag in ("--reference", "--work", "--c4", "--wiki-valid", "--wiki-test"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--hellaswag", "--arc", "--plot", "--release"):
        parser.add_argument(flag, type=Path)
    parser.add_argument("--gsm8k", type=Path, nargs=2, metavar=("TEST", "TRAIN"))
    sizes = {"tokens": 8192, "chunks": 6, "items": 100, "problems": 20, "prompts": 0, "threads": 2}
    for name, default in (sizes | {"gpu-layers": 0}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    study = Study(options)
    fits = {model.path.stem: study.fit(model) for model in study.models}
    results = {model.path.stem: study.texts(model) for model in study.models}
    report.print_texts(results)
    report.print_verdicts(results, fits)
    print("EMA gains:", {name: fitted.alpha for name, fitted in fits.items()}, "\n", flush=True)
    if options.plot:
        report.plot(results, options.plot)
    for name, fitted in fits.items() if options.release else ():
        (options.release / f"kalman-{name}.json").write_text(json.dumps(fitted.released()) + "\n")
    files = {"HellaSwag": options.hellaswag, "ARC-Challenge": options.arc}
    marks = {name: study.multiple_choice(path) for name, path in files.items() if path}
    if marks := marks | ({"GSM8K": study.gsm8k(*options.gsm8k)} if options.gsm8k else {}):
        report.print_tasks(marks)
    if options.prompts:
        study.print_decoding()


if __name__ == "__main__":
    with quiet_log():
        main()
