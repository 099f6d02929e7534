"""Whether the guard leaves answers alone whose prompts ask for repetition.

    python -m tools.studies.repetition tools/studies/prompts/repetition.jsonl --answers FILE

Each line has a `kind`, a list `turns` that begins with the prompt, and perhaps a JSON `schema`.
Answers are greedy, with thinking and the guard off. They are written in batches and saved as they
come, so a run can be resumed. The guard then reads each that the model ended.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

import pykls
from pykls.backend.log import quiet_log
from pykls.chat.json_schema import schema_grammar
from pykls.chat.model import ChatModel, ModelSettings
from pykls.engine.sequence import Sequence
from pykls.gguf.shards import open_model
from pykls.sampling.params import SamplingParams
from tools.bench.paired import paired_parser
from tools.studies.common.proportions import share
from tools.studies.common.replay import asking, first_remedy
from tools.studies.common.saved import Saved, read_lines

_SLOTS = 8
_PROMPT_TOKENS = 256


def _start(model: ChatModel, row: dict[str, Any], max_tokens: int) -> Sequence:
    messages = [{"role": "user", "content": row["turns"][0]}]
    prompt = model.chat_prompt(messages, variables={"enable_thinking": False}).tokens
    grammar = schema_grammar(model.vocab.grammars, row["schema"]) if "schema" in row else None
    unguarded, sampling = replace(model.guard, guard=False), SamplingParams(0, grammar=grammar)
    return model.engine.add(model.request(prompt, sampling, guard=unguarded, max_tokens=max_tokens))


def write_answers(model: ChatModel, rows: list[Any], max_tokens: int, saved: Saved) -> None:
    missing = [row for row in rows if not saved.get("answer", row["turns"][0])]
    running = {_start(model, row, max_tokens): row["turns"][0] for row in missing}
    with tqdm(total=len(running), disable=None) as progress:
        while running:
            model.engine.step()
            for sequence in [each for each in running if each.is_finished]:
                found = {"tokens": sequence.answer.tokens, "ending": sequence.answer.ending}
                saved.put(found, "answer", running.pop(sequence))
                progress.update()


def study(model: ChatModel, rows: list[Any], max_tokens: int, saved: Saved) -> None:
    changed = []
    for row in rows:
        question = row["turns"][0]
        if (answer := saved.get("answer", question))["ending"] == "eos":
            pieces = list(map(model.vocab.spell, answer["tokens"][:-1]))
            messages, schema = [{"role": "user", "content": question}], row.get("schema")
            ask = asking(model, saved)
            found = first_remedy(pieces, messages, ask, max_tokens, json.dumps(schema))
            changed.append(found is not None)
            if found:
                print(f"changed by {found[1].rule} ({row['kind']}): {question}")
    print(f"changed, where the model ends by itself: {share(changed)}")


def main() -> None:
    parser = paired_parser(__doc__)
    parser.add_argument("--answers", type=Path, required=True, help="a JSON Lines file to fill")
    parser.add_argument("--count", type=int, help="use only the first prompts")
    parser.add_argument("--max-tokens", type=int, default=1280)
    options = parser.parse_args()
    file, cap = open_model(pykls.resolve(options.model)), options.max_tokens
    rows = read_lines(options.prompts)[: options.count]
    saved, n_ctx = Saved(options.answers, file.path.name, cap), _SLOTS * (cap + _PROMPT_TOKENS) // 2
    settings = ModelSettings(
        n_ctx, options.gpu_layers, n_threads=options.threads, n_parallel=_SLOTS, flash_attn="on"
    )
    with quiet_log():
        model = ChatModel(file, settings)
        write_answers(model, rows, cap, saved)
        study(model, rows, cap, saved)


if __name__ == "__main__":
    main()
