"""The bundle and the stages of `make test-gpu`, with small files and commands."""

import os
import sys

import pytest

from tools.dev.device import bundle, stages
from tools.dev.first_start.jobs import SetUpError

DATA = os.urandom(30_000)


@pytest.fixture
def parts(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "PART_BYTES", 12_000)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/model").write_bytes(DATA)
    return bundle.pack(tmp_path / "in", tmp_path / "parts")


def test_a_bundle_is_small_parts_that_unpack_once(tmp_path, parts):
    assert max(part.stat().st_size for part in parts) == 12_000
    bundle.unpack(tmp_path / "parts", tmp_path / "out")
    parts[0].unlink()
    bundle.unpack(tmp_path / "parts", tmp_path / "out")
    assert (tmp_path / "out/model").read_bytes() == DATA


def test_each_part_that_did_not_arrive_is_named(tmp_path, parts):
    parts[0].unlink()
    parts[2].write_bytes(b"cut")
    with pytest.raises(SetUpError, match="part-00 is missing, part-02 is damaged"):
        bundle.unpack(tmp_path / "parts", tmp_path / "out")


def python(program):
    return [sys.executable, "-c", program]


def test_a_run_that_is_out_of_time_goes_on_where_it_stopped(tmp_path):
    plan = {
        "first": python("print('worked', 1 + 1)"),
        "broken": python("exit(1)"),
        "slow": python("import os, time; time.sleep(int(os.environ['WAIT']))"),
        "last": python(""),
    }
    assert stages.run({"first": plan["first"]}, tmp_path, 600, {}) == {"first": stages.PASSED}
    stopped = stages.run(
        {name: plan[name] for name in ("slow", "last")}, tmp_path, 0.2, {"WAIT": "600"}
    )
    assert stopped == {"slow": stages.UNFINISHED, "last": stages.WAITING}
    outcomes = stages.run(plan, tmp_path, 600, {"WAIT": "0"})
    assert outcomes == dict.fromkeys(plan, stages.PASSED) | {"broken": stages.FAILED}
    assert (tmp_path / "first.log").read_text().count("worked 2") == 1


def test_nothing_runs_after_a_failed_build(tmp_path):
    outcomes = stages.run({"build": python("exit(1)"), "guard": python("")}, tmp_path, 600, {})
    assert outcomes == {"build": stages.FAILED, "guard": stages.WAITING}
