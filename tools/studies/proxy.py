"""Counts the runaways of a running server that `pykls proxy` ends, and the answers that it changes.

    python -m tools.studies.proxy PROMPTS.jsonl URL --api openai|ollama --answers answers.jsonl

PROMPTS has FastChat's format. Each greedy answer is recorded once, byte for byte. The proxy's first
request then gets that recording, so that every method meets the same runaway at no cost. Its
probes, retries and counts go to the server. With --live, some answers are also compared with no
recording in between. All is saved as it comes, so a run can be resumed.
"""

import argparse
import json
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import ollama
import openai
from aiohttp import web

from pykls.server.dialects.framing import Json
from pykls.server.proxy.forwarding import forward
from pykls.server.proxy.upstream import Upstream, parse_root
from tools.bench.paired import read_questions
from tools.dev.proxies import Handler, proxy_process, stand_in
from tools.studies.common.judge import is_degenerate
from tools.studies.common.proportions import share
from tools.studies.common.saved import Saved

_PATHS = {"openai": "/v1/chat/completions", "ollama": "/api/chat"}
_MODES = {"whole": False, "streamed": True}
_TIMEOUT_SECONDS = 3600


def body_for(options: argparse.Namespace, question: str) -> Json:
    body = {"model": options.model, "messages": [{"role": "user", "content": question}]}
    if options.api == "ollama":
        greedy = {"temperature": 0, "repeat_penalty": 1, "num_predict": options.max_tokens}
        return body | {"options": greedy}
    return body | {"temperature": 0, "max_tokens": options.max_tokens}


def ask(url: str, api: str, body: Json, stream: Any) -> Json:
    """Through the API's own client."""
    if api == "ollama":
        reply: Any = ollama.Client(url, trust_env=False).chat(**body, stream=stream)
        events = list(reply) if stream else [reply]
        text = "".join(each.message.content for each in events)
        return {"text": text, "reason": events[-1].done_reason}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=_TIMEOUT_SECONDS) as client:
        reply = client.chat.completions.create(**body, stream=stream)
        choices = [each.choices[0] for each in (reply if stream else [reply]) if each.choices]
        text = "".join((each.delta if stream else each.message).content or "" for each in choices)
        return {"text": text, "reason": choices[-1].finish_reason}


def record(options: argparse.Namespace, question: str) -> Json:
    body = body_for(options, question) | {"stream": True}
    body |= {"stream_options": {"include_usage": True}} if options.api == "openai" else {}
    url, headers = options.url + _PATHS[options.api], {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with closing(urllib.request.urlopen(request)) as response:
        return {"type": response.headers["Content-Type"], "stream": response.read().decode()}


def replaying(options: argparse.Namespace, saved: Saved) -> Handler:
    async def respond(request: web.Request) -> web.StreamResponse:
        data = await request.read()
        body = {k: v for k, v in json.loads(data or "{}").items() if not k.startswith("stream")}
        question = body.get("messages", [{}])[0].get("content")
        tape = saved.get("tape", question)
        if tape and body | {"tools": []} == body_for(options, question) | {"tools": []}:
            return web.Response(text=tape["stream"], content_type=tape["type"].partition(";")[0])
        upstream = Upstream(parse_root(options.url))
        try:
            return await forward(request, upstream, data or None)
        finally:
            await upstream.close()

    return respond


def summarise(rows: dict[str, list[Json]]) -> list[int]:
    """Gives the places of the answers that are no runaways."""
    own = rows["server"]
    runaways = [
        at for at, row in enumerate(own) if row["reason"] == "length" and is_degenerate(row["text"])
    ]
    others = [at for at in range(len(own)) if at not in runaways]
    print(f"the server runs away on {len(runaways)} of {len(own)}\n")
    print("| Mode | Runaways that end, with no loop left | The rest | Others changed |")
    print("|---" * 4 + "|")
    for mode in _MODES:
        answers = rows[mode]
        ends = [
            "loop" if is_degenerate(answers[at]["text"]) else answers[at]["reason"]
            for at in runaways
        ]
        rest = ", ".join(f"{end} {n}" for end, n in Counter(ends).items() if end != "stop")
        changed = share([answers[at] != own[at] for at in others])
        print(f"| {mode} | {share([end == 'stop' for end in ends])} | {rest} | {changed} |")
    return others


def compare_live(options: argparse.Namespace, saved: Saved, questions: list[str]) -> None:
    with proxy_process(options.url) as proxy:
        for question in questions:
            if saved.get("live", question):
                continue
            body = body_for(options, question)
            # A prompt that is read in another batch gives other bits, so all find it cached.
            ask(options.url, options.api, body, False)
            own = ask(options.url, options.api, body, False)
            same = {m: ask(proxy.url, options.api, body, s) == own for m, s in _MODES.items()}
            saved.put(same, "live", question)
    for mode in _MODES:
        same_ones = share([saved.get("live", question)[mode] for question in questions])
        print(f"live, {mode}: the server's own text and finish reason in {same_ones}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path, help="JSON Lines, each with a list named `turns`")
    parser.add_argument("url", type=lambda text: str(parse_root(text)).rstrip("/"))
    parser.add_argument("--api", choices=_PATHS, required=True)
    parser.add_argument("--model", default="smol")
    parser.add_argument("--answers", type=Path, required=True, help="a JSON Lines file to fill")
    parser.add_argument("--max-tokens", type=int, default=640)
    parser.add_argument("--count", type=int, help="only the first so many prompts")
    parser.add_argument("--parallel", type=int, default=8, help="the server's slots")
    parser.add_argument("--live", type=int, default=0, help="so many of the shortest answers")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    saved = Saved(options.answers, options.api, options.model, options.max_tokens)
    questions = read_questions(options.prompts)[: options.count]
    with stand_in(replaying(options, saved)) as tape, proxy_process(tape) as proxy:

        def answer(question: str) -> None:
            if not saved.get("tape", question):
                saved.put(record(options, question), "tape", question)
            body = body_for(options, question)
            for method, stream in ({"server": True} | _MODES).items():
                if not saved.get(method, question):
                    url = tape if method == "server" else proxy.url
                    saved.put(ask(url, options.api, body, stream), method, question)

        with ThreadPoolExecutor(options.parallel) as pool:
            list(pool.map(answer, questions))
    print("".join(f"{n} x {line}" for line, n in Counter(proxy.log).most_common()))
    rows = {m: [saved.get(m, question) for question in questions] for m in ("server", *_MODES)}
    shortest = sorted(summarise(rows), key=lambda at: len(rows["server"][at]["text"]))
    if options.live:
        compare_live(options, saved, [questions[at] for at in shortest[: options.live]])


if __name__ == "__main__":
    main()
