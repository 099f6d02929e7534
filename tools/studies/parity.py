"""Checks that, with no alarm, pykls picks stock's tokens under each way of sampling.

    python -m tools.studies.parity PROMPTS.jsonl

Each prompt is given one of the samplers, in turn, and is answered whole and streamed.
"""

import itertools
from collections import Counter
from typing import Any

from llama_cpp.llama_grammar import LlamaGrammar
from tqdm import tqdm

from tools.bench.paired import load_pair, paired_parser, read_questions, text_of

_SENTENCES = LlamaGrammar.from_string('root ::= ([A-Z] [a-z, ]+ ". "){1,3}')
_SAMPLERS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8},
    "mirostat 1": {"temperature": 0.8, "mirostat_mode": 1},
    "mirostat 2": {"temperature": 0.8, "mirostat_mode": 2},
    "penalties": {"repeat_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.3},
    "grammar": {"temperature": 0.8, "grammar": _SENTENCES},
}


def main() -> None:
    parser = paired_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()

    stock, ours = load_pair(options)
    counts: dict[str, Counter[str]] = {name: Counter() for name in _SAMPLERS}
    cases = list(zip(read_questions(options.prompts), itertools.cycle(_SAMPLERS)))
    for seed, (question, name) in enumerate(tqdm(cases, disable=None)):
        settings = _SAMPLERS[name] | {"seed": seed, "max_tokens": options.tokens}
        for way in ("whole", "streamed"):
            results = []
            for llm in (stock, ours):
                llm.reset()
                results.append((text_of(llm, question, way, settings), llm.eval_tokens))
            if ours.last_report and ours.last_report.alarms:
                counts[name]["had an alarm"] += 1
            else:
                counts[name]["equal" if results[0] == results[1] else "DIFFERENT"] += 1
    for name, outcomes in counts.items():
        print(f"{name:12}{dict(outcomes)}")


if __name__ == "__main__":
    main()
