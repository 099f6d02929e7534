"""Files of a given size, types for particular tensors, and what a publisher gets."""

import hashlib
import itertools
import json
import re
import shutil

import gguf
import numpy as np
import pytest
from huggingface_hub import RepoCard

import pykls
from pykls.convert.conversion import convert
from pykls.gguf.shards import SOURCE_KEY, open_model
from pykls.quantize import quantizer
from pykls.quantize.allocation import costs, speed
from pykls.quantize.allocation.choice import choose, choose_in_time
from pykls.quantize.goals import Goal
from pykls.quantize.gptq import walk
from tests.helpers.checkpoints import write_checkpoint
from tests.helpers.tiny_models import (
    ATTENTION,
    FEED_FORWARD,
    HIDDEN,
    N_VOCAB,
    TEMPLATE,
    WIDTH,
    add_vocabulary,
    write_model,
)
from tests.quantize.helpers import (
    files_of,
    invoke,
    left_in_cache,
    silence,
    spoil_our_file,
    types_of,
)


@pytest.mark.parametrize("kind", ["attention", "gpt2", "experts"])
def test_a_sized_file_fills_its_size_and_beats_the_best_mix_that_fits(tmp_path, text, kind):
    source, output = write_model(tmp_path / "source.gguf", kind), tmp_path / "out.gguf"
    flags = {"text": text, "tokens": 4096, "threads": 1}
    size = pykls.quantize_model(source, output, type="Q5_1", **flags).size_bytes - 1
    made = pykls.quantize_model(source, output, size=size, **flags)
    assert size - 2048 < output.stat().st_size == made.size_bytes <= size
    assert made.held_out.kl_ratio.high < 0.9
    assert made.sha256 == hashlib.sha256(output.read_bytes()).hexdigest()
    assert len(set(types_of(output).values()) - {"F32"}) > 1


def test_bits_go_where_errors_matter(tmp_path, run):
    silence(open_model(source := write_model(tmp_path / "source.gguf")))
    (made,) = files_of(run(source, "--bpw", 8, "-o", tmp_path / "out.gguf", "--json"))
    types = types_of(made["path"])
    assert 7.5 < made["bits_per_weight"] <= 8
    assert (types["blk.0.ffn_up.weight"], types["token_embd.weight"]) == ("IQ4_NL", "Q8_0")


def test_the_choice_is_the_best_of_all():
    random = np.random.default_rng(0)
    for _ in range(30):
        weights = dict(zip("abcdef", random.integers(1, 4, 6).tolist(), strict=True))
        cost = {n: {b: random.lognormal() * 4.0**-b for b in (3, 4, 5)} for n in weights}
        budget = int(sum(weights.values()) * random.uniform(3, 5))

        def total(bits, cost=cost, weights=weights, budget=budget):
            fits = np.dot(bits, list(weights.values())) <= budget
            return sum(cost[n][b] for n, b in zip(cost, bits, strict=True)) if fits else np.inf

        chosen = choose(cost, lambda name, bits, weights=weights: weights[name] * bits, budget)
        best = min(map(total, itertools.product((3, 4, 5), repeat=6)))
        assert total([chosen[name] for name in cost]) == pytest.approx(best)


def test_slow_types_go_only_where_they_gain_most():
    cost = {
        name: {0: 1.0, 1: 1 - gain} for name, gain in zip("abcd", (0.1, 0.8, 0.2, 0.4), strict=True)
    }

    def slow_ones(allowed):
        chosen = choose_in_time(cost, lambda *_: 1, 4, lambda _, kind: 1 + kind, allowed)
        return "".join(sorted(name for name, kind in chosen.items() if kind))

    assert [slow_ones(allowed) for allowed in (4, 5, 6.5, 8)] == ["", "b", "bd", "abcd"]


