"""Tokens a second in exact mode, and in stock with flash attention off and on, taking turns.

python -m tools.bench.exact MODEL.gguf... [--prompt 4096] [--batches 2 4 8 16]
"""

import argparse
import time
from pathlib import Path
from typing import Any

import llama_cpp

import pykls
from pykls.evaluation.readings import fixed_tokens
from tools.bench.paired import speed_ratio

_CLOCKS = {"wall": time.perf_counter, "cpu": time.thread_time}
_FAR_SLOWER = 1.4


def seconds(
    llm: llama_cpp.Llama, options: argparse.Namespace, prefill: float | None = None
) -> list[float]:
    """For the prompt, and then for the tokens after it, singly and in batches of each size.

    With `prefill`, the cache still holds the prompt, and that time stands for it.
    """
    prompt, clock = options.prompt, _CLOCKS[options.clock]
    tokens = fixed_tokens(prompt + options.decode, llm.n_vocab())

    def timed(first: int, end: int, batch: int) -> float:
        llm.n_tokens = first
        start = clock()
        for at in range(first, end, batch):
            llm.eval(tokens[at : min(at + batch, end)])
            llama_cpp.llama_synchronize(llm.ctx)
        return clock() - start

    if prefill is None:
        llm.reset()
        prefill = timed(0, prompt, prompt)
    times = [prefill]
    return times + [timed(prompt, len(tokens), size) for size in (1, *options.batches)]


def compare(path: Path, options: argparse.Namespace) -> None:
    settings: dict[str, Any] = {"verbose": False, "n_gpu_layers": options.gpu_layers}
    settings["n_ctx"] = options.prompt + options.decode
    settings["n_threads"] = settings["n_threads_batch"] = options.threads
    models = [llama_cpp.Llama(str(path), flash_attn=flash, **settings) for flash in (False, True)]
    models.append(pykls.Llama(path, exact=True, **settings))
    for llm in models:
        llm.eval(fixed_tokens(2, llm.n_vocab()))  # maps the weights
    rounds = [[seconds(llm, options) for llm in models]]
    # A way of stock's that prefills far more slowly than the other is not timed at that again.
    stock = [times[0] for times in rounds[0][:2]]
    known = [each if each > _FAR_SLOWER * min(stock) else None for each in stock] + [None]
    for number in range(1, options.rounds):
        if number == options.prefills:
            known = [times[0] for times in rounds[0]]
        rounds.append([seconds(llm, options, at) for llm, at in zip(models, known, strict=True)])
    parts = [(f"prompt of {options.prompt}", options.prompt), ("decode", options.decode)]
    parts += [(f"batches of {size}", options.decode) for size in options.batches]
    for part, (name, count) in enumerate(parts):
        timed = rounds if part else rounds[: options.prefills]
        off, on, exact = ([times[model][part] for times in timed] for model in range(3))
        best, other, flash = (on, off, "on") if sum(on) < sum(off) else (off, on, "off")
        ratio = speed_ratio([(count, *pair) for pair in zip(best, exact, strict=True)])
        print(
            f"{path.name}, {name}: {ratio}; flash attention {flash}"
            f" (otherwise {count * len(other) / sum(other):.1f} tokens/s)",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--gpu-layers", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--prefills", type=int, help="read the prompt in only so many rounds")
    parser.add_argument("--prompt", type=int, default=512, help="its length; decoding follows it")
    parser.add_argument("--decode", type=int, default=64, help="the number of tokens")
    parser.add_argument("--batches", type=int, nargs="+", default=[], help="more sizes than 1")
    parser.add_argument(
        "--clock", choices=_CLOCKS, default="wall", help="cpu is for one thread on a busy machine"
    )
    options = parser.parse_args()
    if options.clock == "cpu" and (options.threads != 1 or options.gpu_layers):
        parser.error("--clock cpu sees one thread's work, so it needs --threads 1 and no GPU")
    for path in options.models:
        compare(path, options)


if __name__ == "__main__":
    main()
