"""Stand-ins for llama-server, ollama and vLLM, with a scripted model behind each.

The first two follow what conda-forge's builds send. vLLM's follows its documentation.
A model maps a `Turn` to tokens: text, ("think", text), ("call", name) or ("arguments", text).
"""

import asyncio
import itertools
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass

from aiohttp import web

from pykls.guard.early_exit import ReasoningBudget
from pykls.guard.settings import Guard
from pykls.server.app import bind, serve_on, url_of
from pykls.server.proxy.routes import Proxy
from pykls.server.proxy.upstream import parse_root
from tools.dev.proxies import in_thread

INTRO = "The valve needs a new seal, which any hardware shop will have."
LOOP = " Check it again."
ESCAPE = " Good luck with the repair!"
PROMPT_TOKENS = 17
BREAK, FAIL, HANG, SILENCE = ("break", ""), ("fail", ""), ("hang", ""), ("silence", "")
REPEAT_LIMIT = ("fail", "prediction aborted, token repeat limit reached")
_FOX = "The quick brown fox jumps over the lazy"


def tokens(text, kind=None):
    found = re.findall(r"\s*\w+|\s*[^\w\s]|\s+", text)
    return [(kind, each) for each in found] if kind else found


def call(name, arguments):
    return [("call", name), *tokens(json.dumps(arguments), "arguments")]


@dataclass
class Turn:
    body: dict
    content: str = ""  # to go on from
    reasoning: str = ""

    @property
    def is_retry(self):
        return "seed" in self.body.get("options", self.body)


def looping(turn):
    """Other sampling gets it out."""
    if not turn.content:
        yield from tokens(INTRO)
    yield from tokens(ESCAPE) if turn.is_retry else itertools.cycle(tokens(LOOP))


def always_looping(turn):
    if not turn.content:
        yield from tokens(INTRO)
    # A continuation takes the cycle up where it was cut.
    written = len(tokens(turn.content.removeprefix(INTRO)))
    yield from itertools.islice(itertools.cycle(tokens(LOOP)), written, None)


class MockServer:
    """`kind` is llama, ollama or vllm."""

    def __init__(self, kind, model, continues=True, continues_reasoning=False, echoes=False):
        self.kind, self.model = kind, model
        self.continues, self.continues_reasoning = continues, continues_reasoning
        self.echoes = echoes
        self.key = None
        self.refuses = lambda body: False
        self.bodies = []  # of requests that are no probes
        self.open_streams = 0
        self.judge = None  # maps a side question to the likeliest replies
        self.has_one_slot = False
        self.template = "{{ .Prompt }}"

    async def respond(self, request):
        given = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.key and self.key not in (given, request.query.get("key")):
            return web.json_response({"error": {"message": "Invalid API Key"}}, status=401)
        if request.method == "GET":
            if request.path == "/v1/models":
                return web.json_response({"data": [{"id": "m"}]})
            if request.path == "/api/ps" and self.kind == "ollama":
                return web.json_response({"models": [{"name": "m"}]})
            return web.Response(status=404)
        body = await request.json()
        if request.path == "/api/show":
            return web.json_response({"template": self.template})
        if body.get("top_logprobs") and body["stream"] is False:
            return await self._side_question(request.path, body)
        is_probe = _FOX in json.dumps(body)
        if not is_probe:
            self.bodies.append(body)
            if self.refuses(body):
                return web.json_response({"error": {"message": "not like that"}}, status=400)
        turn = self._turn(request.path, body)
        written = self._fox(turn) if is_probe else self.model(turn)
        if self.echoes and turn.content and "messages" in body:
            written = itertools.chain([("echo", turn.content)], written)
        cap = body.get("max_tokens") or body.get("max_output_tokens")
        steps = _capped(written, cap or body.get("options", {}).get("num_predict") or 20_000)
        self.open_streams += 1
        try:
            return await self._send(
                request, _WRITERS[request.path](self.kind, request.path, body, steps)
            )
        finally:
            self.open_streams -= 1

    async def _side_question(self, path, body):
        while self.has_one_slot and self.open_streams:
            await asyncio.sleep(0.01)
        top = self.judge(body["messages"][-1]["content"]) if self.judge else [("Well", -1.0)]
        found = [{"top_logprobs": [{"token": text, "logprob": value} for text, value in top]}]
        if path == "/api/chat":
            return web.json_response({"logprobs": found})
        return web.json_response({"choices": [{"logprobs": {"content": found}}]})

    def _turn(self, path, body):
        if "prompt" in body:
            is_raw = body.get("raw") or ("completion" in path and self.kind != "ollama")
            return Turn(body, body["prompt"].partition("\n")[2] if is_raw else "")
        last = body.get("messages", [{}])[-1]
        is_asked = body.get("continue_final_message") and body["add_generation_prompt"] is False
        if last.get("role") != "assistant" or not self.continues:
            return Turn(body)
        if self.kind == "vllm" and not is_asked:
            return Turn(body)
        return Turn(
            body, last["content"], last.get("reasoning_content", "") * self.continues_reasoning
        )

    @staticmethod
    def _fox(turn):
        if turn.reasoning:
            return tokens(" dog.", "think")
        return tokens(" dog." if turn.content else _FOX)

    async def _send(self, request, frames):
        is_lines = request.path.startswith("/api/")
        kind = "application/x-ndjson" if is_lines else "text/event-stream"
        response = web.StreamResponse(headers={"Content-Type": kind, "X-Mock": self.kind})
        if self.kind == "llama":
            response.headers["Server"] = "llama.cpp"
        await response.prepare(request)
        for number, event in enumerate(frames):
            if event is BREAK:
                request.transport.close()
            if event in (BREAK, SILENCE):
                break
            if event is HANG:
                await asyncio.sleep(60)
            if event is REPEAT_LIMIT:
                event = {"error": event[1]}
            if event is FAIL:
                event = {
                    "error": "out of memory"
                    if is_lines
                    else {"code": 503, "message": "out of memory"}
                }
            data = event if isinstance(event, str) else json.dumps(event)
            name = f"event: {event['type']}\n" if "type" in event else ""
            await response.write((f"{data}\n" if is_lines else f"{name}data: {data}\n\n").encode())
            if number % 64 == 0:
                await asyncio.sleep(0)
        return response


