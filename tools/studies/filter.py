"""Measures the tables in calibrated files on held-out text, beside two controls.

    python -m tools.studies.filter CALIBRATED.gguf... --reference F16.gguf --text wiki.test.raw
        [--prompts mt_bench.jsonl] [--rival LARGER.gguf]

The chat replies are sampled from the reference. One control is a single temperature; it is the best
of a grid on the test text itself, which flatters it. The other is a rival file, which spends the
table's bytes on its weights instead.
"""

import argparse
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from pykls._text import read_text
from pykls.backend.arrays import Logits
from pykls.backend.devices import arithmetic_of
from pykls.backend.log import quiet_log
from pykls.evaluation.evaluate import text_windows
from pykls.evaluation.generation import generate_windows
from pykls.evaluation.markdown import describe_change
from pykls.evaluation.recording import Recording, new_recording
from pykls.evaluation.reference import record
from pykls.evaluation.runner import Runner, RuntimeOptions, Window, count_targets
from pykls.evaluation.scores import Scores, score
from pykls.evaluation.summary import change, figures
from pykls.gguf.shards import open_model
from pykls.gguf.tables import read_tables, table_bytes
from pykls.sampling.filter import Filter
from pykls.sampling.filter_choice import nearest_table
from pykls.sampling.filter_settings import settings_for
from tools.bench.paired import read_questions

_CHUNK = 512
_REPLY = 256
_SEED = 2
_TEMPERATURES = (0.96, 0.98, 1.02, 1.04, 1.08)

Texts = dict[str, tuple[list[Window], Recording]]


class Temperature:
    def __init__(self, value: float) -> None:
        self._value = value

    def reset(self) -> None:
        """It has no state."""

    def step(self, logits: Logits) -> Logits:
        return logits / self._value


def prepare_texts(options: argparse.Namespace, stack: ExitStack) -> Texts:
    with closing(Runner(open_model(options.reference), RuntimeOptions(options.threads))) as runner:
        text = read_text(options.text)
        windows = {
            options.text.name: text_windows(runner, options.text, text, _CHUNK, options.chunks)
        }
        if options.prompts:
            questions = read_questions(options.prompts)
            prompts = [runner.template.prompt([{"role": "user", "content": q}]) for q in questions]
            tokens = options.chunks * _CHUNK // 2
            windows["chat replies"] = generate_windows(runner, tokens, _REPLY, _SEED, prompts)
        texts = {}
        for name, each in windows.items():
            recording = stack.enter_context(new_recording(count_targets(each), runner.n_vocab))
            record(runner, each, recording)
            texts[name] = (each, recording)
    return texts


def run(path: Path, filters: list[Any], texts: Texts, threads: int) -> dict[str, list[Scores]]:
    results = {}
    with closing(Runner(open_model(path), RuntimeOptions(threads))) as runner:
        for name, (windows, recording) in texts.items():
            recording.rewind()
            results[name] = score(runner, windows, filters, recording)
    return results


def mean_kl(scores: Scores) -> float:
    assert scores.kl is not None
    return float(scores.kl.mean())


def study(path: Path, texts: Texts, options: argparse.Namespace) -> None:
    model = open_model(path)
    tables, in_use = read_tables(model), arithmetic_of(may_use_gpu=False)
    if not tables:
        raise SystemExit(f"{path} has no table")
    table, size = nearest_table(tables, in_use), table_bytes(model)
    state = "on" if table.helps(in_use) else "off"
    print(
        f"{path.name}: {table.gain.METHOD}, {state}, {size:,} bytes, {size / model.size_bytes:.2%}"
    )
    filters = [Filter(settings_for(table.gain, model)), *map(Temperature, _TEMPERATURES)]
    rivals = run(options.rival, [], texts, options.threads) if options.rival else {}
    for name, (plain, filtered, *tempered) in run(path, filters, texts, options.threads).items():
        perplexity = figures(plain).perplexity.value
        print(
            f"  {name}, {len(plain.surprise):,} tokens: "
            f"KL {mean_kl(plain):.4f}, perplexity {perplexity:.2f}"
        )
        variants = {"table": filtered, "best temperature": min(tempered, key=mean_kl)}
        if rivals:
            extra = open_model(options.rival).size_bytes - model.size_bytes + size
            variants[f"rival, {extra:,} bytes more"] = rivals[name][0]
        for label, scores in variants.items():
            print(f"    {label}: {describe_change(change(plain, scores))}", flush=True)


def add_text_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--reference", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--threads", type=int, default=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_options(parser)
    parser.add_argument("--rival", type=Path)
    options = parser.parse_args()
    with quiet_log(), ExitStack() as stack:
        texts = prepare_texts(options, stack)
        for path in options.models:
            study(path, texts, options)


if __name__ == "__main__":
    main()
