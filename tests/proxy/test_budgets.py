"""Reasoning budgets through the proxy."""

import pytest

from tests.helpers.mock_servers import tokens
from tests.helpers.proxy_clients import ask, body_for, http, soon
from tests.helpers.scripts import prose

CHAT = "/v1/chat/completions"
STEPS = [" ".join(prose(2000, seed).decode().split()[:39]) + ".\n\n" for seed in range(12)]
THOUGHT = "".join(STEPS)
STATED = "**Final Answer:** $\\boxed{4}$"


def reasoner(guess):
    """ollama is handed a thought as content, and goes on with it there."""

    def model(turn):
        inline, closing, content = turn.content.removeprefix("<think>\n").partition("</think>\n\n")
        is_inline = turn.content.startswith("<think>")
        content = content if is_inline else turn.content
        is_off = turn.body.get("think") is False or "chat_template_kwargs" in turn.body
        if content:
            yield from [guess, "}"] if content.endswith("{") else []
            return
        if not (closing or is_off or turn.body.get("continue_final_message") == "content"):
            rest = THOUGHT.removeprefix(inline if is_inline else turn.reasoning)
            yield from _paragraphs(rest, is_inline)
            yield from ["</th", "ink>", "\n\n"] * is_inline
        yield from tokens("It is four.")

    return model


def _paragraphs(text, is_inline):
    for paragraph in text.split("\n\n")[:-1]:
        for piece in [*tokens(paragraph), "\n\n"]:
            yield piece if is_inline else ("think", piece)


@pytest.fixture(params=[(CHAT, "llama"), (CHAT, "ollama"), ("/api/chat", "ollama")], ids=str)
def able(request, guarded):
    def start(guess):
        route, kind = request.param
        url, server = guarded(reasoner(guess), route, kind, continues_reasoning=kind == "llama")
        server.template = "<think>{{ .Thinking }}</think>"
        return url, route, server

    return start


@pytest.mark.parametrize("stream", [False, True])
def test_a_budget_keeps_the_thought_and_leads_to_the_answer(able, stream):
    url, route, server = able("4")
    reply = ask(url, route, stream, reasoning_budget=100, guard=False)
    assert reply.reasoning.strip() == "".join(STEPS[:2]).strip()
    assert (reply.text, reply.reason) == (STATED, "stop")
    assert not any("reasoning_budget" in body for body in server.bodies)


def test_a_limit_leaves_room_for_the_answer(able):
    url, route, _ = able("4")
    assert ask(url, route, True, cap=200).text == STATED


@pytest.mark.parametrize("stream", [False, True])
def test_auto_ends_a_settled_thought_and_leaves_another_whole(able, stream):
    url, route, _ = able("4")
    reply = ask(url, route, stream, reasoning_budget="auto")
    assert (reply.reasoning, reply.text) == ("".join(STEPS[:4]), "It is four.")
    assert [alarm["rule"] for alarm in reply.report["alarms"]] == ["settled"]

    url, route, _ = able("{")
    reply = ask(url, route, stream, reasoning_budget="auto")
    assert (reply.reasoning, reply.text, reply.remedies) == (THOUGHT, "It is four.", [])


def test_a_server_that_cannot_keep_a_thought_answers_afresh_and_says_so(guarded):
    url, server = guarded(reasoner("4"), "/api/chat")
    options = {"reasoning_budget": 100}
    assert ask(url, "/api/chat", True, options=options).text == "It is four."
    assert server.bodies[1]["think"] is False
    assert ask(url, "/api/chat", True, reasoning_budget="auto").reasoning == THOUGHT
    assert any("auto does nothing" in line for line in server.log)


def test_a_server_that_thinks_on_is_not_asked_for_ever(guarded):
    url, server = guarded(lambda _: tokens(THOUGHT, "think"), "/api/chat")
    assert ask(url, "/api/chat", True, reasoning_budget=100).reason == "length"
    assert len(server.bodies) <= 3


@pytest.mark.parametrize("kind", ["llama", "vllm"])
def test_a_budget_that_we_cannot_keep_is_the_servers_or_is_refused(guarded, kind):
    url, server = guarded(reasoner("4"), kind=kind)
    assert soon(lambda: server.log)  # the probe's listing does not name the mock's kind
    ask(url, CHAT, True)
    response = http.post(url + CHAT, json=body_for(CHAT, True, n=2, reasoning_budget=9))
    if kind == "llama":
        assert server.bodies[-1]["thinking_budget_tokens"] == 9
    else:
        assert (response.status_code, "cannot be kept" in response.text) == (400, True)
    assert http.post(url + CHAT, json=body_for(CHAT, True, reasoning_budget="x")).status_code == 400
