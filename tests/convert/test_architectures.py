"""Against what llama.cpp's converter and transformers made of the same tiny checkpoints.

`python -m tools.studies.converters --record` writes the expected values.
"""

import json
import warnings
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest

from pykls.convert.conversion import convert
from pykls.gguf.header import read_header
from tests.helpers.checkpoints import TOKENS, write_checkpoint
from tools.studies.common import tiny_checkpoints as tiny

EXPECTED = json.loads((Path(__file__).parents[1] / "fixtures/converters.json").read_text())


def write_case(folder, case, without="", **changes):
    config = tiny.config_of(case, 288)
    saved = tiny.saved_layout(case, tiny.weights_of(config))
    weights = {n: w for n, w in saved.items() if not without or without not in n}
    write_checkpoint(folder, weights)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def converted(folder, name="tiny"):
    convert(folder, folder / "model.gguf", "F16", name)
    return folder / "model.gguf"


def assert_logits(path, case):
    expected = EXPECTED[case]["transformers_logits"]
    np.testing.assert_allclose(tiny.prompt_logits(path)[-1, : len(expected)], expected, atol=0.03)


@pytest.mark.parametrize("case", tiny.CONFIGS)
def test_the_file_is_upstreams_and_the_logits_are_the_originals(tmp_path, case):
    path = converted(write_case(tmp_path, case))
    assert_logits(path, case)
    metadata, settings = read_header(path).metadata, EXPECTED[case]["upstream_settings"]
    assert {key: metadata.get(key) for key in settings} == pytest.approx(settings)
    # Upstream drops this case's scale for queries, which we fold into a norm.
    is_same = tiny.tensor_digest(path) == EXPECTED[case]["upstream_tensors"]
    assert is_same == (case != "gemma3-custom")


def test_a_config_of_transformers_5_gives_the_same_model(tmp_path):
    changes = {
        **dict.fromkeys(("rope_theta", "rope_local_base_freq", "sliding_window_pattern")),
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    }
    assert_logits(converted(write_case(tmp_path, "gemma3-custom", **changes)), "gemma3-custom")


