import json
import tracemalloc

import gguf
import llama_cpp
import numpy as np
import pytest
from click.testing import CliRunner
from gguf import GGMLQuantizationType as Type

from pykls.backend.llama_quantize import quantize
from pykls.cli import cli
from pykls.gguf.shards import open_model
from pykls.quantize.pow2 import pieces, scales, workers
from pykls.quantize.pow2.plan import make_plan
from pykls.quantize.pow2.writing import write
from tests.conftest import REAL, TINY
from tests.gguf.test_rewrite import contents
from tests.helpers.checkpoints import write_checkpoint
from tests.helpers.quantized import (
    random_weights,
    read_weights,
    stock_bytes,
    write_importance,
    write_pair,
    write_tensors,
)
from tests.helpers.tables import with_table
from tools.studies.requantize import count_other_scales


def run(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def requantize(model, output, *flags):
    return json.loads(run("requantize", model, "-o", output, "--json", *flags).stdout)


def inspect(model):
    return json.loads(run("inspect", model, "--json").stdout)


def error(path, name, weights):
    return np.linalg.norm(read_weights(path)[name] - weights) / np.linalg.norm(weights)


@pytest.fixture
def mixed():
    kinds = ["Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "F32", "Q4_0", "F16", "IQ4_NL"]
    tensors = {kind: (random_weights(6, 256, seed=at), kind) for at, kind in enumerate(kinds)}
    for weights, _ in tensors.values():
        weights[1] = 0
        weights[2] *= 1e-4
    return tensors | {"narrow": (random_weights(3, 96), "Q5_0")}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.mark.parametrize("alignment", [16, 32, 64])
def test_a_mixed_file_keeps_its_size_and_all_that_has_no_encoder(tmp_path, out, mixed, alignment):
    model, _ = write_pair(tmp_path, mixed, alignment=alignment)
    assert count_other_scales(model) > 0
    result = run("requantize", model, "-o", out, "--verbose")
    assert (count_other_scales(out), out.stat().st_size) == (0, model.stat().st_size)
    (old_keys, old), (new_keys, new) = contents(model), contents(out)
    assert old_keys == new_keys
    assert [name for name in old if old[name] == new[name]] == ["IQ4_XS", "F32", "F16"]
    assert "IQ4_XS IQ4_XS copied: no encoder" in " ".join(result.stdout.split())
    assert "no encoder for IQ4_XS" in result.stderr


@pytest.mark.parametrize("promote", [[], ["--promote"]])
@pytest.mark.parametrize("has_source", [False, True])
def test_a_second_pass_changes_no_byte(tmp_path, out, mixed, promote, has_source):
    model, source = write_pair(tmp_path, mixed)
    flags = promote + ["--source", source] * has_source
    requantize(model, out, *flags)
    for again in (flags, []):
        requantize(out, tmp_path / "again.gguf", *again)
        assert (tmp_path / "again.gguf").read_bytes() == out.read_bytes()


def test_threads_and_the_size_of_pieces_change_no_byte(tmp_path, out, mixed, monkeypatch):
    model, source = write_pair(tmp_path, mixed)
    requantize(model, out, "--source", source, "-t", 1)
    monkeypatch.setattr(pieces, "PIECE_WEIGHTS", 256)
    requantize(model, tmp_path / "again.gguf", "--source", source, "-t", 5)
    assert (tmp_path / "again.gguf").read_bytes() == out.read_bytes()


def test_the_report_gives_each_tensors_true_error(tmp_path, out, mixed):
    model, source = write_pair(tmp_path, mixed)
    report = requantize(model, out, "--source", source)
    rows = [row for row in report["tensors"] if row["action"] == "requantized"]
    assert (len(rows), report["errors_are_estimates"]) == (6, False)
    for row in rows:
        expected = [error(path, row["name"], mixed[row["name"]][0]) for path in (model, out)]
        assert [row["error_before"], row["error_after"]] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"])
@pytest.mark.parametrize("has_source", [False, True])
def test_promotion_keeps_the_quality_and_says_what_it_adds(tmp_path, out, kind, has_source):
    tensors = {"wide": (random_weights(40, 512), kind), "narrow": (random_weights(99, 96), kind)}
    model, source = write_pair(tmp_path, tensors | {"last": (random_weights(7), "F32")})
    flags = ["--source", source] * has_source
    assert "--promote keeps it" in run("requantize", model, "-o", out, *flags).stderr
    assert error(out, "wide", tensors["wide"][0]) > 1.15 * error(model, "wide", tensors["wide"][0])

    report = requantize(model, out, "--promote", *flags)
    for name, (weights, _) in tensors.items():
        assert error(out, name, weights) < 1.06 * error(model, name, weights)
    assert report["bytes"] - report["bytes_before"] == pytest.approx(
        report["promotion_bytes"], abs=32
    )
    assert (read_weights(out)["last"] == random_weights(7)).all()
    label = gguf.LlamaFileType(open_model(out).metadata["general.file_type"]).name
    assert label.startswith(f"MOSTLY_{report['tensors'][0]['new_type']}")


def test_a_file_can_be_promoted_later_and_its_label_follows_its_layers(tmp_path, out):
    tensors = {"token_embd.weight": (random_weights(64, 256), "Q8_0")}
    tensors |= {"w": (random_weights(8, 256), "Q4_0"), "f": (random_weights(9, 256), "F16")}
    model, source = write_pair(tmp_path, tensors)
    requantize(model, tmp_path / "first.gguf", "--source", source)
    requantize(tmp_path / "first.gguf", out, "--source", source, "--promote")
    assert open_model(out).metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_S


def test_a_dry_run_foretells_the_real_one_and_writes_nothing(tmp_path, out):
    model, source = write_pair(tmp_path, {"w": (random_weights(1024, 256), "Q4_0")})
    plan = requantize(model, out, "--source", source, "--promote", "--dry-run")
    assert sorted(tmp_path.iterdir()) == [model, source]
    real = requantize(model, out, "--source", source, "--promote")
    assert plan["bytes"] == real["bytes"]
    for key in ("error_before", "error_after"):
        assert plan["tensors"][0][key] == pytest.approx(real["tensors"][0][key], rel=0.02)


def test_each_expert_follows_its_own_importance_in_either_format(tmp_path, out):
    weights = random_weights(3, 32, 256)
    model, source = write_pair(tmp_path, {"experts": (weights, "Q4_K")})
    shares = np.full((3, 256), 1e-4, dtype=np.float32)
    shares[0, ::16], shares[1, 5::16], shares[2] = 1, 1, 0  # the last never ran
    files = []
    for name in ("matrix.gguf", "matrix.dat"):
        matrix = write_importance(tmp_path / name, {"experts": shares})
        requantize(model, out, "--source", source, "--imatrix", matrix)
        files.append(out.read_bytes())
    assert files[0] == files[1]
    errors = (read_weights(out)["experts"] - weights) ** 2
    first, second = errors[:, :, ::16].mean(axis=(1, 2)), errors[:, :, 5::16].mean(axis=(1, 2))
    assert first[0] < 0.3 * second[0]
    assert second[1] < 0.3 * first[1]
    assert first[2] == pytest.approx(second[2], rel=0.3)


def test_a_bad_importance_matrix_is_refused(tmp_path, out):
    model, _ = write_pair(tmp_path, {"w": (random_weights(2, 256), "Q4_K")})
    ones = np.ones((1, 256), dtype=np.float32)
    cut = write_importance(tmp_path / "cut.dat", {"w": ones})
    cut.write_bytes(cut.read_bytes()[:500])
    (tmp_path / "text.dat").write_text("Some text to calibrate on.")
    causes = {
        write_importance(tmp_path / "a.gguf", {"other": ones}): "names no tensor",
        write_importance(tmp_path / "b.dat", {"w": ones[:, :128]}): "128 values for w",
        write_importance(tmp_path / "c.dat", {"w": ones * np.nan}): "NaN.* for w",
        cut: "truncated",
        tmp_path / "text.dat": "not an importance matrix",
        model: "not an importance matrix",
        tmp_path / "absent": "not a file",
    }
    for path, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            requantize(model, out, "--imatrix", path)
    assert not out.exists()


def test_a_source_from_another_model_is_refused_by_name(tmp_path, out):
    weights, norm = random_weights(4, 256), 1 + random_weights(256)
    model, _ = write_pair(tmp_path, {"w": (weights, "Q6_K"), "norm": (norm, "F32")})
    good = {"w": (weights, "F16"), "norm": (norm, "BF16")}
    changes = [
        ({"w": (random_weights(4, 256, seed=1), "F16")}, "its w holds other weights"),
        ({"norm": (norm * np.float32(1.01), "F32")}, "its norm holds other weights"),
        ({"w": (weights[:2], "F16")}, "its w has another shape"),
        ({"w": (weights, "Q4_K")}, "less precise"),
        ({"w": (weights, "IQ4_XS")}, "cannot be read"),
    ]
    for tensors, cause in [*((good | new, why) for new, why in changes), ({}, "no tensor w")]:
        with pytest.raises(ValueError, match=cause):
            requantize(model, out, "--source", write_tensors(tmp_path / "other.gguf", tensors))
    assert not out.exists()
    requantize(model, out, "--source", write_tensors(tmp_path / "other.gguf", good))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_refused_by_name(tmp_path, out, bad):
    weights = random_weights(4, 256)
    spoilt, blocks = weights.copy(), stock_bytes(weights, Type.Q8_0)
    spoilt[3, 200], blocks.view(np.float16)[3, 17] = bad, bad
    model, _ = write_pair(tmp_path, {"w": (weights, "Q8_0")})
    cases = {
        "w in .*a.gguf": (
            model,
            "--source",
            write_tensors(tmp_path / "a.gguf", {"w": (spoilt, "F16")}),
        ),
        "w in .*b.gguf": (write_tensors(tmp_path / "b.gguf", {"w": (blocks, "Q8_0")}),),
        "n in .*c.gguf": (
            write_tensors(tmp_path / "c.gguf", {"w": (weights, "Q8_0"), "n": (spoilt, "BF16")}),
        ),
    }
    for cause, (path, *flags) in cases.items():
        with pytest.raises(ValueError, match=f"{cause} holds NaN"):
            requantize(path, out, *flags)
    assert not out.exists()


def test_no_input_is_the_output_and_floats_alone_are_refused(tmp_path, out, mixed):
    model, source = write_pair(tmp_path, mixed)
    matrix = write_importance(tmp_path / "m.dat", {"Q4_K": np.ones((1, 256), np.float32)})
    for path in (model, source, matrix):
        with pytest.raises(ValueError, match="left as it is" if path is matrix else "is the input"):
            requantize(model, path, "--source", source, "--imatrix", matrix)
    with pytest.raises(ValueError, match="no quantized tensors"):
        requantize(source, out)


def test_the_disk_is_checked_for_the_promoted_size(tmp_path, out, monkeypatch):
    model, _ = write_pair(tmp_path, {"w": (random_weights(99, 96), "Q4_0")})
    usage = type("Usage", (), {"free": model.stat().st_size + 10})
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="disk space"):
        requantize(model, out, "--promote")


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_half_way_leaves_the_old_output(tmp_path, out, mixed, monkeypatch, failure):
    model, encode = write_pair(tmp_path, mixed)[0], workers.encode
    out.write_bytes(earlier := model.read_bytes())

    def failing(current, *arguments):
        if current.name == "Q4_0":
            raise failure
        return encode(current, *arguments)

    monkeypatch.setattr(workers, "encode", failing)
    with pytest.raises(type(failure)):
        write(make_plan(open_model(model)), out, threads=1)
    assert (out.read_bytes(), len(list(tmp_path.iterdir()))) == (earlier, 3)


def test_split_files_give_the_same_tensors(tmp_path, out, mixed):
    model, source = write_pair(tmp_path, mixed)
    requantize(model, out, "--source", source, "--promote")
    write_tensors(tmp_path / "m.gguf", mixed, split_max_tensors=5, small_first_shard=True)
    floats = {name: (weights, "F32") for name, (weights, _) in mixed.items()}
    write_tensors(tmp_path / "f.gguf", floats, split_max_tensors=7)
    flags = ["--source", tmp_path / "f-00002-of-00002.gguf", "--promote"]
    requantize(tmp_path / "m-00002-of-00003.gguf", tmp_path / "set.gguf", *flags)
    parts = [contents(path)[1] for path in sorted(tmp_path.glob("set-*"))]
    assert (parts[0], parts[1] | parts[2]) == ({}, contents(out)[1])


def test_a_tensor_of_unknown_type_survives_promotion(tmp_path, out):
    tensors = {"a": (random_weights(3, 96), "Q4_0"), "odd": (random_weights(24), "F32")}
    model, _ = write_pair(tmp_path, tensors | {"z": (random_weights(3, 96), "Q4_0")})
    data = bytearray(model.read_bytes())
    data[open_model(model).shards[0].tensor_spans["odd"].stop - 12] = 200
    model.write_bytes(data)
    assert requantize(model, out, "--promote")["tensors"][1]["action"] == "skipped"
    start = open_model(out).tensors["odd"].start
    assert out.read_bytes()[start : start + 96] == random_weights(24).tobytes()


def test_memory_does_not_grow_with_a_tensor(tmp_path, out):
    blocks = np.tile(stock_bytes(random_weights(64, 4096), Type.Q8_0), (128, 1))
    model = write_tensors(tmp_path / "large.gguf", {"w": (blocks, "Q8_0")})
    tracemalloc.start()
    requantize(model, out, "-t", 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < blocks.nbytes / 4


def test_inspect_reads_the_scales_themselves(tmp_path, out, monkeypatch):
    model, source = write_pair(tmp_path, {"w": (random_weights(999, 256), "Q4_K")})
    requantize(model, out)
    assert [inspect(path)["power_of_two_scales"] for path in (model, source, out)] == [0, 0, 1]
    with monkeypatch.context() as patch:
        patch.setattr(scales, "_SURVEYED_WEIGHTS", 4096)
        assert "powers of two in 1 tensor (from a sample)" in run("inspect", out).stdout
    gguf.GGUFReader(out, "r+").tensors[0].data.view(np.float16)[500, 1] = 0.003
    assert not inspect(out)["power_of_two_scales"]


def test_a_table_goes_with_the_weights_that_it_was_fitted_to(tiny_path, tmp_path, out):
    quantize(tiny_path, tmp_path / "q.gguf", "Q8_0")
    result = run("requantize", with_table(tmp_path / "q.gguf", tmp_path / "t.gguf"), "-o", out)
    assert "filter table" in result.stderr
    assert inspect(out)["filter"] == {"state": "none"}

    calibrated = with_table(out, tmp_path / "calibrated.gguf")
    assert not requantize(calibrated, out)["dropped_filter"]
    assert out.read_bytes() == calibrated.read_bytes()


def test_convert_goes_there_in_one_step(tmp_path, out):
    folder = write_checkpoint(tmp_path / "checkpoint")
    assert "--promote" in run("convert", folder, "-o", out, "--type", "Q4_0", "--pow2").stderr
    assert inspect(out)["power_of_two_scales"]
    assert llama_cpp.Llama(str(out), **TINY)("a", max_tokens=1)["choices"]
    with pytest.raises(ValueError, match="F16 with --pow2"):
        run("convert", folder, "-o", out, "--type", "F16", "--pow2")


def test_stock_llama_cpp_answers_from_a_real_requantized_model(smollm_path, out):
    requantize(smollm_path, out, "--promote")
    assert inspect(out)["power_of_two_scales"]
    llm = llama_cpp.Llama(str(out), **REAL)
    answer = llm("Monday, Tuesday, Wednesday, Thursday,", max_tokens=4, temperature=0)
    assert "Friday" in answer["choices"][0]["text"]
