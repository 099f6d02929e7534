"""Asks on any route, whole or streamed, and gives the answer in one shape."""

import json
import time
from dataclasses import dataclass, field

import httpx

ROUTES = [
    *("/v1/chat/completions", "/v1/completions", "/api/chat", "/api/generate"),
    *("/v1/messages", "/v1/responses"),
]
QUESTION = "How do I fix the tap?"
_REASONS = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
_REASONS |= {"completed": "stop", "incomplete": "length"}

http = httpx.Client(trust_env=False, verify=False, timeout=120)


@dataclass
class Reply:
    events: list
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # each a name and the arguments' text
    reasons: list = field(default_factory=list)
    reports: list = field(default_factory=list)
    usage: dict = field(default_factory=dict)

    @property
    def reason(self):
        (only,) = self.reasons
        return _REASONS.get(only, only)

    @property
    def report(self):
        (only,) = self.reports
        return only

    @property
    def remedies(self):
        return [alarm["remedy"] for alarm in self.report["alarms"]]

    @property
    def counts(self):
        prompt = ("prompt_tokens", "input_tokens", "prompt_eval_count")
        names = (prompt, ("completion_tokens", "output_tokens", "eval_count"))
        return tuple(next(self.usage[n] for n in each if n in self.usage) for each in names)


def body_for(route, stream, cap=None, question=QUESTION, **fields):
    body = {"model": "m", "stream": stream}
    if route.endswith(("/v1/completions", "generate")):
        body["prompt"] = f"{question}\n"
    else:
        body["input" if "responses" in route else "messages"] = [
            {"role": "user", "content": question}
        ]
    if route.startswith("/api/"):
        return (
            body | {"options": {"temperature": 0} | ({"num_predict": cap} if cap else {})} | fields
        )
    if stream and "completions" in route:
        body["stream_options"] = {"include_usage": True}
    if cap:
        body["max_output_tokens" if "responses" in route else "max_tokens"] = cap
    return body | {"temperature": 0} | fields


def events_in(text):
    lines = (line.removeprefix("data: ") for line in text.split("\n"))
    return [json.loads(line) for line in lines if line.startswith("{")]


def ask(url, route, stream, cap=None, headers=None, **fields):
    response = http.post(url + route, json=body_for(route, stream, cap, **fields), headers=headers)
    assert response.status_code == 200, response.text
    if stream and "completions" in route:
        assert response.text.count("[DONE]") == response.text.endswith("data: [DONE]\n\n") == 1
    reply = Reply(events_in(response.text))
    read = _anthropic if "messages" in route else _responses if "responses" in route else _other
    for event in reply.events:
        read(reply, event)
        holder = event["response"] if isinstance(event.get("response"), dict) else event
        reply.reports += [holder["pykls"]] if "pykls" in holder else []
        reply.usage |= holder.get("usage") or (event if event.get("done") else {})
    return reply


def _other(reply, event):
    for choice in event.get("choices", [event]):
        message = choice.get("delta") or choice.get("message") or choice
        reply.text += message.get("content") or message.get("text") or message.get("response") or ""
        for name in ("reasoning_content", "reasoning", "thinking"):
            reply.reasoning += message.get(name) or ""
        for function in (each["function"] for each in message.get("tool_calls", ())):
            reply.calls += [[function["name"], ""]] if "name" in function else []
            given = function.get("arguments", "")
            reply.calls[-1][1] += given if isinstance(given, str) else json.dumps(given)
        reply.reasons += filter(None, [choice.get("finish_reason") or choice.get("done_reason")])


def _anthropic(reply, event):
    reply.usage |= event.get("message", {}).get("usage", {})
    delta = event.get("delta", {})
    for block in event.get("content") or [event.get("content_block") or delta]:
        reply.text += block.get("text", "")
        reply.reasoning += block.get("thinking", "")
        if "name" in block:
            reply.calls.append(
                [block["name"], json.dumps(block["input"]) if block["input"] else ""]
            )
        if "partial_json" in block:
            reply.calls[-1][1] += block["partial_json"]
    reply.reasons += filter(None, [event.get("stop_reason") or delta.get("stop_reason")])


def _responses(reply, event):
    response = event.get("response", event)
    if response.get("status") in _REASONS:
        items = response["output"]
        reply.text, reply.reasoning = (
            "".join(part["text"] for e in items if e["type"] == kind for part in e["content"])
            for kind in ("message", "reasoning")
        )
        reply.calls = [[each["name"], each["arguments"]] for each in items if "call_id" in each]
        is_called = reply.calls and response["status"] == "completed"
        reply.reasons.append("tool_calls" if is_called else response["status"])
        whole = reply.reasoning + reply.text + "".join(each for _, each in reply.calls)
        assert response is event or whole == "".join(e.get("delta", "") for e in reply.events)


def soon(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
