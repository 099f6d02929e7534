"""What particular servers do, and what the proxy makes of it."""

import itertools
import json

import pytest
from aiohttp import web

from tests.helpers.mock_servers import ESCAPE, INTRO, LOOP, MockServer, call, looping, tokens
from tests.helpers.proxy_clients import QUESTION, ROUTES, ask, body_for, events_in, http, soon
from tests.helpers.scripts import judging, prose
from tests.proxy.test_guarding import both_ways, history

CHAT, TEXT, OLLAMA, GENERATE, MESSAGES, RESPONSES = ROUTES
BEGUN = 'data: {"choices": [{"index": 0, "delta": {"content": "Half"}}]}\n\n'


def replying(text, kind="text/event-stream"):
    async def respond(request):
        response = web.StreamResponse(headers={"Content-Type": kind})
        await response.prepare(request)
        await response.write(text.encode())
        return response

    return respond


@both_ways
def test_a_cap_that_ollama_ignores_is_kept(guarded, stream):
    url, server = guarded(lambda _: tokens(prose(9000).decode()), kind="ollama")
    reply = ask(url, CHAT, stream, max_completion_tokens=100)
    assert (len(tokens(reply.text)), reply.reason) == (100, "length")
    server.model = looping
    assert ask(url, CHAT, stream, max_completion_tokens=400).text == INTRO + LOOP + ESCAPE


@both_ways
def test_llama_servers_completion_is_guarded(guarded, stream):
    url, _ = guarded(looping)
    body = {"prompt": f"{QUESTION}\n", "stream": stream, "temperature": 0}
    events = events_in(http.post(f"{url}/completion", json=body).text)
    assert "".join(each["content"] for each in events) == INTRO + LOOP + ESCAPE
    assert [each["stop"] for each in events] == [False] * (len(events) - 1) + [True]
    assert (events[-1]["stop_type"], len(events[-1]["pykls"]["alarms"])) == ("eos", 1)


def test_another_generating_route_is_logged_once(behind_proxy):
    url, log = behind_proxy(replying("{}", "application/json"))
    for path in ("/infill", "/infill", "/tokenize"):
        http.post(url + path, json={})
    assert [line.split(":")[0] for line in log if "not guarded" in line] == ["/infill"]


def test_a_request_that_we_may_abandon_has_no_conversation_id(behind_proxy):
    server, seen = MockServer("llama", looping), []

    async def respond(request):
        seen.append(request.headers)
        return await server.respond(request)

    url, _ = behind_proxy(respond)
    assert ask(url, CHAT, True, headers={"X-Conversation-Id": "1", "X-Other": "1"}).remedies
    assert {"X-Conversation-Id" in each for each in seen if "X-Other" in each} == {False}


@both_ways
@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
def test_a_stuck_call_is_retried_with_no_tools_at_all(guarded, route, stream):
    def model(turn):
        return call("status", {"job": 7}) if "tools" in turn.body else tokens(INTRO)

    url, server = guarded(model)
    server.judge, named = judging("No"), {"name": "status"}
    used = {"type": "tool_use", "id": "c", "input": {"job": 7}} | named
    result = {"type": "tool_result", "tool_use_id": "c", "content": "busy"}
    made = {"type": "function_call", "call_id": "c", "arguments": '{"job": 7}'} | named
    turns = [{"role": "assistant", "content": [used]}, {"role": "user", "content": [result]}]
    items = [made, {"type": "function_call_output", "call_id": "c", "output": "busy"}]
    fields = {
        CHAT: {"messages": history(["busy"] * 9), "tools": [{"function": named}]},
        MESSAGES: {"messages": history([]) + turns * 9, "tools": [named | {"input_schema": {}}]},
        RESPONSES: {"input": history([]) + items * 9, "tools": [named | {"type": "function"}]},
    }
    reply = ask(url, route, stream, **fields[route], parallel_tool_calls=True)
    assert (reply.text, reply.calls, reply.reason) == (INTRO, [], "stop")
    assert not [name for name in server.bodies[-1] if "tool" in name]


def test_models_that_are_only_listed_are_not_loaded(behind_proxy):
    posts = []

    async def respond(request):
        posts.extend([request.path] * (request.method == "POST"))
        listing = web.json_response({"data": [{"id": f"m{n}"} for n in range(9)]})
        return listing if request.path == "/v1/models" else web.Response(status=404)

    _, log = behind_proxy(respond)
    assert soon(lambda: any("No model is loaded" in line for line in log))
    assert posts == []


@pytest.mark.parametrize(
    ("ending", "status", "cause"),
    [
        ('error: {"code": 503, "message": "no room"}\n\ndata: [DONE]\n\n', 503, "no room"),
        ("data: [DONE]\n\n", 502, "ended before"),
        ('event: error\ndata: {"message": "no room"}\n\n', 500, "no room"),
        ('data: {"object": "error", "message": "no room", "code": 400}\n\n', 400, "no room"),
    ],
)
def test_half_an_answer_is_an_error(behind_proxy, ending, status, cause):
    url, _ = behind_proxy(replying(BEGUN + ending))
    response = http.post(url + CHAT, json=body_for(CHAT, False))
    assert (response.status_code, cause in response.text) == (status, True)


def test_a_stream_that_is_labelled_json_is_not_given_as_a_whole_answer(behind_proxy):
    async def respond(request):
        body = await request.json() if request.body_exists else {}
        lines = itertools.repeat(json.dumps({"response": "a"}), 3 if body.get("stream") else 1)
        return await replying("\n".join(lines), "application/json")(request)

    url, _ = behind_proxy(respond)
    assert http.post(url + GENERATE, json=body_for(GENERATE, False)).json() == {"response": "a"}


def test_a_foreign_host_is_refused(guarded):
    url, server = guarded(looping)
    response = http.post(url + CHAT, json=body_for(CHAT, False), headers={"Host": "other.example"})
    assert (response.status_code, server.bodies) == (403, [])
