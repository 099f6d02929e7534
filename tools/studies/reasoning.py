"""Right answers and tokens of a reasoning model, under each way of ending its reasoning.

    python -m tools.studies.reasoning MODEL DATA --work DIR [--gsm8k N] [--arc N] [--open N]

DATA has gsm8k/test.jsonl, mc/arc_challenge_test.jsonl and prompts/vicuna_bench.jsonl. Each trace
is generated once, and the methods are replayed on it. DIR keeps about 100 MB for each, so that the
same command resumes. With `--part 0/2` and `--part 1/2`, two processes share the work, and
a second run of each adds the fixed budget, which depends on all the other rows.
"""

import argparse
import time
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pykls.backend.arrays import Logits, Tokens
from pykls.backend.log import quiet_log
from pykls.chat.model import ChatModel, ModelSettings
from pykls.convert.resolve import open_named
from pykls.engine.guard_config import GuardConfig
from pykls.engine.request import Request
from pykls.engine.sequence import Sequence
from pykls.guard.early_exit import ReasoningBudget
from pykls.guard.settings import ExitLimits, Guard
from pykls.guard.trials import SURE, TRIAL_LEAD, Trial
from pykls.sampling.logprobs import logprob_of
from pykls.sampling.params import SamplingParams
from tools.studies.common import reasoning_tables as tables
from tools.studies.common.problems import Problem, problems
from tools.studies.common.rehearsal import Script, Stage, rehearse
from tools.studies.common.saved import Row, Saved

_LIMIT, _SLOTS, _PROMPT_TOKENS = 2048, 4, 512
_METHODS: dict[str, dict[str, Any]] = {
    "stock": {"guard": False},
    "auto": {"budget": "auto"},
    "guard": {},
    "stock, 512": {"guard": False, "max_tokens": 512},
    "guard, 512": {"max_tokens": 512},
    "paper": {"guard": Guard.paper()},
    "off": {"guard": False, "thinks": False},
}


class _Study:
    def __init__(self, model: ChatModel, saved: Saved) -> None:
        self._model, self._saved = model, saved

    def request(
        self,
        problem: Problem,
        guard: bool | Guard = True,
        budget: Any = None,
        max_tokens: int = _LIMIT,
        thinks: bool = True,
    ) -> Request:
        model, messages = self._model, [{"role": "user", "content": problem.question}]
        variables = {"strftime_now": lambda _: "01 January 2027", "enable_thinking": thinks}
        config = GuardConfig(guard, delimiters=model.template.delimiters, messages=messages)
        return model.request(
            model.template.for_request(messages, (), variables).tokens,
            SamplingParams(0.6, seed=problem.number),
            guard=replace(config, budget=ReasoningBudget(budget)),
            max_tokens=max_tokens,
            speculate=False,
        )

    def script(self, problem: Problem, methods: dict[str, dict[str, Any]]) -> Script:
        model, saved = self._model, self._saved
        for method, options in methods.items():
            if saved.get(method, problem.name):
                continue
            sequence = Sequence(self.request(problem, **options), model.engine.context)
            while not sequence.is_finished:
                sequence.advance((yield sequence.tokens))
            row = _row(sequence)
            if method == "stock" and problem.gold and "paper" in methods:
                row["trials"] = yield from self._trials(problem, sequence)
            saved.put(row, method, problem.name)

    def _trials(self, problem: Problem, stock: Sequence) -> Generator[Tokens, Logits, list[Row]]:
        """At paragraph ends, until each of the other rules has stopped."""
        answer, vocab, found = stock.answer, self._model.vocab, list[Row]()
        for at in range(answer.block.extent):
            keep, last = answer.text_offset(at), found[-1]["at"] if found else 0
            if at - last < ExitLimits.trial_gap or not answer.text.endswith(b"\n\n", 0, keep):
                continue
            trial, logprobs = Trial(answer.text, keep, answer.block.way_out, SURE), list[float]()
            tokens = stock.tokens[: stock.n_prompt + at].tolist()
            tokens += vocab.insertable(trial.insertion + TRIAL_LEAD)
            while not logprobs or trial.hear(vocab.piece(tokens[-1]), logprobs[-1]):
                logits = yield np.array(tokens, dtype=np.intc)
                tokens.append(int(logits.argmax()))
                logprobs.append(logprob_of(tokens[-1], logits, 0, True).logprob or 0.0)
            said = (trial.answer or b"").decode(errors="replace")
            found.append(
                {
                    "at": at,
                    "answer": said,
                    "right": problem.is_right(f"\\boxed{{{said}}}"),
                    "chance": float(np.exp(min(logprobs[:-1], default=-np.inf))) * bool(said),
                    "tokens": len(tokens) - stock.n_prompt - at,
                }
            )
            if all(tables.stop_of(found, *rule) for rule in tables.RULES.values()):
                break
        return found

    def time(self, problem: Problem) -> None:
        """Through the engine, one answer at a time, from a prompt that it has read."""
        engine = self._model.engine
        for method in ("stock", "auto"):
            if not self._saved.get(f"timed {method}", problem.name):
                deque(engine.run(engine.add(self.request(problem, max_tokens=1))), maxlen=0)
                sequence = engine.add(self.request(problem, **_METHODS[method]))
                began = time.process_time()
                deque(engine.run(sequence), maxlen=0)
                row = _row(sequence) | {"seconds": time.process_time() - began}
                self._saved.put(row, f"timed {method}", problem.name)


