"""HellaSwag, ARC-Challenge and GSM8K under several filters."""

import random
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pykls import Filter, Llama
from pykls.backend.arrays import Logits
from pykls.backend.limits import trained_context
from pykls.evaluation.runner import Runner
from pykls.evaluation.scores import log_probabilities
from pykls.gguf.shards import ModelFile
from tools.studies.common.problems import last_number
from tools.studies.common.saved import read_lines

Filters = Mapping[str, Filter | None]
Marks = dict[str, list[bool]]

_LONGEST = 512
_LEAD_IN = 4  # tokens of the question that a filter sees, so that it is past its warm-up
_SHOTS, _SOLUTION_TOKENS = 8, 128


@dataclass(frozen=True)
class ChoiceItem:
    context: str
    choices: list[str]
    gold: int


def sample_records(path: Path, count: int) -> list[Any]:
    records = read_lines(path)
    return random.Random(0).sample(records, min(count, len(records)))


def as_item(record: dict[str, Any]) -> ChoiceItem:
    """From HellaSwag's or ARC's own files, or with our three fields."""
    if "endings" in record:
        context = f"{record['activity_label']}: {record['ctx']}"
        return ChoiceItem(context, record["endings"], int(record["label"]))
    if "answerKey" in record:
        question = record["question"]
        labels, texts = ([each[key] for each in question["choices"]] for key in ("label", "text"))
        context = f"Question: {question['stem']}\nAnswer:"
        return ChoiceItem(context, texts, labels.index(record["answerKey"]))
    return ChoiceItem(record["context"], record["choices"], record["gold"])


def choose(runner: Runner, items: list[ChoiceItem], filters: Filters) -> Marks:
    """Zero-shot, by log-probability for each character."""
    marks: Marks = {name: [] for name in filters}
    for item, found in zip(items, likelihoods(runner, items, filters), strict=True):
        scores = found / [[len(choice)] for choice in item.choices]
        for name, chosen in zip(filters, np.argmax(scores, axis=0), strict=True):
            marks[name].append(bool(chosen == item.gold))
    return marks


def likelihoods(runner: Runner, items: list[ChoiceItem], filters: Filters) -> Iterator[np.ndarray]:
    """For each item, a row for each choice and a column for each filter."""
    with runner.context(_LONGEST, 1, _LONGEST) as context:
        for item in items:
            context.clear()
            start = runner.vocab.tokenize(item.context.encode())[-_LONGEST // 2 :]
            entries = [(t, at, 0, at >= len(start) - _LEAD_IN) for at, t in enumerate(start)]
            lead = context.decode(entries).copy()
            scores = []
            for choice in item.choices:
                tokens = runner.vocab.tokenize(f" {choice}".encode(), add_special=False)[
                    : _LONGEST // 2
                ]
                context.truncate(0, len(start))
                rest = context.decode(
                    [(t, len(start) + at, 0, True) for at, t in enumerate(tokens)]
                )
                rows = np.concatenate([lead, rest[:-1]])
                scores.append([_likelihood(rows, tokens, f) for f in filters.values()])
            yield np.array(scores)


def _likelihood(rows: Logits, tokens: list[int], kls: Filter | None) -> float:
    if kls:
        kls.reset()
        rows = np.stack([kls.step(row) for row in rows])
    return float(log_probabilities(rows[-len(tokens) :])[range(len(tokens)), tokens].sum())


def solve(
    model: ModelFile, problems: list[Any], examples: list[Any], filters: Filters, threads: int
) -> Marks:
    """Greedy, with eight worked examples, or as many as the context holds."""
    shots = [f"Question: {each['question']}\nAnswer: {each['answer']}\n\n" for each in examples]
    context, marks = min(trained_context(model), 4096), {}
    settings: dict[str, Any] = {"n_ctx": context, "verbose": False}
    settings["n_threads"] = settings["n_threads_batch"] = threads
    for name, kls in filters.items():
        with closing(Llama(model.path, guard=False, kls=kls or False, **settings)) as llm:
            kept, room = shots[:_SHOTS], context - 3 * _SOLUTION_TOKENS
            while kept and len(llm.tokenize("".join(kept).encode())) > room:
                kept.pop()
            marks[name] = [_is_solved(llm, "".join(kept), problem) for problem in problems]
    return marks


def _is_solved(llm: Llama, examples: str, problem: dict[str, str]) -> bool:
    prompt = f"{examples}Question: {problem['question']}\nAnswer:"
    response: Any = llm(prompt, temperature=0, max_tokens=_SOLUTION_TOKENS, stop=["\n\n"])
    return last_number(response["choices"][0]["text"]) == last_number(problem["answer"])
