"""Stored tables, and the filters that come of them."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pykls import Filter, Llama
from pykls.backend import devices
from pykls.backend.llama_quantize import quantize
from pykls.convert.conversion import convert
from pykls.gguf import tables
from pykls.gguf.gains import MatrixGain
from pykls.gguf.rewrite import rewrite
from pykls.gguf.shards import open_model
from pykls.sampling.filter_settings import settings_for
from tests.conftest import TINY
from tests.helpers.answers import whole
from tests.helpers.checkpoints import write_checkpoint
from tests.helpers.tables import kalman_gain, matrix_gain, with_table
from tests.helpers.tiny_models import WIDTH, write_model
from tests.helpers.twins import matrix_gain_twin

FIXTURES = Path(__file__).parents[1] / "fixtures"
GREEDY = {"temperature": 0, "max_tokens": 40}


@pytest.fixture
def tabled(tiny_path, tmp_path):
    return with_table(tiny_path, tmp_path / "tabled.gguf")


@pytest.fixture(scope="module", params=["F32", "F16", "BF16", "Q8_0"])
def typed_model(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("typed"))
    convert(folder, folder / "m.gguf", request.param, "tiny")
    (tensor,) = (t for t in gguf.GGUFReader(folder / "m.gguf").tensors if t.name == "output.weight")
    return open_model(folder / "m.gguf"), gguf.dequantize(tensor.data, tensor.tensor_type)


@pytest.mark.usefixtures("_each_kernel")
@given(
    anchors=st.sampled_from([1, 17, 4096]),
    rank=st.sampled_from([1, 16, 33]),
    active=st.sampled_from([1, 8, 65, 1000]),
    seed=st.integers(0, 2**31),
)
def test_the_matrix_gain_matches_its_twin(typed_model, anchors, rank, active, seed):
    model, output_matrix = typed_model
    gain = matrix_gain(model, anchors, rank, active, seed)
    random = np.random.default_rng(seed)
    logits = random.normal(random.normal(0, 30), 3, 288).astype(np.float32)
    logits[random.random(288) < 0.05] = -np.inf
    found = Filter(settings_for(gain, model)).step(logits)
    np.testing.assert_allclose(found, matrix_gain_twin(gain, output_matrix, logits), atol=0.02)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v*.gguf")), ids=lambda path: path.stem)
def test_every_released_version_still_gives_its_logits(path, monkeypatch):
    monkeypatch.setattr(devices, "device_types", lambda: {devices.CPU})
    kls = Filter.from_gguf(path)
    for step in json.loads(path.with_suffix(".json").read_bytes()):
        np.testing.assert_allclose(kls.step(step["in"]), step["out"], atol=1e-5)


def test_the_current_version_has_its_fixtures():
    assert len(list(FIXTURES.glob(f"v{tables.VERSION}-*.gguf"))) == 2


@pytest.mark.parametrize("make_gain", [kalman_gain, matrix_gain])
def test_a_helpful_table_is_used_by_default_and_stock_ignores_it(tiny_path, tmp_path, make_gain):
    path = with_table(tiny_path, tmp_path / "m.gguf", make_gain)
    plain = whole(Llama(tiny_path, **TINY), **GREEDY)
    filtered = whole(Llama(path, **TINY), **GREEDY)
    assert filtered != plain
    assert whole(Llama(tiny_path, kls=Filter.from_gguf(path), **TINY), **GREEDY) == filtered
    assert whole(pickle.loads(pickle.dumps(Llama(path, **TINY))), **GREEDY) == filtered
    assert whole(Llama(path, kls=False, **TINY), **GREEDY) == plain
    assert whole(llama_cpp.Llama(str(path), **TINY), **GREEDY) == plain


def test_logprobs_are_not_filtered(tiny_path, tabled):
    def first(path):
        choice = Llama(path, logits_all=True, **TINY)("Hello", max_tokens=1, logprobs=259)
        return choice["choices"][0]["logprobs"]["top_logprobs"][0]["a"]

    assert first(tabled) == first(tiny_path)


def test_a_clone_and_a_pickle_outlive_the_filter_they_came_from(tabled):
    logits = np.linspace(0, 5, 259)
    kls = Filter.from_gguf(tabled)
    expected = kls.step(logits).tolist()
    copies = [kls.clone(), pickle.loads(pickle.dumps(kls))]
    del kls
    assert [each.step(logits).tolist() for each in copies] == [expected] * 2


def test_a_table_that_did_not_help_is_off(tiny_path, tmp_path, tiny):
    path = with_table(tiny_path, tmp_path / "m.gguf", helped=False)
    assert whole(Llama(path, **TINY), **GREEDY) == whole(tiny, **GREEDY)
    with pytest.warns(UserWarning, match="did not help"):
        assert Filter.from_gguf(path).step([1, 2]).tolist() == [1, 2]
    with pytest.raises(ValueError, match="no filter table"):
        Filter.from_gguf(tiny_path)


def test_a_lora_adapter_turns_the_table_off(tabled, tiny_path, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "lora.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_tensor("blk.0.attn_q.weight.lora_a", np.ones((2, WIDTH), np.float32) / 50)
    writer.add_tensor("blk.0.attn_q.weight.lora_b", np.ones((WIDTH, 2), np.float32) / 50)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file):
        write()
    writer.write_tensors_to_file()
    writer.close()
    options = TINY | {"lora_path": str(tmp_path / "lora.gguf")}
    with pytest.warns(UserWarning, match="LoRA"):
        llm = Llama(tabled, **options)
    assert whole(llm, **GREEDY) == whole(Llama(tiny_path, **options), **GREEDY)


def flipping(find):
    def damage(path, output):
        data = bytearray(path.read_bytes())
        data[find(open_model(path))] ^= 1
        output.write_bytes(data)

    return damage


def setting(key, value):
    key = tables.PREFIX + key
    return lambda path, output: rewrite(
        open_model(path), output, key, {key: value} if value else {}
    )


def forged(**changes):
    """With a valid checksum, as another program might write it."""

    def damage(path, output):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(MatrixGain, "check", lambda *_: None)
            with_table(path, output, lambda model: replace(matrix_gain(model), **changes))

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (setting("version", 3), "version 3; upgrade"),
        (setting("version", None), "damaged"),
        (setting("info", "[" * 10**5), "damaged"),
        (setting("info", 5), "damaged"),
        (setting("anchors", None), "lacks"),
        (setting("bias", "text"), "not an array"),
        (flipping(lambda model: model.metadata[tables.PREFIX + "bias"].span.start), "checksum"),
        (flipping(lambda model: model.tensors["output_norm.weight"].start + 2), "other weights"),
        (lambda path, output: quantize(path, output, "Q8_0"), "other weights"),
        (forged(anchors=np.full(11, 259)), "anchors is out of range"),
        (forged(bias=np.zeros(10)), "bias has 10 values"),
        (forged(projection=np.zeros(3)), "projection has 3 values"),
        (forged(expansion_scales=np.full(WIDTH, np.nan)), "expansion_scales"),
        (forged(active=-1), "active"),
        (forged(limit="8"), "limit"),
    ],
)
def test_an_unusable_table_is_ignored_with_a_warning(tabled, tmp_path, damage, cause):
    path = tmp_path / "damaged.gguf"
    damage(tabled, path)
    with pytest.warns(UserWarning, match=cause):
        llm = Llama(path, **TINY)
    assert whole(llm, **GREEDY) == whole(Llama(path, kls=False, **TINY), **GREEDY)


def test_the_fingerprint_survives_splitting(tiny_path, tmp_path):
    write_model(tmp_path / "m.gguf", split_max_tensors=12, small_first_shard=True)
    split = open_model(min(tmp_path.iterdir()))
    assert tables.fingerprint(split) == tables.fingerprint(open_model(tiny_path))
    path = with_table(split.path, tmp_path / "out.gguf")
    single = with_table(tiny_path, tmp_path / "single.gguf")
    assert whole(Llama(path, **TINY), **GREEDY) == whole(Llama(single, **TINY), **GREEDY)
