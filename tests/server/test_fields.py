"""llama-server's spellings, and tool calls in a template's own syntax."""

import json

import pytest

from tests.helpers.models import chat_model, last_read
from tests.helpers.scripts import following, says
from tests.helpers.serving import ask, joined, joined_calls, serving
from tests.helpers.templates import HARMONY, HARMONY_CONTROLS, call, template
from tests.helpers.tiny_models import END, write_model
from tests.server.test_server import TOOLS, post


def text_of(client, **fields):
    return ask(client, extra_body=fields).choices[0].message.content


def leaning(answer):
    return {ord("a"): 0, ord("b"): -0.5, ord("c"): -1}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "aaaaaa"),
        ({"logit_bias": [[97, False]]}, "bbbbbb"),
        ({"guided_json": {"const": 12}, "response_format": {"type": "json_object"}}, "12"),
        ({"logit_bias": [["ab", -5]]}, "cccccc"),
        ({"presence_penalty": 2, "repeat_last_n": 1}, "ababab"),
        ({"presence_penalty": 2, "repeat_last_n": -1}, "abcaaa"),
        ({"dry_multiplier": 5, "dry_sequence_breakers": '["\\n"]'}, "aaabaa"),
        ({"temperature": 9, "top_n_sigma": 0.01}, "aaaaaa"),
        ({"temperature": 0.01, "xtc_probability": 1, "top_p": 1}, "cccccc"),
        ({"json_schema": {"const": 7}}, "7"),
        ({"json_schema": {"const": 7}, "ignore_eos": True, "reasoning_effort": ""}, "7"),
        ({"grammar": 'root ::= "y"', "min_tokens": 5}, "y"),
    ],
)
@pytest.mark.parametrize("exact", [False, True])
def test_llama_servers_fields_take_effect(serve, fields, expected, exact):
    client, _ = serve(leaning, exact=exact)
    assert text_of(client, n_predict=6, **fields) == expected


def test_the_end_can_be_ignored_and_choices_counted(serve):
    client, _ = serve(lambda _: {END: 0, ord("a"): -1})
    reply = ask(client, extra_body={"ignore_eos": True, "n_predict": 2, "n_cmpl": 2})
    assert [choice.message.content for choice in reply.choices] == ["aa", "aa"]


def test_a_field_that_is_ignored_is_logged_once(tiny_path):
    lines = []
    with serving(chat_model(tiny_path, exact=True), lines.append) as client:
        for _ in range(2):
            text_of(client, max_tokens=1, n_predict=1, id_slot=1, dry_multiplier=1)
    assert [line for line in lines if "ignored" in line] == [
        "[the request field 'id_slot' is ignored]"
    ]


def test_a_route_of_llama_servers_is_named_as_such(serve):
    client, _ = serve(leaning)
    assert "llama-server" in post(client, {}, "/infill")[1]["error"]["message"]


def test_tokens_that_the_file_suppresses_are_never_sampled(tmp_path, monkeypatch):
    path = write_model(tmp_path / "m.gguf", keys={"tokenizer.ggml.suppress_tokens": [97]})
    monkeypatch.setattr("pykls.engine.sequence.Sequence.advance", following(leaning))
    with serving(chat_model(path)) as client:
        assert text_of(client, n_predict=2, logit_bias={"97": 100}) == "bb"


@pytest.mark.parametrize(
    ("last", "fields", "read", "expected"),
    [
        ({"content": "It is"}, {}, "</mull>It is", (None, " so</mull>")),
        ({"reasoning_content": "Hm,"}, {}, "<mull>Hm,", (" so", "")),
        ({"content": "Hi"}, {"continue_final_message": False}, "assistant\n", (None, " so</mull>")),
    ],
)
def test_a_final_assistant_message_is_continued(serve, tmp_path, last, fields, read, expected):
    client, llm = serve(says(b" so</mull>"), write_model(tmp_path / "m.gguf", template=template()))
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant"} | last]
    message = ask(client, messages=messages, extra_body=fields).choices[0].message
    assert (getattr(message, "reasoning_content", None), message.content) == expected
    assert llm.vocab.spell_all(last_read(llm)).decode().endswith(read + " so</mull>")


def test_other_servers_spellings_are_honoured(serve, tmp_path):
    source = "{% for m in messages %}{{ m.reasoning_content }}{% endfor %}"
    client, llm = serve(says(b"Ok"), write_model(tmp_path / "m.gguf", template=source))
    messages = [{"role": "assistant", "reasoning": "Hm."}, {"role": "user", "content": "So?"}]
    ask(client, messages=messages, max_completion_tokens=-1)
    assert llm.vocab.detokenize(last_read(llm)) == b"Hm.Ok"
    client, _ = serve(lambda _: {ord("a"): -1, ord("b"): -1.5})
    assert text_of(client, repetition_penalty=2, max_tokens=2, repeat_last_n=1) == "ab"


