import json
from collections import namedtuple

import gguf
import llama_cpp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from pykls.backend.llama_quantize import TYPES, file_type
from pykls.convert.conversion import convert
from pykls.convert.fetching import checkpoint_folder
from pykls.gguf.header import read_header
from tests.conftest import REAL, TINY
from tests.helpers import checkpoints
from tests.helpers.checkpoints import random_weights, write_checkpoint, write_safetensors
from tests.helpers.models import last_logits
from tests.helpers.windows import link_to
from tools.dev import manifest

FRAGMENTS = [
    *("the", " cat", " The", "'s", "'LL", "don't", "7", " 2024", "3.14", " ", "   ", "\n", "\n\n"),
    *("\t", "\r\n", "...", "(x)", "_", "é", " naïve", "мир", "你好", "٣", "🙂", "👩‍🚀", "\u00a0"),
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
]


def hub_tokenizer(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


@pytest.fixture(scope="module", params=["smollm2", "gpt2"])
def tokenizer_pair(request, smollm_path, gpt2_path):
    path = smollm_path if request.param == "smollm2" else gpt2_path
    reference = hub_tokenizer(checkpoint_folder(manifest.repository(request.param)))
    return llama_cpp.Llama(str(path), vocab_only=True, verbose=False), reference


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "checkpoint")


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model.gguf"


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=60).map("".join))
def test_token_ids_equal_the_hub_tokenizers(tokenizer_pair, text):
    converted, reference = tokenizer_pair
    assert converted.tokenize(text.encode(), special=True) == list(reference.encode(text).ids)


def test_sentencepiece_ids_equal_the_hub_tokenizers(folder, output):
    convert(folder, output, "F16", "tiny")
    text = "the cat  ate  the théâtre\n"
    ids = llama_cpp.Llama(str(output), **TINY).tokenize(text.encode())
    assert ids == list(hub_tokenizer(folder).encode(text).ids)
    assert ids[:3] == [checkpoints.TOKENS.index(token) for token in ("<s>", "▁the", "▁cat")]


def test_both_real_models_know_what_comes_next(smollm_path, gpt2_path):
    for path in (smollm_path, gpt2_path):
        llm = llama_cpp.Llama(str(path), **REAL)
        response = llm("Monday, Tuesday, Wednesday,", temperature=0, max_tokens=3)
        assert response["choices"][0]["text"] == " Thursday, Friday"


PLAIN = 500.0 ** -(np.arange(8) / 8)
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
# In 64 positions these turn 10.2, 4.7, 2.15, 0.99... times: the third is 0.385 of the way up.
STRETCHED = PLAIN * [1, 1, 0.385 + 0.615 / 8, *[1 / 8] * 5]


@pytest.mark.parametrize(
    ("scaling", "frequencies"),
    [
        (None, PLAIN),
        ({"type": "linear", "factor": 4}, PLAIN / 4),
        (LLAMA3 | {"original_max_position_embeddings": 64}, STRETCHED),
    ],
)
def test_logits_match_a_forward_pass_over_the_safetensors(folder, output, scaling, frequencies):
    convert(write_checkpoint(folder, rope_scaling=scaling), output, "F32", "tiny")
    tokens = list(range(100, 140))
    llm = llama_cpp.Llama(str(output), **TINY)
    llm.eval(tokens)
    expected = checkpoints.last_logits(random_weights(), tokens, frequencies)
    np.testing.assert_allclose(last_logits(llm), expected, atol=0.02)


@pytest.mark.parametrize("type_name", TYPES)
def test_every_type_runs_in_stock_llama_cpp(folder, output, type_name):
    convert(folder, output, type_name.lower(), "tiny")
    assert gguf.GGUFReader(output).fields["general.file_type"].contents() == file_type(type_name)
    assert llama_cpp.Llama(str(output), **TINY)("the", max_tokens=2)["choices"]
    assert list(output.parent.iterdir()) == [output]


def test_split_weights_give_the_same_tensors(folder, output):
    convert(folder, output, "F16", "tiny")
    expected = {each.name: each.data.tobytes() for each in gguf.GGUFReader(output).tensors}
    weights = random_weights()
    places = {name: f"part{index % 2}.safetensors" for index, name in enumerate(weights)}
    for part in set(places.values()):
        write_safetensors(folder / part, {n: w for n, w in weights.items() if places[n] == part})
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    convert(folder, output, "F16", "tiny")
    assert {each.name: each.data.tobytes() for each in gguf.GGUFReader(output).tensors} == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_on_windows_give_the_same_file(folder, output, encoding):
    convert(folder, output, "F16", "tiny")
    expected = output.read_bytes()
    assert read_header(output).metadata["tokenizer.chat_template"].endswith("\nAnswer:")
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    convert(folder, output, "F16", "tiny")
    assert output.read_bytes() == expected


def with_weights(change):
    return lambda folder: write_checkpoint(folder, change(random_weights()))


def with_file(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def lowercasing(data):
    return json.dumps(json.loads(data) | {"normalizer": {"type": "Lowercase"}}).encode()


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: write_checkpoint(f, model_type="mamba"), r"not mamba.*convert_hf_to_gguf"),
        (lambda f: write_checkpoint(f, quantization_config={"bits": 4}), "quantized already"),
        (lambda f: write_checkpoint(f, rope_scaling={"type": "yarn"}), "yarn"),
        (lambda f: write_checkpoint(f, hidden_size=None), "hidden_size"),
        (lambda f: write_checkpoint(f, intermediate_size=64), "wrong shape"),
        (lambda f: write_checkpoint(f, vocab_size=100), "vocab_size is 100"),
        (lambda f: (f / "tokenizer.json").unlink(), r"tokenizer\.json is missing"),
        (with_file("config.json", lambda data: data[:-5]), "not valid JSON"),
        (with_file("model.safetensors", lambda data: data[:-5]), "truncated"),
        (with_file("tokenizer.json", lowercasing), "unlike this tokenizer"),
        (with_weights(lambda w: w | {NORM: w[NORM] * np.nan}), "output_norm.weight holds NaN"),
        (with_weights(lambda w: w | {"vision.weight": w[NORM]}), "vision.weight has no place"),
        (with_weights(lambda w: {n: t for n, t in w.items() if n != NORM}), "not found"),
    ],
)
def test_a_bad_checkpoint_is_named_and_the_output_is_untouched(folder, output, damage, cause):
    damage(folder)
    output.write_bytes(b"GGUF, an earlier one")
    with pytest.raises(ValueError, match=cause):
        convert(folder, output, "Q8_0", "tiny")
    assert [path.read_bytes() for path in output.parent.iterdir()] == [b"GGUF, an earlier one"]


def test_weights_under_another_name_are_not_mistaken_for_the_models(folder):
    write_safetensors(folder / "tuned.safetensors", random_weights())
    assert checkpoint_folder(str(folder / "model.safetensors")) == folder
    with pytest.raises(ValueError, match=r"name it model\.safetensors"):
        checkpoint_folder(str(folder / "tuned.safetensors"))


def test_a_bad_output_is_refused_before_any_work(folder, output, monkeypatch):
    link_to(output, folder / "model.safetensors")
    for path, cause in [
        (output, "is the input"),
        (folder, "a folder"),
        (output / "m", "not exist"),
    ]:
        with pytest.raises(ValueError, match=cause):
            convert(folder, path, "F16", "tiny")
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(10))
    with pytest.raises(OSError, match="disk space"):
        convert(folder, output.with_name("other.gguf"), "F16", "tiny")