def _capped(written, cap):
    """Each token with the count so far, and then ("end", why)."""
    count = 0
    for token in written:
        if count == cap:
            yield ("end", "length"), count
            return
        token = ("text", token) if isinstance(token, str) else token
        count += token[0] != "echo"
        yield ("text", token[1]) if token[0] == "echo" else token, count
    yield ("end", "stop"), count


def _openai(server, path, body, steps):
    is_chat, calls = "chat" in path, 0
    head = {"id": f"cmpl-{id(body)}", "created": 1, "model": "m"}
    head["object"] = "chat.completion.chunk" if is_chat else "text_completion"
    if server == "ollama":
        head["system_fingerprint"] = "fp_ollama"

    def chunk(delta, reason=None):
        fields = {"delta": delta} if is_chat else {"text": delta.get("content", "")}
        if body.get("logprobs") and delta.get("content"):
            fields["logprobs"] = {"content": [{"token": delta["content"], "logprob": -0.01}]}
        return head | {"choices": [{"index": 0, "finish_reason": reason} | fields]}

    held = {"role": "assistant", "content": ""}
    for token, count in steps:
        kind, text = token
        if kind == "end":
            reason = "tool_calls" if calls and text == "stop" else text
            # vLLM's last token comes with the finish reason.
            yield from (
                [chunk(held, reason)] if server == "vllm" else [chunk(held), chunk({}, reason)]
            )
            if body.get("stream_options", {}).get("include_usage"):
                usage = {"prompt_tokens": PROMPT_TOKENS + 100 * (len(body.get("messages", "")) > 1)}
                usage |= {
                    "completion_tokens": count,
                    "total_tokens": usage["prompt_tokens"] + count,
                }
                yield head | {"choices": [], "usage": usage}
            yield "[DONE]"
            return
        yield chunk(held)
        if kind == "call":
            first = {"id": f"call{calls}", "type": "function", "function": {"name": text}}
            held, calls = {"tool_calls": [{"index": calls} | first]}, calls + 1
        elif kind == "arguments":
            held = {"tool_calls": [{"index": calls - 1, "function": {"arguments": text}}]}
        elif kind in ("text", "think"):
            thinking = "reasoning_content" if server == "llama" else "reasoning"
            held = {"content" if kind == "text" else thinking: text}
        else:
            yield token


def _ollama(_, path, body, steps):
    def event(content="", **fields):
        if path.endswith("chat"):
            return {"model": "m", "message": {"role": "assistant", "content": content} | fields}
        return {"model": "m", "response": content} | fields

    name, arguments = None, ""
    for token, count in steps:
        kind, text = token
        if name and kind in ("call", "end") and text != "length":
            function = {"name": name, "arguments": json.loads(arguments)}
            yield event(tool_calls=[{"function": function}]) | {"done": False}
        if kind == "call":
            name, arguments = text, ""
        elif kind == "arguments":
            arguments += text
        elif kind == "end":
            counts = {"prompt_eval_count": PROMPT_TOKENS, "eval_count": count}
            yield event() | {"done": True, "done_reason": text} | counts
        elif kind in ("text", "think"):
            scores = {"logprobs": [{"token": text, "logprob": -0.01}]} if "logprobs" in body else {}
            yield (
                (event(text) if kind == "text" else event(thinking=text)) | {"done": False} | scores
            )
        else:
            yield token