def _row(sequence: Sequence) -> Row:
    answer, report = sequence.answer, sequence.report()
    reply = answer.final_text[answer.reasoning_chars :].strip()
    return {
        "reply": reply,
        "tokens": report.decoded_tokens,
        "length": answer.n_tokens,
        "thought": answer.reasoning_tokens,
        "stop_cause": report.stop_cause,
        "rules": [each.rule for each in report.alarms],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="one for each model")
    for task, count in {"gsm8k": 100, "arc": 50, "open": 20}.items():
        parser.add_argument(f"--{task}", type=int, default=count, help="how many problems")
    parser.add_argument("--methods", nargs="+", choices=_METHODS, default=list(_METHODS))
    parser.add_argument("--timed", type=int, default=0, help="problems that are also run live")
    parser.add_argument("--part", default="0/1")
    parser.add_argument("--minutes", type=float, default=np.inf, help="start no problem after this")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    counts = {task: vars(options)[task] for task in ("gsm8k", "arc", "open")}
    # In turns, so that a run that is cut short has some of each.
    placed = (
        (at / count, problem)
        for task, count in counts.items()
        for at, problem in enumerate(problems(options.data, task)[:count])
    )
    chosen = [problem for _, problem in sorted(placed)]
    part, parts = map(int, options.part.split("/"))
    saved, end = Saved(options.work / "rows.jsonl"), time.monotonic() + 60 * options.minutes
    n_ctx = _SLOTS * (_LIMIT + _PROMPT_TOKENS)
    settings = ModelSettings(n_ctx=n_ctx, n_threads=1, n_parallel=_SLOTS, exact=True)
    with quiet_log():
        model = ChatModel(open_named(options.model), settings)
    study, context = _Study(model, saved), model.engine.context

    def scripts(methods: dict[str, dict[str, Any]], among: list[Problem]) -> Iterator[Any]:
        for problem in among:
            wanted = {
                name: each
                for name, each in methods.items()
                if problem.gold or name in ("stock", "auto")
                if problem.task != "arc" or "max_tokens" not in each
            }
            if time.monotonic() < end and not all(saved.get(name, problem.name) for name in wanted):
                yield Stage(options.work / problem.name, context), study.script(problem, wanted)

    with quiet_log():
        methods = {name: _METHODS[name] for name in options.methods}
        rehearse(context, _SLOTS, scripts(methods, chosen[part::parts]))
        scored = [each for each in chosen if each.gold and saved.get("auto", each.name)]
        budget = tables.equal_budget(saved, scored)
        if "paper" in methods and all(saved.get("auto", each.name) for each in chosen):
            context.clear()
            equal = {f"budget {budget}": {"budget": budget}}
            rehearse(context, _SLOTS, scripts(equal, scored[part::parts]))
        context.clear()
        for problem in scored[: options.timed][part::parts]:
            study.time(problem)
    tables.show(saved, chosen, [*options.methods, f"budget {budget}"])


if __name__ == "__main__":
    main()
