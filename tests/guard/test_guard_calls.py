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
def test_a_call_made_again_and_again_is_delivered_once(serve, shape, stream, cap):
    client, _ = serve(says(calls(shape, ["Oslo", *["Rome"] * 99])))
    assert outcome(client, stream, max_tokens=cap) == (["Oslo", "Rome"], "", "tool_calls")


@pytest.mark.parametrize("cities", [["Rome"] * 6 + ["Oslo"], [f"1.0.{n}" for n in range(20)]])
def test_calls_that_end_by_themselves_are_all_delivered(serve, cities):
    client, _ = serve(says(calls("tagged", cities)))
    assert outcome(client, False)[0] == cities


def test_words_between_the_calls_hide_no_loop(serve):
    client, _ = serve(says((b"Let me look.\n" + calls("tagged", ["Rome"])) * 99))
    assert outcome(client, False) == (["Rome"], "Let me look.", "tool_calls")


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
def test_a_fifth_call_for_the_same_result_gives_way_to_something_else(serve, shape, stream):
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
    assert [alarm.remedy for alarm in llm.last_report.alarms] == ["resample", "resample", "none"]