@pytest.mark.parametrize("sliding", [(), (0,), range(6)])
def test_any_layers_of_gemma_may_slide(tmp_path, sliding):
    kinds = ["sliding_attention" if at in sliding else "full_attention" for at in range(6)]
    changes = {"layer_types": kinds, "rope_local_base_freq": 500.0}
    narrow, wide = (
        tiny.prompt_logits(converted(write_case(tmp_path, "gemma3", **changes, sliding_window=n)))
        for n in (16, 256)
    )
    np.testing.assert_allclose(narrow[:16], wide[:16], atol=0.03)
    assert np.allclose(narrow, wide, atol=0.03) == (not sliding)


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("qwen2", {"use_sliding_window": True}, "cannot run use_sliding_window = True"),
        ("qwen2", {"num_key_value_heads": 3}, "must divide the 4 attention heads, got 3"),
        ("qwen2", {"num_hidden_layers": 2**30}, "1,073,741,824 layers"),
        ("qwen2", {"rope_theta": 1e300}, "rope_theta must be a positive number"),
        ("qwen2", {"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 8}}, "beta_fast"),
        ("qwen3", {"rope_scaling": {"type": "dynamic"}}, "dynamic is not supported for qwen3"),
        ("qwen3", {"without": "lm_head"}, "calls for output.weight"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types must be a list of 6"),
        ("phi3", {"without": "qkv_proj"}, "calls for blk.0.attn_qkv.weight"),
        ("phi3", {"partial_rotary_factor": 2}, "rope.dimension_count"),
        ("phi3-long", {"partial_rotary_factor": 0.5}, "long_factor must be a list of 4"),
        ("mistral", {"without": "lm_head"}, "calls for output.weight"),
        ("granite", {"tie_word_embeddings": False}, "calls for output.weight"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier must be a positive number"),
        ("qwen3-moe", {"mlp_only_layers": [0]}, "cannot run mlp_only_layers"),
        ("qwen3-moe", {"decoder_sparse_step": 2}, "cannot run decoder_sparse_step = 2"),
        ("qwen3-moe", {"norm_topk_prob": None}, "cannot run norm_topk_prob = False"),
        ("qwen3-moe", {"use_sliding_window": True, "max_window_layers": 2}, "use_sliding_window"),
        ("qwen3-moe", {"num_experts_per_tok": 13}, "expert_used_count"),
        ("qwen3-moe", {"num_experts": 5000}, "expert_count"),
        ("qwen3-moe", {"without": "experts.3.up"}, "expert 3 of .*up_proj.weight is missing"),
        ("qwen3-moe", {"without": "experts.11.up"}, "ffn_up_exps"),
        ("qwen3-moe-fused", {"without": "gate_up"}, "ffn_gate_exps"),
    ],
)
def test_what_llama_cpp_cannot_run_is_named(tmp_path, case, changes, cause):
    with pytest.raises(ValueError, match=cause):
        converted(write_case(tmp_path, case, **changes))
    assert not (tmp_path / "model.gguf").exists()


def test_what_llama_cpp_runs_differently_gives_a_warning(tmp_path):
    (write_case(tmp_path, "phi3", sliding_window=100) / "modules.json").write_text("[]")
    with pytest.warns(match="past 100 tokens"), pytest.warns(match="embedding model"):
        converted(tmp_path)


def test_mistrals_window_gives_a_warning_unless_it_is_null_or_covers_the_context(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for window in (None, 8192):
            converted(
                write_case(tmp_path, "mistral", sliding_window=window, max_position_embeddings=8192)
            )
    config = json.loads((tmp_path / "config.json").read_text())
    del config["sliding_window"]
    for given, window in (({}, "4,096"), ({"sliding_window": 100}, "100")):
        (tmp_path / "config.json").write_text(json.dumps(config | given))
        with pytest.warns(match=f"mistral's sliding_window, so past {window} tokens"):
            converted(tmp_path)


def test_granites_attention_is_not_scaled_by_default(tmp_path):
    path = converted(write_case(tmp_path, "granite", attention_multiplier=None))
    assert read_header(path).metadata["granite.attention.scale"] == 1


def test_transformers_5_has_another_name_for_the_count_of_experts(tmp_path):
    write_case(tmp_path, "qwen3-moe-fused", num_experts=None, num_local_experts=12)
    assert_logits(converted(tmp_path), "qwen3-moe-fused")


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("2.up_proj.weight", (1, 64), "expert 2 of .* differs in shape"),
        ("gate_up_proj", (12, 63, 64), "cannot have the shape"),
        ("down_proj", (12, 64, 32), "would both be blk.0.ffn_down_exps.weight"),
    ],
)
def test_experts_that_do_not_fit_together_are_named(tmp_path, name, shape, cause):
    weights = tiny.weights_of(tiny.config_of("qwen3-moe", 288))
    weights[f"model.layers.0.mlp.experts.{name}"] = np.ones(shape, np.float32)
    tiny.write_safetensors(write_case(tmp_path, "qwen3-moe") / "model.safetensors", weights)
    with pytest.raises(ValueError, match=cause):
        converted(tmp_path)


def add_tokens(folder, texts, **flags):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    usual = tokenizer["added_tokens"][0] | flags
    tokenizer["added_tokens"] += [
        usual | {"id": index, "content": text} for index, text in enumerate(texts, len(TOKENS))
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize(("strips", "name"), [(True, "my-finetune"), (False, "my-Phi-3")])
def test_the_tokenizer_and_not_the_name_decides_if_spaces_are_stripped(tmp_path, strips, name):
    add_tokens(write_case(tmp_path, "phi3"), ["<|endoftext|>", "<|user|>"], rstrip=strips)
    llm = llama_cpp.Llama(str(converted(tmp_path, name)), vocab_only=True, verbose=False)
    spaced, bare = (llm.tokenize(text, special=True) for text in (b"<|user|>\na", b"<|user|>a"))
    assert (spaced == bare) == strips


def test_gemmas_image_token_may_lack_a_row(tmp_path):
    fillers = [f"<unused{at}>" for at in range(288 - len(TOKENS))]
    add_tokens(write_case(tmp_path, "gemma3"), [*fillers, "<image_soft_token>"])
    tokens = gguf.GGUFReader(converted(tmp_path)).fields["tokenizer.ggml.tokens"].contents()
    assert tokens == [*TOKENS, *fillers]


def test_smollm3_is_llama_with_a_fixed_pattern_of_layers_without_rope(tmp_path):
    def logits(name, layers, **changes):
        config = tiny.config_of("qwen2", 288) | {"model_type": name, "num_hidden_layers": layers}
        (folder := tmp_path / f"{name}{layers}{len(changes)}").mkdir()
        write_checkpoint(folder, tiny.weights_of(config))
        (folder / "config.json").write_text(json.dumps(config | changes))
        return tiny.prompt_logits(converted(folder))

    for layers, is_same in ((3, True), (4, False)):
        assert np.allclose(logits("smollm3", layers), logits("llama", layers), atol=0.01) == is_same
    with pytest.raises(ValueError, match="cannot run no_rope_layers"):
        logits("smollm3", 4, no_rope_layers=[1, 0, 1, 0])
