"""Runs the detector alone over saved reasoning traces, which hold text but no entropies.

    python -m tools.studies.traces TRACES.jsonl... [--model MODEL]

Each line has `full_prompt`, `generated_text` and `metrics.extractive_match`. A trace is healthy if
it closes </think> and is correct, and unfinished if it never closes it. The model lends its
tokenizer, and its calibrated thresholds if it has any.
"""

import argparse
import statistics
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pykls
from tools.dev import manifest
from tools.studies.common.proportions import share
from tools.studies.common.saved import read_lines

Trace = dict[str, Any]

_CUT_OFF_CHARS = 50_000


def kind_of(trace: Trace) -> str:
    if "</think>" not in trace["generated_text"]:
        return "unfinished"
    return "healthy" if trace["metrics"]["extractive_match"] == 1 else "wrong"


def is_for_tuning(trace: Trace) -> bool:
    return zlib.crc32(trace["full_prompt"].encode()) % 2 == 0


def after_alarm(llm: pykls.Llama, trace: Trace) -> float:
    """The share of the trace's characters that come after the first alarm."""
    prompt, tokens = (
        llm.tokenize(trace[key].encode()) for key in ("full_prompt", "generated_text")
    )
    monitor = llm.monitor(prompt)
    first = next((at for at, token in enumerate(tokens) if monitor.step(token)), len(tokens))
    rest = llm.detokenize(tokens[first:]).decode(errors="ignore")
    return len(rest) / len(trace["generated_text"])


def after_cut_off(chars: int, trace: Trace) -> float:
    return max(0.0, 1 - chars / len(trace["generated_text"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--model", default=manifest.model("smollm2"))
    options = parser.parse_args()
    traces = [trace for path in options.traces for trace in read_lines(path)]
    load = partial(pykls.Llama, pykls.resolve(options.model), vocab_only=True, verbose=False)

    # The shortest cut-off that spares 95% of the healthy traces on which we tuned.
    lengths = sorted(
        len(each["generated_text"])
        for each in traces
        if is_for_tuning(each) and kind_of(each) == "healthy"
    )
    tuned = lengths[-1 - len(lengths) // 20]
    detectors: dict[str, Callable[[Trace], float]] = {
        "ours": partial(after_alarm, load()),
        "Guard.paper()": partial(after_alarm, load(guard=pykls.Guard.paper())),
        **{
            f"a cut-off at {n:,} characters": partial(after_cut_off, n)
            for n in (_CUT_OFF_CHARS, tuned)
        },
    }
    held_out = [trace for trace in traces if not is_for_tuning(trace)]
    print("| Detector | Healthy | Unfinished | Median share after | Wrong |\n" + "|---" * 5 + "|")
    for name, detect in detectors.items():
        healthy, unfinished, wrong = (
            [detect(trace) for trace in held_out if kind_of(trace) == kind]
            for kind in ("healthy", "unfinished", "wrong")
        )
        cells = [share([after > 0 for after in group]) for group in (healthy, unfinished, wrong)]
        cells.insert(2, f"{statistics.median(unfinished):.0%}")
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
