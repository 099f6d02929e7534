"""Tokens a second in exact mode and with stock kernels, taking turns.

python -m tools.bench.exact MODEL.gguf...
"""

import argparse
import time
from pathlib import Path
from typing import Any

import llama_cpp

import pykls
from pykls.evaluation.readings import fixed_tokens
from tools.bench.paired import speed_ratio

_PROMPT, _DECODED = 512, 64


def seconds(llm: llama_cpp.Llama) -> tuple[float, float]:
    tokens = fixed_tokens(_PROMPT + _DECODED, llm.n_vocab())
    llm.reset()
    start = time.perf_counter()
    llm.eval(tokens[:_PROMPT])
    llama_cpp.llama_synchronize(llm.ctx)
    middle = time.perf_counter()
    for token in tokens[_PROMPT:]:
        llm.eval([token])
        llama_cpp.llama_synchronize(llm.ctx)
    return middle - start, time.perf_counter() - middle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--gpu-layers", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    settings: dict[str, Any] = {"n_ctx": 1024, "verbose": False, "n_gpu_layers": options.gpu_layers}
    settings["n_threads"] = settings["n_threads_batch"] = options.threads
    for path in options.models:
        pair = llama_cpp.Llama(str(path), **settings), pykls.Llama(path, exact=True, **settings)
        _warm_up, *rounds = ([seconds(llm) for llm in pair] for _ in range(options.rounds + 1))
        for part, (name, count) in enumerate((("prompt", _PROMPT), ("decode", _DECODED))):
            rows = [(count, stock[part], exact[part]) for stock, exact in rounds]
            print(f"{path.name}, {name}: {speed_ratio(rows)}", flush=True)


if __name__ == "__main__":
    main()
