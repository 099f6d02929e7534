"""Right answers on GSM8K, and the length of thinking, of two files of one reasoning model.

    python -m tools.studies.accuracy OURS.gguf PEER.gguf DATA --saved FILE [--problems N]

DATA has gsm8k/test.jsonl. The guard is off, and exact mode answers all problems side by side.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np

from pykls.backend.log import quiet_log
from pykls.chat.model import ChatModel, ModelSettings
from pykls.engine.guard_config import GuardConfig
from pykls.evaluation.intervals import Bootstrap
from pykls.evaluation.markdown import interval
from pykls.gguf.shards import open_model
from pykls.sampling.params import SamplingParams
from tools.studies.common.problems import Problem, problems
from tools.studies.common.proportions import mcnemar, share
from tools.studies.common.saved import Saved

_SLOTS, _PROMPT_TOKENS = 32, 512


def solve(path: Path, chosen: list[Problem], limit: int, saved: Saved) -> None:
    if not (left := [each for each in chosen if not saved.get(path.name, each.name)]):
        return
    slots = min(_SLOTS, len(left))
    settings = ModelSettings(n_ctx=slots * (limit + _PROMPT_TOKENS), n_parallel=slots, exact=True)
    with quiet_log(), closing(ChatModel(open_model(path), settings)) as model:
        running = {}
        for problem in left:
            messages = [{"role": "user", "content": problem.question}]
            variables = {"strftime_now": lambda _: "01 January 2027", "enable_thinking": True}
            request = model.request(
                model.template.for_request(messages, (), variables).tokens,
                SamplingParams(0.6, seed=problem.number),
                guard=GuardConfig(False, delimiters=model.template.delimiters),
                max_tokens=limit,
            )
            running[problem] = model.engine.add(request)
        while running:
            model.engine.step()
            for problem in [each for each in running if running[each].is_finished]:
                answer = running.pop(problem).answer
                reply = answer.final_text[answer.reasoning_chars :]
                saved.put(
                    {"reply": reply, "thought": answer.reasoning_tokens}, path.name, problem.name
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2, type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--saved", type=Path, required=True, help="rows so far, to resume from")
    parser.add_argument("--problems", type=int, default=100)
    parser.add_argument("--max-tokens", type=int, default=2048)
    options = parser.parse_args()
    chosen = problems(options.data, "gsm8k")[: options.problems]
    saved, right, thought = Saved(options.saved, options.max_tokens), [], []
    for path in options.files:
        solve(path, chosen, options.max_tokens, saved)
        rows = [saved.get(path.name, each.name) for each in chosen]
        right.append([each.is_right(row["reply"]) for each, row in zip(chosen, rows, strict=True)])
        thought.append(np.array([row["thought"] for row in rows], float))
        unfinished = sum(not row["reply"].strip() for row in rows)
        print(
            f"{path.name}: right {share(right[-1])}; thinks for {thought[-1].mean():.0f} tokens; "
            f"{unfinished} still thinking at the limit",
            flush=True,
        )
    ratio = Bootstrap(np.arange(len(chosen))).ratio(*thought)
    print("Only the first right: {}; only the second: {}; p = {:.2f}".format(*mcnemar(*right)))
    print(f"Length of thinking, the first over the second: {interval(ratio, '.2f')}")


if __name__ == "__main__":
    main()
