"""Pairs stock's answers with those of a penalty, DRY and the guard, on any GGUF.

    python -m tools.studies.runaways PROMPTS.jsonl --answers answers.jsonl

PROMPTS has FastChat's format, as MT-Bench and the Vicuna questions do: one object a line, whose
`turns` begins with the question. Each answer is saved as it comes, so a run can be resumed, and
widened with further methods or temperatures.
"""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import pykls
from tools.bench.paired import paired_parser, read_questions
from tools.studies.common.contenders import METHODS, RIVALS, Contenders
from tools.studies.common.judge import is_degenerate, repeated_sentences
from tools.studies.common.proportions import share
from tools.studies.common.saved import Row, Saved

_PROMPT_TOKENS = 1024
_ENDED = ("eos", "wrapped_up")


def answer(
    contenders: Contenders,
    saved: Saved,
    methods: list[str],
    question: str,
    settings: dict[str, Any],
) -> None:
    key = (question, settings["temperature"])
    if not saved.get("stock", *key):
        saved.put(contenders.stock(question, settings), "stock", *key)
    for method in (each for each in methods if not saved.get(each, *key)):
        if method in RIVALS:
            row = contenders.rival(method, question, settings)
        else:
            row = contenders.guarded(method, question, settings, saved.get("stock", *key))
        saved.put(row, method, *key)


def _repeated(rows: list[Row]) -> str:
    return share([each for row in rows for each in repeated_sentences(row["text"])])


def _tokens(rows: list[Row]) -> int:
    return sum(row["decoded_tokens"] for row in rows)


def summarise(rows: dict[str, list[Row]]) -> None:
    stock = rows["stock"]
    # A repeat that the model leaves by itself is no runaway, so changing it counts as harm.
    loops = [at for at, row in enumerate(stock) if is_degenerate(row["text"])]
    runaways = [at for at in loops if stock[at]["stop_cause"] == "length"]
    others = [at for at in range(len(stock)) if at not in runaways]
    finished = [at for at in others if stock[at]["stop_cause"] == "eos"]
    print(f"stock runs away on {len(runaways)} of {len(stock)}\n")
    print(
        "| Method | Runaways that end whole, with no loop | Ended by the model | How they end "
        "| Finished answers changed | Others changed | Tokens decoded "
        "| Their repeated sentences |\n" + "|---" * 8 + "|"
    )
    for method, answers in rows.items():
        causes = [
            "loop" if is_degenerate(answers[at]["text"]) else answers[at]["stop_cause"]
            for at in runaways
        ]
        cells = [
            share([cause in _ENDED for cause in causes]),
            share([cause == "eos" for cause in causes]),
            ", ".join(f"{cause} {count}" for cause, count in Counter(causes).most_common()),
            share([answers[at]["text"] != stock[at]["text"] for at in finished]),
            share(
                [answers[at]["text"] != stock[at]["text"] for at in others if at not in finished]
            ),
            f"{_tokens(answers):,} ({_tokens(answers) / _tokens(stock):.2f})",
            _repeated([answers[at] for at in runaways if answers[at]["stop_cause"] in _ENDED]),
        ]
        print(f"| {method} | {' | '.join(cells)} |")
    healthy = [
        row for at, row in enumerate(stock) if at not in loops and row["stop_cause"] == "eos"
    ]
    print(f"\nrepeated sentences in stock's healthy answers: {_repeated(healthy)}")
    for label, group in (("runaways", runaways), ("other answers", others)):
        alarms = share([stock[at]["martingale"] for at in group])
        print(f"the martingale raises an alarm in the last 128 tokens of {label}: {alarms}")
    streams = [rows["ours streamed"][at]["held"] for at in others if "ours streamed" in rows]
    if held := [tokens for counts in streams for tokens, n in enumerate(counts) for _ in range(n)]:
        median, high = np.percentile(held, (50, 95))
        print(f"held back in our healthy streams: median {median:.0f} tokens, 95% {high:.0f}")


def parse_options() -> argparse.Namespace:
    parser = paired_parser(__doc__)
    parser.add_argument("--answers", type=Path, required=True, help="a JSON Lines file to fill")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--temperatures", nargs="*", type=float, default=[0.0, 0.6])
    parser.add_argument("--max-tokens", type=int, default=640)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    path, cap = pykls.resolve(options.model), options.max_tokens
    contenders = Contenders(str(path), cap + _PROMPT_TOKENS, options.threads, options.gpu_layers)
    saved, questions = Saved(options.answers, path.name, cap), read_questions(options.prompts)
    for temperature in options.temperatures:
        for seed, question in enumerate(tqdm(questions, disable=None)):
            settings = {"temperature": temperature, "max_tokens": cap, "seed": seed}
            answer(contenders, saved, options.methods, question, settings)
        rows = {m: [saved.get(m, question, temperature) for question in questions] for m in METHODS}
        if all(rows["stock"]):
            print(f"\nAt temperature {temperature:g}, ", end="")
            summarise({method: answers for method, answers in rows.items() if all(answers)})


if __name__ == "__main__":
    main()
