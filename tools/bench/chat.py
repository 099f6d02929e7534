"""`pykls chat` with no flags beside stock llama-cpp-python, each as a whole process.

    python -m tools.bench.chat MODEL.gguf... [--rounds N]

The first token is timed from the process's start, and the later ones as what a longer answer adds.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from pykls._native.cpu import usable_cores

_QUESTION = "Write a long story about a lighthouse keeper, in at least five paragraphs."
_LATER_TOKENS = 64
_STOCK = f"""
import sys, llama_cpp
path, flash, tokens = sys.argv[1:]
threads = dict.fromkeys(["n_threads", "n_threads_batch"], {usable_cores()})
llm = llama_cpp.Llama(path, n_ctx=4096, verbose=False, flash_attn=flash == "on", **threads)
llm.create_chat_completion([dict(role="user", content={_QUESTION!r})], max_tokens=int(tokens))
"""


def seconds(command: list[object], tokens: int) -> float:
    start = time.perf_counter()
    done = subprocess.run(
        [*map(str, command), str(tokens)], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if "Traceback" in done.stderr or done.returncode in (1, 2):
        raise SystemExit(done.stderr)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for path in options.models:
        commands: dict[str, list[object]] = {
            f"stock, flash attention {flash}": [sys.executable, "-c", _STOCK, path, flash]
            for flash in ("off", "on")
        }
        commands["pykls"] = [sys.executable, "-m", "pykls", "chat", path, "-p", _QUESTION, "-n"]
        seconds(commands["pykls"], 1)  # brings the file into memory
        rounds = [
            [(seconds(each, 1), seconds(each, 1 + _LATER_TOKENS)) for each in commands.values()]
            for _ in range(options.rounds)
        ]
        for name, times in zip(commands, zip(*rounds, strict=True), strict=True):
            first, whole = map(statistics.median, zip(*times, strict=True))
            rate = _LATER_TOKENS / (whole - first)
            print(f"{path.name}, {name}: first token {first:.2f} s, then {rate:.1f} tokens/s")


if __name__ == "__main__":
    main()