def test_a_file_that_would_be_noticeably_slower_keeps_to_quick_types(
    tmp_path, tiny_path, run, monkeypatch
):
    def slow_share():
        (made,) = files_of(run(tiny_path, "--bpw", 6.5, "-o", tmp_path / "out.gguf", "--json"))
        kinds = [kind for kind in types_of(made["path"]).values() if kind != "F32"]
        return 1 - kinds.count("IQ4_NL") / len(kinds)

    free = slow_share()
    monkeypatch.setattr(speed, "_UNNOTICED_SECONDS", 0)
    monkeypatch.setattr(speed, "_LEAST_SPEED", 1.5)
    assert slow_share() < free


def test_one_measurement_serves_every_size_and_an_interrupted_run(
    tmp_path, tiny_path, run, monkeypatch
):
    measured, real = [], costs._Probe._finish
    monkeypatch.setattr(costs, "STREAM_BYTES", 1)
    monkeypatch.setattr(costs._Probe, "_finish", lambda *a: measured.extend(a[2]) or real(*a))
    arguments = (tiny_path, "--bpw", 6, "--bpw", 7, "-o", tmp_path / "release", "--json")
    with monkeypatch.context() as patched:
        patched.setattr(
            walk.SequentialQuantizer, "run", lambda _: (_ for _ in ()).throw(KeyboardInterrupt)
        )
        run(*arguments)
    small, large = files_of(run(*arguments))
    layers = [name for name in measured if name and name.startswith("blk.")]
    assert len(layers) == len(set(layers)) > 10
    assert small["held_out"]["kl"]["value"] > large["held_out"]["kl"]["value"]
    assert small["path"].endswith("-6bpw.gguf")


def test_a_bad_allocation_is_not_handed_over(tmp_path, tiny_path, run, monkeypatch):
    spoil_our_file(monkeypatch)
    result = run(tiny_path, "--size", "1GB", "-o", tmp_path / "out.gguf")
    assert "It is llama-quantize's Q8_0" in result.stdout
    assert set(types_of(tmp_path / "out.gguf").values()) == {"F32", "Q8_0"}


@pytest.mark.parametrize("goal", [("--type", "Q4_0"), ("--bpw", 9)])
def test_tensors_get_the_types_that_were_named(tmp_path, run, goal):
    head = {"output.weight": np.random.default_rng(1).normal(0, 0.25, (259, WIDTH)).astype("f4")}
    source = write_model(tmp_path / "source.gguf", extra_tensors=head)
    flags = ["--tensor-type", r"1\.attn_v=f16", "--tensor-type", "attn_(v|k)=q4_1"]
    flags += ["--output-tensor-type", "Q5_0", "--token-embedding-type", "Q5_1"]
    run(source, *goal, *flags, "-o", tmp_path / "out.gguf")
    names = "blk.1.attn_v", "blk.0.attn_v", "blk.1.attn_k", "output", "token_embd"
    types = types_of(tmp_path / "out.gguf")
    assert [types[f"{name}.weight"] for name in names] == ["F16", "Q4_1", "Q4_1", "Q5_0", "Q5_1"]


@pytest.mark.parametrize("flags", [("--type", "Q4_0", "--pow2"), ("--bpw", 7)])
def test_shards_are_kept_if_asked(tmp_path, run, flags):
    write_model(tmp_path / "m.gguf", split_max_tensors=12)
    source = min(tmp_path.glob("m-*"))
    run(source, *flags, "-o", tmp_path / "whole.gguf")
    (made,) = files_of(run(source, *flags, "-o", tmp_path / "out.gguf", "--keep-split", "--json"))
    assert made["path"].endswith("out-00001-of-00002.gguf")
    whole, split = (
        {
            name: ref.read(range(ref.tensor.elements))
            for name, ref in open_model(path).tensors.items()
        }
        for path in (tmp_path / "whole.gguf", tmp_path / made["path"])
    )
    assert whole == split
    before = source.read_bytes()
    for dry in ([], ["--dry-run"]):
        with pytest.raises(ValueError, match="is the input"):
            run(source, *flags, "-o", tmp_path / "m.gguf", "--keep-split", *dry)
    assert source.read_bytes() == before


