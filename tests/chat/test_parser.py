"""Calls and reasoning are read as the template itself writes them."""

import functools
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pykls.chat.formatter import Formatter
from pykls.chat.output_format import learn_format
from pykls.chat.parser import OutputParser
from pykls.chat.reasoning import delimiters_in
from pykls.chat.round_trip import calls_of, read_back, trouble_with_calls
from tests.helpers.templates import CALLS, HARMONY, call, template
from tests.helpers.tiny_models import TEMPLATE

TEXT = st.text("ab é😀\"'\\\n{}[](),:=&<", max_size=12)
SCALARS = st.booleans() | st.integers(-(10**20), 10**20) | st.floats(-1e30, 1e30) | TEXT
KEYS = st.text("abc_", min_size=1, max_size=4)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner | st.none(), max_size=3) | st.dictionaries(KEYS, inner, max_size=3)
    ),
    max_leaves=5,
)
FUNCTIONS = {"f": {"properties": {"a": {"type": "string"}}}}


@functools.cache
def learned(source):
    formatter = Formatter(source)
    return formatter, learn_format(formatter, delimiters_in(formatter))


def parts(parser):
    return "".join(parser.reasoning), "".join(parser.content), calls_of(parser)


def parsed(source, text, functions=FUNCTIONS):
    results = []
    for size in (len(text), 1):
        parser = OutputParser(learned(source)[1], functions)
        for start in range(0, len(text), size):
            parser.feed(text[start : start + size])
        parser.finish()
        results.append(parts(parser))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize("syntax", CALLS)
@settings(max_examples=25)
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=1, max_size=2), st.data())
def test_what_a_template_writes_is_read_back(syntax, arguments, data):
    content, reasoning = (data.draw(st.sampled_from(["", "Let me <b>see</b>."])) for _ in "ab")
    calls = [call(name, each) for name, each in zip(("get.it-2", "now"), arguments, strict=False)]
    answer = {"role": "assistant", "content": content, "tool_calls": calls}
    answer["reasoning_content"] = reasoning
    parser = read_back(*learned(template(syntax)), answer, data.draw(st.sampled_from([1, 5, 999])))
    assert parts(parser) == (reasoning, content, [each["function"] for each in calls])


@pytest.mark.parametrize("syntax", CALLS)
@given(st.lists(st.sampled_from(["<call>", "f", "{", '"', "[", "\n", " ", "<|calls|>", "x", "("])))
def test_text_without_a_whole_call_is_kept_to_the_letter(syntax, pieces):
    text = "".join(pieces) + "!"
    assert parsed(template(syntax), text) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<mull>Hm.CALL</mull>", ("Hm.", "", 1)),
        ("<mull>Hm.CALL", ("Hm.", "", 1)),
        ("<mull>Say CALL or not.</mull>No.", ("Say CALL or not.", "No.", 0)),
        ("</mull>So.CALL More.", ("", "So. More.", 1)),
        ("CALL<call>{'name'", ("", "<call>{'name'", 1)),
    ],
)
def test_a_call_counts_by_where_it_stands(text, expected):
    written = '<call>{"name": "f", "arguments": {}}</call>'
    reasoning, content, calls = parsed(template(), text.replace("CALL", written))
    assert (reasoning.replace(written, "CALL"), content, len(calls)) == expected


@pytest.mark.parametrize(
    "head",
    [
        " to=functions.f<|channel|>commentary json<|message|>",
        "<|channel|>commentary to=functions.f <|constrain|>json<|message|>",
        "<|channel|>analysis to=functions.f<|message|>",
        "<|channel|>commentary to=functions.f<|channel|>commentary<|message|>",
    ],
)
@pytest.mark.parametrize("reasoning", ["", "Hm."])
def test_harmony_has_the_function_before_or_after_the_channel(head, reasoning):
    block = f"<|channel|>analysis<|message|>{reasoning}<|end|><|start|>assistant" * bool(reasoning)
    expected = [{"name": "f", "arguments": {"a": "b"}}]
    assert parsed(HARMONY, block + head + '{"a":"b"}') == (reasoning, "", expected)


