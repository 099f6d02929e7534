"""The guard, through the public interface, on scripted logits."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
from answers import QUESTION, from_events, replay, streamed, whole
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from llama_cpp import LlamaGrammar, LogitsProcessorList, StoppingCriteriaList
from scripts import ESCAPE, INTRO, LOOP, loops, prose, says
from tiny_models import END

from pykls import Alarm, Done, Filter, Guard, Llama, Retract, Text
from pykls.decoding.loop import MAX_HELD_TOKENS

GREEDY = {"temperature": 0, "max_tokens": 1000}
WAYS = [whole, streamed, from_events]


def noting(script, lengths):
    def noted(answer):
        lengths.append(len(answer))
        return script(answer)

    return noted


@pytest.mark.parametrize("way", WAYS)
def test_a_loop_is_rewound_and_the_answer_ends(scripted, way):
    llm = scripted(loops())
    text = way(llm, **GREEDY).encode()
    report = llm.last_report
    assert text.startswith(INTRO)
    assert text.endswith(ESCAPE)
    assert text.count(LOOP) < 8
    assert report.stop_cause == "eos"
    assert report.decoded_tokens - report.discarded_tokens == len(text)
    assert report.discarded_tokens == sum(a.position - a.rewound_to for a in report.alarms) > 0


def test_without_the_guard_the_loop_meets_the_cap(scripted):
    llm = scripted(loops(), guard=False)
    assert len(whole(llm, **GREEDY)) == 1000
    assert (llm.last_report.alarms, llm.last_report.stop_cause) == ([], "length")


@pytest.mark.parametrize("retries", [0, 3])
@pytest.mark.parametrize("stream", [False, True])
def test_with_no_way_out_it_gives_up_within_its_budget(scripted, retries, stream):
    llm = scripted(loops(escape=None), guard=Guard(max_retries=retries))
    response = llm.create_completion("Q", stream=stream, **GREEDY)
    choices = [chunk["choices"][0] for chunk in (response if stream else [response])]
    text, report = "".join(choice["text"] for choice in choices).encode(), llm.last_report
    assert [alarm.remedy for alarm in report.alarms] == ["resample"] * retries + ["give_up"]
    assert (report.stop_cause, choices[-1]["finish_reason"]) == ("gave_up", "length")
    assert text.startswith(INTRO + LOOP[:-2])
    assert len(text) < len(INTRO + LOOP * 2)
    assert report.decoded_tokens < (retries + 1) * 250


def test_max_tokens_and_usage_count_kept_tokens(scripted):
    llm = scripted(loops(escape=b"G" + prose(900)))
    response = llm.create_completion("Q", temperature=0, max_tokens=400)
    assert len(response["choices"][0]["text"]) == response["usage"]["completion_tokens"] == 400
    assert llm.last_report.decoded_tokens > 500
    assert llm.last_report.stop_cause == "length"


def test_events_show_the_loop_and_then_take_it_back(scripted):
    llm = scripted(loops())
    events = list(llm.stream_events(QUESTION, **GREEDY))
    kinds = [kind for kind, _ in itertools.groupby(map(type, events))]
    assert kinds == [Text, Alarm, Retract, Text, Done]
    assert events[-1].report == llm.last_report
    assert replay(events) == whole(llm, **GREEDY)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    loop=st.sampled_from([LOOP, "é€🙂 und so ".encode(), b"\xf0\x9f broken \xff "]),
    escape=st.sampled_from([None, ESCAPE, "G🙂🙂 fin".encode()]),
    stop=st.lists(
        st.sampled_from(["luck", "ood", "seal!", "🙂 f", "again. G", "shop"]), max_size=2
    ),
    max_tokens=st.integers(1, 400),
    temperature=st.sampled_from([0, 0.01]),
)
def test_events_add_up_to_the_whole_answer(scripted, loop, escape, stop, max_tokens, temperature):
    llm = scripted(loops(escape, loop=loop))
    options = {"stop": stop, "max_tokens": max_tokens, "temperature": temperature, "seed": 5}
    text, report = whole(llm, **options), llm.last_report
    assert from_events(llm, **options) == text
    assert llm.last_report == report


def test_events_never_flash_a_stop_string(scripted):
    events = list(scripted(says(b"one ST two STOP three")).stream_events(QUESTION, stop="STOP"))
    assert not any(isinstance(event, Retract) for event in events)
    assert (replay(events), events[-1].report.stop_cause) == ("one ST two ", "stop")


def test_a_healthy_stream_holds_nothing_back(scripted):
    lengths = []
    llm = scripted(noting(says(prose(300)), lengths))
    for sent, _ in enumerate(itertools.islice(llm.generate([1], temp=0), 300)):
        assert lengths[-1] == sent


def test_a_stream_holds_a_bounded_number_of_tokens(scripted):
    # Most of it repeats, which is suspect for ever, but not enough for this guard.
    text = b"".join(b"the same old story, told again" + prose(16, i) for i in range(20))
    lengths = []
    llm = scripted(noting(says(text), lengths), guard=Guard(sensitivity=0.1))
    tokens = itertools.islice(llm.generate([1], temp=0), len(text))
    held = [lengths[-1] + 1 - sent for sent, _ in enumerate(tokens)]
    assert max(held) == MAX_HELD_TOKENS


def test_generate_ends_when_the_guard_gives_up(scripted):
    llm = scripted(loops(escape=None))
    assert bytes(llm.generate([1], temp=0)).startswith(INTRO)
    assert llm.last_report.stop_cause == "gave_up"


def test_grammar_state_follows_a_rewind_inside_an_open_string(scripted):
    llm = scripted(loops(intro=b'{"advice": "', escape=b'Good luck!"}'))
    text = whole(llm, response_format={"type": "json_object"}, **GREEDY)
    assert llm.last_report.alarms
    assert json.loads(text)["advice"].endswith("Good luck!")


def test_a_grammar_that_counts_is_wound_back_exactly(scripted):
    llm = scripted(lambda answer: {ord("a"): 0, ord("b"): -0.1, ord("c"): -0.1, ord("d"): -0.1})
    text = whole(llm, grammar=LlamaGrammar.from_string('root ::= [a-d]{300} "!"'), **GREEDY)
    assert llm.last_report.alarms
    assert (len(text), text[-1], llm.last_report.stop_cause) == (301, "!", "eos")


def test_with_a_logits_processor_the_guard_only_watches(scripted):
    lengths = []
    processors = LogitsProcessorList([lambda ids, scores: lengths.append(len(ids)) or scores])
    llm = scripted(loops())
    assert len(whole(llm, logits_processor=processors, **GREEDY)) == 1000
    assert set(np.diff(lengths)) == {1}
    assert {
        (alarm.remedy, alarm.position - alarm.rewound_to) for alarm in llm.last_report.alarms
    } == {("none", 0)}

    insisting = scripted(loops(), guard=Guard())
    assert whole(insisting, logits_processor=processors, **GREEDY).endswith(ESCAPE.decode())


def test_logit_bias_holds_during_a_retry_and_does_not_disarm_the_guard(scripted):
    llm = scripted(loops())
    assert "G" not in whole(llm, logit_bias={ESCAPE[0]: -100}, **GREEDY)
    assert llm.last_report.stop_cause == "gave_up"


def test_stopping_criteria_end_a_whole_answer_at_once(scripted):
    lengths = []
    llm = scripted(noting(says(prose(500)), lengths))
    once = StoppingCriteriaList([lambda ids, logits: len(lengths) == 11 and logits.max() == 0])
    choice = llm.create_completion("Q", stopping_criteria=once, **GREEDY)["choices"][0]
    assert (choice["text"].encode(), choice["finish_reason"]) == (prose(500)[:10], "stop")
    assert len(lengths) == 11


def babbles_when_sampled(answer):
    return {END: 0} if len(answer) > 300 else {ord("a"): 0} | dict.fromkeys(b"bcdefghijk", -0.1)


def test_a_greedy_retry_depends_on_the_prompt_and_not_on_the_seed(scripted):
    llm = scripted(babbles_when_sampled)
    texts = [
        llm.create_completion(prompt, seed=seed, **GREEDY)["choices"][0]["text"]
        for prompt, seed in [("Q", 1), ("Q", 2), ("R", 1)]
    ]
    assert texts[0] == texts[1] != texts[2]


def test_each_retry_draws_differently(scripted):
    tries = []

    def relapses(answer):
        if len(answer) == 30:
            tries.append(answer)
        return babbles_when_sampled(answer) if len(answer) < 30 else {ord("a"): 0}

    llm = scripted(relapses)
    whole(llm, **GREEDY)
    assert len(set(tries)) == len(tries) > 1


def relapsing_after(length):
    """Loops at once when greedy. A sampled try writes `length` sound bytes, and then loops."""
    sound = b"G" + prose(length)
    return lambda answer: (
        says(sound + LOOP * 99)(answer)
        if answer[:1] == b"G"
        else {97: 0} | ({} if answer else {sound[0]: -0.01})
    )


def test_a_try_that_soon_relapses_is_dropped_whole_and_a_late_relapse_is_not(scripted):
    for length, is_dropped in [(200, True), (600, False)]:
        llm = scripted(relapsing_after(length))
        whole(llm, **GREEDY)
        relapse = next(alarm for alarm in llm.last_report.alarms if alarm.position > length)
        assert (relapse.rewound_to == 0) == is_dropped


def test_the_cap_is_no_alarm_unless_it_cuts_off_a_retry_that_is_repeating(scripted):
    llm = scripted(relapsing_after(300))
    for cap, last_alarm_at_cap in [(100, False), (300, False), (370, True)]:
        whole(llm, temperature=0, max_tokens=cap)
        assert any(alarm.position == cap for alarm in llm.last_report.alarms) == last_alarm_at_cap


def test_one_seed_gives_one_text_in_two_processes(tiny_path):
    program = f"""
