import json
from itertools import groupby

import llama_cpp
import numpy as np
import pytest
from click.testing import CliRunner

from pykls import Llama, resolve
from pykls.backend import devices
from pykls.calibration import dequantize, paired, runners
from pykls.calibration.corpus import build_corpus
from pykls.calibration.gate import judge, worth_storing
from pykls.cli import cli
from pykls.convert.conversion import convert
from pykls.evaluation.documents import Document
from pykls.evaluation.runner import Runner, RuntimeOptions, Window, count_targets
from pykls.evaluation.scores import Scores
from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.shards import open_model
from pykls.gguf.tables import MAX_ARRAY_LENGTH, read_tables
from tests.helpers.checkpoints import write_checkpoint
from tests.helpers.scripts import prose
from tests.helpers.tables import table_of
from tests.helpers.tiny_models import write_model
from tools.dev import manifest


def run(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def calibrate(*arguments):
    printed = run("calibrate", *arguments, "--tokens", 5000, "-t", 1, "--json").stdout
    return [json.loads(line)["filter"] for line in printed.splitlines()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("calibration"))
    for name in ("F32", "Q8_0", "Q5_0", "Q4_0"):
        convert(folder, folder / f"{name}.gguf", name, "tiny")
    (folder / "text.txt").write_bytes(b"\n".join(prose(200, seed) for seed in range(200)))
    return folder


def test_a_real_model_comes_closer_to_its_original(tmp_path):
    name, output = f"{manifest.repository('gpt2')}:Q3_K_M", tmp_path / "better.gguf"
    result = run("calibrate", name, "-o", output, "--tokens", 4096, "-t", 1)
    assert "the reference is openai-community/gpt2:F16" in result.stderr
    assert "the paired filter" in result.stdout
    assert "is ON" in result.stdout
    assert 1 < output.stat().st_size / resolve(name).stat().st_size <= 1.02

    # On text of another kind than it was fitted to.
    options = ["--text", np.__path__[0] + "/__init__.py", "--chunks", 6, "-c", 128, "-t", 1]
    (measured,) = json.loads(run("eval", output, *options, "--json").stdout)["models"]
    assert measured["change"]["kl"]["value"] < -0.1


def test_several_files_share_one_pass_and_are_never_loaded_together(folder, tmp_path, monkeypatch):
    loaded, closed, start, close = [], [], Runner.__init__, Runner.close

    def noting(runner, *arguments):
        assert closed == loaded
        start(runner, *arguments)
        loaded.append(runner)

    monkeypatch.setattr(Runner, "__init__", noting)
    monkeypatch.setattr(Runner, "close", lambda runner: closed.append(runner) or close(runner))
    models = [folder / "Q4_0.gguf", folder / "Q5_0.gguf"]
    tables = calibrate(*models, "--reference", folder / "Q8_0.gguf", "-o", tmp_path)
    names = [name for name, _ in groupby(runner.file.path.stem for runner in loaded)]
    assert names == ["Q8_0", "Q4_0", "Q5_0"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Q4_0.gguf", "Q5_0.gguf"]
    assert [table["verdict"]["change"]["kl"]["high"] < 0 for table in tables] == [True, True]


def test_a_calibration_repeats_itself_and_replaces_the_old_table(folder, tmp_path):
    options = ["--reference", folder / "F32.gguf", "--text", folder / "text.txt"]
    calibrate(folder / "Q4_0.gguf", *options, "-o", tmp_path / "a.gguf")
    calibrate(tmp_path / "a.gguf", "--method", "moments", "-o", tmp_path / "b.gguf")
    calibrate(tmp_path / "b.gguf", *options, "-o", tmp_path / "c.gguf")
    assert (tmp_path / "c.gguf").read_bytes() == (tmp_path / "a.gguf").read_bytes()


def test_a_models_own_text_never_switches_a_table_on(folder, tmp_path):
    output = tmp_path / "m.gguf"
    result = run(
        "calibrate", folder / "Q4_0.gguf", "-o", output, "--tokens", 5000, "--bands", 16, "-t", 1
    )
    assert "the moments filter" in result.stdout
    assert "kept but OFF; with no reference, a model's own text" in result.stdout
    assert len(read_tables(open_model(output))[0].gain.gain) == 16

    shown = run("inspect", output).stdout
    assert "Q4_0 x 8" in shown
    assert "kept but OFF" in shown
    assert json.loads(run("inspect", output, "--json").stdout)["filter"]["state"] == "off"


@pytest.mark.parametrize(
    ("kl", "surprise", "generated", "helped"),
    [
        (-0.05, -0.05, True, True),
        (-0.05, 0.05, False, False),
        (0.05, -0.05, False, False),
        (-0.001, -0.05, False, False),  # within the noise
        (None, -0.05, False, True),
        (None, -0.05, True, False),
        (None, -0.001, False, False),
    ],
)
def test_the_gate(kl, surprise, generated, helped):
    documents, noise = np.repeat(np.arange(20), 5), np.repeat([-0.05, 0.05] * 10, 5)
    ones = np.ones(100)
    plain = Scores(documents, ones, kl and ones, None)
    filtered = Scores(documents, ones + surprise + noise, kl and ones + kl + noise, None)
    assert judge(plain, filtered, generated)["helped"] == helped


def split(folder, texts, tokens):
    runner = Runner(open_model(folder / "Q4_0.gguf"), RuntimeOptions(threads=1))
    corpus = build_corpus(runner, [Document(text.decode()) for text in texts], tokens)
    return corpus.fit, corpus.tune, corpus.judge


def test_no_document_is_in_two_parts_and_long_ones_keep_to_the_caps(folder):
    parts = split(folder, [prose(9000, number) for number in range(20)], 150_000)
    documents = [{window.document for window in part} for part in parts]
    assert sum(map(len, documents)) == len(set.union(*documents)) == 20
    fit, tune, judged = map(count_targets, parts)
    assert (fit > 50_000, 2000 < tune < 4000, 6000 < judged < 9500) == (True, True, True)


def test_a_header_that_documents_share_is_used_once(folder):
    parts = split(folder, [prose(300) + prose(600, number) for number in range(1, 60)], 6000)
    windows = [window.tokens.tobytes() for part in parts for window in part]
    assert len(set(windows)) == len(windows)


def test_one_long_document_among_scraps_is_refused(folder):
    with pytest.raises(ValueError, match="outside a few long documents"):
        split(folder, [prose(20_000), *(prose(10, number) for number in range(1, 20))], 20_000)


def test_naming_every_shard_names_one_model(tmp_path):
    write_model(tmp_path / "m.gguf", split_max_tensors=12)
    assert len(calibrate(*tmp_path.glob("*.gguf"), "-o", tmp_path / "out.gguf")) == 1
    assert read_tables(open_model(tmp_path / "out-00002-of-00002.gguf"))


@pytest.mark.parametrize(("size", "width"), [(50e6, 640), (250e6, 640), (40e9, 8192)])
def test_a_table_suits_the_hubs_viewer_and_its_file_at_a_large_vocabulary(size, width):
    rank = paired._affordable_rank(size, 262_144, 1024, width)
    assert rank * max(1024, width) <= MAX_ARRAY_LENGTH
    assert rank * (1024 + width) + 2 * 262_144 <= 0.02 * size


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("Q4_0.gguf -o OUT --text config.json", "not valid JSON"),
        ("Q4_0.gguf -o OUT --text chat_template.jinja", "needs at least 4,096 tokens"),
        ("Q4_0.gguf -o OUT --method paired", "needs --reference"),
        ("Q4_0.gguf -o OUT --reference Q4_0.gguf", "the reference's own weights"),
        ("Q8_0.gguf -o OUT --reference Q4_0.gguf", "less precise"),
        ("Q4_0.gguf -o absent/", "the folder absent does not exist"),
        ("Q4_0.gguf -o Q4_0.gguf", "is the input"),
        ("Q4_0.gguf -o F32.gguf --reference F32.gguf", "is the input"),
        ("Q4_0.gguf -o text.txt --text text.txt", "is the input"),
        ("Q4_0.gguf Q5_0.gguf -o OUT", "must be a folder"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(folder, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(folder)
    with pytest.raises(ValueError, match=cause):
        calibrate(*(tmp_path / "m.gguf" if each == "OUT" else each for each in arguments.split()))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flags", [[], ["--exact"]])
def test_a_table_is_judged_under_both_kinds_of_arithmetic(folder, tmp_path, flags):
    output = tmp_path / "better.gguf"
    files = ["--reference", folder / "F32.gguf", "--text", folder / "text.txt", "-o", output]
    (facts,) = calibrate(folder / "Q4_0.gguf", *files, *flags)
    found = facts["by_arithmetic"]
    assert facts["exact"] == bool(flags)
    assert [each["state"] for each in found.values()] == ["on"] * 3
    assert found["int8"]["verdict"]["change"] != found["float"]["verdict"]["change"]
    assert (facts["tables"], found["mixed"]["fitted_on"]) == (1, "float")
    assert all(Llama(output, exact=exact, verbose=False)._filter for exact in (False, True))


@pytest.mark.parametrize(
    ("float_fit", "int8_fit", "stored"),
    [
        ((-0.14, -0.15), (-0.15, -0.15), ["float"]),
        ((-0.05, -0.3), (-0.4, None), ["float", "int8"]),
        ((None, -0.01), (-0.01, -0.01), ["int8"]),
        ((None, None), (-0.4, None), ["int8"]),
        ((None, None), (None, None), ["float"]),
    ],
)
def test_a_second_table_is_stored_only_if_it_earns_its_bytes(float_fit, int8_fit, stored):
    """Each fit has its change in KL under int8 and under floats, or None where it failed."""
    tables = []
    for fitted_on, changes in (("float", float_fit), ("int8", int8_fit)):
        tables.append(table_of(None, fitted_on, int8=bool(changes[0]), float=bool(changes[1])))
        for verdict, value in zip(tables[-1].verdicts.values(), changes, strict=True):
            verdict["change"] = {"kl": {"value": value}}
    assert [table.fitted_on.value for table in worth_storing(tables)] == stored


def logits_under(kind, path):
    window = Window(np.arange(40, 100, dtype=np.intc), 1, 0)
    with runners.Runners(open_model(path), RuntimeOptions(1)) as each, each.open(kind) as runner:
        return np.concatenate([rows.copy() for _, _, rows in runner.predictions([window])])


@pytest.fixture
def _beyond_exact_mode(monkeypatch, tmp_path):
    monkeypatch.setattr("pykls.exact.coverage.TYPES", ())
    monkeypatch.setattr(dequantize, "cache_folder", lambda: tmp_path / "cache")


def test_an_f16_copy_gives_floats_where_exact_mode_cannot(folder, tmp_path, request):
    path = folder / "Q4_0.gguf"
    exact, rounded = (logits_under(kind, path) for kind in (Arithmetic.FLOAT, Arithmetic.INT8))
    request.getfixturevalue("_beyond_exact_mode")
    copied = logits_under(Arithmetic.FLOAT, path)
    assert 0 < np.std(copied - exact) < np.std(rounded - exact) / 4
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.usefixtures("_beyond_exact_mode")
def test_with_no_room_for_that_copy_a_table_is_for_plain_cpus_alone(folder, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr(dequantize, "check_free_space", refuse)
    files = ["--reference", folder / "F32.gguf", "--text", folder / "text.txt"]
    with pytest.warns(UserWarning, match="not run under float arithmetic: the disk is full"):
        (facts,) = calibrate(folder / "Q4_0.gguf", *files, "-o", tmp_path / "m.gguf")
    states = {kind: each["state"] for kind, each in facts["by_arithmetic"].items()}
    assert states == {"int8": "on", "float": "off", "mixed": "off"}


def test_int8_keeps_its_batches_from_blas(folder, monkeypatch):
    monkeypatch.setattr(devices, "device_types", lambda: {devices.CPU, devices.ACCELERATOR})
    each = runners.Runners(open_model(folder / "Q4_0.gguf"), RuntimeOptions(1))
    with each.open(Arithmetic.INT8) as runner, runner.context(64) as context:
        assert llama_cpp.llama_n_ubatch(context.pointer) < 32
