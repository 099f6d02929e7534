"""What the proxy does to answers, before mock servers."""

import gc
import itertools
import json
import re

import ollama
import openai
import pytest
from aiohttp import web

from pykls.guard.controller import GuardController
from tests.helpers.mock_servers import (
    ESCAPE,
    FAIL,
    INTRO,
    LOOP,
    PROMPT_TOKENS,
    REPEAT_LIMIT,
    SILENCE,
    always_looping,
    call,
    looping,
    tokens,
)
from tests.helpers.proxy_clients import QUESTION, ROUTES, ask, body_for, http, soon
from tests.helpers.scripts import judging, prose

CHAT, TEXT, OLLAMA, GENERATE, MESSAGES, RESPONSES = ROUTES
ASKED = [{"role": "user", "content": QUESTION}]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def is_sound(text, ending=""):
    return text == INTRO + LOOP + ending


@both_ways
@pytest.mark.parametrize("route", ROUTES)
def test_a_healthy_answer_is_the_servers_own(guarded, route, stream):
    text = "Déjà vu \u2028 😀\n\ndata: [DONE \x1b[2J" + prose(600).decode()
    url, server = guarded(lambda _: tokens(text), route)
    reply = ask(url, route, stream)
    assert (reply.text, reply.reason, reply.remedies) == (text, "stop", [])
    assert reply.counts == (PROMPT_TOKENS, len(tokens(text)))
    (sent,) = server.bodies
    assert sent | {"stream_options": 0} == body_for(route, True) | {"stream_options": 0}
    capped = ask(url, route, stream, cap=9)
    assert (capped.text, capped.report["stop_cause"]) == ("".join(tokens(text)[:9]), "length")


@both_ways
@pytest.mark.parametrize(
    ("route", "kind", "echoes"),
    [
        *((route, "llama", False) for route in ROUTES[:4]),
        *((route, "vllm", False) for route in (CHAT, TEXT)),
        (CHAT, "ollama", False),
        (CHAT, "llama", True),
    ],
)
def test_a_loop_is_cancelled_and_continued(guarded, route, kind, echoes, stream):
    url, server = guarded(looping, route, kind, echoes=echoes)
    reply = ask(url, route, stream)
    assert is_sound(reply.text, ESCAPE), reply.text
    assert (reply.reason, reply.remedies, reply.report["stop_cause"]) == (
        "stop",
        ["resample"],
        "eos",
    )
    assert reply.counts == (PROMPT_TOKENS, len(tokens(reply.text)))
    assert reply.report["decoded_tokens"] - reply.report["discarded_tokens"] == reply.counts[1]
    assert json.dumps(reply.text.removesuffix(ESCAPE))[1:] in json.dumps(server.bodies[1])
    assert len({event.get("id") for event in reply.events}) == 1
    assert soon(lambda: server.open_streams == 0)


@both_ways
def test_the_real_clients_read_a_rescued_answer(guarded, stream):
    url, _ = guarded(looping, kind="ollama")
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        if stream:
            with client.chat.completions.stream(model="m", messages=ASKED) as events:
                reply = events.get_final_completion()
            with client.responses.stream(model="m", input=QUESTION) as events:
                response = list(events)[-1].response
        else:
            reply = client.chat.completions.create(model="m", messages=ASKED)
            response = client.responses.create(model="m", input=QUESTION)
    assert is_sound(reply.choices[0].message.content, ESCAPE)
    assert is_sound(response.output_text, ESCAPE)
    assert response.pykls["stop_cause"] == "eos"
    answer = ollama.Client(url).generate("m", QUESTION, stream=stream)
    assert is_sound("".join(each.response for each in (answer if stream else [answer])), ESCAPE)


@pytest.mark.parametrize(
    ("route", "kind"), [(CHAT, "llama"), (TEXT, "ollama"), (OLLAMA, ""), (GENERATE, "")]
)
def test_a_server_that_cannot_continue_is_asked_afresh_or_ended(guarded, route, kind):
    url, server = guarded(looping, route, kind, continues=False)
    whole = ask(url, route, False)
    assert (whole.text, whole.report["alarms"][0]["rewound_to"]) == (INTRO + ESCAPE, 0)
    streamed = ask(url, route, True)
    assert is_sound(streamed.text)
    assert streamed.text.endswith(".")
    assert (streamed.reason, streamed.report["stop_cause"]) == ("length", "wrapped_up")
    assert any("cannot continue" in line for line in server.log)


