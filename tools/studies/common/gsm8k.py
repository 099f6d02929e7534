"""Accuracy on GSM8K: stock, the guard, and self-consistency given the guard's tokens."""

import re
from collections import Counter
from typing import Any

from tools.studies.common.contenders import Contenders, Row
from tools.studies.common.proportions import mcnemar, share

_REQUEST = "\nThink step by step, and end with the answer as a number."
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def last_number(text: str) -> float | None:
    found = _NUMBER.findall(text)
    return float(found[-1].replace(",", "")) if found else None


def solve(contenders: Contenders, problem: dict[str, str], settings: dict[str, Any]) -> Row:
    question = problem["question"] + _REQUEST
    stock = contenders.stock(question, settings)
    ours = contenders.guarded("ours", question, settings, stock)
    # The vote gets as many tokens as the guard decoded, and its first sample is stock's answer.
    samples = [stock]
    while (left := ours["decoded_tokens"] - sum(each["decoded_tokens"] for each in samples)) > 0:
        again = {"seed": settings["seed"] + 10**6 * len(samples), "max_tokens": left}
        samples.append(contenders.unguarded(question, settings | again))
        samples[-1]["decoded_tokens"] = max(samples[-1]["decoded_tokens"], 1)
    finished = [each for each in samples if each["stop_cause"] == "eos"] or samples
    votes = Counter(last_number(each["text"]) for each in finished)
    found = {
        "stock": (last_number(stock["text"]), stock["decoded_tokens"]),
        "ours": (last_number(ours["text"]), ours["decoded_tokens"]),
        "self-consistency": (votes.most_common(1)[0][0], sum(s["decoded_tokens"] for s in samples)),
    }
    gold = last_number(problem["answer"])
    return {name: [number == gold, tokens] for name, (number, tokens) in found.items()}


def summarise(rows: list[Row]) -> None:
    print(
        "\nGSM8K\n\n| Method | Correct | Tokens | Only ours right, only it, p |\n"
        + "|---" * 4
        + "|"
    )
    ours = [row["ours"][0] for row in rows]
    for name in ("stock", "self-consistency", "ours"):
        correct = [row[name][0] for row in rows]
        test = "" if name == "ours" else "{}, {}, {:.2f}".format(*mcnemar(ours, correct))
        print(f"| {name} | {share(correct)} | {sum(row[name][1] for row in rows):,} | {test} |")
    if sum(ours) < len(ours) / 10:
        print("This model scores near zero, so these figures say nothing about accuracy.")
