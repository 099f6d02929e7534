"""Reasoning blocks of each shape, on a scripted model."""

import itertools
import json
from dataclasses import dataclass

import pytest
from click.testing import CliRunner
from llama_cpp import LlamaGrammar

from pykls import Guard
from pykls.chat.conversation import Conversation
from pykls.cli import cli
from pykls.sampling.params import SamplingParams
from tests.helpers.answers import QUESTION, from_events, streamed, whole
from tests.helpers.models import chat_model
from tests.helpers.scripts import prose, says
from tests.helpers.tiny_models import END, TEMPLATE, write_model

THOUGHT = b"Two and two make four. "
CYCLE = b"So the answer is four. Let me confirm that. Yes, that is right. "
ANSWER = b"It is four."
GREEDY = {"temperature": 0, "max_tokens": 1900}
# Templates of this kind refuse a chat that holds earlier reasoning.
STRICT = (
    "{% for m in messages if 'make four' in m.content or 'MARK' in m.content %}"
    "{{ raise_exception('raw reasoning') }}{% endfor %}"
)


@dataclass(frozen=True)
class Shape:
    """In `opening` and `closing`, the bytes from 0x10 on are the control tokens."""

    mark: str
    opening: bytes
    closing: bytes
    controls: tuple[str, ...] = ()
    prompt_end: str = ""

    def write(self, path):
        template = STRICT.replace("MARK", self.mark) + TEMPLATE + self.prompt_end
        return write_model(path, template=template, controls=self.controls)


SHAPES = {
    "think": Shape("</think>", b"<think>\n", b"</think>\n\n"),
    "opened by the template": Shape("</think>", b"", b"</think>\n\n", prompt_end="<think>\n"),
    "another tag": Shape("</seed:think>", b"<seed:think>", b"</seed:think>\n\n"),
    "Magistral": Shape("[THINK]", b"\x10", b"\x11", ("[THINK]", "[/THINK]")),
    "Gemma": Shape("<channel|>", b"\x10thought\n", b"\x11", ("<|channel>", "<channel|>")),
    "gpt-oss": Shape(
        "<|channel|>",
        b"\x10analysis\x11",
        b"\x12\x13assistant\x10final\x11",
        ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|return|>", "<|call|>"),
    ),
}


@pytest.fixture(scope="module", params=SHAPES)
def shape(request):
    return SHAPES[request.param]


@pytest.fixture(scope="module")
def path(shape, tmp_path_factory):
    return shape.write(tmp_path_factory.mktemp("reasoner") / "m.gguf")


def thinks(shape, forever=CYCLE * 99):
    """Answers once the block is closed, and otherwise goes on thinking."""

    def script(answer):
        if shape.closing in answer:
            return says(ANSWER)(answer.partition(shape.closing)[2])
        return says(shape.opening + THOUGHT + forever + shape.closing)(answer)

    return script


@pytest.mark.parametrize("way", [whole, streamed, from_events])
def test_a_cycle_in_thinking_is_closed_once_and_an_answer_follows(scripted, shape, path, way):
    llm = scripted(thinks(shape), path)
    text, report = way(llm, **GREEDY), llm.last_report
    assert text.endswith(ANSWER.decode())
    assert THOUGHT.decode() in text
    assert len(text) < 400
    remedies = [alarm.remedy for alarm in report.alarms]
    assert (remedies[0], remedies.index("close_reasoning")) == ("resample", len(remedies) - 1)
    assert report.stop_cause == "eos"


def test_the_marker_comes_after_resampling_and_only_in_thinking(scripted):
    def heeds(answer):
        if b"Stop!" in answer:
            return says(b" Four.</think>" + ANSWER)(answer.partition(b"Stop!")[2])
        return thinks(SHAPES["think"])(answer)

    llm = scripted(heeds, guard=Guard(marker="Stop!"), n_ctx=4096)
    assert whole(llm, temperature=0).endswith("\n\nStop! Four.</think>It is four.")
    assert [alarm.remedy for alarm in llm.last_report.alarms] == ["resample", "resample", "marker"]
    assert llm.last_report.stop_cause == "eos"

    for script, marker in ((heeds, None), (says(CYCLE * 99), "Stop!")):
        llm = scripted(script, guard=Guard(marker=marker), n_ctx=4096)
        whole(llm, temperature=0)
        assert "marker" not in {alarm.remedy for alarm in llm.last_report.alarms}


def test_nothing_is_written_into_thinking_under_a_grammar(scripted):
    llm = scripted(thinks(SHAPES["think"]), reasoning_budget=10)
    text = whole(llm, grammar=LlamaGrammar.from_string("root ::= [^/]*"), **GREEDY)
    assert (("Wait" in text), llm.last_report.stop_cause) == (False, "gave_up")