def _anthropic(_, path, body, steps):
    usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": 0}
    message = {"id": "msg", "type": "message", "role": "assistant", "content": [], "usage": usage}
    yield {"type": "message_start", "message": message}
    index, last = -1, None
    for token, count in steps:
        kind, text = token
        name = {"think": "thinking", "call": "tool_use", "arguments": "tool_use"}.get(kind, kind)
        if name not in ("text", "thinking", "tool_use", "end"):
            yield token
            continue
        if name != last or kind == "call":
            if last:
                yield {"type": "content_block_stop", "index": index}
            index, last = index + 1, name
            block = {"id": f"c{index}", "name": text, "input": {}} if kind == "call" else {name: ""}
            if kind != "end":
                block["type"] = name
                yield {"type": "content_block_start", "index": index, "content_block": block}
        if kind == "end":
            delta = {"stop_reason": "end_turn" if text == "stop" else "max_tokens"}
            yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": count}}
            yield {"type": "message_stop"}
        elif kind != "call":
            delta = {"type": f"{name}_delta", name: text}
            if kind == "arguments":
                delta = {"type": "input_json_delta", "partial_json": text}
            yield {"type": "content_block_delta", "index": index, "delta": delta}


def _responses(_, path, body, steps):
    response = {"id": "resp", "object": "response", "status": "in_progress", "output": []}
    numbers = ({"sequence_number": number} for number in itertools.count())
    kinds = {"text": "output_text", "think": "reasoning_text"}
    items, last, written = [], None, ""

    def event(name, /, **fields):
        return {"type": f"response.{name}"} | fields | next(numbers)

    def place():
        return {"item_id": items[-1]["id"], "output_index": len(items) - 1, "content_index": 0}

    def opening(kind, text):
        item = {"type": "function_call", "call_id": "c", "name": text, "arguments": ""}
        if kind != "call":
            item = {"type": "message" if kind == "text" else "reasoning", "role": "assistant"}
        items.append(item | {"id": f"item{len(items)}", "content": []})
        yield event("output_item.added", output_index=len(items) - 1, item=items[-1])
        if kind != "call":
            yield event("content_part.added", **place(), part={"type": kinds[kind], "text": ""})

    def closing():
        if last == "arguments":
            items[-1]["arguments"] = written
            yield event("function_call_arguments.done", **place(), arguments=written)
        else:
            items[-1]["content"] = [part := {"type": kinds[last], "text": written}]
            yield event(f"{kinds[last]}.done", **place(), text=written, logprobs=[])
            yield event("content_part.done", **place(), part=part)
        yield event("output_item.done", output_index=len(items) - 1, item=items[-1])

    yield event("created", response=response)
    for token, count in steps:
        kind, text = token
        if kind not in (*kinds, "call", "arguments", "end"):
            yield token
            continue
        if kind != last:
            yield from closing() if last else ()
            yield from opening(kind, text) if kind != "end" else ()
            last, written = "arguments" if kind == "call" else kind, ""
        if kind == "end":
            usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": count}
            response |= {"status": "completed", "output": items, "usage": usage}
            yield event("completed", response=response)
        elif kind != "call":
            written += text
            name = kinds.get(kind, "function_call_arguments")
            yield event(f"{name}.delta", **place(), delta=text, logprobs=[])


def _completion(_, path, body, steps):
    for (kind, text), count in steps:
        counts = {"tokens_predicted": count, "tokens_evaluated": PROMPT_TOKENS}
        ending = {"content": "", "stop": True, "stop_type": "eos" if text == "stop" else "limit"}
        yield counts | (ending if kind == "end" else {"content": text, "stop": False})


_WRITERS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions"), _openai),
    **dict.fromkeys(("/api/chat", "/api/generate"), _ollama),
    "/v1/messages": _anthropic,
    "/v1/responses": _responses,
    "/completion": _completion,
}


@contextmanager
def proxy_before(url):
    """Gives its URL and its log."""
    log = []

    def serve(stop):
        proxy = Proxy(parse_root(url), Guard(), ReasoningBudget(), log.append)
        return serve_on(listener, proxy, stop, ["rebound.test"])

    with bind("127.0.0.1", 0) as listener, in_thread(serve):
        yield url_of(listener), log
