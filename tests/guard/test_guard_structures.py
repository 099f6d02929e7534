"""Data is changed only if a trusted model disowns it, and what we then end is valid."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llama_cpp import LlamaGrammar

from pykls import Guard
from pykls.guard.endings import json_endings
from tests.helpers.answers import ask, from_events, streamed, whole
from tests.helpers.scripts import says
from tests.helpers.tiny_models import END

GREEDY = {"temperature": 0, "max_tokens": 1900}
ROOMY = {"n_ctx": 8192}
WAYS = [whole, streamed, from_events]
STATUSES = {"type": "array", "items": {"enum": ["healthy", "down"]}}


def under(**properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"response_format": {"type": "json_object", "schema": schema}}


def wavering(meant):
    """A retry's penalty would throw it off."""
    return lambda answer: (
        says(meant)(answer) | ({ord("?"): -1} if meant.startswith(answer) else {END: 9})
    )


DATA = {
    "a one-hot vector": ("A one-hot vector, as JSON.", json.dumps([0] * 999 + [1])),
    "hosts": ("Hosts for my subnet.", "".join(f"10.0.0.{n} node{n}\n" for n in range(255))),
    "days": ("Jeden Tag, bitte.", "".join(f"Am Tag {n} ist nichts geplant.\n" for n in range(120))),
    "code": ("Pad the sector.", "```asm\n" + "mov ax, bx\n" * 300 + "```"),
    "a form": ("A blank sheet.", "| Not yet assigned | Not yet paid |\n" * 90),
    "text in JSON": ("Filler.", json.dumps({"text": "Some filler text here. " * 120})),
}


@pytest.mark.parametrize(("way", "reply"), [(whole, None), (streamed, "Yes")])
@pytest.mark.parametrize("case", DATA)
def test_data_that_no_trusted_model_disowns_arrives_whole(scripted, trusted, way, reply, case):
    if reply:
        trusted(reply)
    question, meant = DATA[case]
    llm = scripted(wavering(meant.encode()), **ROOMY)
    assert way(llm, ask(question), temperature=0) == meant
    assert (llm.last_report.alarms, llm.last_report.stop_cause) == ([], "eos")


@pytest.mark.parametrize("way", [whole, streamed])
def test_data_ends_at_the_ceiling_with_nothing_erased(scripted, way):
    llm = scripted(wavering(b"0, " * 1300), guard=Guard(sensitivity=10), **ROOMY)
    text = way(llm, ask("Zeros, please."), temperature=0)
    (alarm,) = llm.last_report.alarms
    assert (alarm.rule, alarm.position, alarm.rewound_to) == ("ceiling", len(text), len(text))
    assert (3276 < len(text) < 3600, llm.last_report.stop_cause) == (True, "gave_up")
    assert len(way(llm, ask("1,300 zeros, please."), temperature=0)) == 3900


def test_a_schemas_bound_outweighs_the_models_word(scripted, trusted):
    trusted("No")
    meant = json.dumps({"values": ["healthy and well, as of today"] * 90})
    bounded = under(values={"type": "array", "items": {"type": "string"}, "maxItems": 99})
    llm = scripted(says(meant.encode()), **ROOMY)
    assert whole(llm, ask("Embed it."), temperature=0, **bounded) == meant


@pytest.mark.parametrize("way", WAYS)
def test_data_that_a_trusted_model_disowns_is_tried_again(scripted, trusted, way):
    trusted("No")
    sound = b"Costs:\n- Meals: $3\n- Hotel: $4\n"
    endless = sound + b"".join(b"- Meals: $%d\n" % (n * n) for n in range(300))

    def script(answer):
        if answer.startswith(sound + b"T"):
            return says(sound + b"That is all.")(answer)
        return says(endless)(answer) | ({ord("T"): -1} if answer == sound else {})

    llm = scripted(script, **ROOMY)
    assert way(llm, ask("A budget?"), temperature=0).encode() == sound + b"That is all."
    assert [alarm.rule for alarm in llm.last_report.alarms] == ["unasked_data"]


@pytest.mark.parametrize("way", WAYS)
def test_a_required_array_is_never_touched(scripted, way):
    meant = json.dumps({"servers": ["healthy"] * 150}).encode()

    def wavers(answer):
        return says(meant)(answer) | ({ord("d"): -0.1} if answer.endswith(b' "') else {})

    llm, schema = scripted(wavers), under(servers=STATUSES | {"minItems": 150, "maxItems": 150})
    assert way(llm, ask("Statuses?"), **GREEDY, **schema).encode() == meant
    assert (llm.last_report.alarms, llm.last_report.stop_cause) == ([], "eos")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("least", [0, 30])
