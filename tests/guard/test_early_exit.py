"""Reasoning that ends early: once its answer has settled, or when its tokens are spent."""

import json
import random

import pytest
from click.testing import CliRunner

import pykls
from pykls.cli import cli
from pykls.engine.sequence import Sequence
from pykls.guard.trials import SURE, Trial
from tests.conftest import TINY
from tests.helpers.answers import QUESTION, from_events, streamed, whole
from tests.helpers.scripts import following, prose, says
from tests.helpers.tiny_models import write_model

CLOSING, BOX, ANSWER = b"</think>\n\n", b"\\boxed{", b"It is four."
STEPS = [b"Step " + prose(70, seed).strip() + b".\n\n" for seed in range(8)]
GREEDY = {"temperature": 0, "max_tokens": 1900}
STATED = "**Final Answer:** $\\boxed{4}$"
WAYS = [whole, streamed, from_events]


def reasoner(guesses, answer=ANSWER, steps=STEPS):
    """After so many steps it would put that guess in the box. It is unsure of a zero."""
    thought = b"<think>\n" + b"".join(steps) + CLOSING

    def script(text):
        before, closing, after = text.partition(CLOSING)
        if after.endswith(b"}$"):
            return says(b"")(b"")
        if BOX in after:
            guess = guesses[min(before.count(b"Step"), len(guesses)) - 1]
            logits = says(guess + b"}")(after.partition(BOX)[2])
            return logits | ({ord("x"): -1} if guess == b"0" else {})
        if after.startswith(b"**Final Answer:**"):
            return says(b"**Final Answer:** 4")(after)
        return says(answer)(after) if closing else says(thought)(text)

    return script


def rules(llm):
    return [alarm.rule for alarm in llm.last_report.alarms]


@pytest.mark.parametrize("way", WAYS)
def test_auto_closes_after_two_sure_trials_that_agree(scripted, way):
    llm = scripted(reasoner([b"0", b"7", b"4", b"4"]), reasoning_budget="auto")
    assert way(llm, **GREEDY) == (b"<think>\n" + b"".join(STEPS[:4]) + CLOSING + ANSWER).decode()
    report = llm.last_report
    assert (rules(llm), report.stop_cause) == (["settled"], "eos")
    assert report.discarded_tokens > 3 * len(CLOSING + BOX)


@pytest.mark.parametrize("guesses", [[b"0"], [b"1", b"2"] * 4, [b"far too long an answer"]])
def test_trials_that_never_settle_leave_the_answer_alone(scripted, guesses):
    llm = scripted(reasoner(guesses))
    stock = whole(llm, **GREEDY)
    assert llm.last_report.discarded_tokens == 0
    assert (whole(llm, reasoning_budget="auto", **GREEDY), rules(llm)) == (stock, [])
    assert llm.last_report.discarded_tokens > 0


def test_failing_trials_grow_rarer(scripted):
    steps = [prose(10, seed) + b"\n\n" for seed in range(150)]
    llm = scripted(reasoner([b"0"], steps=steps), guard=False, reasoning_budget="auto")
    whole(llm, **GREEDY)
    trials = llm.last_report.discarded_tokens / len(CLOSING + BOX + b"0")
    assert 5 < trials < 1800 / 64 / 2


@pytest.mark.parametrize("kind", ["attention", "recurrent", "hybrid"])
def test_a_trial_leaves_no_trace_in_the_models_memory(tmp_path, monkeypatch, kind):
    seen, advance = [], following(reasoner([b"0"], steps=STEPS[:3]))

    def spying(sequence, real):
        if len(sequence.tokens) == len(sequence.own_tokens):
            seen.append(real.tobytes())
        advance(sequence, real)

    monkeypatch.setattr(Sequence, "advance", spying)
    path = write_model(tmp_path / "m.gguf", kind)
    for budget in (None, "auto"):
        whole(llm := pykls.Llama(path, reasoning_budget=budget, **TINY), **GREEDY)
    assert llm.last_report.discarded_tokens > 0
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


