"""Runs the detector alone over saved texts: endless ones, and sound ones.

    python -m tools.studies.texts TEXTS.jsonl... [--model MODEL]

Each line has a `prompt`, and either `sound` and `endless`, which follows it and may be empty, or an
`answer` and perhaps its `reasoning`. The model lends its tokenizer and its chat template.
"""

import argparse
import json
import zlib
from pathlib import Path

import pykls
from pykls._text import read_text
from pykls.chat.template import ChatTemplate
from tools.dev import manifest
from tools.studies.common.proportions import share

_DEADLINE_BYTES = 3000


def first_alarm(llm: pykls.Llama, prompt: str, text: str) -> int | None:
    """How many bytes had been read by then."""
    template = ChatTemplate(llm.metadata.get("tokenizer.chat_template", ""), llm._vocab, "")
    monitor = llm.monitor(template.prompt([{"role": "user", "content": prompt}]))
    tokens = llm.tokenize(text.encode(), add_bos=False)
    first = next((at for at, token in enumerate(tokens) if monitor.step(token)), None)
    return None if first is None else len(llm.detokenize(tokens[: first + 1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default=manifest.model("smollm2"))
    options = parser.parse_args()
    llm = pykls.Llama(pykls.resolve(options.model), verbose=False)
    for path in options.texts:
        delays, alarms, held_out = [], [], []
        for number, line in enumerate(read_text(path).strip().split("\n"), 1):
            row = json.loads(line)
            thought = f"<think>{row['reasoning']}</think>" if row.get("reasoning") else ""
            sound, endless = thought + row.get("sound", row.get("answer")), row.get("endless", "")
            found = first_alarm(llm, row["prompt"], sound + endless)
            delay = None if found is None else found - len(sound.encode())
            if endless:
                delays.append(delay if delay and 0 < delay <= _DEADLINE_BYTES else None)
            else:
                alarms.append(found is not None)
                # The settings were chosen on the answers whose prompts have an even checksum.
                held_out += alarms[-1:] if zlib.crc32(row["prompt"].encode()) % 2 else []
            if delays[-1] is None if endless else alarms[-1]:
                print(f"  line {number}, {row.get('kind', 'an answer')}: alarm at byte {found}")
        print(f"{path.name}: alarms on sound texts {share(alarms)}; odd half {share(held_out)}")
        if delays:
            caught = share([delay is not None for delay in delays])
            latest = max(filter(None, delays), default=0)
            print(f"{path.name}: endless texts caught in time {caught}; at most {latest:,} bytes")


if __name__ == "__main__":
    main()