def test_an_endless_array_is_closed_as_soon_as_its_schema_allows(scripted, trusted, way, least):
    trusted("No")
    llm = scripted(says(b'{"servers": ["down", ' + b'"healthy", ' * 999))
    text = way(llm, **GREEDY, **under(servers=STATUSES | {"minItems": least}))
    first, *others = json.loads(text)["servers"]
    assert (first, set(others)) == ("down", {"healthy"})
    assert max(least, 2) <= 1 + len(others) <= max(least, 2) + 7 * (way is streamed)
    assert llm.last_report.stop_cause == "wrapped_up"


@pytest.mark.parametrize("way", WAYS)
def test_the_model_writes_what_is_required_after_an_endless_string(scripted, trusted, way):
    trusted("No")
    opening = b'{"advice": "The valve is worn. '

    def script(answer):
        _, closed, after = answer[len(opening) :].partition(b'"')
        return (
            says(b', "cost": 42}')(after)
            if closed
            else says(opening + b"Check it again. " * 200)(answer)
        )

    llm = scripted(script)
    found = json.loads(
        way(llm, **GREEDY, **under(advice={"type": "string"}, cost={"type": "integer"}))
    )
    assert found["cost"] == 42
    assert found["advice"].startswith("The valve is worn. Check it again.")
    assert len(found["advice"]) < (100 if way is streamed else 45)
    assert [alarm.remedy for alarm in llm.last_report.alarms] == ["close"]
    assert llm.last_report.stop_cause == "wrapped_up"


@pytest.mark.parametrize(
    ("grammar", "written", "expected"),
    [
        (r'"{" [ \n]* "}"', b"{" + b"\n" * 2000, "{}"),
        (r"[A-Za-z. ]+", b"Check it again. " * 200, "Check it again."),
        ('[a-d]{900} "!"', b"a" * 900 + b"!", "a" * 900 + "!"),
    ],
)
def test_any_grammar_is_ended_only_in_its_own_way(scripted, trusted, grammar, written, expected):
    trusted("No")
    llm = scripted(says(written))
    assert whole(llm, grammar=LlamaGrammar.from_string(f"root ::= {grammar}"), **GREEDY) == expected


@pytest.mark.parametrize(
    ("before", "after"), [("", ""), ("Here:\n```json\n", "\n```"), ("So x = ", "")]
)
@pytest.mark.parametrize("cap", [900, 1900])
def test_json_with_no_grammar_is_closed_too(scripted, trusted, before, after, cap):
    trusted("No")
    shelf = {"name": "Top", "books": [{"title": "Salt", "pages": 7}, {"title": "Rye", "pages": 9}]}
    endless = json.dumps(shelf | {"books": shelf["books"] + shelf["books"][1:] * 99}, indent=2)
    llm = scripted(says((before + endless).encode()))
    choice = llm.create_chat_completion(ask("Books?"), temperature=0, max_tokens=cap)["choices"][0]
    text = choice["message"]["content"]
    assert (text[: len(before)], text[len(text) - len(after) :]) == (before, after)
    assert json.loads(text.removeprefix(before).removesuffix(after)) == shelf
    assert choice["finish_reason"] == "length"


def test_a_real_model_keeps_forty_required_values(smollm, stock):
    question = ask("All 40 servers are healthy. Give their statuses as JSON.")
    options = under(statuses=STATUSES | {"minItems": 40, "maxItems": 40}) | {"temperature": 0}
    assert whole(smollm, question, **options) == whole(stock, question, **options)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=30),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=4)
    ),
    max_leaves=8,  # every prefix is tried with every ending, which is cubic
)


def test_a_json_string_is_never_closed_within_a_character():
    text = '["😀😀'.encode()
    assert (json_endings(text, 0, 3), json_endings(text[:4], 0, 3)) == ([(6, b'"]')], [])


@given(value=VALUES, indent=st.sampled_from([None, 2]), escapes=st.booleans(), data=st.data())
def test_every_ending_is_valid_json(value, indent, escapes, data):
    document = json.dumps([value, value, 1], indent=indent, ensure_ascii=escapes).encode()
    for end in range(1, len(document)):
        cut = data.draw(st.integers(0, end)) if end % 16 == 0 else end // 2
        for keep, closers in json_endings(document[:end], 0, cut):
            json.loads((document[:keep] + closers).decode())