def test_the_embedding_and_the_output_can_have_the_smallest_types(tmp_path, run):
    writer = gguf.GGUFWriter(source := tmp_path / "m.gguf", "llama")
    counts = {"context_length": 512, "block_count": 1, "attention.head_count": 4}
    for name, value in (counts | {"embedding_length": 256, "feed_forward_length": 256}).items():
        writer.add_uint32(f"llama.{name}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tags(["story"])
    add_vocabulary(writer, N_VOCAB, TEMPLATE, ())
    shapes = dict.fromkeys(("token_embd.weight", "output.weight"), (N_VOCAB, 256))
    shapes |= {
        f"blk.0.{name}": (256,) * len(shape) for name, shape in (ATTENTION | FEED_FORWARD).items()
    }
    shapes |= dict.fromkeys(("blk.0.attn_norm.weight", "output_norm.weight"), (256,))
    for name, shape in shapes.items():
        writer.add_tensor(name, np.random.default_rng(0).normal(0, 0.1, shape).astype("f4"))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    flags = ("--output-tensor-type", "IQ2_XS", "--token-embedding-type", "IQ2_XXS")
    run(source, "--type", "Q4_0", *flags, "-o", tmp_path / "out.gguf")
    types = types_of(tmp_path / "out.gguf")
    assert (types["output.weight"], types["token_embd.weight"]) == ("IQ2_XS", "IQ2_XXS")
    assert open_model(tmp_path / "out.gguf").strings("general.tags") == [
        "story",
        "imatrix",
        "pykls",
    ]


def test_a_dry_run_foretells_the_size_and_writes_nothing(tmp_path, tiny_path, run):
    forecast = json.loads(run(tiny_path, "--type", "Q4_0", "--dry-run", "--json").stdout)
    assert "GB of memory, and roughly 1 minute" in run(tiny_path, "--bpw", 7, "--dry-run").stdout
    assert not [*tmp_path.iterdir(), *left_in_cache()]
    (made,) = files_of(run(tiny_path, "--type", "Q4_0", "-o", tmp_path / "out.gguf", "--json"))
    assert 0 <= forecast["size_bytes"]["Q4_0"] - made["size_bytes"] < 1024


def test_a_size_is_called_needless_as_soon_as_q8_0_fits(tiny_path, run):
    size = json.loads(run(tiny_path, "--type", "Q8_0", "--dry-run", "--json").stdout)["size_bytes"]
    notes = (run(tiny_path, "--size", size["Q8_0"] + more, "--dry-run").stderr for more in (0, 1))
    assert ["more than this model needs" in each for each in notes] == [False, True]


@pytest.mark.parametrize(
    ("given", "size"),
    [
        (123, 123),
        ("950MB", 950 * 10**6),
        ("1.1 gb", 11 * 10**8),
        ("1GiB", 2**30),
        ("2M", 2 * 10**6),
    ],
)
def test_sizes_are_read_with_their_units(given, size):
    assert Goal.of_size(given).size_bytes == size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--size", "big"), "like 950MB"),
        (("--size", "950"), r"950B is too small: this model needs 0\.\d MB"),
        (("--bpw", "nan"), "bits per weight must be"),
        (("--bpw", 5, "--pow2"), "needs a --type"),
        (("--bpw", 9, "--tensor-type", "attn_x=Q8_0"), "matches no matrix"),
        (("--bpw", 9, "--tensor-type", "attn_v"), "must be like"),
        (("--bpw", 9, "--bpw", 10, "--dry-run"), "a release needs a folder"),
        (("--bpw", 9, "--tensor-type", "(=Q8_0"), "bad pattern"),
        (("--bpw", 9, "--tensor-type", "attn_v=Q4_K_M"), "no tensor can have"),
        (("--bpw", 9, "--tensor-type", "attn_v=Q6_K"), "do not fill its rows of 32"),
    ],
)
def test_bad_goals_are_named(tmp_path, tiny_path, run, arguments, message):
    with pytest.raises(ValueError, match=message):
        run(tiny_path, *arguments, "-o", tmp_path / "out.gguf")


