"""Problems for a reasoning model, and whether an answer to one is right."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from tools.studies.common.saved import read_lines

# The rule for an early exit was first chosen on problems from the start of the test split.
_FIRST_TEST = 700
_LETTERS = "ABCDE"
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_ANSWER = re.compile(r"(?i:answer)\W*(?:[^\n.]{0,24}?\bis\W+(?i:option )?)?([A-E])\b")
_OPTION = re.compile(r"\b([A-E])[.):]")
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
_OPEN = ("coding", "writing", "generic", "knowledge")


def last_number(text: str) -> float | None:
    found = _NUMBER.findall(text)
    return float(found[-1].replace(",", "")) if found else None


class Problem(NamedTuple):
    task: str
    number: int
    question: str
    gold: str = ""

    @property
    def name(self) -> str:
        return f"{self.task}-{self.number}"

    def is_right(self, answer: str) -> bool:
        """By the last box, or else by the last number or the option that it calls the answer."""
        boxes = _BOXED.findall(answer)
        if self.task != "arc":
            said = re.sub(r"\\[,!]|\{,\}", "", boxes[-1] if boxes else answer)
            return last_number(said) == last_number(self.gold)
        if boxes and (letter := re.search(r"\b[A-E]\b", boxes[-1])):
            return letter[0] == self.gold
        # A reply may go on to rule the other options out.
        return (_ANSWER.findall(answer)[-1:] or _OPTION.findall(answer)[:1]) == [self.gold]


def problems(data: Path, task: str) -> list[Problem]:
    """Of "gsm8k", "arc" or "open"."""
    if task == "arc":
        return [_choice(*each) for each in _rows(data / "mc/arc_challenge_test.jsonl")]
    if task == "open":
        rows = _rows(data / "prompts/vicuna_bench.jsonl")
        kinds = ([each for each in rows if each[1]["category"] == kind] for kind in _OPEN)
        mixed = (each for group in zip(*kinds, strict=False) for each in group)
        return [Problem(task, at, row["turns"][0]) for at, row in mixed]
    rows = _rows(data / "gsm8k/test.jsonl")[_FIRST_TEST:]
    return [Problem(task, at, row["question"], row["answer"]) for at, row in rows]


def _rows(path: Path) -> list[tuple[int, Any]]:
    return list(enumerate(read_lines(path)))


def _choice(number: int, row: Any) -> Problem:
    question = row["context"].removeprefix("Question: ").removesuffix("\nAnswer:")
    options = (f"{letter}. {each}" for letter, each in zip(_LETTERS, row["choices"], strict=False))
    return Problem("arc", number, "\n".join([question, *options]), _LETTERS[row["gold"]])
