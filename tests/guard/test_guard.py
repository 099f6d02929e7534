"""The guard, through the public interface, on scripted logits."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from llama_cpp import LogitsProcessorList, StoppingCriteriaList

from pykls import Alarm, Done, Filter, Guard, Llama, Retract, Text
from pykls.engine.retry_penalty import RetryPenalty
from pykls.guard.remedy import SamplingOverride
from tests.helpers.answers import QUESTION, ask, from_events, replay, streamed, whole
from tests.helpers.models import last_logits
from tests.helpers.scripts import ESCAPE, INTRO, LOOP, SERVICES, loops, prose, says
from tests.helpers.tiny_models import END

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
    assert text == INTRO + LOOP + ESCAPE
    assert report.stop_cause == "eos"
    assert report.decoded_tokens - report.discarded_tokens == len(text)
    assert [(alarm.remedy, alarm.rule) for alarm in report.alarms] == [("resample", "loop")]


def test_without_the_guard_the_loop_meets_the_cap(scripted):
    llm = scripted(loops(), guard=False)
    assert len(whole(llm, **GREEDY)) == 1000
    assert (llm.last_report.alarms, llm.last_report.stop_cause) == ([], "length")


def complete(llm, stream, **options):
    response = llm.create_completion("Q", stream=stream, **GREEDY | options)
    choices = [chunk["choices"][0] for chunk in (response if stream else [response])]
    return "".join(choice["text"] for choice in choices).encode(), choices[-1]["finish_reason"]


def remedies(llm):
    return [alarm.remedy for alarm in llm.last_report.alarms]


@pytest.mark.parametrize("retries", [0, 1, 4])
@pytest.mark.parametrize("stream", [False, True])
def test_with_no_way_out_it_wraps_up_after_a_sentence(scripted, retries, stream):
    llm = scripted(loops(escape=None), guard=Guard(max_retries=retries))
    text, reason = complete(llm, stream, max_tokens=2000)
    assert remedies(llm) == ["resample"] * min(retries, 2) + ["wrap_up"]
    assert (llm.last_report.stop_cause, reason) == ("wrapped_up", "length")
    assert text.rstrip() == (INTRO + LOOP).rstrip()


@pytest.mark.parametrize("cap", [500, 900, 1900])
def test_what_is_erased_has_a_budget_of_its_own(scripted, cap):
    llm = scripted(loops(escape=b"G" + prose(cap - 100)), guard=Guard(max_retries=100))
    assert complete(llm, False, max_tokens=cap)[1] == "stop"

    llm = scripted(loops(escape=None), guard=Guard(max_retries=100))
    assert complete(llm, False, max_tokens=cap)[1] == "length"
    retries = llm.last_report.alarms[:-1]
    assert 0 < sum(alarm.position - alarm.rewound_to for alarm in retries) <= 2 * cap


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_model_that_leaves_by_itself_gets_its_own_answer(scripted, way, temperature):
    meant = INTRO + LOOP * 70 + b"Then: "

    def script(answer):
        if len(answer) < len(meant):
            return {meant[len(answer)]: 0}
        return dict.fromkeys(b"abcdefgh", 0) if len(answer) < len(meant) + 20 else {END: 0}

    options = {"temperature": temperature, "seed": 3, "max_tokens": 1900}
    expected, llm = way(scripted(script, guard=False), **options), scripted(script)
    assert way(llm, **options) == expected
    assert (remedies(llm), llm.last_report.stop_cause) == ([], "eos")
    assert llm.last_report.discarded_tokens > 50 * len(LOOP)


def test_looking_ahead_reads_batches_and_leaves_stocks_bits(scripted):
    def run(guard):
        llm = scripted(says(INTRO + LOOP * 70 + ESCAPE), guard=guard)
        events = list(llm.stream_events(QUESTION, temperature=0))
        return last_logits(llm), llm._trace.accepted, any(type(each) is Retract for each in events)

    (ours, batched, retracts), (stocks, _, _) = run(True), run(False)
    assert (batched > 40 * len(LOOP), retracts) == (True, False)
    assert ours.tobytes() == stocks.tobytes()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cap", [900, 1900])
def test_alike_sections_are_left_alone_even_if_the_cap_cuts_them(scripted, way, cap):
    llm = scripted(says(SERVICES.encode()))
    assert way(llm, temperature=0, max_tokens=cap) == SERVICES[:cap]
    assert remedies(llm) == []


def numbered(items):
    return "".join(f"{number}. {item}\n" for number, item in enumerate(items, 1))


@pytest.mark.parametrize("way", WAYS)
def test_lines_that_were_asked_for_are_kept(scripted, way):
    question, line = ask("Write it 20 times, numbered."), "I will not talk in class."
    llm = scripted(says(numbered([line] * 20).encode()))
    assert (way(llm, question, **GREEDY), remedies(llm)) == (numbered([line] * 20), [])
    assert way(llm, question, temperature=0, max_tokens=500) == numbered([line] * 20)[:500]


def test_lines_that_were_asked_for_flow_as_they_are_written(scripted):
    lengths = []
    llm = scripted(noting(says(LOOP * 60), lengths))
    chunks = llm.create_chat_completion(ask("Say it 60 times"), stream=True, **GREEDY)
    assert (
        max(lengths[-1] - sent for sent, _ in enumerate(itertools.islice(chunks, 700)) if lengths)
        < 200
    )


def test_every_sound_item_is_kept_and_no_repeat(scripted):
    ideas = ["A cake with a message.", "A show of old photos."]
    ideas += [
        f"A table where guests can make their own {each}." for each in ("cards", "hats", "flags")
    ]
    llm = scripted(says(numbered(ideas + ideas[3:] * 30).encode()), guard=Guard(max_retries=0))
    text = whole(llm, ask("List 40 ideas for a party."), temperature=0, max_tokens=1500)
    assert text == numbered(ideas).rstrip()


@pytest.mark.parametrize(
    "question",
    ["Write an email to Carol.", "How do I schedule a cron job?", "A poem about 300 Spartans."],
)
def test_no_word_or_number_in_a_request_excuses_a_loop_in_mid_answer(scripted, question):
    earlier = [*ask("Write it 500 times."), {"role": "assistant", "content": "No."}]
    assert (
        whole(scripted(loops()), earlier + ask(question), **GREEDY).encode()
        == INTRO + LOOP + ESCAPE
    )


def test_labels_that_the_cap_cuts_are_kept(scripted):
    labels = b"".join([b"spam\n", b"ham\n"][n * n % 7 > 2] for n in range(240))
    question = ask("Label these:\n" + "\n".join("abcdef" * 40))
    assert (
        whole(scripted(says(labels)), question, temperature=0, max_tokens=800)
        == labels[:800].decode()
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_sentence_that_never_ends_is_cut_where_it_began_to_repeat(scripted, stream):
    llm = scripted(says(INTRO + b"I came, and " + b"I saw the sea, and " * 99))
    text, reason = complete(llm, stream)
    assert (text.count(b"I saw the sea"), reason) == (1, "length")


def test_a_retry_that_falls_into_another_loop_is_rewound_at_once(scripted):
    padding = b"Get the valve a new seal today. "
    llm = scripted(loops(escape=padding * 9))
    assert whole(llm, temperature=0, max_tokens=1900).count(padding.decode().strip()) <= 1
    assert llm.last_report.stop_cause == "wrapped_up"


@pytest.mark.parametrize("stream", [False, True])
def test_one_certain_token_gets_its_tries_and_then_a_diagnosis(scripted, stream):
    llm = scripted(lambda answer: {ord("a"): 50}, guard=Guard(max_retries=2))
    _, reason = complete(llm, stream, max_tokens=2000)
    assert remedies(llm)[-1] == "give_up"
    assert (llm.last_report.stop_cause, reason) == ("gave_up", "length")


def test_a_stream_finishes_the_long_sentence_that_it_has_begun(scripted):
    llm = scripted(
        says(b"We need to check the valve again, and then to replace all its seals. " * 99)
    )
    assert complete(llm, True, max_tokens=2000)[0].rstrip().endswith(b"seals.")


def test_a_retrys_penalty_leaves_the_chance_of_an_ending_alone():
    penalty = RetryPenalty(
        list(b"ab " * 9),
        6,
        0,
        SamplingOverride(9, 1, penalty=4),
        lambda token: bytes([token]),
        END.__eq__,
    )
    logits = np.full(END + 1, -40, dtype=np.float32)
    logits[[*b"ac", END]] = 2, 0, -1
    before, after = (
        np.exp(each) / np.exp(each).sum()
        for each in (logits, penalty(np.array(list(b"ab ab ")), logits))
    )
    assert after[END] == pytest.approx(before[END])
    assert after[ord("c")] > after[ord("a")]


def test_max_tokens_and_usage_count_kept_tokens(scripted):
    llm = scripted(loops(escape=b"G" + prose(700)))
    response = llm.create_completion("Q", temperature=0, max_tokens=1900)
    assert len(response["choices"][0]["text"]) == response["usage"]["completion_tokens"] > 700
    assert llm.last_report.decoded_tokens > 1000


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
    assert (llm.last_report.alarms, llm.last_report.stop_cause) == (
        report.alarms,
        report.stop_cause,
    )


def test_events_never_flash_a_stop_string(scripted):
    events = list(scripted(says(b"one ST two STOP three")).stream_events(QUESTION, stop="STOP"))
    assert not any(isinstance(event, Retract) for event in events)
    assert (replay(events), events[-1].report.stop_cause) == ("one ST two ", "stop")


def test_a_healthy_stream_holds_nothing_back(scripted):
    lengths = []
    llm = scripted(noting(says(prose(300)), lengths))
    for sent, _ in enumerate(itertools.islice(llm.generate([1], temp=0), 300)):
        assert lengths[-1] == sent


def test_a_stream_holds_back_no_further_than_the_last_new_word(scripted):
    # Each line is a repeat but for its first word.
    text = b"".join(
        prose(6, seed).replace(b" ", b"x") + b" " + INTRO * 2 + b"\n" for seed in range(45)
    )
    lengths = []
    llm = scripted(noting(says(text), lengths), n_ctx=8192)
    tokens = itertools.islice(llm.generate([1], temp=0), len(text))
    held = [lengths[-1] + 1 - sent for sent, _ in enumerate(tokens)]
    assert len(INTRO) < max(held) <= text.index(b"\n") + 2


def test_generate_ends_when_the_guard_ends_the_answer(scripted):
    llm = scripted(loops(escape=None))
    assert bytes(llm.generate([1], temp=0)).startswith(INTRO.strip())
    assert llm.last_report.stop_cause == "wrapped_up"


def test_with_a_logits_processor_the_guard_only_watches(scripted):
    lengths = []
    processors = LogitsProcessorList([lambda ids, scores: lengths.append(len(ids)) or scores])
    llm = scripted(loops())
    assert len(whole(llm, logits_processor=processors, **GREEDY)) == 1000
    assert set(np.diff(lengths)) == {1}
    assert {
        (alarm.remedy, alarm.position - alarm.rewound_to) for alarm in llm.last_report.alarms
    } == {("none", 0)}

    whole(llm, logits_processor=processors, temperature=0, max_tokens=500)
    assert llm.last_report.alarms == [Alarm(500, 500, "none")]

    insisting = scripted(loops(), guard=Guard())
    assert whole(insisting, logits_processor=processors, **GREEDY).endswith(ESCAPE.decode())


def test_logit_bias_holds_during_a_retry_and_does_not_disarm_the_guard(scripted):
    llm = scripted(loops())
    assert "G" not in whole(llm, logit_bias={ESCAPE[0]: -100}, **GREEDY)
    assert llm.last_report.stop_cause == "wrapped_up"


def test_stopping_criteria_end_a_whole_answer_at_once(scripted):
    lengths = []
    llm = scripted(noting(says(prose(500)), lengths))
    once = StoppingCriteriaList([lambda ids, logits: len(lengths) == 11 and logits.max() == 0])
    choice = llm.create_completion("Q", stopping_criteria=once, **GREEDY)["choices"][0]
    assert (choice["text"].encode(), choice["finish_reason"]) == (prose(500)[:10], "stop")
    assert len(lengths) == 11


def babbles_when_sampled(answer):
    has_ended = len(answer) > 99 and len(set(answer)) > 1
    return {END: 0} if has_ended else {ord("a"): 0} | dict.fromkeys(b"bcdefghijk", -0.1)


def test_a_greedy_retry_stays_greedy_and_a_sampled_one_follows_its_seed(scripted):
    llm = scripted(babbles_when_sampled)

    def text(temperature, seed):
        options = {"temperature": temperature, "seed": seed, "max_tokens": 1500}
        written = llm.create_completion("Q", **options)["choices"][0]["text"]
        assert remedies(llm) == ["resample"]
        return written

    assert text(0, 1) == text(0, 2)
    assert text(0.001, 1) == text(0.001, 1) != text(0.001, 2)


def test_one_seed_gives_one_text_in_two_processes(tiny_path):
    program = f"""
import pykls
llm = pykls.Llama({str(tiny_path)!r}, verbose=False, n_ctx=1024)
options = dict(temperature=0.5, top_k=1, seed=9, max_tokens=900, logit_bias={{97: 40, 98: 39}})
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
        (lambda: Guard(marker=3), TypeError, "marker"),
        (lambda: Llama("m.gguf", reasoning_budget=-1), ValueError, "reasoning_budget"),
        (lambda: Llama("m.gguf", guard="yes"), TypeError, "guard"),
    ],
)
def test_bad_and_unbuilt_options_raise(attempt, error, cause):
    with pytest.raises(error, match=cause):
        attempt()
