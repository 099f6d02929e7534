"""Tool calls that repeat, through the server and the real openai client."""

import json

import pytest

from tests.helpers.answers import whole
from tests.helpers.scripts import says
from tests.helpers.serving import ask, joined_calls
from tests.server.test_server import TOOLS

FORMATS = {
    "tagged": (
        "",
        '<tool_call>\n{{"name": "weather", "arguments": {{"city": "{}"}}}}\n</tool_call>',
        "\n",
    ),
    "xml": (
        "",
        "<tool_call><function=weather><parameter=city>{}</parameter></function></tool_call>",
        "",
    ),
    "array": ("[", '{{"name": "weather", "arguments": {{"city": "{}"}}}}', ", "),
}


def calls(shape, cities):
    opening, call, between = FORMATS[shape]
    return (opening + between.join(map(call.format, cities))).encode()


def outcome(client, stream, remedies=None, **options):
    """The cities, the text and the reason. `remedies` are those that the report must have."""
    options |= {"tools": TOOLS, "temperature": 0, "stream": stream}
    response = list(ask(client, **options)) if stream else ask(client, **options)
    report = (response[-1] if stream else response).pykls
    assert remedies in (None, [alarm["remedy"] for alarm in report["alarms"]])
    choices = [chunk.choices[0] for chunk in response] if stream else response.choices
    parts = [choice.delta if stream else choice.message for choice in choices]
    whole = (call.function.arguments for call in parts[0].tool_calls or ())
    made = map(json.loads, (each for _, each in joined_calls(response)) if stream else whole)
    text = "".join(part.content or "" for part in parts)
    return [each["city"] for each in made], text, choices[-1].finish_reason


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("shape", FORMATS)
@pytest.mark.parametrize("cap", [500, 1200])
@pytest.mark.parametrize(("reply", "reason"), [(None, "length"), ("No", "tool_calls")])
def test_a_flood_of_equal_calls_ends_after_the_last_new_one(
    serve, trusted, shape, stream, cap, reply, reason
):
    if reply:
        trusted(reply)
    client, _ = serve(says(calls(shape, ["Oslo", *["Rome"] * 99])))
    assert outcome(client, stream, max_tokens=cap) == (["Oslo", "Rome"], "", reason)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("question", "reply", "made", "reason"),
    [
        ("Roll a die for every student.", "Yes", 14, "tool_calls"),
        ("Roll a die for every student.", None, 1, "length"),
        ("Roll a die 14 times.", None, 14, "tool_calls"),
        ("Fix issue 482.", None, 1, "length"),
        ("Fix issue 482.", "No", 1, "tool_calls"),
    ],
)
def test_equal_calls_are_delivered_if_they_were_asked_for(
    serve, trusted, stream, question, reply, made, reason
):
    if reply:
        trusted(reply)
    client, _ = serve(says(calls("tagged", ["Rome"] * 14)))
    messages = [{"role": "user", "content": question}]
    assert outcome(client, stream, messages=messages) == (["Rome"] * made, "", reason)


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_is_sent_whole_or_not_at_all(serve, trusted, stream):
    sheet = "<tr><td></td><td></td></tr>" * 40
    client, _ = serve(says(calls("tagged", [sheet])))
    assert outcome(client, stream, []) == ([sheet], "", "tool_calls")
    assert outcome(client, stream, ["give_up"], max_tokens=90) == ([], "", "length")
    trusted("No")
    counting = ", ".join(map(str, range(999)))
    client, _ = serve(says(b"Sure." + calls("tagged", ["Oslo", counting])))
    assert outcome(client, stream, ["give_up"]) == (["Oslo"], "Sure.", "length")


@pytest.mark.parametrize(
    "cities",
    [
        ["Rome"] * 6 + ["Oslo"],
        [f"1.0.{n}" for n in range(20)],
        [each for name in "abcdefghijklmn" for each in (name, "")],
    ],
)
def test_calls_that_end_by_themselves_are_all_delivered(serve, cities):
    client, _ = serve(says(calls("array", cities) + b"]"))
    assert outcome(client, False)[0] == cities