def test_an_output_replaces_only_its_own_kind(tmp_path, tiny_path, run):
    notes, other, imatrix = (tmp_path / name for name in ("notes.txt", "other.gguf", "i.gguf"))
    notes.write_text("mine")
    shutil.copy(tiny_path, other)
    for _ in range(2):
        run(tiny_path, "--type", "Q8_0", "-o", tmp_path / "out.gguf", "--save-imatrix", imatrix)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for flags in (("-o", notes), ("-o", imatrix), ("-o", tmp_path / "a", "--save-imatrix", other)):
        with pytest.raises(ValueError, match="left as it is"):
            run(tiny_path, "--type", "Q8_0", *flags)
    folder = write_checkpoint(tmp_path / "checkpoint")
    for command in (("convert", folder), ("requantize", tmp_path / "out.gguf")):
        with pytest.raises(ValueError, match="left as it is"):
            invoke(*command, "-o", notes)
    assert all(path.read_bytes() == data for path, data in before.items())


def test_other_commands_name_quantize(tmp_path, tiny_path):
    with pytest.raises(ValueError, match="`pykls quantize` gives it"):
        invoke("convert", tiny_path, "-o", tmp_path / "out.gguf")
    folder, output = write_checkpoint(tmp_path / "c"), tmp_path / "out.gguf"
    with pytest.warns(UserWarning, match=re.escape(f"`pykls quantize {folder} --type Q4_0 -o")):
        convert(folder, output, "Q4_0", "c")
    assert "`pykls quantize` takes" in invoke("requantize", tiny_path, "--type", "Q4_K_M").stderr


def test_a_card_has_front_matter_and_hashes_and_keeps_earlier_rows(tmp_path, run):
    keys = {"general.name": "Tiny", "general.license": "mit: [x]", SOURCE_KEY: "org/tiny"}
    source, folder = write_model(tmp_path / "source.gguf", keys=keys), tmp_path / "release"
    run(source, "--type", "Q4_0", "--type", "Q5_0", "-o", folder)
    (folder / "Tiny-Q5_0.gguf").unlink()
    for _ in range(2):
        run(source, "--bpw", 8, "-o", folder)
    card = RepoCard.load(folder / "quantization.md")
    assert (card.data["base_model"], card.data["license"]) == ("org/tiny", "mit: [x]")
    rows = [line.split(" | ")[0] for line in card.text.splitlines() if line.startswith("| Tiny")]
    assert rows == [r"| Tiny-Q4_0.gguf †", "| Tiny-8bpw.gguf"]
    for path in folder.glob("*.gguf"):
        assert f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}" in card.text
        assert f"llama-cli -m {path.name}" in card.text
        assert open_model(path).metadata["general.base_model.0.repo_url"].endswith("/org/tiny")


def test_a_layer_that_never_runs_gets_some_importance(tmp_path, tiny_path, run, monkeypatch):
    seen, walked, plainly = [], walk.SequentialQuantizer.run, quantizer.quantize
    monkeypatch.setattr(
        walk.SequentialQuantizer, "run", lambda self: dict([*walked(self).items()][:-1])
    )
    monkeypatch.setattr(quantizer, "quantize", lambda *a: seen.append(a[3]) or plainly(*a))
    run(tiny_path, "--type", "Q4_0", "-o", tmp_path / "out.gguf")
    assert seen[0]["blk.1.ffn_down.weight"].tolist() == [[1] * HIDDEN]


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_repositorys_best_source_is_taken(hub, tmp_path, tiny_path, run, has_checkpoint):
    files = {each.name: each.read_bytes() for each in write_checkpoint(tmp_path / "c").iterdir()}
    given = files if has_checkpoint else {"m-BF16.gguf": tiny_path.read_bytes()}
    hub.repositories["org/both"] = given | {"m-Q4_K_M.gguf": b"never read"}
    assert run("org/both", "--type", "Q8_0", "--dry-run").stdout.startswith("Q8_0: ")
