"""Measures several files of one model on one text."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from pykls._text import read_text
from pykls.backend.devices import arithmetic_of
from pykls.backend.limits import trained_context
from pykls.evaluation.documents import is_json_lines, split_documents
from pykls.evaluation.generation import generate_windows
from pykls.evaluation.intervals import Estimate
from pykls.evaluation.recording import Recording, new_recording
from pykls.evaluation.reference import check_same_model, record
from pykls.evaluation.runner import Runner, RuntimeOptions, Window, count_targets
from pykls.evaluation.scores import score
from pykls.evaluation.summary import Change, Figures, change, figures
from pykls.evaluation.windows import document_windows, stream_windows
from pykls.gguf.shards import ModelFile
from pykls.gguf.tables import read_tables
from pykls.sampling.filter import Filter
from pykls.sampling.filter_choice import nearest_table, why_off
from pykls.sampling.filter_settings import settings_for

FEWEST_WINDOWS = 4
_GENERATION_SEED = 1  # not calibration's, whose text a table has seen


@dataclass(frozen=True)
class Result:
    path: str
    size_bytes: int
    unfiltered: Figures
    filter_is_on: bool = False
    filtered: Figures | None = None
    change: Change | None = None
    why_off: str | None = None  # of a stored filter; it reads on from "the table"
    name: str = ""  # ollama's, or else the file's


@dataclass(frozen=True)
class Evaluation:
    text: str | None  # None if the model wrote it
    reference: str | None
    chunks: int
    tokens: int
    models: list[Result]
    reference_size_bytes: int | None = None
    reference_perplexity: Estimate | None = None


def evaluate(
    models: Sequence[ModelFile],
    reference: ModelFile | None,
    text_path: Path | None,
    *,
    context: int,
    chunks: int,
    machine: RuntimeOptions,
) -> Evaluation:
    first = reference or models[0]
    check_same_model(first, models)
    if context > trained_context(first):
        raise ValueError(f"-c is {context}, but the model's context is {trained_context(first)}")
    text = read_text(text_path) if text_path else ""
    with ExitStack() as stack:
        with closing(Runner(first, machine)) as runner:
            if text_path:
                windows = text_windows(runner, text_path, text, context, chunks)
            else:
                windows = generate_windows(runner, chunks * context // 2, context, _GENERATION_SEED)
            recording = perplexity = None
            if reference:
                recording = stack.enter_context(
                    new_recording(count_targets(windows), runner.n_vocab)
                )
                perplexity = figures(record(runner, windows, recording)).perplexity
        results = [_evaluate_one(model, windows, recording, machine) for model in models]
    return Evaluation(
        str(text_path) if text_path else None,
        str(reference.path) if reference else None,
        len(windows),
        count_targets(windows),
        results,
        reference.size_bytes if reference else None,
        perplexity,
    )


def text_windows(runner: Runner, path: Path, text: str, context: int, limit: int) -> list[Window]:
    if not is_json_lines(path, text):
        windows = stream_windows(runner.vocab, text, context, limit)
        need = f"{FEWEST_WINDOWS * context:,} tokens, or a smaller -c"
    else:
        windows = []
        for number, document in enumerate(split_documents(path, text)):
            if len(windows) < limit:
                windows += document_windows(runner, document, number, context, limit=1)
        need = f"{FEWEST_WINDOWS} documents"
    if len(windows) < FEWEST_WINDOWS:
        raise ValueError(f"{path} has too little text: an interval needs at least {need}")
    return windows


def _evaluate_one(
    model: ModelFile, windows: list[Window], recording: Recording | None, machine: RuntimeOptions
) -> Result:
    in_use = arithmetic_of(machine.gpu_layers != 0, machine.exact)
    try:
        tables = read_tables(model)
        table = nearest_table(tables, in_use) if tables else None
        filters = [Filter(settings_for(table.gain, model))] if table else []
    except ValueError as error:
        warnings.warn(f"{error}. Measuring without it.", stacklevel=2)
        table, filters = None, []
    if recording:
        recording.rewind()
    with closing(Runner(model, machine)) as runner:
        plain, *filtered = score(runner, windows, filters, recording)
    known = (str(model.path), model.size_bytes, figures(plain))
    if table is None:
        return Result(*known, name=model.name)
    is_on = table.helps(in_use)
    cause = None if is_on else why_off(tables, in_use)
    return Result(
        *known, is_on, figures(filtered[0]), change(plain, filtered[0]), cause, model.name
    )
