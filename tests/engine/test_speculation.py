"""Drafts from n-grams, which in exact mode change nothing but the time."""

import pickle
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from pykls import Filter, Guard, Llama
from pykls.backend.grammar_host import GrammarSource
from pykls.cli import cli
from pykls.engine.batch_costs import BatchCosts
from pykls.engine.drafter import NgramDrafter, longest_match
from pykls.engine.events import Delta
from pykls.receipts.audit import audit
from pykls.sampling.filter import fresh_state
from pykls.sampling.params import SamplingParams
from tests.conftest import REAL, TINY
from tests.helpers.answers import ask, from_events, streamed, whole
from tests.helpers.models import chat_model, last_logits
from tests.helpers.scripts import following, prose, says
from tests.helpers.serving import serving
from tests.helpers.tiny_families import write_family
from tests.helpers.tiny_models import write_model

LOOPING = {ord("a"): 60, ord("b"): 56, ord(" "): 57, ord("."): 56}
TEXT = prose(300)


@pytest.fixture(scope="module", autouse=True)
def _cheap_batches():
    """A tiny model's times are noise, and the more drafts fail, the harder the test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pykls.engine.engine.BatchCosts", Cheap)
        patch.setattr("pykls.compat.llama.BatchCosts", Cheap)
        yield


class Cheap(BatchCosts):
    def _slope(self, kind):
        return 0.03


@given(st.lists(st.integers(0, 2), min_size=1, max_size=80))
def test_the_match_is_the_latest_of_the_longest(tokens):
    copies = [
        (length, end)
        for end in range(1, len(tokens))
        for length in range(1, min(end, 32) + 1)
        if tokens[end - length : end] == tokens[-length:]
    ]
    assert longest_match(np.array(tokens))[::-1] == max(copies, default=(0, 0))


def test_a_draft_goes_round_a_cycle_and_stops_at_an_end():
    drafter = NgramDrafter(lambda token: token == 9)
    assert drafter.propose(np.array([1, 2, 3] * 4)).tokens[:5] == [1, 2, 3, 1, 2]
    assert drafter.propose(np.array([1, 2, 3, 4, 5, 9, 7, 1, 2, 3, 4])).tokens == [5]


def steps_taken(tokens, start, slope):
    """In the time of single steps, on a machine where each more token costs `slope` of one."""
    drafter, costs, spent, at = NgramDrafter(lambda _: False), BatchCosts(), 0, start
    while at < len(tokens):
        guess, chances = drafter.propose(tokens[:at])
        length = costs.best_length(chances, 1, 1, False)
        costs.record(1 + length, 1 + slope * length)
        spent += 1 + slope * length
        right = [*(np.resize(tokens[at:], length) == guess[:length]), False]
        at += 1 + right.index(False)
    return spent / (len(tokens) - start)


@pytest.mark.parametrize("slope", [0.1, 0.4, 1.0])
def test_drafts_cost_nothing_where_they_fail_and_pay_where_they_hold(slope):
    random = np.random.default_rng(0)
    noise = random.integers(0, 8, 2000)  # which is full of short matches
    assert steps_taken(noise, 100, slope) < 1.02
    original = random.integers(0, 1000, 400)
    edited = np.where(random.random(400) < 0.02, 1000, original)
    assert steps_taken(np.concatenate([original, edited]), 400, slope) < slope + 0.22


def test_a_busy_moment_is_forgotten():
    costs = BatchCosts()
    for size, seconds in [(1, 1)] * 5 + [(2, 9)] * 5:
        costs.record(size, seconds)
    assert costs.best_length([0.9], 1, 1, False) == 0
    for _ in range(2001):
        costs.record(1, 1)
    assert costs.best_length([0.9], 1, 1, False) == 1


def test_a_crowded_batch_takes_only_surer_drafts():
    costs, chances = BatchCosts(), [0.7, 0.5]
    assert [costs.best_length(chances, size, size, False) for size in (1, 8)] == [2, 0]


@pytest.fixture(scope="module", params=["llama", "gemma3", "lfm2", "qwen35"])
def model(request, tmp_path_factory):
    path, name = tmp_path_factory.mktemp("speculation") / "m.gguf", request.param
    write_model(path) if name == "llama" else write_family(path, name)
    with closing(chat_model(path, exact=True, n_ctx=256, n_parallel=3)) as model:
        model.kls = fresh_state(Filter.from_gains(0.8), model.vocab.n_tokens)
        yield model


REQUESTS = st.fixed_dictionaries(
    {
        "prompt": st.sampled_from([list(b"a a.aaaa b" * count) for count in (1, 4, 15)]),
        "sampling": st.builds(
            SamplingParams,
            st.sampled_from([0.6, 0, 1.2]),
            seed=st.integers(0, 9),
            mirostat_mode=st.sampled_from([0, 2]),
            repeat_penalty=st.sampled_from([1, 1.02]),
            logit_bias=st.just(LOOPING),
            grammar=st.sampled_from([None] * 5 + [GrammarSource('root ::= ("a"+ [ .])+')]),
        ),
        "guard": st.sampled_from([Guard(sensitivity=10), Guard.paper(tau=1, rewind=9), False]),
        "max_tokens": st.sampled_from([60, 2, None]),
        "stop": st.sampled_from([[], ["a  "], ["b.", "a" * 20]]),
        "stream": st.booleans(),
    }
)


def answers(model, requests, speculate):
    deltas = {}
    for options in requests:
        options = options | {
            "guard": replace(model.guard, guard=options["guard"], side_questions=None)
        }
        request = model.request(**options, logprobs=1, receipt=True, speculate=speculate)
        deltas[model.engine.add(request)] = []
    while not all(each.is_finished for each in deltas):
        model.engine.step()
        for each in deltas:
            deltas[each] += [event for event in each.events() if isinstance(event, Delta)]
    receipts = [model.receipts.issue(each, model.n_ctx) for each in deltas]
    found = [(deltas[each], each.answer.logprobs, each.report()) for each in deltas]
    return (found, receipts), [each.trace for each in deltas]


@settings(max_examples=4)
@given(st.lists(REQUESTS, min_size=2, max_size=3))
def test_speculation_changes_no_token_no_alarm_and_no_logit(model, requests):
    assert answers(model, requests, True)[0] == answers(model, requests, False)[0]


@pytest.mark.parametrize("stream", [False, True])
def test_drafts_are_accepted_rejected_and_rewound(model, stream, monkeypatch):
    sampling = SamplingParams(0.6, seed=1, logit_bias=LOOPING)
    guard = Guard.paper(tau=1, rewind=9)
    request = {"prompt": [97] * 9, "sampling": sampling, "guard": guard, "max_tokens": 80}
    monkeypatch.setattr(model, "kls", None)
    expected, (plain,) = answers(model, [request | {"stream": stream}], False)
    found, (trace,) = answers(model, [request | {"stream": stream}], True)
    assert found == expected
    assert plain.drafted == 0 < trace.accepted < trace.drafted
    assert any(action.erased for action in trace.actions)
    assert audit(model.file, found[1][0], {}, threads=1).checked_tokens > 80


@pytest.mark.parametrize("kind", ["attention", "window", "recurrent", "hybrid"])
def test_a_wrong_guess_is_undone_without_reading_the_answer_again(kind, tmp_path, monkeypatch):
    edited = b"".join(TEXT[at : at + 19] + b"#" for at in range(0, 300, 20))
    monkeypatch.setattr("pykls.engine.sequence.Sequence.advance", following(says(edited)))
    with closing(chat_model(write_model(tmp_path / "m.gguf", kind), speculate=True)) as model:
        context, sizes = model.engine.context, []
        decode = context.decode
        context.decode = lambda entries: sizes.append(len(entries)) or decode(entries)
        sequence = model.engine.add(model.request(list(TEXT), SamplingParams(0)))
        list(model.engine.run(sequence))
    assert sequence.answer.data == edited
    assert len(sizes) < 150
    wasted = sequence.trace.drafted - sequence.trace.accepted
    assert sum(sizes) - wasted <= len(TEXT) + len(edited) * (2 if context.is_recurrent else 1)


@pytest.mark.parametrize("family", ["gemma3", "lfm2"])
def test_llama_is_left_as_it_would_be_without(family, tmp_path):
    path = write_family(tmp_path / "m.gguf", family)
    options = {"logit_bias": LOOPING, "seed": 1, "temperature": 0.5, "max_tokens": 60}

    def states(speculate):
        llm = Llama(path, exact=True, speculate=speculate, guard=Guard(sensitivity=10), **TINY)

        def closed_early(llm, **options):
            with closing(llm.create_completion("a" * 40, stream=True, **options)) as chunks:
                return [next(chunks)["choices"][0]["text"] for _ in range(5)]

        drafted = 0
        for way, stop in [
            (whole, "a a"),
            (streamed, None),
            (from_events, None),
            (closed_early, []),
        ]:
            text = way(llm, stop=stop, **options)
            drafted += llm._trace.drafted
            yield text, llm.input_ids[: llm.n_tokens].tolist(), last_logits(llm).tobytes()
        assert bool(drafted) == (speculate is None)

    assert list(states(None)) == list(states(False))


@pytest.mark.parametrize(
    ("exact", "speculate", "is_on"),
    [(True, None, True), (True, False, False), (False, None, False), (False, True, True)],
)
def test_it_is_on_by_default_in_exact_mode_only(tiny_path, scripted, exact, speculate, is_on):
    copy = scripted(says(TEXT), exact=exact, speculate=speculate)
    llm = pickle.loads(pickle.dumps(copy))
    assert whole(llm, ask(TEXT.decode())) == TEXT.decode()
    assert bool(llm._trace.accepted) == is_on
    with serving(chat_model(tiny_path, exact=exact, speculate=speculate)) as client:
        reply = client.chat.completions.create(model="any", messages=ask(TEXT.decode()))
    assert reply.choices[0].message.content == TEXT.decode()
    assert (reply.timings.get("draft_n_accepted", 0) > 250) == is_on


@pytest.mark.parametrize(("flag", "is_on"), [("-t1", True), ("--no-speculate", False)])
def test_chat_has_the_flag(tiny_path, monkeypatch, flag, is_on):
    proposals, propose = [], NgramDrafter.propose
    monkeypatch.setattr(NgramDrafter, "propose", lambda *a: proposals.append(1) or propose(*a))
    command = ["chat", str(tiny_path), "--exact", flag, "-p", "Hi", "-n", "9", "-t", "1"]
    CliRunner().invoke(cli, command, catch_exceptions=False)
    assert bool(proposals) == is_on


def test_a_caller_who_steers_between_tokens_is_not_run_ahead_of(tiny_path):
    llm, wanted = Llama(tiny_path, exact=True, guard=False, **TINY), [97]

    def processor(_, scores):
        scores[wanted[0]] = 99
        return scores

    chunks = llm.create_completion("a" * 50, logits_processor=[processor], stream=True)
    for token in b"aaaaabbbab":
        wanted[0] = token
        assert next(chunks)["choices"][0]["text"] == chr(token)
    for count, _ in zip(range(20), llm.generate([97] * 50, temp=0), strict=False):
        assert llm.n_tokens == 50 + count


def test_a_real_model_that_half_copies_writes_the_same_words(smollm_path):
    line = "one red fox, two grey owls, three old cats, four tall elks\n"
    text = line * 2 + "one red fox"
    llm = Llama(smollm_path, exact=True, **REAL)
    found = llm(text, max_tokens=16, seed=1)["choices"][0]["text"]
    assert 0 < llm._trace.accepted < llm._trace.drafted
    llm._speculate = False
    assert llm(text, max_tokens=16, seed=1)["choices"][0]["text"] == found
