"""Files that would make llama.cpp abort."""

import math
import re

import pytest

from pykls import Llama
from pykls.backend.hparams import check_hparams
from pykls.chat.loading import footprint_of
from pykls.chat.model import ModelSettings
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.gguf.shards import open_model
from tests.conftest import TINY
from tests.helpers.models import chat_model
from tests.helpers.tiny_models import GRAPHS, KINDS, MIXTURES, write_model

EPSILON = "attention.layer_norm_rms_epsilon"


def file_with(tmp_path, kind, settings):
    architecture = (KINDS | GRAPHS | MIXTURES)[kind][0]
    keys = {f"{architecture}.{name}": value for name, value in settings.items()}
    return write_model(tmp_path / "m.gguf", kind, keys=keys), architecture


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"expert_count": 3}),
        ("llama", {"expert_used_count": 1}),
        ("llama", {"expert_group_count": 1}),
        ("experts", {"expert_count": 2000}),
        ("experts", {"expert_used_count": 5}),
        ("experts", {"expert_used_count": [2, 2, 5, 2]}),
        ("experts", {"expert_group_count": 3}),
        ("experts", {"expert_group_count": 2, "expert_group_used_count": 2}),
        ("llama", {EPSILON: math.nan}),
        ("recurrent", {EPSILON: -1e-5}),
        ("gpt2", {"attention.layer_norm_epsilon": math.nan}),
        ("llama", {"rope.freq_base": math.nan}),
        ("llama", {"rope.scaling.type": "dynamic"}),
        ("llama", {"classifier.activation": "relu"}),
        ("llama", {"block_count": 513}),
        ("llama", {"block_count": "two"}),
        ("llama", {"nextn_predict_layers": 3}),
        ("qwen3", {"rope.dimension_count": 8}),
        ("window", {"rope.dimension_count": 3}),
        ("window", {"rope.dimension_count_swa": 32}),
        ("gpt2", {"attention.key_length": 8}),
    ],
)
def test_the_key_is_named(tmp_path, kind, settings):
    path, architecture = file_with(tmp_path, kind, settings)
    with pytest.raises(ValueError, match=re.escape(f"{architecture}.{list(settings)[-1]} ")):
        check_hparams(open_model(path))


@pytest.mark.parametrize(
    "load",
    [
        lambda path: Llama(path, **TINY),
        chat_model,
        lambda path: Runner(open_model(path), RuntimeOptions()),
        lambda path: footprint_of(open_model(path), ModelSettings()),
    ],
)
def test_every_way_to_load_checks(tmp_path, load):
    with pytest.raises(ValueError, match=f"llama.{EPSILON} must be"):
        load(file_with(tmp_path, "llama", {EPSILON: math.nan})[0])


def test_an_override_can_break_a_file_or_mend_it(tmp_path, tiny_path):
    with pytest.raises(ValueError, match=r"llama\.expert_count is 3"):
        Llama(tiny_path, kv_overrides={"llama.expert_count": 3}, **TINY)
    path, _ = file_with(tmp_path, "llama", {EPSILON: math.nan})
    mended = Llama(path, kv_overrides={f"llama.{EPSILON}": 1e-5}, **TINY)
    assert mended("Q", max_tokens=1)["usage"]["completion_tokens"] > 0
    assert Llama(path, vocab_only=True, **TINY).tokenize(b"Q", add_bos=False) == [ord("Q")]


@pytest.mark.parametrize("vocab_only", [False, True])
def test_a_token_may_not_be_listed_twice(tmp_path, vocab_only):
    path = write_model(tmp_path / "m.gguf", controls=["", "", "<|im_end|>"])
    with pytest.raises(ValueError, match=r"tokenizer\.ggml\.tokens .* repeats '<\|im_end\|>'"):
        Llama(path, vocab_only=vocab_only, **TINY)