def test_harmonys_messages_may_come_in_any_order():
    parts = ["analysis<|message|>A", "commentary<|message|>B ", "analysis<|message|>C"]
    parts += ["final <|constrain|>json<|message|>{}"]
    text = "<|end|><|start|>assistant".join(f"<|channel|>{part}" for part in parts)
    assert parsed(HARMONY, text) == parsed(HARMONY, text, {}) == ("A\nC", "B {}", [])


XML = "<call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n<parameter=b>\n3\n</parameter>\n"
XML += "</function>\n</call>"


@pytest.mark.parametrize(
    ("syntax", "text", "count"),
    [
        ("xml on lines", XML.replace("x\n</parameter>", "x"), 1),
        ("xml on lines", XML.replace("3\n</parameter>", "3"), 1),
        ("xml on lines", XML.replace("</function>\n", ""), 1),
        ("xml on lines", XML.removeprefix("<call>").removesuffix("</call>"), 1),
        ("json in tags", '<call>{"name": "f", "arguments": {"a": "x", "b": 3\n</call>', 1),
        ("json in tags", "; ".join(['{"name": "f", "parameters": {"a": "x", "b": 3}}'] * 2), 2),
        ("own quotes", "<|call>call:f{a:x,b:3}<call|>", 1),
    ],
)
def test_the_usual_slips_give_the_call_that_was_meant(syntax, text, count):
    functions = {"f": {"properties": {"a": {"type": "string"}, "b": {}}}}
    meant = {"name": "f", "arguments": {"a": "x", "b": 3}}
    assert parsed(template(syntax), text, functions) == ("", "", [meant] * count)


def test_a_tag_within_a_value_is_text():
    text = XML.replace("x", "x\n<parameter=z>\n</function>")
    (found,) = parsed(template("xml on lines"), text)[2]
    assert found["arguments"]["a"] == "x\n<parameter=z>\n</function>"


def test_the_markup_around_the_content_is_dropped():
    source = template(answer=("<|open|>reply<|sep|>", "<|close|>reply<|sep|>"))
    text = "<mull>Hm.</mull><|open|>reply<|sep|>A reply<|close|>reply"
    assert parsed(source, text, {}) == ("Hm.", "A reply", [])


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"$ref": "#/$defs/size"}, "7", "7"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "null"]}, "[7]", "[7]"),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({}, "7 dwarfs", "7 dwarfs"),
    ],
)
def test_the_schema_tells_a_bare_values_type(schema, written, expected):
    functions = {"f": {"properties": {"a": schema}, "$defs": {"size": {"enum": ["7", "8"]}}}}
    text = f"<call>f<key>a</key><value>{written}</value></call>"
    assert parsed(template("keys and values"), text, functions)[2][0]["arguments"]["a"] == expected


@pytest.mark.parametrize("start", ['f{"a": "', "<call>f<key>a</key><value>"])
def test_a_long_argument_is_passed_on_as_it_comes(start):
    parser = OutputParser(learned(template("keys and values"))[1], FUNCTIONS)
    parser.feed(start + "some text")
    assert "".join(parser.calls[0].arguments) == '{"a": "some text'


@pytest.mark.parametrize("piece", ["[", " ", "<call>", '"', "<"])
def test_no_text_takes_much_longer_than_another(piece):
    def seconds(text):
        began = time.process_time()
        parsed(template("keys and values"), text)
        return time.process_time() - began

    assert seconds(piece * (6000 // len(piece))) < 200 * seconds("word " * 1200)


def test_a_template_that_defeats_us_is_named():
    garbled = template().replace("c | tojson", "c.name ~ ':' ~ c.arguments.values() | join('|')")
    silent = "{{ tools | tojson }}" + TEMPLATE
    found = [trouble_with_calls(*learned(each)) for each in (garbled, silent, template(), TEMPLATE)]
    assert "not understood" in found[0]
    assert "writes no tool calls" in found[1]
    assert found[2:] == [None, None]
