"""Shows the guard saved texts: endless ones, and sound ones.

    python -m tools.studies.texts TEXTS.jsonl... --answers verdicts.jsonl [--model MODEL]

Each line has a `prompt`, and either `sound` and `endless`, which follows it and may be empty, or an
`answer` and perhaps its `reasoning`. The model lends its tokenizer, and answers the side questions.
"""

import argparse
from pathlib import Path

import pykls
from pykls.backend.log import quiet_log
from pykls.chat.model import ChatModel, ModelSettings
from pykls.gguf.shards import open_model
from tools.dev import manifest
from tools.studies.common.proportions import share
from tools.studies.common.replay import Asking, asking, first_remedy
from tools.studies.common.saved import Saved, read_lines

_DEADLINE_BYTES = 3000


def study(path: Path, model: ChatModel, ask: Asking) -> None:
    in_time, harmed, vocab = [], [], model.vocab
    for number, row in enumerate(read_lines(path), 1):
        thought = f"<think>{row['reasoning']}</think>" if row.get("reasoning") else ""
        sound, endless = thought + row.get("sound", row.get("answer")), row.get("endless", "")
        tokens = vocab.tokenize((sound + endless).encode(), add_special=False)
        messages = [{"role": "user", "content": row["prompt"]}]
        found = first_remedy(list(map(vocab.spell, tokens)), messages, ask)
        if endless:
            in_time.append(bool(found and 0 < found[0] - len(sound.encode()) <= _DEADLINE_BYTES))
        else:
            harmed.append(found is not None)
        if not in_time[-1] if endless else harmed[-1]:
            deed = f"{found[1].rule} at byte {found[0]:,}" if found else "no alarm"
            print(f"  line {number}, {row.get('kind', 'an answer')}: {deed}")
    print(f"{path.name}: sound texts acted on {share(harmed)}")
    if in_time:
        print(f"{path.name}: endless texts acted on within 3 kB {share(in_time)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--answers", type=Path, required=True, help="a JSON Lines file to fill")
    parser.add_argument("--model", default=manifest.model("smollm2"))
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    file = open_model(pykls.resolve(options.model))
    with quiet_log():
        model = ChatModel(file, ModelSettings(n_ctx=256, n_threads=options.threads))
        ask = asking(model, Saved(options.answers, file.path.name))
        for path in options.texts:
            study(path, model, ask)


if __name__ == "__main__":
    main()