def test_words_between_the_calls_hide_no_loop(serve):
    client, _ = serve(says((b"Let me look.\n" + calls("tagged", ["Rome"])) * 99))
    assert outcome(client, False) == (["Rome"], "Let me look.", "length")


def history(results):
    messages = [{"role": "user", "content": "Is it dry?"}]
    for number, result in enumerate(results):
        call = {"id": str(number), "function": {"name": "weather", "arguments": '{"city":"Rome"}'}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": str(number), "content": result})
    return messages


def calls_again(shape, escape=b"It keeps failing."):
    def script(answer):
        again = calls(shape, ["Rome"]) + b"]" * (shape == "array")
        if not answer:
            return {again[0]: 0} | ({escape[0]: -5} if escape else {})
        return says(again if answer[0] == again[0] else escape)(answer)

    return script


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("shape", FORMATS)
def test_a_fifth_call_for_the_same_result_gives_way_to_something_else(
    serve, trusted, shape, stream
):
    trusted("No")
    client, _ = serve(calls_again(shape))
    found = outcome(client, stream, ["resample"], messages=history(["error"] * 4))
    assert found == ([], "It keeps failing.", "stop")


@pytest.mark.parametrize(
    "messages",
    [
        history(["1%", "2%", "3%", "4%", "5%"]),
        history(["error"] * 3),
        [*history(["error"] * 4), {"role": "user", "content": "Try it once more."}],
    ],
    ids=["polling", "a few tries", "asked to"],
)
def test_a_call_that_may_get_further_is_left_alone(serve, messages):
    client, _ = serve(calls_again("tagged"))
    assert outcome(client, False, [], messages=messages)[0] == ["Rome"]


def test_a_model_that_insists_on_the_call_makes_it(scripted):
    llm = scripted(calls_again("tagged", escape=None))
    text = whole(llm, history(["error"] * 4), temperature=0)
    assert text.encode() == calls("tagged", ["Rome"])
    assert [alarm.remedy for alarm in llm.last_report.alarms] == ["resample", "none"]


def test_a_poll_that_the_model_says_was_asked_for_raises_no_alarm(serve, trusted):
    trusted("Yes")
    client, _ = serve(calls_again("tagged"))
    assert outcome(client, True, [], messages=history(["running"] * 9))[0] == ["Rome"]


CHECK, LOOK = ("shell", {"command": "make check"}), ("list", {"path": "conf"})
AGENTS = {
    "the same result": (True, [(*CHECK, "fails")] * 4, [CHECK]),
    "an id and a timing": (
        True,
        [(*CHECK, f"[9f{n}c] fails in {n}.2s") for n in range(16)],
        [CHECK],
    ),
    "a counter in the call": (
        True,
        [("get", {"url": f"/a?try={n}"}, "404") for n in range(20)],
        [("get", {"url": "/a?try=20"})],
    ),
    "two calls in turn": (True, [(*LOOK, "a.toml"), (*CHECK, "fails")] * 8, [LOOK, CHECK]),
    "a new call beside it": (False, [(*CHECK, "fails")] * 9, [CHECK, LOOK]),
    "a check after each edit": (
        False,
        [step for name in "abcdef" for step in [(*CHECK, "ok"), ("edit", {"path": name}, "ok")]],
        [CHECK],
    ),
    "a queue that drains": (False, [(*CHECK, f"{9 - n}00 rows left") for n in range(8)], [CHECK]),
    "numbers that are data": (
        False,
        [("price", {"id": n}, str(n * n)) for n in range(30)],
        [("price", {"id": 30})],
    ),
}


@pytest.mark.parametrize("case", AGENTS)
def test_stuck_means_no_progress(scripted, case):
    is_stuck, steps, made = AGENTS[case]
    messages = [{"role": "user", "content": "Mend the build."}]
    for name, arguments, result in steps:
        call = {"function": {"name": name, "arguments": json.dumps(arguments)}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": result})
    written = "".join(json.dumps({"name": name, "arguments": given}) for name, given in made)
    llm = scripted(says(written.encode()))
    assert whole(llm, messages, temperature=0) == written
    assert {alarm.rule for alarm in llm.last_report.alarms} == (
        {"stuck_call"} if is_stuck else set()
    )
