"""`pykls serve` beside bare llama_decode, with one client and with four; waits, caches, logprobs.

    python -m tools.bench.engine TEXT --model MODEL [--parts one four wait flood unread ...]

The server is the real command, with its defaults, and is timed from the real client. The bare side
is the installed llama.cpp with no sampling at all, as llama-bench runs it. They take turns.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import openai

import pykls
from pykls._text import read_text
from pykls.backend.context import Context, Entry
from pykls.backend.log import quiet_log
from pykls.backend.model import Model
from pykls.chat.defaults import CONTEXT
from tools.bench.paired import speed_ratio
from tools.bench.proxy import usage_of
from tools.bench.serving import server, take_batches
from tools.dev import manifest

_PROMPT, _ANSWER, _CLIENTS = 512, 64, 4
_PARTS = ("one", "four", "wait", "flood", "unread", "alternate", "logprobs")


def bare_seconds(context: Context, batches: Sequence[Sequence[Entry]]) -> float:
    start = time.perf_counter()
    for entries in batches:
        for _, position, sequence, _ in entries:
            if position == 0:
                context.clear(sequence)
        context.decode(entries)
    return time.perf_counter() - start


class Bench:
    def __init__(self, options: argparse.Namespace, client: openai.OpenAI, record: Path) -> None:
        self._options, self._client, self._record = options, client, record
        self._model = Model(pykls.resolve(options.model), options.gpu_layers)
        text = read_text(options.text)[: 2**20].encode()
        self._text: Iterator[int] = itertools.cycle(self._model.vocab.tokenize(text))
        self._firsts = itertools.count(1000)

    def prompt(self, length: int) -> list[int]:
        """It shares no prefix with another."""
        return [next(self._firsts), *itertools.islice(self._text, length - 1)]

    def stream(self, prompt: list[int], tokens: int, **others: Any) -> list[float]:
        """The times of the request, and of each chunk."""
        times = [time.perf_counter()]
        bias = {str(token): -100 for token in self._model.vocab.end_tokens}
        chunks = self._client.completions.create(
            model="any",
            prompt=prompt,
            max_tokens=tokens,
            stream=True,
            logit_bias=bias,
            seed=1,
            **others,
        )
        return times + [time.perf_counter() for _ in chunks]

    def _contexts(self, **others: Any) -> dict[str, Context]:
        threads = self._options.threads
        return {
            mode: self._model.new_context(CONTEXT, _PROMPT, threads, mode, **others)
            for mode in ("off", "on")
        }

    def one(self) -> None:
        contexts, rows = self._contexts(), dict[str, list[tuple[int, float, float]]]()
        for _ in range(self._options.rounds):
            prompt = self.prompt(_PROMPT)
            asked, first, *_, last = self.stream(prompt, _ANSWER + 1)
            batch = [(token, at, 0, at == _PROMPT - 1) for at, token in enumerate(prompt)]
            steps = [[(prompt[at], _PROMPT + at, 0, True)] for at in range(_ANSWER)]
            for mode, context in contexts.items():
                prefill = (_PROMPT, bare_seconds(context, [batch]), first - asked)
                rows.setdefault(f"prefill, stock with -fa {mode}", []).append(prefill)
                decode = (_ANSWER, bare_seconds(context, steps), last - first)
                rows.setdefault(f"decode, stock with -fa {mode}", []).append(decode)
        for name in sorted(rows):
            print(f"one client, {name}: {speed_ratio(rows[name])}", flush=True)

    def four(self) -> None:
        contexts = self._contexts(n_seq_max=_CLIENTS, kv_unified=True)
        rows: dict[str, list[tuple[int, float, float]]] = {mode: [] for mode in contexts}
        for _ in range(self._options.rounds):
            take_batches(self._record)
            prompts = [self.prompt(_ANSWER) for _ in range(_CLIENTS)]
            with ThreadPoolExecutor(_CLIENTS) as pool:
                times = sum(
                    pool.map(lambda each: self.stream(each, _ANSWER), prompts), list[float]()
                )
            batches = [entries for *_, entries in take_batches(self._record)]
            for mode, context in contexts.items():
                seconds = bare_seconds(context, batches), max(times) - min(times)
                rows[mode].append((_CLIENTS * _ANSWER, *seconds))
        for mode in rows:
            print(f"four clients, stock with -fa {mode}: {speed_ratio(rows[mode])}", flush=True)

    def wait(self) -> None:
        asked, first, *_ = self.stream(self.prompt(20), 5)
        print(f"a short request's first token, alone: {first - asked:.2f} s")
        for name, length, tokens in (("answer", 20, 256), ("prompt", 1024, 1)):
            with ThreadPoolExecutor(1) as pool:
                long = pool.submit(self.stream, self.prompt(length), tokens)
                time.sleep(4 * (first - asked))
                sent, answered, *_ = self.stream(self.prompt(20), 5)
            left = long.result()[-1] - sent
            print(f"  beside a long {name} with {left:.1f} s to go: {answered - sent:.2f} s")

    def flood(self) -> None:
        """Each kind of load goes on until the request beside it has its first token."""
        ambiguous = {"extra_body": {"grammar": 'root ::= ([a-z ]{0,20} [a-z ]{0,20}){0,20} "."'}}
        loads: dict[str, tuple[int, int, int, dict[str, Any]]] = {
            "8 clients that send 60 tokens after 60": (400, 8, 1, {}),
            "an answer with n=4": (20, 1, 256, {"n": 4}),
            "an ambiguous grammar": (20, 1, 256, ambiguous),
        }

        def load(tokens: int, others: dict[str, Any]) -> None:
            while not is_served:
                with suppress(openai.APIError):  # the grammar may run out of time
                    self.stream(next(prompts), tokens, **others)

        for name, (length, clients, tokens, others) in loads.items():
            prompts, is_served = iter([self.prompt(60) for _ in range(2000)]), False
            asked, alone, *_ = self.stream(self.prompt(length), 1)
            with ThreadPoolExecutor(clients) as pool:
                for _ in range(clients):
                    pool.submit(load, tokens, others)
                time.sleep(4)
                sent, answered, *_ = self.stream(self.prompt(length), 1)
                is_served = True
            waits = f"{alone - asked:.2f} s alone, {answered - sent:.2f} s beside {name}"
            print(f"the first token after a prompt of {length}: {waits}", flush=True)

    def unread(self) -> None:
        (pid,) = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        self.stream(self.prompt(8), 8, n=16, logprobs=100)
        before, options = usage_of(int(pid))[1], {"n": 16, "logprobs": 100, "stream": True}
        body = json.dumps(options | {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True})
        with ExitStack() as stack:
            for _ in range(10):
                link = HTTPConnection(self._client.base_url.host, self._client.base_url.port)
                stack.enter_context(closing(link)).request("POST", "/v1/completions", body)
            grown, tokens = 0.0, 0
            while time.sleep(5) or (batches := take_batches(self._record)):  # type: ignore[func-returns-value]
                tokens += sum(len(entries) for *_, entries in batches)
                grown = max(grown, usage_of(int(pid))[1] - before)
        print(f"ten unread streams: {grown:.1f} MiB more, and paused after {tokens:,} tokens")

    def alternate(self) -> None:
        chats: list[list[Any]] = [[], []]
        for turn, messages in itertools.product(range(3), chats):
            passage = self._model.vocab.detokenize(self.prompt(400)[1:]).decode(errors="ignore")
            said = "Go on." if turn else f"Sum this up: {passage}"
            messages.append({"role": "user", "content": said})
            reply: Any = self._client.chat.completions.create(
                model="any", messages=messages, max_tokens=24
            )
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            cached, seconds = reply.timings["cache_n"], reply.timings["prompt_ms"] / 1000
            print(
                f"turn {turn + 1}: {cached} of {reply.usage.prompt_tokens} cached, {seconds:.2f} s"
            )

    def logprobs(self) -> None:
        take_batches(self._record)
        # Hot, so that the text has nothing for the guard to do.
        self.stream(self.prompt(8), 3050, logprobs=5, temperature=2, extra_body={"min_p": 0})
        began, ended = np.array([times for *times, _ in take_batches(self._record)]).T
        for token in (300, 3000):
            around = slice(token - 50, token + 49)
            ours, model = (began[1:] - ended[:-1])[around].mean(), (ended - began)[around].mean()
            print(
                f"logprobs, token {token:,}: ours {ours * 1e3:.2f} ms, llama.cpp {model * 1e3:.1f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="prose, from which the prompts are cut")
    parser.add_argument("--model", default=manifest.model("smollm2"))
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--gpu-layers", type=int, default=0)
    options = parser.parse_args()
    flags = [pykls.resolve(options.model), "-t", options.threads, "-ngl", options.gpu_layers]
    with tempfile.TemporaryDirectory() as folder, quiet_log():
        record = Path(folder, "batches.jsonl")
        with server("tools.bench.serving", record, "serve", *flags) as client:
            bench = Bench(options, client, record)
            bench.stream(bench.prompt(32), 4)  # to warm up
            for part in options.parts:
                getattr(bench, part)()


if __name__ == "__main__":
    main()