@both_ways
@pytest.mark.parametrize("continues", [True, False])
@pytest.mark.parametrize("cap", [None, 130, 400])
def test_a_model_that_never_stops_is_ended_at_a_sentence(guarded, cap, continues, stream):
    url, server = guarded(always_looping, continues=continues)
    reply = ask(url, CHAT, stream, cap)
    assert (reply.reason, reply.report["stop_cause"]) == ("length", "wrapped_up")
    assert is_sound(reply.text)
    assert reply.text.endswith(".")
    assert all(body["max_tokens"] <= cap for body in server.bodies if cap)


@both_ways
def test_a_model_that_leaves_by_itself_keeps_its_repeats(guarded, stream):
    text = INTRO + LOOP * 70 + ESCAPE
    url, _ = guarded(lambda turn: tokens(text.removeprefix(turn.content)))
    reply = ask(url, CHAT, stream)
    assert (reply.text, reply.remedies) == (text, [])


@both_ways
def test_a_long_prompt_changes_nothing(guarded, stream):
    url, _ = guarded(looping)
    short, long = (ask(url, CHAT, stream, question=prose(size).decode()) for size in (9, 200_000))
    assert (long.text, long.report) == (short.text, short.report)
    assert long.remedies == ["resample"]


@both_ways
@pytest.mark.parametrize(
    "earlier",
    [[], [*ASKED, {"role": "assistant", "content": INTRO + LOOP * 90}]],
    ids=["first", "after a loop"],
)
@pytest.mark.parametrize("question", ["Hi,\n\nmy tap leaks.\nWhy?\n\nBob", "My 2019 tap leaks."])
def test_no_part_of_a_loop_stays_however_long_the_guard_waits(guarded, earlier, question, stream):
    messages = [*earlier, {"role": "user", "content": question}]
    reply = ask(guarded(looping)[0], CHAT, stream, messages=messages)
    assert (reply.text, reply.reason) == (INTRO + LOOP + ESCAPE, "stop")


@both_ways
def test_a_server_with_one_slot_is_asked_before_anything_is_erased(guarded, stream):
    text = INTRO + LOOP * 200 + ESCAPE
    url, server = guarded(lambda turn: tokens("?" if turn.is_retry else text[len(turn.content) :]))
    server.judge, server.has_one_slot = judging("Yes"), True
    reply = ask(url, CHAT, stream)
    assert (reply.text, reply.reason, reply.remedies) == (text, "stop", [])


def test_a_call_that_is_cut_off_is_withheld_and_a_whole_one_is_not(guarded):
    first, second = call("a", {"x": 1}), call("b", {"x": 2})
    for route in (CHAT, OLLAMA):
        url, _ = guarded(lambda _: first + second, route)
        reply = ask(url, route, True, cap=len(first) + 3)
        assert (reply.calls, reply.reason) == ([["a", '{"x": 1}']], "length")
    url, _ = guarded(lambda _: [*first, *second[:4], FAIL])
    with http.stream("POST", url + CHAT, json=body_for(CHAT, True)) as response:
        lines = itertools.takewhile(lambda line: "error" not in line, response.iter_lines())
        assert re.findall(r'"name": "(.)"', "".join(lines)) == ["a"]


ONE_HOT = json.dumps([0] * 999 + [1])


@both_ways
@pytest.mark.parametrize("route", ROUTES)
def test_data_arrives_whole_from_a_model_that_a_retry_would_throw_off(guarded, route, stream):
    url, _ = guarded(lambda turn: tokens("0]" if turn.is_retry else ONE_HOT), route)
    reply = ask(url, route, stream, question="Return a one-hot vector, as JSON.")
    assert (reply.text, reply.reason, reply.remedies) == (ONE_HOT, "stop", [])


@both_ways
@pytest.mark.parametrize("route", ROUTES)
def test_endless_data_ends_at_the_ceiling_with_all_that_was_written(guarded, route, stream):
    url, _ = guarded(lambda _: (f"10.0.0.{n} node{n}\n" for n in itertools.count()), route)
    reply = ask(url, route, stream)
    (alarm,) = reply.report["alarms"]
    assert (reply.reason, alarm["rule"]) == ("length", "ceiling")
    assert alarm["position"] == alarm["rewound_to"] == reply.text.count("\n")
    assert 32_768 < len(reply.text) < 36_000


@both_ways
def test_a_client_that_turns_parallel_calls_off_gets_one(guarded, stream):
    url, _ = guarded(lambda _: call("shell", {"command": "df"}) * 9)
    reply = ask(url, CHAT, stream, parallel_tool_calls=False)
    assert (reply.calls, reply.reason) == ([["shell", '{"command": "df"}']], "tool_calls")


