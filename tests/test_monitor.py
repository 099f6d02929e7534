import json
from dataclasses import replace

import numpy as np
import pytest
from conftest import TINY
from hypothesis import given
from hypothesis import strategies as st
from scripts import prose
from tiny_models import write_model
from twins import monitor_twin

from pykls import Guard, Llama
from pykls._native import lib
from pykls.decoding.monitor import MonitorSettings


def readings(state, tokens, entropies):
    for token, entropy in zip(tokens, entropies, strict=True):
        assert lib.pykls_monitor_step(state, token, entropy) == lib.PYKLS_OK
        reading = lib.pykls_monitor_reading(state)
        yield reading.score, reading.statistic, reading.alarm


def first_alarm(monitor, tokens):
    return next((index for index, token in enumerate(tokens) if monitor.step(token)), None)


@given(
    ngram=st.integers(1, 6),
    window=st.integers(1, 40),
    alphabet=st.integers(1, 5),
    seed=st.integers(0, 2**32 - 1),
)
def test_matches_its_twin_before_and_after_a_rewind(ngram, window, alphabet, seed):
    random = np.random.default_rng(seed)
    settings = replace(MonitorSettings(), ngram=ngram, window=window, threshold=1.0)
    prompt = random.integers(0, alphabet, random.integers(0, 20), dtype=np.intc)
    state = settings.build(prompt, expected_tokens=0)
    tokens, entropies = [], []
    for _ in range(2):
        kept = len(tokens)
        tokens += random.integers(0, alphabet, 100).tolist()
        entropies += random.exponential(1, 100).tolist()
        expected = list(monitor_twin(settings, prompt.tolist(), tokens, entropies))[kept:]
        found = list(readings(state, tokens[kept:], entropies[kept:]))
        np.testing.assert_allclose(found, expected, atol=1e-9)
        kept = random.integers(0, len(tokens) + 1)
        assert lib.pykls_monitor_rewind(state, kept) == lib.PYKLS_OK
        del tokens[kept:], entropies[kept:]


@pytest.mark.parametrize("period", [1, 7, 90, 300])
def test_a_cycle_is_caught_soon_and_its_start_is_found(period):
    healthy, cycle = list(prose(600)), list(range(1000, 1000 + period))
    state = MonitorSettings().build(np.zeros(0, dtype=np.intc), expected_tokens=0)
    tokens = healthy + cycle * 400
    alarms = (alarm for _, _, alarm in readings(state, tokens, [0.0] * len(tokens)))
    second_lap = len(healthy) + period
    assert (
        second_lap < next(index for index, alarm in enumerate(alarms) if alarm) < second_lap + 160
    )
    assert lib.pykls_monitor_reading(state).onset == second_lap


def test_healthy_text_longer_than_the_context_raises_no_alarm(tiny):
    assert first_alarm(tiny.monitor([]), prose(20_000)) is None


def test_the_prompt_may_be_copied_three_times_but_not_for_ever(tiny):
    passage = list(prose(300))
    assert 900 < first_alarm(tiny.monitor(passage), passage * 10) < 1100


def test_records_of_one_shape_raise_no_alarm(smollm):
    names = [prose(7, seed).decode() for seed in range(40)]
    records = [
        {"id": i, "name": name, "email": f"{name}@example.com"} for i, name in enumerate(names)
    ]
    tokens = smollm.tokenize(json.dumps(records, indent=2).encode())
    assert first_alarm(smollm.monitor([]), tokens) is None


def test_a_counting_loop_is_caught(smollm):
    steps = "".join(f"Step {number}: check the valve.\n" for number in range(100))
    assert first_alarm(smollm.monitor([]), smollm.tokenize(steps.encode())) < 400


def test_a_reasoning_model_may_restate_a_passage_but_not_loop(tiny, tmp_path):
    path = write_model(tmp_path / "m.gguf", template="{{ messages[0].content }}<think>")
    reasoner, passage = Llama(path, **TINY), prose(200)
    assert first_alarm(tiny.monitor([]), passage * 2) is not None
    assert first_alarm(reasoner.monitor([]), passage * 2) is None
    assert first_alarm(reasoner.monitor([]), passage * 4) is not None


def test_rewinding_forgets_a_loop(tiny):
    monitor = tiny.monitor([])
    position = first_alarm(monitor, b"ab" * 200)
    monitor.rewind(0)
    assert first_alarm(monitor, b"ab" * 200) == position


def test_sensitivity_brings_the_alarm_forward(tiny_path):
    models = [Llama(tiny_path, guard=Guard(sensitivity=value), **TINY) for value in (2, 1, 0.5)]
    keen, usual, lax = (first_alarm(llm.monitor([]), b"ab" * 200) for llm in models)
    assert keen < usual < lax


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda monitor: monitor.step(-1), "token"),
        (lambda monitor: monitor.step(2**40), "token"),
        (lambda monitor: monitor.step(1, entropy=float("nan")), "entropy"),
        (lambda monitor: monitor.rewind(1), "length"),
    ],
)
def test_bad_arguments_are_named(tiny, misuse, cause):
    with pytest.raises(ValueError, match=cause):
        misuse(tiny.monitor([1, 2]))
