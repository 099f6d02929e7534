"""Measures what `pykls proxy` adds to a first token, and what many streams cost it. For Linux.

    python -m tools.bench.proxy [--streams 200] [--rate 50] [--seconds 60]
    python -m tools.bench.proxy --growth
    python -m tools.bench.proxy --url URL --model NAME    # only the delay, before a real server

The mock server and the clients share this process. The proxy has its own, with one thread.
"""

import argparse
import asyncio
import json
import os
import re
import time
from pathlib import Path

import aiohttp
import numpy as np
from aiohttp import web

from pykls.server.dialects.framing import DONE, EVENT_STREAM, sse
from pykls.server.dialects.openai import CHAT_CHUNK, chat_choice
from tools.dev.proxies import Handler, proxy_process, stand_in

_PATH = "/v1/chat/completions"
_ENVELOPE = {"id": "chatcmpl-" + "0" * 32, "object": CHAT_CHUNK, "created": 0, "model": "mock"}
_VOCABULARY = 5000
_SAMPLE_SECONDS = 10
_SIZES = 20_000, 200_000


def words(count: int) -> list[str]:
    """With Zipf's frequencies, as in prose, and a sentence every twelve."""
    random = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    known = ["".join(random.choice(letters, random.integers(2, 8))) for _ in range(_VOCABULARY)]
    weights = 1 / np.arange(1, _VOCABULARY + 1)
    drawn = random.choice(known, count, p=weights / weights.sum())
    return [
        f" {word}" if at % 12 else ".\n" if at % 60 == 0 else "."
        for at, word in enumerate(drawn, 1)
    ]


def mock(rate: float, tokens: list[str]) -> Handler:
    deltas = (chat_choice(0, {"content": each}) for each in tokens)
    frames = [sse(_ENVELOPE | {"choices": [choice]}) for choice in deltas]
    last = sse(_ENVELOPE | {"choices": [chat_choice(0, {}, finish_reason="stop")]}) + DONE

    async def respond(request: web.Request) -> web.StreamResponse:
        if request.path != _PATH:
            return web.Response(status=404)
        count = (await request.json())["max_tokens"]
        response = web.StreamResponse(headers={"Content-Type": EVENT_STREAM})
        await response.prepare(request)
        start = time.monotonic()
        for at, frame in enumerate(frames[:count]):
            await asyncio.sleep(start + at / rate - time.monotonic())
            await response.write(frame)
        await response.write(last)
        return response

    return respond


def body_of(model: str, prompt: str, tokens: int) -> bytes:
    messages = [{"role": "user", "content": prompt}]
    fields = {"model": model, "messages": messages, "max_tokens": tokens, "temperature": 0}
    return json.dumps(fields | {"stream": True}).encode()


def new_session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, headers={"Content-Type": "application/json"})


async def first_token_delay(server: str, proxy: str, body: bytes, pairs: int) -> str:
    async def milliseconds(url: str) -> float:
        start = time.perf_counter()
        async with session.post(url + _PATH, data=body, raise_for_status=True) as response:
            times = [
                time.perf_counter()
                async for line in response.content
                if b'"content":"' in line.replace(b" ", b"")
            ]
        return 1000 * (times[0] - start)

    async with new_session() as session:
        added = []
        for pair in range(pairs + 1):
            order = (server, proxy) if pair % 2 else (proxy, server)
            took = {url: await milliseconds(url) for url in order}
            added.append(took[proxy] - took[server])
    del added[0]  # it fills the server's cache
    medians = np.median(np.random.default_rng(0).choice(added, (2000, pairs)), axis=1)
    low, high = np.percentile(medians, [2.5, 97.5])
    median, tail = np.percentile(added, [50, 95])
    return f"median {median:.2f} ms ({low:.2f} to {high:.2f}), 95th percentile {tail:.2f} ms"


