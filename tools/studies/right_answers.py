"""Whether right answers that repeat themselves arrive whole, through the engine and the proxy.

    python -m tools.studies.right_answers

The model is scripted. It writes the right answer, but a retry throws it off: it then writes
something wrong and ends. Requests are greedy and have no token limit. The engine's side questions
go to the real model, which is small; the server behind the proxy refuses them.
"""

import argparse
import json
import re
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from aiohttp import web

import pykls
from pykls.backend.arrays import Logits, Tokens
from pykls.compat.memory import StockContext, StockSlot
from pykls.engine.slot import shared_length
from pykls.server.dialects.framing import DONE, EVENT_STREAM, Json, sse
from pykls.server.dialects.openai import CHAT_CHUNK, chat_choice
from tools.dev.proxies import proxy_process, stand_in
from tools.studies.common.right_answers import RIGHT_ANSWERS, RightAnswer

# The way, the answer that was due, the text that arrived, and its finish reason.
Arrival = tuple[str, RightAnswer, str, str]

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0"
_CONTEXT = 16_384
_PATH = "/v1/chat/completions"
_WRONG = " Anyway, that is all of it."
_FOX = "The quick brown fox jumps over the lazy"
_SAMPLING = re.compile(r"seed|temp|top_[kp]|min_p|typical|penalty|repeat|dry|xtc|mirostat|bias")
_MODES = {"whole": False, "streamed": True}
_OUTCOMES = ("Whole, with `stop`", "Cut, with `length`", "Changed and called finished")
_BY_REQUEST = {answer.request: answer for answer in RIGHT_ANSWERS}


class _NarrowLead(StockSlot):
    """The right token leads by one nat: enough for greedy decoding, but not for a sampler."""

    def __init__(self, text: str, llm: pykls.Llama, context: StockContext) -> None:
        super().__init__(llm, context)
        self._right, self._wrong = (
            np.array([*llm.tokenize(each.encode(), add_bos=False), llm.token_eos()], dtype=np.intc)
            for each in (text, _WRONG)
        )
        self._n_vocab, self._prompt = llm.n_vocab(), 0

    def seek(self, tokens: Tokens, mark: str | None = None) -> Logits | None:
        self._prompt = self._prompt or len(tokens)
        written = tokens[self._prompt :]
        kept = shared_length(written, self._right)
        logits = np.full(self._n_vocab, -1e4, dtype=np.float32)
        if kept == len(written) < len(self._right):
            logits[self._wrong[0]], logits[self._right[kept]] = -1, 0
        else:
            logits[self._wrong[min(len(written) - kept, len(self._wrong) - 1)]] = 0
        return logits

    def rest_at(self, tokens: Tokens) -> None:
        """Nothing was read, so there is nothing to wind back."""


def _fields(answer: RightAnswer, stream: bool) -> Json:
    messages = [{"role": "user", "content": answer.request}]
    return {"messages": messages, "temperature": 0, "stream": stream}


def _read(responses: Iterable[Any]) -> tuple[str, str]:
    """The text and finish reason of a stream's chunks, or of one whole response."""
    choices = [choice for response in responses for choice in response["choices"]]
    texts = (each.get("delta", each.get("message")).get("content") or "" for each in choices)
    return "".join(texts), choices[-1]["finish_reason"]


def through_engine() -> Iterator[Arrival]:
    path = str(pykls.resolve(_MODEL))
    llm = pykls.Llama(path, n_ctx=_CONTEXT, n_threads=1, n_threads_batch=1, verbose=False)
    for mode, stream in _MODES.items():
        for answer in RIGHT_ANSWERS:
            with mock.patch("pykls.compat.answering.StockSlot", partial(_NarrowLead, answer.text)):
                reply = llm.create_chat_completion(**_fields(answer, stream), max_tokens=None)
                yield f"engine, {mode}", answer, *_read(reply if stream else [reply])


def _written(body: Json) -> str:
    """What the server behind the proxy says. It can go on from an assistant's message."""
    if _FOX in json.dumps(body):
        return " dog"
    first, *rest = body["messages"]
    answer = _BY_REQUEST.get(first["content"])
    begun = rest.pop()["content"] if rest and rest[-1]["role"] == "assistant" else ""
    sampling = {key: value for key, value in body.items() if _SAMPLING.search(key)}
    if answer and not rest and sampling == {"temperature": 0} and answer.text.startswith(begun):
        return answer.text.removeprefix(begun)
    return _WRONG


async def _respond(request: web.Request) -> web.StreamResponse:
    if request.path != _PATH:
        return web.Response(status=404)
    body = await request.json()
    if body.get("top_logprobs"):
        return web.json_response({"error": {"message": "no logprobs here"}}, status=400)
    # About the size of real tokens.
    pieces = re.findall(r" ?[A-Za-z]{1,8}| ?[^\W\d]{1,2}| ?\d{1,3}| ?\S|\s+", _written(body))
    sent = pieces[: body.get("max_tokens")]
    reason = "stop" if sent == pieces else "length"
    envelope = {"id": "chatcmpl-0", "object": CHAT_CHUNK, "created": 0, "model": "scripted"}
    if not body.get("stream"):
        message = {"role": "assistant", "content": "".join(sent)}
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return web.json_response(envelope | {"object": "chat.completion", "choices": [choice]})
    choices = [chat_choice(0, {"content": piece}) for piece in sent]
    choices.append(chat_choice(0, {}, finish_reason=reason))
    frames = b"".join(sse(envelope | {"choices": [choice]}) for choice in choices)
    return web.Response(body=frames + DONE, content_type=EVENT_STREAM)


def through_proxy() -> Iterator[Arrival]:
    headers = {"Content-Type": "application/json"}
    with stand_in(_respond) as server, proxy_process(server) as proxy:
        for mode, stream in _MODES.items():
            for answer in RIGHT_ANSWERS:
                body = json.dumps(_fields(answer, stream) | {"model": "scripted"}).encode()
                request = urllib.request.Request(proxy.url + _PATH, body, headers)
                with urllib.request.urlopen(request, timeout=60) as response:
                    data = response.read()
                events = re.findall(rb"(?m)^data: (\{.*)", data) if stream else [data]
                yield f"proxy, {mode}", answer, *_read(map(json.loads, events))


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    counts = defaultdict[str, Counter[str]](Counter)
    failures = defaultdict[RightAnswer, list[str]](list)
    whole, cut, changed = _OUTCOMES
    for way, answer, text, reason in (*through_engine(), *through_proxy()):
        outcome = {"stop": whole if text == answer.text else changed, "length": cut}[reason]
        counts[way][outcome] += 1
        if outcome != whole:
            what = "cut" if outcome == cut else "changed"
            failures[answer].append(f"{way}: {what}, {len(text.encode()):,} bytes")
    print(f"| Way | {' | '.join(_OUTCOMES)} |\n" + "|---" * 4 + "|")
    for way, count in counts.items():
        print(f"| {way} | {' | '.join(str(count[outcome]) for outcome in _OUTCOMES)} |")
    print()
    for answer, ways in failures.items():
        print(f"- {answer.name} ({len(answer.text.encode()):,} bytes): {'; '.join(ways)}")


if __name__ == "__main__":
    main()
