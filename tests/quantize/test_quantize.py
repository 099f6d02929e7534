"""`pykls quantize`, from end to end."""

import os
import shutil
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest

from pykls.backend.llama_quantize import quantize as quantize_plainly
from pykls.gguf.shards import open_model
from pykls.gguf.tables import read_tables
from pykls.quantize import needs
from pykls.quantize.gptq import walk
from pykls.quantize.importance import read_importance
from pykls.quantize.pow2.scales import survey
from tests.conftest import needs_new_ggml
from tests.helpers.checkpoints import write_checkpoint
from tests.helpers.scripts import prose
from tests.helpers.tables import with_table
from tests.helpers.tiny_models import WIDTH, write_model
from tests.quantize.helpers import files_of, left_in_cache, spoil_our_file, types_of


# An older llama.cpp refuses to quantize the tiny hybrid, whose rows are shorter than a block.
@pytest.mark.parametrize("kind", ["gpt2", "experts", pytest.param("hybrid", marks=needs_new_ggml)])
def test_any_architecture_comes_closer_than_plain_rounding(tmp_path, run, kind):
    source, output = write_model(tmp_path / "source.gguf", kind), tmp_path / "out.gguf"
    (made,) = files_of(run(source, "--type", "q4_0", "-o", output, "--json"))
    assert made["held_out"]["kl_ratio"]["high"] < 0.9
    assert made["compensated"] > made["matrices"] / 2
    quantize_plainly(source, tmp_path / "stock.gguf", "Q4_0", {})
    assert types_of(output) == types_of(tmp_path / "stock.gguf")
    assert {path.name for path in tmp_path.iterdir()} == {"source.gguf", "out.gguf", "stock.gguf"}
    assert not left_in_cache()


def test_a_real_model_in_q8_0_comes_closer_than_plain_rounding(tmp_path, gpt2_path, run):
    # Python's manual, which an edit of ours cannot change.
    (manual := tmp_path / "manual.txt").write_text("\n".join(topics.values())[:200_000], "utf-8")
    arguments = ("--type", "Q3_K_M", "--tokens", 2048, "-o", tmp_path / "out.gguf", "--json")
    (made,) = files_of(run(gpt2_path, *arguments, text=manual))
    assert made["held_out"]["kl_ratio"]["high"] < 0.9


def test_a_release_has_names_a_licence_a_card_and_an_importance_matrix(tmp_path, run):
    keys = {"general.name": "../Tiny <b>Model F16", "general.license": "mit"}
    head = {"output.weight": np.random.default_rng(1).normal(0, 0.25, (259, WIDTH)).astype("f4")}
    plain = write_model(tmp_path / "plain.gguf", keys=keys, extra_tensors=head)
    source, folder = with_table(plain, tmp_path / "source.gguf"), tmp_path / "release"
    types = ("--type", "Q4_0", "--type", "Q5_1")
    run(source, *types, "-o", folder, "--pow2", "--save-imatrix", folder / "imatrix.gguf")
    names = [f"Tiny-b-Model-pow2-{kind}.gguf" for kind in ("Q4_0", "Q5_1")]
    others = ["imatrix.gguf", "quantization.md", "quantization.png"]
    assert sorted(path.name for path in folder.iterdir()) == names + others
    card = (folder / "quantization.md").read_text()
    assert r"from Tiny \<b\>Model F16 in F32," in card
    for name in names:
        model = open_model(folder / name)
        assert keys.items() <= model.metadata.items()
        assert survey(model).ordinary == 0 < survey(model).powers_of_two
        assert read_tables(model) == []
        assert f"| {name} |" in card
    assert "blk.1.ffn_down.weight" in read_importance(folder / "imatrix.gguf")
    tensors = {each.name: each.data for each in gguf.GGUFReader(folder / "imatrix.gguf").tensors}
    assert tensors["blk.0.attn_q.weight.counts"].item() == 4096


def test_safetensors_and_the_models_own_text(tmp_path, run, capfd):
    source = write_checkpoint(tmp_path / "checkpoint")
    result = run(source, "--type", "Q4_K", "-o", tmp_path / "out.gguf", text=None)
    assert "no multiple of 256. In Q4_K_M they get larger types" in result.stderr
    assert not capfd.readouterr().err
    assert "GB of memory" in result.stderr
    assert "times that of llama-quantize's Q4_K_M" in result.stdout
    assert open_model(tmp_path / "out.gguf").metadata["general.name"] == "checkpoint"


