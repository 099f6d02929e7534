"""Whether the guard leaves answers alone whose prompts ask for repetition.

    python -m tools.studies.repetition tools/studies/prompts/repetition.jsonl --answers FILE

Each line has a `kind`, a list `turns` that begins with the prompt, and perhaps a JSON `schema`.
Answers are greedy, and saved as they come, so a run can be resumed.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

import pykls
from pykls._text import read_text
from tools.bench.paired import paired_parser
from tools.studies.common.contenders import Contenders
from tools.studies.common.proportions import share
from tools.studies.common.saved import Saved, answer

_PROMPT_TOKENS = 512
_METHODS = ["stock", "ours", "ours streamed"]


def main() -> None:
    parser = paired_parser(__doc__)
    parser.add_argument("--answers", type=Path, required=True, help="a JSON Lines file to fill")
    parser.add_argument("--count", type=int, help="use only the first prompts")
    parser.add_argument("--methods", nargs="*", choices=_METHODS, default=_METHODS)
    parser.add_argument("--max-tokens", type=int, default=1280)
    options = parser.parse_args()
    path, cap = pykls.resolve(options.model), options.max_tokens
    contenders = Contenders(str(path), cap + _PROMPT_TOKENS, options.threads, options.gpu_layers)
    saved = Saved(options.answers, path.name, cap)
    lines = read_text(options.prompts).strip().split("\n")[: options.count]

    changed = defaultdict(list)
    for prompt in tqdm([json.loads(line) for line in lines], disable=None):
        question = prompt["turns"][0]
        settings: dict[str, Any] = {"temperature": 0.0, "max_tokens": cap}
        if "schema" in prompt:
            settings["response_format"] = {"type": "json_object", "schema": prompt["schema"]}
        answer(contenders, saved, ["stock"], question, settings)
        stock = saved.get("stock", question, 0.0)
        if stock["stop_cause"] != "eos":
            continue
        answer(contenders, saved, options.methods, question, settings)
        for method in filter("stock".__ne__, options.methods):
            ours = saved.get(method, question, 0.0)
            changed[method].append(ours["text"] != stock["text"])
            if changed[method][-1]:
                tqdm.write(f"{method} changed ({prompt['kind']}): {question}")
    for method in changed:
        print(f"{method}: changed, where stock ends by itself: {share(changed[method])}")


if __name__ == "__main__":
    main()
