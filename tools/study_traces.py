"""Runs the detector alone over saved reasoning traces, which hold text but no entropies.

python tools/study_traces.py TRACES.jsonl...

Each line has `full_prompt`, `generated_text` and `metrics.extractive_match`. A trace is healthy if
it closes </think> and is correct, and unfinished if it never closes it.
"""

import argparse
import json
from pathlib import Path

import manifest
from study_runaways import share

import pykls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path, nargs="+")
    llm = pykls.Llama(pykls.resolve(manifest.model("smollm2")), vocab_only=True, verbose=False)
    alarms: dict[str, list[bool]] = {"healthy": [], "unfinished": []}
    for path in parser.parse_args().traces:
        for trace in map(json.loads, path.read_bytes().splitlines()):
            text = trace["generated_text"]
            kind = "healthy" if "</think>" in text else "unfinished"
            if kind == "unfinished" or trace["metrics"]["extractive_match"] == 1:
                monitor = llm.monitor(llm.tokenize(trace["full_prompt"].encode()))
                alarms[kind].append(any(map(monitor.step, llm.tokenize(text.encode()))))
    for kind, found in alarms.items():
        print(f"{kind} traces with an alarm: {share(found)}")


if __name__ == "__main__":
    main()
