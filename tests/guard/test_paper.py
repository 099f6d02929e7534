"""Guard.paper, the controller as published."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llama_cpp import LlamaGrammar

from pykls import Guard, Llama
from pykls.guard.paper import PaperController
from pykls.guard.remedy import Host
from tests.conftest import TINY
from tests.helpers.answers import whole
from tests.helpers.scripts import ESCAPE, loops, prose
from tests.helpers.twins import monitor_twin

GREEDY = {"temperature": 0, "max_tokens": 700}


@given(
    ngram=st.integers(1, 6),
    window=st.integers(1, 40),
    alphabet=st.integers(1, 5),
    delta=st.sampled_from([None, 0.3]),
    seed=st.integers(0, 2**32 - 1),
)
def test_matches_its_twin_before_and_after_a_rewind(ngram, window, alphabet, delta, seed):
    random = np.random.default_rng(seed)
    guard = Guard.paper(ngram=ngram, window=window, tau=1.0, delta=delta)
    monitor, tokens, entropies = PaperController(guard), [], []
    for _ in range(2):
        kept = len(tokens)
        tokens += random.integers(0, alphabet, 100).tolist()
        entropies += random.exponential(1, 100).tolist()
        steps = zip(tokens[kept:], entropies[kept:], strict=True)
        findings = (monitor.step(b"", False, token, entropy) for token, entropy in steps)
        found = [
            (each.scores[0], each.suspicion, any(monitor.remedies(Host(), None)))
            for each in findings
        ]
        expected = list(monitor_twin(guard, tokens, entropies))[kept:]
        np.testing.assert_allclose(found, expected, atol=1e-9)
        kept = random.integers(0, len(tokens) + 1)
        monitor.rewind(kept)
        del tokens[kept:], entropies[kept:]


def test_the_raw_process_must_win_back_what_healthy_text_lost(tiny_path):
    def alarm(**constants):
        monitor = Llama(tiny_path, guard=Guard.paper(**constants), **TINY).monitor()
        return next(at for at, token in enumerate(prose(500) + b"ab" * 900) if monitor.step(token))

    assert alarm() < 600 < 1200 < alarm(delta=0.01)


def test_it_rewinds_a_fixed_length_then_writes_its_marker_and_then_only_watches(scripted):
    llm = scripted(lambda answer: {ord("a"): 0}, guard=Guard.paper(rewind=20))
    text, alarms = whole(llm, **GREEDY), llm.last_report.alarms
    assert [alarm.remedy for alarm in alarms[:4]] == ["resample", "marker", "marker", "none"]
    assert {alarm.position - alarm.rewound_to for alarm in alarms[:3]} == {20}
    assert "a Wait, let me re-check...a" in text
    assert llm.last_report.stop_cause == "length"

    assert "W" not in whole(llm, grammar=LlamaGrammar.from_string("root ::= [a-z]*"), **GREEDY)


def test_it_gets_out_of_a_loop_and_survives_pickling(scripted):
    llm = pickle.loads(pickle.dumps(scripted(loops(), guard=Guard.paper())))
    assert whole(llm, **GREEDY).endswith(ESCAPE.decode())


def test_it_sees_the_models_entropy(scripted):
    def wavers(answer):
        return dict.fromkeys(range(65, 91), 0) if len(answer) == 20 else {97 + len(answer): 0}

    llm = scripted(wavers, guard=Guard.paper())
    whole(llm, temperature=0, max_tokens=25)
    scores = [finding.scores[0] for _, finding in llm._trace.findings]
    assert scores == [0] * 20 + [0.3] + [0] * 4


@pytest.mark.parametrize("constants", [{"mu0": 1}, {"delta": 0}, {"ngram": 65}, {"bet": np.nan}])
def test_bad_constants_are_named(constants):
    with pytest.raises(ValueError, match=next(iter(constants))):
        Guard.paper(**constants)
