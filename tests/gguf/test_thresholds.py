"""`pykls calibrate --guard`, and the thresholds that it stores."""

import json
import random
from pathlib import Path

import pytest

from pykls import Llama
from pykls.calibration.guard import generated_traces
from pykls.evaluation.runner import RuntimeOptions
from pykls.gguf import thresholds
from pykls.gguf.rewrite import rewrite
from pykls.gguf.shards import open_model
from tests.conftest import TINY
from tests.helpers.scripts import prose
from tests.helpers.tables import with_table
from tests.quantize.test_requantize import inspect, run

FIXTURE = Path(__file__).parents[1] / "fixtures" / f"guard-v{thresholds.VERSION}.gguf"


def litany(seed):
    """Sound by its author's word, but it repeats a passage more than the defaults would allow."""
    passage = prose(random.Random(seed).randrange(700, 1300), seed).decode()
    return (
        prose(300, seed + 500).decode() + f" {passage}." * 5 + prose(40_000, seed + 1000).decode()
    )


def alarms(path, texts, prompt=b""):
    llm = Llama(path, **TINY)
    return sum(any(map(llm.monitor(prompt).step, text.encode())) for text in texts)


def calibrated(model, folder, texts, *flags):
    traces, output = folder / "traces.jsonl", folder / "out.gguf"
    traces.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    run("calibrate", model, "-o", output, "--guard", "--text", traces, *flags)
    return output


def test_thresholds_hold_their_rate_on_new_traces_and_still_catch_a_loop(tiny_path, tmp_path):
    tabled = with_table(tiny_path, tmp_path / "tabled.gguf")
    output = calibrated(tabled, tmp_path, map(litany, range(39)), "--false-alarm-rate", 0.1)
    fresh = [litany(seed)[:8000] for seed in range(100, 140)]
    assert alarms(output, fresh) <= 9 < 30 < alarms(tiny_path, fresh)
    assert alarms(output, ["Check it again. " * 2000]) == 1
    facts = inspect(output)
    assert (facts["filter"]["state"], facts["guard"]["reasoning"]) == ("on", None)
    assert facts["guard"]["diagnostics"]["alarms"] == 3


def test_calibrating_on_long_tables_spares_the_next(tiny_path, tmp_path):
    def table(seed):
        draw = random.Random(seed).randrange
        return "".join(f"| north | {draw(999)} | {draw(99)} |\n" for _ in range(2100 - seed))

    output = calibrated(tiny_path, tmp_path, map(table, range(19)))
    assert (alarms(tiny_path, [table(50)]), alarms(output, [table(50)])) == (1, 0)


def test_the_baseline_is_the_ninetieth_percentile_of_each_kind_of_text(tiny_path, tmp_path):
    thoughts = [
        f"{prose(400, seed).decode() * 3}</think>{prose(300, seed + 99).decode()}"
        for seed in range(19)
    ]
    guard = inspect(calibrated(tiny_path, tmp_path, thoughts))["guard"]
    assert guard["reasoning"][0][0] > 0.9
    assert guard["plain"][0][0] == pytest.approx(0.05)


def test_too_few_traces_are_refused_with_the_number_needed(tiny_path, tmp_path):
    with pytest.raises(ValueError, match="needs 19, and there are 5"):
        calibrated(tiny_path, tmp_path, map(litany, range(5)))


def test_a_real_model_writes_traces_that_end(smollm_path, monkeypatch):
    monkeypatch.setattr("pykls.calibration.guard._ANSWER_TOKENS", 160)
    monkeypatch.setattr("pykls.evaluation.generation._QUESTIONS", ["Name one fact about {}."])
    traces = generated_traces(open_model(smollm_path), 100, RuntimeOptions(threads=1))
    assert traces
    assert all(trace.text.endswith(b"<|im_end|>") and b"fact" in trace.prompt for trace in traces)


def test_the_released_format_opens():
    stored = thresholds.read_thresholds(open_model(FIXTURE))
    assert (stored.plain[1], stored.reasoning, stored.diagnostics["traces"]) == (
        (0.2, 60),
        None,
        19,
    )


@pytest.mark.parametrize(
    ("version", "info", "cause"),
    [
        (2, "{}", "upgrade pykls"),
        (1, "{", "damaged"),
        (1, json.dumps({"plain": [[1, 5]] * 4, "reasoning": None, "diagnostics": {}}), "damaged"),
        (1, json.dumps({"plain": [[0, 5]] * 3, "reasoning": None, "diagnostics": {}}), "damaged"),
    ],
)
def test_unusable_thresholds_give_way_to_the_defaults(tiny_path, tmp_path, version, info, cause):
    entries = {"pykls.guard.version": version, "pykls.guard.info": info}
    path = rewrite(open_model(tiny_path), tmp_path / "m.gguf", thresholds.PREFIX, entries)
    with pytest.warns(UserWarning, match=cause):
        assert alarms(path, ["It leaks. " + "Check it again. " * 160]) == 1
    assert inspect(path)["guard"]["state"] == "ignored"
