"""The tables of the study of reasoning."""

import numpy as np

from tools.studies.common.problems import Problem
from tools.studies.common.proportions import mcnemar, ratio, share
from tools.studies.common.saved import Row, Saved

# So many equal trials in a row, each at least this likely.
RULES = {
    "one trial above 0.95": (1, 0.95),
    "one trial above 0.99": (1, 0.99),
    "two equal trials above 0.9": (2, 0.9),
    "three equal trials above 0.9": (3, 0.9),
}


def stop_of(trials: list[Row], count: int, least: float) -> int | None:
    """After how many trials a rule stops."""
    for end in range(count, len(trials) + 1):
        last = trials[end - count : end]
        if all(each["chance"] >= least and each["answer"] == last[0]["answer"] for each in last):
            return end
    return None


def equal_budget(saved: Saved, problems: list[Problem]) -> int:
    """The fixed one that spends about as many tokens as `auto`."""
    stock, auto = ([saved.get(name, each.name) for each in problems] for name in ("stock", "auto"))

    answer = np.mean([row["length"] - row["thought"] for row in auto] or [0])

    def excess(budget: int) -> float:
        cut = budget + answer
        spent = sum(cut if row["thought"] > budget else row["tokens"] for row in stock)
        return float(abs(spent - sum(row["tokens"] for row in auto)))

    return min(range(32, 2048, 32), key=excess)


def show(saved: Saved, problems: list[Problem], methods: list[str]) -> None:
    def rows(method: str, among: list[Problem]) -> list[Row]:
        found = ((each, saved.get(method, each.name)) for each in among)
        return [row | {"right": bool(p.gold) and p.is_right(row["reply"])} for p, row in found]

    scored = [each for each in problems if each.gold]
    groups = {task: [p for p in scored if p.task == task] for task in ("gsm8k", "arc")}
    for name, group in ({"all": scored} | groups).items():
        print(f"\n{name}: right; tokens; over stock's; empty; unfinished; only it, only stock, p")
        for method in methods:
            among = [each for each in group if saved.get(method, each.name)]
            if among and (name != "all" or "512" not in method):
                print(f"  {method}: {_line(rows(method, among), rows('stock', among))}")

    if tried := [each for each in scored if "trials" in saved.get("stock", each.name)]:
        print("\nRules, scored by their trial answer and charged auto's mean answer")
        _show_rules(rows("stock", tried), rows("auto", tried))
    if among := [each for each in problems if not each.gold and saved.get("auto", each.name)]:
        auto, stock = rows("auto", among), rows("stock", among)
        alone = [at for at, row in enumerate(auto) if not row["rules"]]
        print(f"\n{len(among)} open prompts: auto's tokens over stock's {_tokens(auto, stock)}")
        if alone:
            left = ([each[at] for at in alone] for each in (auto, stock))
            print(f"  on the {len(alone)} that it left alone: {_tokens(*left)}")
        for problem, row in zip(among, auto, strict=True):
            print(f"  {problem.name}: {', '.join(row['rules'])}\n" * bool(row["rules"]), end="")
    if among := [each for each in scored if saved.get("timed auto", each.name)]:
        auto, stock = rows("timed auto", among), rows("timed stock", among)
        same = sum(a["reply"] == b["reply"] for a, b in zip(auto, rows("auto", among), strict=True))
        seconds = ratio(*([row["seconds"] for row in each] for each in (auto, stock)))
        print(f"\nLive, on {len(among)}: time {seconds}, tokens {_tokens(auto, stock)}")
        print(f"  auto's answer is the replayed one for {same}")


def _tokens(ours: list[Row], stock: list[Row]) -> str:
    return ratio(*([row["tokens"] for row in each] for each in (ours, stock)))


def _line(ours: list[Row], stock: list[Row]) -> str:
    right = [row["right"] for row in ours]
    parts = (
        share(right),
        f"{np.mean([row['tokens'] for row in ours]):.0f}",
        _tokens(ours, stock),
        sum(not row["reply"] for row in ours),
        sum(row["stop_cause"] != "eos" for row in ours),
        "{}, {}, {:.2f}".format(*mcnemar(right, [row["right"] for row in stock])),
    )
    return "; ".join(map(str, parts))


def _show_rules(stock: list[Row], auto: list[Row]) -> None:
    answers = [row["length"] - row["thought"] for row in auto if row and "settled" in row["rules"]]
    for name, rule in RULES.items():
        rows = []
        for row in stock:
            trials = row["trials"][: (end := stop_of(row["trials"], *rule))]
            tokens = trials[-1]["at"] + np.mean(answers or [0]) if end else row["tokens"]
            stopped = (
                {"right": trials[-1]["right"], "reply": "-", "stop_cause": "eos"} if end else {}
            )
            rows.append(row | stopped | {"tokens": tokens + sum(each["tokens"] for each in trials)})
        print(f"  {name}: {_line(rows, stock)}")