def test_repeats_that_were_asked_for_and_a_guard_that_is_off_raise_no_alarm(guarded):
    url, server = guarded(lambda _: tokens(INTRO + LOOP * 190))
    assert ask(url, CHAT, True, question=f"Write '{LOOP}' 190 times.").remedies == []
    assert ask(url, CHAT, True, guard={"sensitivity": 0.1}).remedies == []
    unguarded = ask(url, CHAT, True, guard=False)
    assert (unguarded.text, unguarded.reports) == (INTRO + LOOP * 190, [])
    assert ask(url, CHAT, True, guard={"max_retries": 0}).remedies == ["wrap_up"]
    assert not any("guard" in body for body in server.bodies)


def test_the_clients_sampling_returns_after_a_try(guarded):
    rest = " " + prose(60_000).decode().replace("  ", " ")
    url, server = guarded(
        lambda turn: (
            tokens(rest[len(turn.content.rpartition(".")[2]) :]) if turn.content else looping(turn)
        )
    )
    reply = ask(url, CHAT, False)
    assert (reply.text.rpartition(".")[2], reply.remedies) == (rest, ["resample"])
    assert [body.get("dry_multiplier") for body in server.bodies[:3]] == [None, 0.8, None]


@pytest.mark.parametrize(("kind", "stream"), [("llama", True), ("vllm", True), ("vllm", False)])
def test_logprobs_follow_the_text(guarded, kind, stream):
    url, _ = guarded(looping, kind=kind)
    reply = ask(url, CHAT, stream, logprobs=True)
    found = [c.get("logprobs") or {"content": []} for e in reply.events for c in e["choices"]]
    assert "".join(token["token"] for each in found for token in each["content"]) == reply.text


@both_ways
def test_a_retry_that_is_refused_leaves_a_clean_ending(guarded, stream):
    url, server = guarded(looping)
    server.refuses = lambda body: "seed" in body
    reply = ask(url, CHAT, stream)
    assert is_sound(reply.text)
    assert reply.remedies == ["wrap_up"]


@both_ways
@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
@pytest.mark.parametrize("goes_on", [True, False])
def test_messages_and_responses_end_in_their_own_format(guarded, route, stream, goes_on):
    url, server = guarded(looping)
    server.refuses = lambda body: "seed" in body and not goes_on
    reply = ask(url, route, stream, cap=2000)
    assert is_sound(reply.text, ESCAPE * goes_on)
    expected = ("stop", ["resample"]) if goes_on else ("length", ["wrap_up"])
    assert (reply.reason, reply.remedies) == expected
    assert reply.counts == (PROMPT_TOKENS, len(tokens(reply.text)))
    url, _ = guarded(lambda _: tokens(reply.text))
    usual = ask(url, route, stream, cap=2000)
    for name in ("type", "sequence_number"):
        ours, servers = ([each.get(name) for each in one.events] for one in (reply, usual))
        assert str(ours).replace("incomplete", "completed") == str(servers)


def thinking(turn):
    body = turn.body
    is_off = body.get("think") is False or body.get("reasoning_effort") == "none"
    is_off |= body.get("chat_template_kwargs") == {"enable_thinking": False}
    if is_off or body.get("continue_final_message") == "content":
        return tokens(INTRO)
    start = [] if turn.reasoning else tokens("The tap drips.", "think")
    return itertools.chain(start, itertools.cycle(tokens(" Wait, is it the seal?", "think")))


@both_ways
@pytest.mark.parametrize(
    ("route", "kind", "can"),
    [
        *((route, "llama", True) for route in (CHAT, MESSAGES, RESPONSES)),
        *((CHAT, "vllm", False), (CHAT, "ollama", False), (OLLAMA, "", False)),
    ],
)
def test_endless_reasoning_is_closed_so_that_an_answer_follows(guarded, route, kind, can, stream):
    url, _ = guarded(thinking, route, kind, continues_reasoning=can)
    reply = ask(url, route, stream)
    assert (reply.text, reply.reason, reply.report["stop_cause"]) == (INTRO, "stop", "eos")
    assert reply.remedies[-1] == "close_reasoning"
    assert ("marker" in reply.remedies) == ("re-check" in reply.reasoning) == can
    assert len(reply.reasoning) < 600


@both_ways
def test_reasoning_in_the_content_is_closed_with_its_tag(guarded, stream):
    def model(turn):
        if "</think>" in turn.content:
            return tokens(INTRO)
        start = [] if turn.content else ["<think>", *tokens("The tap drips.")]
        return itertools.chain(start, itertools.cycle(tokens(" Wait, is it the seal?")))

    reply = ask(guarded(model)[0], CHAT, stream)
    assert reply.text.endswith(f"\n</think>\n\n{INTRO}")
    assert reply.remedies[-1] == "close_reasoning"


