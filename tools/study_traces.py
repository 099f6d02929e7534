"""Runs the detector alone over saved reasoning traces, which hold text but no entropies.

python tools/study_traces.py TRACES.jsonl...

Each line has `full_prompt`, `generated_text` and `metrics.extractive_match`. A trace is healthy if
it closes </think> and is correct, and unfinished if it never closes it.
"""

import argparse
import json
import zlib
from collections import defaultdict
from pathlib import Path

import manifest
import numpy as np
from study_runaways import share

import pykls
from pykls.decoding.monitor import FOR_REASONING, Monitor, MonitorSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path, nargs="+")
    llm = pykls.Llama(pykls.resolve(manifest.model("smollm2")), vocab_only=True, verbose=False)
    choices = {"usual": MonitorSettings(), "reasoning": FOR_REASONING}
    alarms: dict[str, list[bool]] = defaultdict(list)
    for path in parser.parse_args().traces:
        for trace in map(json.loads, path.read_bytes().splitlines()):
            if zlib.crc32(trace["full_prompt"].encode()) % 2 == 0:
                continue  # the reasoning settings were chosen on these problems
            kind = "healthy" if "</think>" in trace["generated_text"] else "unfinished"
            if kind == "healthy" and trace["metrics"]["extractive_match"] != 1:
                continue
            prompt, text = (
                llm.tokenize(trace[key].encode()) for key in ("full_prompt", "generated_text")
            )
            for name, settings in choices.items():
                monitor = Monitor(settings, np.array(prompt, dtype=np.intc))
                alarms[f"{name} settings, {kind}"].append(any(map(monitor.step, text)))
    for label, found in sorted(alarms.items()):
        print(f"{label} traces with an alarm: {share(found)}")


if __name__ == "__main__":
    main()