def test_a_template_without_past_calls_gets_named_results_and_one_call_a_turn(serve, tmp_path):
    source = "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    made = '<tool_call>{"name": "weather", "arguments": {"city": "CITY"}}</tool_call>'
    written = made.replace("CITY", "Oslo") + made.replace("CITY", "Bern")
    client, llm = serve(says(written.encode()), write_model(tmp_path / "m.gguf", template=source))
    one, two = (
        ask(client, tools=TOOLS, **each).choices[0].message
        for each in ({}, {"parallel_tool_calls": True})
    )
    assert (len(one.tool_calls), len(two.tool_calls)) == (1, 2)
    results = [{"role": "tool", "tool_call_id": e.id, "content": "dry"} for e in two.tool_calls]
    ask(client, messages=[two, *results], tools=TOOLS)
    named = "[tool]weather returned:\ndry"
    assert f"{named * 2}\n\nIf these results" in llm.vocab.detokenize(last_read(llm)).decode()


UNGUARDED = {"extra_body": {"guard": False}}


def test_a_call_between_control_tokens_streams_as_deltas(serve, tmp_path):
    path = write_model(tmp_path / "m.gguf", template=HARMONY, controls=HARMONY_CONTROLS)
    head = b"\x10analysis\x11Hm.\x12\x13assistant\x10commentary to=functions.weather json\x11"
    client, _ = serve(says(head + '{"city":"Zürich"}'.encode()), path)
    with client.chat.completions.stream(
        model="any", messages=[{"role": "user", "content": "Hi"}], tools=TOOLS, **UNGUARDED
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        (made,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (made.function.name, made.function.arguments) == ("weather", '{"city": "Zürich"}')
    assert (joined(chunks, "reasoning_content"), joined(chunks)) == ("Hm.", "")
    assert sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chunks) > 8


def test_a_call_that_breaks_off_is_delivered_once(serve):
    text = '<tool_call>{"name": "weather", "arguments": {"city": "Ro'
    client, _ = serve(says(text.encode()))
    chunks = list(ask(client, tools=TOOLS, stream=True, **UNGUARDED))
    assert (joined(chunks), joined_calls(chunks)) == ("", [("weather", '{"city": "Ro')])
    chunks = list(ask(client, tools=TOOLS, stream=True))
    assert (joined(chunks), joined_calls(chunks)) == (text, [])
    message = ask(client, tools=TOOLS).choices[0].message
    assert (message.content, message.tool_calls) == (text, None)


def test_an_echo_scores_the_token_that_ends_the_answer(serve):
    client, _ = serve(says(b""))
    fields = {"prompt": [97, 98], "echo": True, "logprobs": 1, "max_tokens": 1}
    (choice,) = post(client, fields, "/v1/completions")[1]["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("ab", ["a", "b", "<|im_end|>"])


def in_own_syntax(city):
    return f"<call>weather<key>city</key><value>{city}</value></call>".encode()


@pytest.fixture
def own_path(tmp_path):
    return write_model(tmp_path / "m.gguf", template=template("keys and values"))


def test_the_guard_sees_calls_that_repeat_in_a_learned_syntax(serve, own_path):
    written = b"<mull>Hm.</mull>" + in_own_syntax("Köln") + in_own_syntax("Rome") * 99
    client, _ = serve(says(written), own_path)
    whole = ask(client, tools=TOOLS).choices[0].message.tool_calls
    expected = [("weather", json.dumps({"city": c}, ensure_ascii=False)) for c in ("Köln", "Rome")]
    assert [(each.function.name, each.function.arguments) for each in whole] == expected
    assert joined_calls(ask(client, tools=TOOLS, stream=True)) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_and_a_call_that_is_stuck_across_turns(serve, own_path, stream):
    def script(answer):
        if not answer:
            return {ord("<"): 0, ord("N"): -3}
        return says(in_own_syntax("Rome") if answer[:1] == b"<" else b"No luck.")(answer)

    client, _ = serve(script, own_path)
    turn = [
        {"role": "assistant", "tool_calls": [call("weather", '{"city": "Rome"}')]},
        {"role": "tool", "content": "error"},
    ]
    messages = [{"role": "user", "content": "Dry?"}, *turn * 4]
    reply = ask(client, messages=messages, tools=TOOLS, stream=stream)
    assert (joined(reply) if stream else reply.choices[0].message.content) == "No luck."
