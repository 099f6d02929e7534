"""Fits a table under each arithmetic, and measures each under both, on held-out text.

    python -m tools.studies.builds QUANTIZED.gguf... --reference F16.gguf --text wiki.test.raw
        [--calibration-text wikipedia.txt] [--prompts mt_bench.jsonl] [--backend libggml-blas.so]

Every table is measured, and the one that pykls would use is marked. A build with BLAS, or a GPU
under `--gpu-layers`, is measured as it is too. Tables that a file holds already play no part.
"""

import argparse
import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from pykls._text import read_text
from pykls.backend.binding import ggml, init
from pykls.backend.devices import arithmetic_of
from pykls.backend.log import quiet_log
from pykls.calibration.calibrate import CalibrationPlan, calibrate
from pykls.calibration.gate import worth_storing
from pykls.calibration.runners import Runners
from pykls.evaluation.documents import split_documents
from pykls.evaluation.markdown import describe_change
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.evaluation.scores import score
from pykls.evaluation.summary import change, figures
from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.shards import ModelFile, open_model
from pykls.gguf.tables import Table
from pykls.sampling.filter import Filter
from pykls.sampling.filter_choice import choose_table
from pykls.sampling.filter_settings import settings_for
from tools.studies.filter import Texts, add_text_options, mean_kl, prepare_texts


def load_backend(path: Path) -> None:
    init()
    if not ggml("backend_load", ctypes.c_void_p, ctypes.c_char_p)(os.fsencode(path)):
        raise SystemExit(f"ggml cannot load {path}")


def each_runner(model: ModelFile, machine: RuntimeOptions) -> Iterator[tuple[Arithmetic, Runner]]:
    with Runners(model, RuntimeOptions(machine.threads)) as runners:
        for kind in runners.kinds:
            with runners.open(kind) as runner:
                yield kind, runner
    if arithmetic_of(machine.gpu_layers != 0) is Arithmetic.MIXED:
        with closing(Runner(model, machine)) as runner:
            yield Arithmetic.MIXED, runner


def study(model: ModelFile, tables: Sequence[Table], texts: Texts, machine: RuntimeOptions) -> None:
    stored = worth_storing(tables)
    print(f"{model.path.name}: stores the fit to {[table.fitted_on.value for table in stored]}")
    for table in tables:
        for kind, verdict in table.verdicts.items():
            print(f"  gate, {table.fitted_on.value} fit under {kind.value}: {verdict['summary']}")
    filters = [Filter(settings_for(table.gain, model)) for table in tables]
    for kind, runner in each_runner(model, machine):
        for name, (windows, recording) in texts.items():
            recording.rewind()
            plain, *filtered = score(runner, windows, filters, recording)
            print(
                f"  {kind.value} arithmetic, {len(plain.surprise):,} tokens of {name}: "
                f"KL {mean_kl(plain):.4f}, perplexity {figures(plain).perplexity.value:.2f}"
            )
            for table, scores in zip(tables, filtered, strict=True):
                state = "ON" if table is choose_table(stored, kind) else "unused"
                found = describe_change(change(plain, scores))
                print(f"    {table.fitted_on.value} fit, {state}: {found}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_options(parser)
    parser.add_argument("--calibration-text", type=Path, help="by default, the reference writes it")
    parser.add_argument("--tokens", type=int, default=CalibrationPlan.tokens)
    parser.add_argument("--gpu-layers", type=int, default=0)
    parser.add_argument("--backend", type=Path, help="a ggml backend to load, such as BLAS")
    options = parser.parse_args()

    models = [open_model(path) for path in options.models]
    path = options.calibration_text
    documents = split_documents(path, read_text(path)) if path else None
    plan = CalibrationPlan(["paired"], options.tokens, machine=RuntimeOptions(options.threads))
    with quiet_log(), ExitStack() as stack:
        if options.backend:
            load_backend(options.backend)
        texts = prepare_texts(options, stack)
        fitted = calibrate(models, open_model(options.reference), documents, plan)
        for model, (tables,) in zip(models, fitted, strict=True):
            study(model, tables, texts, RuntimeOptions(options.threads, options.gpu_layers))


if __name__ == "__main__":
    main()