@both_ways
def test_endless_reasoning_that_cannot_be_retried_does_not_pass_for_an_answer(guarded, stream):
    url, server = guarded(thinking)
    server.refuses = lambda _: len(server.bodies) > 1
    reply = ask(url, MESSAGES, stream)
    assert (reply.text, reply.reason, reply.remedies) == ("", "length", ["give_up"])


CALLERS = pytest.mark.parametrize(
    ("route", "kind"),
    [(CHAT, "vllm"), (OLLAMA, ""), *((route, "llama") for route in (CHAT, MESSAGES, RESPONSES))],
)


@both_ways
@CALLERS
@pytest.mark.parametrize("cap", [None, 80], ids=["endless", "capped"])
def test_a_call_that_repeats_is_delivered_once(guarded, route, kind, stream, cap):
    first, second = call("read", {"path": "a"}), call("read", {"path": "b"})
    url, server = guarded(lambda _: itertools.chain(first, itertools.cycle(second)), route, kind)
    assert ask(url, route, stream, cap, model="weak").reason == "length"
    server.judge, server.has_one_slot = judging("No"), True
    reply = ask(url, route, stream, cap)
    assert reply.calls == [["read", '{"path": "a"}'], ["read", '{"path": "b"}']]
    assert (reply.text, reply.reason) == ("", "stop" if route == OLLAMA else "tool_calls")


@both_ways
@CALLERS
def test_sound_reasoning_and_calls_are_left_alone(guarded, route, kind, stream):
    written = [*tokens("Look.", "think"), "Wait.", *call("a", {"x": [1]}), *call("a", {"x": [1]})]
    reply = ask(guarded(lambda _: written, route, kind)[0], route, stream)
    assert (reply.reasoning, reply.text, reply.remedies) == ("Look.", "Wait.", [])
    assert reply.calls == [["a", '{"x": [1]}']] * 2


@both_ways
def test_a_call_with_endless_arguments_is_never_passed_off_as_whole(guarded, stream):
    start = [("call", "write"), *tokens('{"text": "Start.', "arguments")]
    url, _ = guarded(lambda _: itertools.chain(start, itertools.cycle(tokens(LOOP, "arguments"))))
    reply = ask(url, CHAT, stream)
    assert (reply.reason, reply.report["stop_cause"]) == ("length", "gave_up")
    assert reply.calls == []