@pytest.mark.parametrize("way", WAYS)
def test_a_spent_budget_ends_a_sentence_and_leads_to_the_answer(scripted, way):
    llm = scripted(reasoner([b"4"]), reasoning_budget=180)
    thought = b"<think>\n" + b"".join(STEPS[:2]).rstrip()
    assert way(llm, **GREEDY) == f"{thought.decode()}\n</think>\n\n{STATED}"
    text = way(llm, reasoning_budget_message="Time is up.", **GREEDY)
    assert text == f"{thought.decode()}\n\nTime is up.\n</think>\n\nIt is four."


def test_a_guess_is_stated_only_where_there_is_no_room_to_derive_it(scripted):
    llm = scripted(reasoner([b"0"]), reasoning_budget=180)
    assert whole(llm, **GREEDY).endswith("</think>\n\n**Final Answer:** 4")
    assert whole(llm, temperature=0, max_tokens=400).endswith(STATED.replace("4", "0"))


@pytest.mark.parametrize("guess", [b"def main(): pass", b"Tokyo", b'{"a": 1}', b"No", b"s[::-1]"])
def test_what_is_no_number_is_left_to_the_models_own_words(scripted, guess):
    llm = scripted(reasoner([guess]), reasoning_budget=180)
    assert whole(llm, **GREEDY).endswith(".\n</think>\n\nIt is four.")
    llm = scripted(reasoner([guess], b"".join(STEPS), STEPS[:1]))
    assert (len(whole(llm, temperature=0, max_tokens=290)), rules(llm)) == (290, [])


@pytest.mark.parametrize("guess", [b"-3.5", b"\\$18", b"C", b"\\text{B}"])
def test_a_number_or_an_option_is_stated(scripted, guess):
    llm = scripted(reasoner([guess]), reasoning_budget=180)
    assert whole(llm, **GREEDY).endswith(STATED.replace("4", guess.decode()))


def test_our_lead_never_meets_a_stop_string_or_takes_the_answers_room(scripted):
    llm = scripted(reasoner([b"4"]))
    assert whole(llm, stop=["Answer:"], reasoning_budget=180, **GREEDY).endswith("It is four.")
    assert whole(llm, temperature=0, max_tokens=30).partition("</think>\n\n")[2].startswith("4")


def test_any_limit_leaves_an_answer_and_a_stream_gets_the_same(scripted):
    llm = scripted(reasoner([b"4"]))
    for cap in random.Random(0).sample(range(50, 400), 8):
        text = whole(llm, temperature=0, max_tokens=cap)
        assert text.endswith(f"</think>\n\n{STATED}")
        assert len(text) <= cap
        assert streamed(llm, temperature=0, max_tokens=cap) == text


@pytest.mark.parametrize("way", WAYS)
def test_a_derivation_that_is_cut_off_ends_in_its_result(scripted, monkeypatch, way):
    # These models take a token for each byte.
    statement = "pykls.guard.early_exit._statement"
    monkeypatch.setattr(statement, lambda x: b"So $\\boxed{%s}$" % (x or b""))
    llm = scripted(reasoner([b"4"], b"".join(STEPS), STEPS[:1]))
    assert way(llm, temperature=0, max_tokens=290).endswith(".\n\nSo $\\boxed{4}$")
    assert (rules(llm), llm.last_report.stop_cause) == (["cut_off"], "length")

    llm = scripted(reasoner([b"0"], b"".join(STEPS), STEPS[:1]))
    assert (len(way(llm, temperature=0, max_tokens=290)), rules(llm)) == (290, [])