def test_a_file_that_is_worse_is_not_handed_over(tmp_path, tiny_path, run, monkeypatch):
    spoil_our_file(monkeypatch)
    (made,) = files_of(run(tiny_path, "--type", "Q4_0", "-o", tmp_path / "out.gguf", "--json"))
    assert (made["compensated"], made["held_out"]["kl_ratio"]["value"]) == (0, 1)
    assert any(open_model(tmp_path / "out.gguf").tensors["blk.0.ffn_down.weight"].read(range(32)))


def test_an_interrupted_run_goes_on_and_gives_the_same_file(tmp_path, tiny_path, run, monkeypatch):
    run(tiny_path, "--type", "Q4_0", "-o", tmp_path / "whole.gguf")
    real, rounded, visit, visited = walk.round_stage, [], walk.SequentialQuantizer._visit_all, []

    def interrupted_once(tasks, *others):
        rounded.append(tasks[0].matrix.ref.name)
        if len(rounded) == 6:
            raise KeyboardInterrupt
        return real(tasks, *others)

    monkeypatch.setattr(walk, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(walk, "round_stage", interrupted_once)
    arguments = (tiny_path, "--type", "Q4_0", "-o", tmp_path / "out.gguf")
    assert "The same command will go on" in run(*arguments).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["whole.gguf"]
    with pytest.raises(ValueError, match="is the input"):  # which must not cost the saved work
        run(*arguments, "--save-imatrix", tiny_path)
    monkeypatch.setattr(
        walk.SequentialQuantizer, "_visit_all", lambda *a: visited.append(a[1]) or visit(*a)
    )
    run(*arguments)
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert len(rounded) == len(set(rounded)) + 1
    assert visited[0] == 6
    assert not left_in_cache()


def test_work_on_a_source_that_has_changed_is_not_taken_up(tmp_path, run, monkeypatch):
    monkeypatch.setattr(
        walk.SequentialQuantizer, "run", lambda _: (_ for _ in ()).throw(KeyboardInterrupt)
    )
    source = write_model(tmp_path / "source.gguf")
    arguments, times = (source, "--type", "Q4_0", "-o", tmp_path / "out.gguf"), source.stat()
    assert ["Going on" in run(*arguments).stderr for _ in range(2)] == [False, True]
    source.write_bytes(source.read_bytes()[:-4] + bytes(4))
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "Going on" not in run(*arguments).stderr
    for folder in left_in_cache():
        shutil.rmtree(folder)


def test_too_little_memory_is_refused_with_a_number_that_fits(
    tmp_path, tiny_path, run, monkeypatch
):
    monkeypatch.setattr(needs, "free_memory", lambda: 10**9)
    with pytest.raises(MemoryError, match=r"1.0 GB are free; use --tokens \d+,"):
        run(tiny_path, "--type", "Q4_0", "-o", tmp_path / "o", "--tokens", 2**22, text=None)
    assert not left_in_cache()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--type", "Q9", "-o", "out.gguf"), "the types are"),
        (("--type", "IQ4_XS", "--pow2", "-o", "out.gguf"), "with --pow2"),
        (("--type", "Q4_0", "--type", "Q5_0", "-o", "out.gguf"), "needs a folder"),
        (("--type", "Q4_0", "-o", "no/out.gguf"), "does not exist"),
        (("--type", "Q4_0", "-o", "source.gguf"), "is the input"),
        (("--type", "Q4_0", "-o", "short.txt", "--text", "short.txt"), "is the input"),
        (("--type", "Q4_0", "-o", "out.gguf", "--save-imatrix", "out.gguf"), "choose another"),
        (("--type", "Q4_0", "-o", "out/", "--text", "short.txt"), "too little text"),
    ],
)
def test_bad_arguments_are_named_and_leave_nothing(tmp_path, run, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    source = write_model(tmp_path / "source.gguf")
    (tmp_path / "short.txt").write_bytes(prose(3000))
    with pytest.raises(ValueError, match=message):
        run(source, *arguments)
    assert sorted(os.listdir(tmp_path)) == ["short.txt", "source.gguf"]  # noqa: PTH208
    assert not left_in_cache()


def test_sources_that_will_not_do(tmp_path, tiny_path, run):
    quantize_plainly(tiny_path, tmp_path / "small.gguf", "Q4_0")
    with pytest.raises(ValueError, match="quantized already"):
        run(tmp_path / "small.gguf", "--type", "Q4_0", "-o", tmp_path / "out.gguf")
    source = write_model(tmp_path / "broken.gguf")
    for weight in (np.nan, 1e7):
        with source.open("r+b") as file:
            file.seek(open_model(source).tensors["blk.1.ffn_up.weight"].start)
            file.write(np.float32(weight).tobytes())
        with pytest.raises(ValueError, match=r"blk.1.ffn_up.weight in .*broken.gguf holds NaN"):
            run(source, "--type", "Q4_0", "-o", tmp_path / "out.gguf")