import pykls
llm = pykls.Llama({str(tiny_path)!r}, verbose=False, n_ctx=1024)
options = dict(temperature=0.5, top_k=1, seed=9, max_tokens=600, logit_bias={{97: 40, 98: 39}})
text = llm("Go", **options)["choices"][0]["text"]
assert llm.last_report.alarms
print(ascii(text), llm.last_report)
"""
    first, second = (subprocess.check_output([sys.executable, "-c", program]) for _ in range(2))
    assert first == second


def test_nan_logits_get_a_diagnosis_and_leave_no_trace(scripted):
    broken = [True]
    llm = scripted(
        lambda answer: dict.fromkeys(range(END), np.nan) if broken else says(b"fine")(answer),
        kls=Filter.from_gains(0.9),
    )
    with pytest.raises(RuntimeError, match="NaN"):
        whole(llm, **GREEDY)
    broken.clear()
    assert whole(llm, **GREEDY) == "fine"


def test_a_handler_with_several_completions_gets_one_report(scripted):
    def twice(llama, **_):
        llama.create_completion("Q", **GREEDY)
        return llama.create_completion("R", temperature=0, max_tokens=5)

    llm = scripted(loops(), chat_handler=twice)
    llm.create_chat_completion(QUESTION)
    assert llm.last_report.alarms
    assert llm.last_report.stop_cause == "length"


def test_events_come_from_a_handler_that_decodes_nothing(tiny):
    tiny.chat_handler = lambda **_: iter([{"choices": [{"delta": {"content": "canned"}}]}])
    assert from_events(tiny) == "canned"


@pytest.mark.parametrize(
    ("attempt", "error", "cause"),
    [
        (lambda: Guard(sensitivity=0), ValueError, "sensitivity must be a number from 0.1 to 10"),
        (lambda: Guard(max_retries=-1), ValueError, "max_retries"),
        (lambda: Guard(marker="Wait"), NotImplementedError, "marker"),
        (Guard.paper, NotImplementedError, "paper"),
        (lambda: Llama("m.gguf", exact=True), NotImplementedError, "exact"),
        (lambda: Llama("m.gguf", guard="yes"), TypeError, "guard"),
    ],
)
def test_bad_and_unbuilt_options_raise(attempt, error, cause):
    with pytest.raises(error, match=cause):
        attempt()
