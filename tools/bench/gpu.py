"""On a device: the guard, the filter, offloading and exact mode, each beside stock.

python -m tools.bench.gpu MODEL... [--only PART...] [--no-flash-attn]

The parts `partial` and `agreement` also use the CPU, and by default take only the last model, which
should be small. Without a GPU, put `python -m tools.dev.device.stand_in` before the command.
"""

import argparse
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

import pykls
from pykls._native.cpu import physical_cores
from pykls.backend.devices import gpus
from pykls.backend.offload import layer_count
from pykls.backend.rpc import add_server
from pykls.evaluation.readings import fixed_tokens
from pykls.gguf.shards import open_model
from tools.bench.paired import speed_ratio, text_of
from tools.dev.device import stand_in

_TOPICS = ("bridges", "tides", "vaccines", "chess", "glaciers", "coffee", "radio", "bees")
_ANSWER, _DECODED, _ROUNDS = 128, 64, 6
_PROMPTS = (512, 4096)
_ON_DEVICE, _ALSO_ON_CPU = ("exact", "guard", "filter"), ("partial", "agreement")


class GpuBench(ExitStack):
    def __init__(self, path: Path, threads: int, flash_attn: bool, answers: int) -> None:
        super().__init__()
        self._path, self._flash_attn, self._answers = path, flash_attn, answers
        self._settings = {"n_threads": threads, "n_threads_batch": threads, "verbose": False}

    def load(self, kind: Any, layers: int = -1, **others: Any) -> Any:
        settings = self._settings | {"n_gpu_layers": layers, "n_ctx": _PROMPTS[-1] + 256} | others
        return self.enter_context(closing(kind(str(self._path), **settings)))

    def run(self, part: str) -> None:
        if part == "exact":
            self.exact_speed()
        elif part == "agreement":
            self.agreement()
        elif part == "partial":
            half = layer_count(open_model(self._path)) // 2
            self.answers(f"guard and filter, {half} layers offloaded", half, filtered=True)
        else:
            self.answers("guard" if part == "guard" else "guard and filter", -1, part == "filter")

    def answers(self, name: str, layers: int, filtered: bool) -> None:
        """Answers cannot end early, so that all have one length."""
        stock = self.load(llama_cpp.Llama, layers, flash_attn=self._flash_attn)
        gains = np.full(stock.n_vocab(), 0.98, dtype=np.float32)
        kls = pykls.Filter.from_gains(gains) if filtered else False
        ours, rows = self.load(pykls.Llama, layers, flash_attn=self._flash_attn, kls=kls), []
        settings = {
            "temperature": 0.8,
            "max_tokens": _ANSWER,
            "logit_bias": {stock.token_eos(): -99},
        }
        for seed in range(self._answers + 1):
            topic, seconds = _TOPICS[seed % len(_TOPICS)], {}
            for llm in (stock, ours) if seed % 2 else (ours, stock):
                llm.reset()
                start = time.perf_counter()
                text_of(llm, f"Write an essay on {topic}.", "streamed", settings | {"seed": seed})
                seconds[llm] = time.perf_counter() - start
            if seed and not ours.last_report.alarms:  # the first warms up
                rows.append((_ANSWER, seconds[stock], seconds[ours]))
        print(f"  {name}: {speed_ratio(rows) if rows else 'every answer had an alarm'}", flush=True)

    def exact_speed(self) -> None:
        ways = sorted({False, self._flash_attn})
        stocks = [self.load(llama_cpp.Llama, flash_attn=each) for each in ways]
        llms = [*stocks, self.load(pykls.Llama, exact=True)]
        for length in _PROMPTS:
            times = np.array([[_read(llm, length) for llm in llms] for _ in range(_ROUNDS + 2)])[2:]
            for part, (name, count) in enumerate((("prompt", length), ("decode", _DECODED))):
                best = int(times[:, :-1, part].sum(axis=0).argmin())
                rows = [(count, each[best, part], each[-1, part]) for each in times]
                print(
                    f"  exact mode, {name} at {length:,} tokens, stock with -fa "
                    f"{('off', 'on')[best]}: {speed_ratio(rows)}",
                    flush=True,
                )

    def agreement(self) -> None:
        for name, exact in (("stock's kernels", False), ("exact mode", True)):
            off = {"offload_kqv": False, "op_offload": False}
            pair = (
                self.load(pykls.Llama, exact=exact),
                self.load(pykls.Llama, 0, exact=exact, **off),
            )
            settings = {"temperature": 0, "max_tokens": _ANSWER}
            texts = [
                {text_of(llm, f"Write an essay on {topic}.", "whole", settings) for llm in pair}
                for topic in _TOPICS
            ]
            same = sum(len(each) == 1 for each in texts)
            print(
                f"  greedy answers that are the CPU's, {name}: {same} of {len(texts)}", flush=True
            )


def _read(llm: llama_cpp.Llama, length: int) -> tuple[float, float]:
    """The seconds of a prompt, and of decoding after it."""
    tokens, times = fixed_tokens(length + _DECODED, llm.n_vocab()), [time.perf_counter()]
    llm.reset()
    for batches in ([tokens[:length]], [[token] for token in tokens[length:]]):
        for batch in batches:
            llm.eval(batch)
            llama_cpp.llama_synchronize(llm.ctx)
        times.append(time.perf_counter())
    return times[1] - times[0], times[2] - times[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    # The stand-in shares our cores, and ggml's threads crawl when they have to.
    threads = 1 if stand_in.is_on() else min(physical_cores(), 8)
    parser.add_argument("--threads", type=int, default=threads)
    parser.add_argument("--no-flash-attn", action="store_true", help="for a build without it")
    parser.add_argument("--only", nargs="+", choices=_ON_DEVICE + _ALSO_ON_CPU, metavar="PART")
    parser.add_argument("--answers", type=int, default=16, help="to time, on each side")
    options = parser.parse_args()
    with ExitStack() as stack:
        if stand_in.is_on():
            add_server(stack.enter_context(stand_in.served(options.threads)))
        if not gpus():
            raise SystemExit("this llama-cpp-python finds no GPU")
        for number, path in enumerate(map(pykls.resolve, options.models), 1):
            print(f"{path.name} on {gpus()[0].id}, {gpus()[0].name}", flush=True)
            usual = _ON_DEVICE + _ALSO_ON_CPU if number == len(options.models) else _ON_DEVICE
            for part in options.only or usual:
                with GpuBench(
                    path, options.threads, not options.no_flash_attn, options.answers
                ) as bench:
                    bench.run(part)


if __name__ == "__main__":
    main()