def history(results):
    made = {"id": "c", "function": {"name": "status", "arguments": '{"job": 7}'}}
    turns = (
        [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": result}]
        for result in results
    )
    return [*ASKED, *itertools.chain(*turns)]


@both_ways
@pytest.mark.parametrize(("route", "kind"), [(CHAT, "llama"), (CHAT, "vllm"), (OLLAMA, "")])
def test_an_agent_that_is_stuck_does_something_else(guarded, route, kind, stream):
    def model(turn):
        return call("status", {"job": 7}) if "tools" in turn.body else tokens("The job is stuck.")

    url, server = guarded(model, route, kind)
    server.judge = judging("No")
    stuck = ask(url, route, stream, messages=history("aaaa"), tools=[])
    assert (stuck.text, stuck.calls, stuck.remedies) == ("The job is stuck.", [], ["resample"])
    polling = ask(url, route, stream, messages=history("abcd"), tools=[])
    assert (polling.calls, polling.remedies) == ([["status", '{"job": 7}']], [])
    url, _ = guarded(lambda _: call("status", {"job": 7}), route, kind)
    insisting = ask(url, route, stream, messages=history("aaaa"), tools=[])
    assert (insisting.calls, insisting.remedies[-1]) == (polling.calls, "none")


def endless_array(_):
    return itertools.chain(tokens('{"tags": ["tap"'), itertools.cycle(tokens(', "seal"')))


def test_endless_json_is_closed_only_where_its_schema_allows(guarded):
    def reply_for(schema, stream=False):
        form = {"type": "json_schema", "json_schema": {"schema": schema}}
        return ask(url, CHAT, stream, cap=800, response_format=form)

    url, server = guarded(endless_array)
    server.judge = judging("No")
    for stream in (False, True):
        closed = reply_for({"required": ["tags"]}, stream)
        assert json.loads(closed.text)["tags"][0] == "tap"
        assert closed.remedies == ["wrap_up"]
    doubling = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    for schema in (
        {"required": ["tags", "name"]},
        {"$ref": f"{url}/elsewhere"},
        {"$ref": "#/$defs/d0", "$defs": doubling | {"d40": False}},
    ):
        left = reply_for(schema)
        assert (left.reason, left.remedies) == ("length", ["give_up"])
    assert not any("seed" in body for body in server.bodies)


@both_ways
@pytest.mark.parametrize("end", [SILENCE, REPEAT_LIMIT], ids=["silently", "with an error"])
def test_an_answer_that_ollama_drops_for_a_repeated_token_is_not_called_finished(
    guarded, end, stream
):
    def model(turn):
        return [*tokens(INTRO), *["0"] * 31, end]

    reply = ask(guarded(model, OLLAMA)[0], OLLAMA, stream)
    assert (reply.text, reply.reason) == (INTRO + "0" * 31, "length")


@pytest.mark.parametrize(
    "fields", [{"n": 2}, {"grammar": "root ::= .*"}, {"messages": [{}, 7]}, {"Format": "json"}]
)
def test_a_request_that_cannot_be_guarded_goes_on_and_is_logged(guarded, fields):
    url, server = guarded(lambda _: tokens(LOOP * 90))
    server._turn = lambda *_: None
    assert ask(url, CHAT, True, **fields).text == LOOP * 90
    assert soon(lambda: any("not guarded" in line for line in server.log))


@pytest.mark.parametrize("guard", ["yes please", {"sensitivity": 99}, {"zeal": 1}])
def test_a_bad_guard_field_is_named(guarded, guard):
    response = http.post(guarded(looping)[0] + CHAT, json=body_for(CHAT, True, guard=guard))
    assert response.status_code == 400
    assert any(name in response.json()["error"]["message"] for name in ("guard", "sensitivity"))


BEGUN = [*ASKED, {"role": "assistant", "content": "{"}]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *((route, {"messages": BEGUN}) for route in (CHAT, MESSAGES)),
        (RESPONSES, {"input": BEGUN}),
        (CHAT, {"logprobs": True}),
        (TEXT, {"n_probs": 2}),
    ],
)
def test_llama_server_gives_whole_what_its_stream_would_lose(behind_proxy, route, fields):
    streams = []

    async def respond(request):
        if request.method == "GET":
            return web.Response(status=404)
        streams.append((await request.json())["stream"])
        kind = "text/event-stream" if streams[-1] else "application/json"
        return web.Response(text="{}", content_type=kind, headers={"Server": "llama.cpp"})

    url, log = behind_proxy(respond)
    assert soon(lambda: log)
    for _ in range(2):
        assert http.post(url + route, json=body_for(route, False, **fields)).text == "{}"
    assert streams == [True, False, False]
    assert soon(lambda: "would lose" in log[-1])


@pytest.mark.parametrize("route", ROUTES)
def test_a_whole_answer_is_readable_without_a_parser(guarded, route):
    url, _ = guarded(lambda _: ["日本語 😀", " \ud83d"], route)
    response = http.post(url + route, json=body_for(route, False))
    assert "日本語 😀 \\ud83d" in response.text
    assert response.headers["Content-Type"] == "application/json; charset=utf-8"


def test_a_whole_answer_has_the_fields_of_its_servers_own(guarded):
    for kind, index in (("ollama", 0), ("llama", None)):
        (event,) = ask(guarded(lambda _: call("a", {}), kind=kind)[0], CHAT, False).events
        assert event["choices"][0]["message"]["tool_calls"][0].get("index") == index
    (event,) = ask(guarded(lambda _: tokens(INTRO))[0], RESPONSES, False).events
    assert (event["completed_at"] > 0, event["output"][0]["status"]) == (True, "completed")


def test_a_rescued_answer_has_the_figures_that_clients_compute_with(guarded):
    url, _ = guarded(looping, kind="ollama")
    last = ollama.Client(url).chat("m", ASKED)
    durations = last.load_duration, last.prompt_eval_duration, last.eval_duration
    assert (sum(durations), min(durations[1:]) > 0) == (last.total_duration, True)
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        response = client.responses.create(model="m", input=QUESTION)
    assert (response.created_at > 0, response.status) == (True, "completed")
    assert response.usage.input_tokens_details.cached_tokens == 0
    assert response.usage.output_tokens_details.reasoning_tokens == 0


@both_ways
def test_an_answer_is_freed_without_the_cycle_collector(guarded, stream):
    """The collector does not see a detector's memory in C, so it would be in no hurry."""

    def detectors():
        return sum(type(each) is GuardController for each in gc.get_objects())

    url, _ = guarded(lambda _: tokens(prose(300).decode()), CHAT)
    gc.collect()
    gc.disable()
    try:
        before = detectors()
        for _ in range(3):
            ask(url, CHAT, stream)
        assert soon(lambda: detectors() <= before)
    finally:
        gc.enable()