def test_healthy_thinking_is_left_alone_until_the_answer_needs_its_room(scripted, shape, path):
    llm = scripted(thinks(shape, prose(500)), path)
    assert prose(500).decode() in whole(llm, **GREEDY)
    assert (llm.last_report.alarms, llm.last_report.stop_cause) == ([], "eos")

    choice = llm.create_chat_completion(QUESTION, temperature=0, max_tokens=400)["choices"][0]
    (alarm,) = llm.last_report.alarms
    assert (alarm.position, alarm.remedy, alarm.rule) == (
        300,
        "close_reasoning",
        "reasoning_budget",
    )
    assert choice["message"]["content"].endswith(ANSWER.decode())
    assert (choice["finish_reason"], llm.last_report.stop_cause) == ("stop", "eos")

    for cap in (60, 127):
        assert whole(llm, temperature=0, max_tokens=cap).endswith(ANSWER.decode())


@pytest.mark.parametrize("budget", [0, 12])
def test_a_budget_holds_without_the_guard(scripted, shape, path, budget):
    llm = scripted(thinks(shape), path, guard=False, reasoning_budget=budget)
    text = whole(llm, **GREEDY)
    assert text.endswith(ANSWER.decode())
    assert ("Two and" in text, "make" in text) == (budget > 0, False)


def test_a_closing_never_splits_a_character(scripted):
    budget = len(THOUGHT) + 98
    llm = scripted(
        thinks(SHAPES["think"], "思考".encode() * 30), guard=False, reasoning_budget=budget
    )
    written = bytes(itertools.takewhile(END.__ne__, llm.generate([1], temp=0)))
    assert written.decode().endswith("思考\n</think>\n\nIt is four.")


def test_a_loop_after_thinking_never_reopens_the_block(scripted):
    llm = scripted(says(b"<think>Easy.</think>" + CYCLE * 99))
    assert whole(llm, **GREEDY).startswith("<think>Easy.</think>So the answer is four.")
    assert min(alarm.rewound_to for alarm in llm.last_report.alarms) >= len("<think>Easy.</think>")


def test_chat_keeps_thinking_out_of_the_history(scripted, shape, path):
    scripted(thinks(shape, b""))
    conversation = Conversation(chat_model(path), None, SamplingParams(0), None, print)
    for question in ("Two and two?", "Are you sure?"):
        assert list(conversation.ask(question))[-1].report.stop_cause == "eos"
        assert THOUGHT.decode() in conversation.answer
        assert conversation.reply == ANSWER.decode()


def test_template_variables_come_from_the_model_and_the_call(scripted, tmp_path):
    path = write_model(tmp_path / "m.gguf", template="{{ a }} {{ b }}")
    llm = scripted(says(b"Hi"), path, chat_template_kwargs={"a": 1, "b": 2})
    assert (whole(llm), bytes(llm.input_ids[:3].tolist())) == ("Hi", b"1 2")
    for way in (whole, streamed, from_events):
        assert way(llm, chat_template_kwargs={"b": 3}) == "Hi"
        assert bytes(llm.input_ids[:3].tolist()) == b"1 3"
    with pytest.raises(ValueError, match="cannot set messages"):
        whole(llm, chat_template_kwargs={"messages": []})
    with pytest.raises(TypeError, match="must map names"):
        whole(llm, chat_template_kwargs="a=1")


@pytest.fixture
def chat(scripted, tiny_path):
    def run(script, *flags):
        scripted(script)
        command = ["chat", str(tiny_path), "-p", "Hi", "--temp", "0", "-t", "1", *map(str, flags)]
        return CliRunner().invoke(cli, command, catch_exceptions=False)

    return run


def test_chat_flags_choose_the_template_and_the_thinking(chat, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_bytes(
        b"\xef\xbb\xbfQ\r\n{% if enable_thinking or force %}<think>{% endif %}\r\n"
    )
    script = thinks(SHAPES["opened by the template"], b"")

    def answer(*flags):
        return json.loads(chat(script, "--chat-template-file", template, "--json", *flags).stdout)

    assert "reasoning" not in answer("--reasoning", "off")
    thought = answer("--reasoning", "on")
    assert answer()["reasoning"] == thought["reasoning"]
    assert thought["reasoning"] == THOUGHT.decode().strip()
    assert thought["text"] == thought["answer"] == "It is four."
    assert answer("--reasoning", "on", "--reasoning-budget", 3)["reasoning"] == "Two"
    forced = answer("--reasoning", "off", "--chat-template-kwargs", '{"force": true}')
    assert forced["reasoning"] == ""


def test_bad_template_flags_are_named(chat, tmp_path):
    assert "JSON object" in chat(says(b"Hi"), "--chat-template-kwargs", "[1]").stderr
    for content, cause in (("{% if", "not valid"), (" ", "empty"), ("x" * 2**21, "1 MiB")):
        (tmp_path / "t.jinja").write_text(content)
        with pytest.raises(ValueError, match=cause):
            chat(says(b"Hi"), "--chat-template-file", tmp_path / "t.jinja")


def test_chat_plots_the_course_of_an_answer(chat, tmp_path):
    result = chat(thinks(SHAPES["think"]), "--plot", tmp_path / "trace.svg")
    assert "its reasoning was closed" in result.stderr
    picture = (tmp_path / "trace.svg").read_text()
    assert all(label in picture for label in ("phrases", "resample", "close_reasoning"))