def test_a_settled_answer_beats_a_retry_on_a_loop(scripted):
    llm = scripted(reasoner([b"4"], steps=[b"Step one gives four. Let me check that. "] * 40))
    assert whole(llm, **GREEDY).endswith("</think>\n\nIt is four.")
    assert [alarm.remedy for alarm in llm.last_report.alarms] == ["close_reasoning"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stray", [b"and so on.</think>\n\n", b"<think>\nMore thought."])
def test_no_thought_or_tag_follows_our_closing_into_the_content(scripted, stray, stream):
    def script(text):
        before, closing, after = text.partition(CLOSING)
        if after.startswith(b"**Final Answer:**"):
            return says(b"**Final Answer:** It is four.")(after)
        if closing and not after.startswith(BOX):
            return says(ANSWER if b"and so on" in before else stray)(after)
        return reasoner([b"no short answer"])(text)

    llm = scripted(script, reasoning_budget=100, chat_format="pykls")
    content = (streamed if stream else whole)(llm, **GREEDY)
    assert content.removeprefix("**Final Answer:** ") == ANSWER.decode()
    assert rules(llm) == ["reasoning_budget", "stray_tag"]


def test_a_trial_ends_at_the_brace_that_matches():
    trial = Trial(b"", 0, b"", SURE)
    wants = [trial.hear(piece, -0.01) for piece in (b"\\frac{1", b"}{2", b"}}")]
    assert (wants, trial.answer) == ([True, True, False], b"\\frac{1}{2}")


def test_llama_gives_reasoning_and_calls_apart_in_our_format(scripted):
    call = b'<tool_call>{"name": "find", "arguments": {"who": "Ann"}}</tool_call>'
    llm = scripted(reasoner([b"0"], call, [b"Look her up."]), chat_format="pykls")
    tools = [{"type": "function", "function": {"name": "find", "parameters": {}}}]
    response = llm.create_chat_completion(QUESTION, tools=tools, tool_choice="auto", **GREEDY)
    (choice,), usage = response["choices"], response["usage"]
    (made,) = choice["message"]["tool_calls"]
    assert (made["function"]["name"], choice["finish_reason"]) == ("find", "tool_calls")
    assert json.loads(made["function"]["arguments"]) == {"who": "Ann"}
    assert choice["message"]["reasoning_content"] == "Look her up."
    thought = "<think>\nLook her up.</think>"
    assert usage["completion_tokens_details"] == {"reasoning_tokens": len(thought)}


@pytest.mark.parametrize("chat_format", [None, "pykls"])
def test_llama_honours_a_schema_and_a_call_that_must_be_made(tiny_path, chat_format):
    llm = pykls.Llama(tiny_path, chat_format=chat_format, **TINY)
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema |= {"additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    assert json.loads(whole(llm, response_format=form, seed=1)) == {"a": 1}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    response = llm.create_chat_completion(QUESTION, tools=tools, tool_choice="required", seed=1)
    (call,) = response["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"a": 1}


@pytest.mark.parametrize("budget", [-1, "Auto", 1.5, True])
def test_a_bad_budget_is_named(tiny, budget):
    with pytest.raises((TypeError, ValueError), match="reasoning_budget must be"):
        whole(tiny, reasoning_budget=budget)


def test_chat_exits_early_by_default_and_prints_the_answer_alone(scripted, tiny_path):
    def chat(script, *flags):
        scripted(script)
        command = ["chat", str(tiny_path), "-p", "Hi", "--temp", "0", "-t", "1", "-c", "2048"]
        return CliRunner().invoke(cli, [*command, *flags], standalone_mode=False)

    result = chat(reasoner([b"4"]))
    assert (result.stdout, result.return_value) == ("It is four.\n", 0)
    assert "once its answer had settled" in result.stderr
    for flags in (["--no-guard"], ["--reasoning-budget", "-1"]):
        assert "settled" not in chat(reasoner([b"4"]), *flags).stderr

    result = chat(reasoner([b"4"]), "--no-guard", "-n", "50")
    assert (result.stdout.strip(), result.return_value) == ("", 3)
    assert "gave no answer" in result.stderr
