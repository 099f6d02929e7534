"""Schemas are honoured whole or refused, and no grammar harms the process."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from llama_cpp import LlamaGrammar

from pykls.backend import grammar_host
from tests.helpers.answers import whole
from tests.helpers.models import chat_model
from tests.helpers.scripts import following, says
from tests.helpers.serving import ask, joined, serving
from tests.helpers.templates import HARMONY, HARMONY_CONTROLS, template
from tests.helpers.tiny_models import END, write_model
from tests.helpers.windows import needs_sigterm, not_on_windows, replaces_open_file
from tools.studies.common.random_schemas import FORMATS, RandomSchemas

B = {"type": "boolean"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
LEFT_RECURSIVE = 'root ::= ws root "x" | "y"\nws ::= " "*'
DOUBLING = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": B}


@pytest.fixture(scope="module")
def llm(tiny_path):
    return chat_model(tiny_path, n_parallel=2)


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm) as client:
        yield client


@pytest.fixture
def script(monkeypatch):
    return lambda given: monkeypatch.setattr(
        "pykls.engine.sequence.Sequence.advance", following(given)
    )


def under(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def holding(inner, name="a", **more):
    return {"type": "object", "properties": {name: inner}, "required": [name]} | more


def named(**definitions):
    return {"$defs": definitions}


def sampled(client, schema, seed):
    """A random model, which is nudged to end what it begins."""
    bias = {ord(each): 5 for each in '"]},'} | {END: 5}
    options = {"temperature": 1.5, "max_tokens": 400, "seed": seed, "logit_bias": bias}
    extra = {"top_k": 0, "min_p": 0, "guard": False}
    choice = ask(client, **options, **under(schema), extra_body=extra).choices[0]
    return [json.loads(choice.message.content)] if choice.finish_reason == "stop" else []


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": 1, "maximum": 5},
        {"allOf": [{"type": "string"}, {"maxLength": 3}]},
        holding(B, allOf=[{"properties": {"b": B}, "required": ["b"]}]),
        {"properties": {"a": B}, "required": ["a", "b"]},
        {"type": "string", "pattern": "^[a-c]+$", "minLength": 20},
        {"type": "string", "pattern": "[a-z]", "minLength": 5},
        {"$ref": "#/$defs/s", "maxLength": 2} | named(s={"type": "string"}),
        holding(B, "😀"),
        holding(B, 'a"b'),
        holding(B, minProperties=2),
        {"oneOf": [{"properties": {"t": {"const": each}, each: B}} for each in "ab"]},
        {"anyOf": [{"not": {}}, B]},
        {"propertyNames": {"$ref": "#/$defs/k"}, "additionalProperties": B}
        | named(k={"enum": ["a"]}),
        {"type": "string", "pattern": r"^\<[\>a]\>$"},
        {"$ref": "#/$defs/d0", "$defs": DOUBLING},
        {"type": "number", "maximum": 1.7976931348623157e308, "minimum": 3},
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": B},
        {"oneOf": [holding(B), holding(B, "b")], "uniqueItems": False, "$schema": "urn:any"},
    ],
)
def test_what_is_sampled_is_valid(client, schema):
    values = [value for seed in range(4) for value in sampled(client, schema, seed)]
    assert values
    for value in values:
        jsonschema.Draft202012Validator(schema).validate(value)


def test_what_is_sampled_under_random_schemas_is_valid(client):
    schemas = [RandomSchemas(seed).draw() for seed in range(60)]
    pairs = [(value, schema) for schema in schemas for value in sampled(client, schema, 0)]
    assert len(pairs) > 40
    for value, schema in pairs:
        jsonschema.validate(value, schema, format_checker=FORMATS)


@pytest.mark.parametrize("name", ["date", "time", "date-time", "email", "ipv4", "ipv6", "uuid"])
def test_what_is_sampled_under_a_format_is_valid(client, name):
    schema = {"type": "string", "format": name}
    values = [value for seed in range(8) for value in sampled(client, schema, seed)]
    assert values
    for value in values:
        FORMATS.check(value, name)


@pytest.mark.parametrize(
    ("shape", "right", "wrong"),
    [
        (holding({"title": "Anything"}), 7, None),
        (holding({"type": "array", "items": {}}), [1, "b"], 7),
        (holding({"type": ["array", "null"], "items": {"type": "integer"}}), [1], ["b"]),
        (holding({"type": ["string", "null"], "enum": ["b", None]}), "b", "c"),
        (holding({"enum": ['"\\\n😀']}), '"\\\n😀', ""),
        (holding({"anyOf": [{"$ref": "#"}, {"type": "null"}]}), {"a": None}, {"a": 1}),
        (holding({"allOf": [{"$ref": "#/$defs/a"}]}, **named(a={"enum": ["b"]})), "b", {}),
        (holding(CITY | {"anyOf": [{"required": ["days"]}]}), {"days": 1}, {"days": "b"}),
        ({"$ref": "#/$defs/a_b"} | named(a_b=holding({"$ref": "#/$defs/c"}), c=CITY), {}, 7),
        (holding(CITY | {"additionalProperties": True}), {"other": 1}, 7),
        (holding(CITY), {"days": 1}, {"other": 1}),
        (holding({"prefixItems": [B, B]}), [True, False], [True]),
        (holding({"pattern": r"^\d{4}-\w+\.(?:x|y)$"}), "2024-a_1.y", "2024-é_1.y"),
        (holding({"pattern": r'^a]}"$|^[\w-]$'}), 'a]}"', "ab"),
        (holding({"pattern": r"[^\s@]+?@.*"}), "é@b", "a b@c"),
        (holding({"pattern": r"^a{,2}{[[&&\d-z]$"}), "a{-", "a{b"),
        (holding({"type": "string", "maxLength": 5000, "format": "binary"}), "b", 7),
        (holding({"format": "date"}), "0001-01-31", "0000-01-31"),
        (holding({"format": "date"}), "2024-02-29", "2023-02-29"),
        (holding({"format": "date"}), "2000-02-29", "1900-02-29"),
        (holding({"format": "date", "pattern": "^20"}), "2024-04-30", "2024-04-31"),
        (holding({"format": "date", "pattern": "^20"}), "2024-04-30", "1924-04-30"),
        (holding({"format": "time"}), "23:59:59Z", "12:00:60Z"),
        (holding({"format": "date-time"}), "2024-02-29T23:59:59Z", "0000-01-01T00:00:00Z"),
        (holding({"format": "date-time"}), "0400-02-29T23:59:59Z", "2024-01-01T00:00:60Z"),
        (holding({"format": "ipv4"}), "10.0.0.1", "10.0.0.01"),
    ],
)
def test_schemas_as_libraries_write_them(client, script, shape, right, wrong):
    for value in (right, wrong)[: 1 + (wrong is not None)]:
        text = json.dumps({"a": value}, ensure_ascii=False)
        script(says(text.encode()))
        written = ask(client, **under(shape), max_tokens=40).choices[0].message.content
        assert (written == text) == (value is right)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"minimum": 1}}, "not"),
        ({"if": {"minimum": 1}, "then": B}, "if"),
        ({"dependentRequired": {str(n): ["a"] for n in range(10)}}, "dependentRequired"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "nothing"}, "type"),
        ({"pattern": r"^a\b$"}, "pattern"),
        ({"pattern": "^a(?=b)"}, "pattern"),
        ({"$ref": "#/absent"}, r"\$ref"),
        ({"$ref": "other.json"}, r"\$ref"),
        ({"enum": [2**60 + 1]}, "enum"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "minimum"),
        ({"properties": []}, "properties"),
        ({"description": "a" * 2**20}, "1 MiB"),
    ],
)
def test_a_schema_that_cannot_be_honoured_is_refused_by_its_keyword(client, schema, cause):
    with pytest.raises(openai.BadRequestError, match=rf"[ ']{cause}\b"):
        ask(client, **under(schema))


def test_a_model_cannot_fill_its_answer_with_space_or_raw_line_feeds(client, script):
    script(lambda _: {ord("\n"): 0, ord(" "): -1, END: 1})
    text = ask(client, **under(holding({"type": "string", "maxLength": 1})), max_tokens=199)
    assert json.loads(text.choices[0].message.content) == {"a": " "}


def test_a_number_has_an_end_but_a_string_of_digits_need_not(client, script):
    script(lambda _: {ord("1"): 0, END: -1, ord('"'): -1})
    schemas = [{"type": "integer"}, {"type": "string", "maxLength": 30}]
    texts = [ask(client, **under(each)).choices[0].message.content for each in schemas]
    assert texts == ["1" * 20, f'"{"1" * 30}"']


def test_lines_end_only_where_people_end_them(client, script):
    script(lambda _: {ord(each): -place for place, each in enumerate('\n}{":t')} | {END: 1})
    text = ask(client, **under(holding(B))).choices[0].message.content
    assert text == '{\n"a":true\n}'


@pytest.mark.parametrize(("start", "rest"), [('{"a": t', "rue}"), ("Prose.", '{"a":true}')])
def test_a_schema_reads_the_start_of_its_answer_or_begins_anew(client, script, start, rest):
    script(lambda _: {ord(each): -place for place, each in enumerate('}{":t')} | {END: 1})
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": start}]
    assert ask(client, messages=messages, **under(holding(B))).choices[0].message.content == rest


def test_a_refusal_names_the_tool(client):
    shapes = {"fine": holding(B), "odd": holding({"uniqueItems": True})}
    tools = [{"function": {"name": name, "parameters": each}} for name, each in shapes.items()]
    with pytest.raises(openai.BadRequestError, match=r"tool odd.*uniqueItems"):
        ask(client, tools=tools, tool_choice="required")


def test_each_tool_keeps_its_own_definitions(client, script):
    script(says(b'{"name": "one", "arguments": {"a": "one"}}'))
    shapes = {
        name: holding({"$ref": "#/$defs/A"}, **named(A={"const": name})) for name in ("one", "two")
    }
    tools = [{"function": {"name": name, "parameters": each}} for name, each in shapes.items()]
    (call,) = ask(client, tools=tools, tool_choice="required").choices[0].message.tool_calls
    assert call.function.arguments == '{"a": "one"}'


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_follows_a_rewind(client, script, trusted, stream):
    trusted("No")
    script(says(b'{"a": [' + b'"the same again", ' * 200))
    reply = ask(client, **under(holding({"items": {"type": "string"}})), stream=stream)
    chunks = list(reply) if stream else [reply]
    text = joined(chunks) if stream else reply.choices[0].message.content
    assert set(json.loads(text)["a"]) == {"the same again"}
    assert chunks[-1].pykls["stop_cause"] == "wrapped_up"
    assert chunks[-1].pykls["discarded_tokens"] > 0


# In scripts, the bytes from 0x10 on are Harmony's control tokens.
@pytest.mark.parametrize(
    ("source", "opening", "closing"),
    [
        (template(think=("<mull>", "</mull>\n\n")), b"<mull>", b"</mull>\n\n"),
        (template(prompt_end="<mull>"), b"", b"</mull>"),
        (HARMONY, b"\x10analysis\x11", b"\x12\x13assistant\x10final\x11"),
    ],
)
@pytest.mark.parametrize("budget", [-1, 3])
def test_a_schema_binds_after_the_reasoning(serve, tmp_path, source, opening, closing, budget):
    def thinks(answer):
        if closing in answer:  # it would rather write prose
            return {ord("I"): 0} | dict.fromkeys(says(b"true")(answer.partition(closing)[2]), -1)
        return says(opening + b"Not {JSON}." + closing)(answer)

    path = write_model(tmp_path / "m.gguf", template=source, controls=HARMONY_CONTROLS)
    client, _ = serve(thinks, path)
    message = ask(client, **under(B), extra_body={"reasoning_budget": budget}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Not {JSON}."[: budget % 99], "true")


def test_a_reasoning_model_may_skip_its_block_under_a_schema(serve, tmp_path):
    client, _ = serve(says(b"[true]"), write_model(tmp_path / "m.gguf", template=template()))
    assert ask(client, **under({"items": B})).choices[0].message.content == "[true]"


def test_json_that_a_stop_string_cuts_does_not_pass_for_whole(client, script):
    script(says(b'{"a": "one; two"}'))
    choice = ask(client, **under(holding({"type": "string"})), stop=";").choices[0]
    assert (choice.message.content, choice.finish_reason) == ('{"a": "one', "length")


@replaces_open_file
def test_a_grammar_outlives_its_child_and_the_models_file(serve, tmp_path, smollm_path):
    client, llm = serve(says(b"xyz"), path := write_model(tmp_path / "m.gguf"))
    path.unlink()
    path.symlink_to(smollm_path)
    for word in ("yes", "no"):
        reply = ask(client, extra_body={"grammar": f'root ::= "{word}"'})
        assert reply.choices[0].message.content == word
        llm.vocab.grammars._child.kill()
        llm.vocab.grammars._child.wait()


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr(grammar_host, "MAX_SECONDS", 1.0)


@pytest.mark.usefixtures("_impatient")
def test_a_grammar_that_never_returns_is_refused_and_others_go_on(client, llm, script, monkeypatch):
    script(lambda _: time.sleep(0.01) or {ord("b"): 0})
    monkeypatch.setattr(llm.engine.context, "leave_cores", (left := []).append)
    others = {"grammar": 'root ::= "ab"{99}', "guard": False}
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(ask, client, extra_body=others)
        time.sleep(0.3)
        with pytest.raises(openai.BadRequestError, match="needs more than"):
            ask(client, extra_body={"grammar": LEFT_RECURSIVE})
    assert other.result().choices[0].message.content == "ab" * 99
    ask(client, max_tokens=1)
    assert (max(left), left[-1]) == (1, 0)


@pytest.mark.usefixtures("_impatient")
def test_llama_survives_such_grammars_and_schemas(tiny):
    with pytest.raises(ValueError, match="needs more than"):
        tiny("a", grammar=LlamaGrammar.from_string(LEFT_RECURSIVE))
    for schema in ({"anyOf": [{"$ref": "#/$defs/d0"}], "$defs": DOUBLING}, {"pattern": "^a]$"}):
        with pytest.raises(ValueError, match="needs more than"):
            whole(tiny, response_format={"type": "json_object", "schema": schema}, max_tokens=9)
    assert whole(tiny, grammar=LlamaGrammar.from_string('root ::= "ok"')) == "ok"
    child = tiny._vocab.grammars._child
    tiny.close()
    assert child.poll() is not None


@not_on_windows("has no fork")
def test_a_fork_gets_a_child_of_its_own(tiny):
    grammar = LlamaGrammar.from_string('root ::= "ok"')
    assert whole(tiny, grammar=grammar) == "ok"
    if not (pid := os.fork()):
        try:
            tiny.close() if whole(tiny, grammar=grammar) == "ok" else os._exit(1)
        finally:
            os._exit(0)
    assert (os.waitpid(pid, 0)[1], whole(tiny, grammar=grammar)) == (0, "ok")


@needs_sigterm
def test_sigterm_ends_the_server_in_the_middle_of_a_grammar(tiny_path):
    command = [sys.executable, "-m", "pykls", "serve", tiny_path, "-t", "1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        url = re.search(r"http://\S+/v1", process.stderr.readline())[0]
        client = openai.OpenAI(base_url=url, api_key="any", max_retries=0)
        ask(client, extra_body={"grammar": 'root ::= "ok"'})
        with ThreadPoolExecutor(1) as pool:
            stuck = pool.submit(ask, client, extra_body={"grammar": LEFT_RECURSIVE})
            time.sleep(0.3)
            process.send_signal(signal.SIGTERM)
        assert stuck.exception().status_code == 503
        assert "Traceback" not in process.stderr.read()