def usage_of(pid: int) -> tuple[float, float]:
    """CPU seconds, and resident MiB."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return seconds, int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20


async def load(proxy: str, pid: int, options: argparse.Namespace) -> None:
    body = body_of("mock", "".join(words(200)), options.tokens)
    lasts, received, lateness = options.tokens / options.rate, 0, list[float]()

    async def client(number: int) -> None:
        nonlocal received
        await asyncio.sleep(number * lasts / options.streams)
        while True:
            start, tail = time.monotonic(), b""
            async with session.post(proxy + _PATH, data=body, raise_for_status=True) as response:
                async for data in response.content.iter_any():
                    received, tail = received + data.count(b'"content"'), tail[-400:] + data
            if b'"alarms": []' not in tail or not tail.endswith(DONE):
                raise RuntimeError("a stream did not end as the server's did")
            lateness.append(time.monotonic() - start - lasts)

    async with new_session() as session:
        clients = asyncio.gather(*map(client, range(options.streams)))
        await asyncio.sleep(lasts)  # until all are under way
        print("| Seconds | Tokens a second | Share of a core | MiB |\n" + "|---" * 4 + "|")
        for end in range(_SAMPLE_SECONDS, options.seconds + 1, _SAMPLE_SECONDS):
            start, count, (before, _) = time.monotonic(), received, usage_of(pid)
            await asyncio.sleep(_SAMPLE_SECONDS)
            if clients.done():
                await clients
            took, (after, memory) = time.monotonic() - start, usage_of(pid)
            speed, busy = (received - count) / took, (after - before) / took
            print(f"| {end} | {speed:,.0f} | {busy:.0%} | {memory:.1f} |", flush=True)
        clients.cancel()
        await asyncio.gather(clients, return_exceptions=True)
    median, high = 1000 * np.percentile(lateness, [50, 99])
    print(f"{len(lateness):,} answers ended late by a median {median:.0f} ms; 99%: {high:.0f} ms")


async def growth() -> None:
    rows = np.random.default_rng(0).integers(1000, size=(_SIZES[-1] // 10, 3)).tolist()
    schema = {"response_format": {"type": "json_object"}}
    texts = {
        "prose": ("".join(words(_SIZES[-1])), {}),
        "CSV": ("".join(f"{n},item-{a},{b}.{c},ok\n" for n, (a, b, c) in enumerate(rows)), {}),
        "JSON": (json.dumps([{"id": a, "at": [b, c]} for a, b, c in rows], indent=1), schema),
        "zeros under a schema": (json.dumps({"a": [0] * _SIZES[-1]}), schema),
    }
    # It takes a ceiling this high for zeros to get to the end.
    body = json.loads(body_of("mock", "Write it all.", 10**6)) | {"guard": {"sensitivity": 0.1}}
    for name, (text, fields) in texts.items():
        found = []
        for size in _SIZES:
            answering = mock(np.inf, re.findall(r"\s*(?:\w{1,4}|\W)", text[:size]))
            with stand_in(answering) as server, proxy_process(server) as proxy:
                async with new_session() as session:
                    for _ in range(2):  # the first has the imports and the probes
                        before = usage_of(proxy.pid)[0]
                        async with session.post(proxy.url + _PATH, json=body | fields) as response:
                            events = (await response.read()).count(b'"content"')
                found.append((usage_of(proxy.pid)[0] - before, events))
        each = (f"{seconds:.2f} s for {events:,} events" for seconds, events in found)
        print(f"{name}: {', and '.join(each)}: {found[1][0] / found[0][0]:.1f} times", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", help="the root of a real server")
    parser.add_argument("--model", default="smol")
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--rate", type=float, default=50, help="tokens a second in each stream")
    parser.add_argument("--tokens", type=int, default=500, help="in each answer")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--growth", action="store_true", help="CPU time by an answer's size")
    options = parser.parse_args()
    if options.url:
        with proxy_process(options.url) as proxy:
            body = body_of(options.model, "Why is the sky blue?", 2)
            print(asyncio.run(first_token_delay(options.url, proxy.url, body, options.pairs)))
        return
    if options.growth:
        asyncio.run(growth())
        return
    answering = mock(options.rate, words(options.tokens))
    with stand_in(answering) as server, proxy_process(server) as proxy:
        for count in (200, 4000, 32_000):
            body = body_of("mock", "".join(words(count)), 2)
            delay = asyncio.run(first_token_delay(server, proxy.url, body, options.pairs))
            print(f"added to a first token, with a prompt of {count:,} words: {delay}")
        if options.seconds:
            asyncio.run(load(proxy.url, proxy.pid, options))


if __name__ == "__main__":
    main()
