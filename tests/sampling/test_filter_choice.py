"""Which table is on, under which build."""

import json
import warnings
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from pykls import Filter, Llama
from pykls.backend import devices
from pykls.chat.model import ChatModel, ModelSettings
from pykls.cli import cli
from pykls.gguf import tables
from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.shards import open_model
from pykls.sampling.filter import stored_filter
from tests.conftest import TINY
from tests.helpers.answers import whole
from tests.helpers.tables import matrix_gain, table_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
BUILDS = {"cpu": set(), "blas": {devices.ACCELERATOR}, "gpu": {1}}
GREEDY = {"temperature": 0, "max_tokens": 20}


@pytest.fixture
def build(monkeypatch):
    return lambda name: monkeypatch.setattr(
        devices, "device_types", lambda: {devices.CPU, *BUILDS[name]}
    )


@pytest.fixture
def files(tiny_path, tmp_path):
    model = open_model(tiny_path)
    gains = [matrix_gain(model, seed=seed) for seed in (0, 1)]
    for_floats = table_of(gains[0], "float", int8=True, float=True)
    for_cpus = table_of(gains[1], "int8", int8=True, float=False)
    contents = {
        "both": [for_floats, for_cpus],
        "float": [for_floats],
        "int8": [for_cpus],
        "unjudged": [table_of(gains[1], "int8", int8=True)],
    }
    return {
        name: tables.write_tables(model, each, tmp_path / f"{name}.gguf")
        for name, each in contents.items()
    }


def answer(path, **options):
    with closing(Llama(path, **TINY | options)) as llm:
        return whole(llm, **GREEDY)


@pytest.mark.parametrize(
    ("name", "options", "expected", "other"),
    [
        ("cpu", {}, "int8", "float"),
        ("cpu", {"exact": True}, "float", None),
        ("blas", {}, "float", None),
        ("gpu", {}, "float", None),  # it gets large batches, even with no layer
        ("gpu", {"op_offload": False}, "int8", "float"),
    ],
)
def test_each_build_gets_its_own_table(files, build, name, options, expected, other):
    build("cpu")
    asked = Filter.from_gguf(files["both"]).clone()
    build(name)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        wanted = answer(files[expected], **options)
        assert answer(files["both"], **options) == wanted
        assert answer(files["both"], kls=asked, **options) == wanted
    assert answer(files[other or "both"], kls=bool(other), **options) != wanted


@pytest.mark.parametrize(("name", "exact"), [("blas", False), ("gpu", False), ("cpu", True)])
@pytest.mark.parametrize(
    ("file", "cause"), [("int8", "did not help"), ("unjudged", "never judged")]
)
def test_a_table_for_cpus_is_off_elsewhere_and_says_why(files, build, name, exact, file, cause):
    build(name)
    with pytest.warns(UserWarning, match=f"{cause} under float arithmetic"):
        found = answer(files[file], exact=exact)
    assert found == answer(files[file], exact=exact, kls=False)


@pytest.mark.parametrize(("file", "is_used"), [("int8", False), ("unjudged", True)])
def test_asking_for_a_table_overrules_a_doubt_but_no_verdict(files, build, file, is_used):
    build("blas")
    with pytest.warns(UserWarning, match="as asked" if is_used else "without it"):
        found = answer(files[file], kls=Filter.from_gguf(files[file]))
    assert (found != answer(files[file], kls=False)) == is_used


def test_chat_leaves_a_gpu_alone_with_no_layers_but_never_blas(files, build):
    def load():
        settings = ModelSettings(n_gpu_layers=0, n_threads=1)
        with closing(ChatModel(open_model(files["int8"]), settings)) as model:
            return model.kls

    build("gpu")
    assert load()
    build("blas")
    with pytest.warns(UserWarning, match="a GPU or BLAS can use"):
        assert not load()


@pytest.mark.parametrize(("name", "suited"), [("v1-paired", "int8"), ("v1-exact", "float")])
def test_a_table_of_version_1_is_on_only_where_it_was_judged(name, suited):
    model = open_model(FIXTURES / f"{name}.gguf")
    assert stored_filter(model, Arithmetic(suited))
    for kind in set(Arithmetic) - {Arithmetic(suited)}:
        with pytest.warns(UserWarning, match="never judged .* calibrate again"):
            assert not stored_filter(model, kind)


def test_inspect_and_eval_say_where_a_table_is_off(files, build):
    def run(*arguments):
        return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False).stdout

    build("blas")
    shown = run("inspect", files["int8"])
    assert "is OFF here, under mixed arithmetic" in shown
    assert "on for a plain CPU build" in shown
    assert "off for a GPU or BLAS: it did not help under float arithmetic" in shown
    options = ["-c", 16, "--chunks", 4, "-t", 1, "--json"]
    off, on = json.loads(run("eval", files["int8"], files["both"], *options))["models"]
    assert (off["filter_is_on"], on["filter_is_on"], on["why_off"]) == (False, True, None)
    assert "under float arithmetic" in off["why_off"]
