"""Templates get their messages in the spelling that they read, as from llama-server."""

import pytest

from pykls.chat import jinja
from pykls.chat.formatter import Formatter
from pykls.chat.reasoning import delimiters_of
from tests.helpers.models import chat_model
from tests.helpers.templates import HARMONY, call, template
from tests.helpers.tiny_models import START, TEMPLATE, write_model

SYSTEM, USER = {"role": "system", "content": "S"}, {"role": "user", "content": "U"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [call("f", '{"a":1}')]}
THINKING = {"role": "assistant", "content": "A", "reasoning_content": "R"}
PARTS = {"role": "user", "content": [{"type": "text", "text": each} for each in "ab"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def calls(body):
    return "{{ tools | map(attribute='function.name') | join }};" + each(
        "{{ m.content }}{% for c in m.tool_calls %}" + body + "{% endfor %}"
    )


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (each("{{ raise_exception('No') if m.role == 'system' }}{{ m.content }}"), [SYSTEM], None),
        (
            each("{{ raise_exception('No') if m.role == 'system' }}[{{ m.content }}]"),
            [SYSTEM, USER],
            "[S\nU]",
        ),
        (each("{{ m.role }} {{ m.content }}"), [SYSTEM | {"role": "developer"}], "system S"),
        ("{% set a = [] %}" + each("{{ a.append(m.content) or '' }}") + "{{ a[0] }}", [USER], "U"),
        ("{% for t in tools %}x{% endfor %}{% for t in none %}x{% endfor %}", [USER], ""),
        ("{{ 'a' + absent.deeper }}{{ tools is defined }}", [USER], "aFalse"),
        ("{{ ('<' | safe) + '>' }}", [USER], "<>"),
        (each("{{ m.content }}"), [PARTS], "a\nb"),
        (each("{{ m.content if m.content is string else m.content[0].text }}"), [PARTS], "a\nb"),
        (each("{% for p in m.content %}<{{ p.text }}>{% endfor %}"), [USER, PARTS], "<U><a><b>"),
        (each("{{ m.thinking }}{{ m.content }}"), [USER, THINKING], "URA"),
        ("{{ messages | map(attribute='content') | tojson }}", [USER], '["U"]'),
    ],
)
def test_messages_are_adapted(source, messages, expected):
    if expected is None:
        with pytest.raises(ValueError, match="template failed: No"):
            Formatter(source).render(messages)
    else:
        assert Formatter(source).render(messages) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ c.function.arguments | tojson }}", '{"a": 1}'),
        ("{{ c.function.arguments }}", '{"a":1}'),
        ("{{ '' + c.function.arguments }}", '{"a":1}'),
        ("{{ c.function.arguments | tojson if m.content is none }}", 'None{"a": 1}'),
    ],
)
def test_arguments_come_as_an_object_or_as_the_clients_text(body, expected):
    assert Formatter(calls(body)).render([USER, CALLING], TOOLS) == f"f;U{expected}"


def test_arguments_that_are_no_json_are_named_as_the_cause():
    broken = CALLING | {"tool_calls": [call("f", '{"a":')]}
    with pytest.raises(ValueError, match="call of f are no JSON object"):
        Formatter(template("keys and values")).render([USER, broken], TOOLS)


def test_llama_servers_variables_have_their_other_spellings():
    source = "{{ enable_thinking }} {{ reasoning_strength }} {{ clear_thinking }}"
    formatter = Formatter(each("{{ m.content }}") + source)
    assert formatter.render([USER]) == "UTrue  "
    assert Formatter(source + each("{{ m.content }}")).render([USER]) == "False  U"  # no switch
    variables = {"reasoning_effort": "none", "preserve_reasoning": True}
    assert formatter.render([USER], (), variables) == "UFalse none False"


def test_a_template_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(jinja, "MAX_SECONDS", 0.01)
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(ValueError, match="took more than"):
        Formatter(endless).render([USER])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(think=("<ponder>\n", "\n</ponder>\n")), (b"<ponder>", b"</ponder>", b"")),
        (template(think=("<a>", "<b>"), prompt_end="<a>"), (b"<a>", b"<b>", b"")),
        (template(think=("<a>", "<b>then<c>")), (b"<a>", b"<b>", b"<c>")),
        (HARMONY, (b"<|channel|>analysis<|message|>", b"<|end|>", b"<|message|>")),
        (TEMPLATE, (b"<think>", b"</think>", b"")),
        ("{% if", (b"<think>", b"</think>", b"")),
    ],
)
def test_the_delimiters_of_reasoning_are_learned(source, expected):
    found = delimiters_of(source)[0]
    assert (found.opening, found.closing, found.handover) == expected


def spelled(llm, *arguments, **options):
    return llm.vocab.spell_all(llm.chat_prompt(*arguments, **options).tokens).decode()


def test_a_files_template_for_tools_is_used_with_them(tmp_path):
    keys = {"tokenizer.chat_template.tool_use": calls("") + "!"}
    llm = chat_model(write_model(tmp_path / "m.gguf", template=each("{{ m.content }}"), keys=keys))
    assert (spelled(llm, [USER]), spelled(llm, [USER], TOOLS)) == ("U", "f;U!")


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_model_that_wants_a_start_token_gets_one(tmp_path, start):
    keys = {"tokenizer.ggml.add_bos_token": True}
    llm = chat_model(write_model(tmp_path / "m.gguf", template=start + "a", keys=keys))
    assert llm.chat_prompt([USER]).tokens == [START, ord("a")]


@pytest.mark.parametrize(
    ("source", "last", "ending"),
    [
        (template(), {"content": "It is"}, "assistant\n<mull></mull>It is"),
        (template(), {"content": "<mull>So"}, "assistant\n<mull>So"),
        (TEMPLATE + ":", {"content": "It is"}, "assistant\n:It is"),
        (template(), THINKING, "assistant\n<mull>R</mull>A"),
        (template(), THINKING | {"content": ""}, "assistant\n<mull>R"),
        (template(prompt_end="<mull>"), {"content": "It is"}, "assistant\n<mull></mull>It is"),
        (HARMONY, {"content": "It is"}, "assistant<|channel|>final<|message|>It is"),
    ],
)
def test_a_final_answer_is_continued(tmp_path, source, last, ending):
    llm = chat_model(write_model(tmp_path / "m.gguf", template=source))
    assert spelled(llm, [USER, {"role": "assistant"} | last], continues=True).endswith(ending)
