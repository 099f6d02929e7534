"""A tiny llama model as the hub would hold it, and its forward pass in NumPy."""

import json

import numpy as np

from tools.studies.common.tiny_checkpoints import write_safetensors

WIDTH, HEADS, KV_HEADS, HEAD = 64, 4, 2, 16
WORDS = ["▁t", "he", "▁the", "▁c", "at", "▁cat"]
MERGES = ["▁ t", "h e", "▁t he", "▁ c", "a t", "▁c at"]
SPECIAL = ["<unk>", "<s>", "</s>"]
TOKENS = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theca", *WORDS]

CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "vocab_size": 288,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LAYER = "model.layers.0."
_SHAPES = {
    "model.embed_tokens.weight": (288, WIDTH),
    "lm_head.weight": (288, WIDTH),
    "model.norm.weight": (WIDTH,),
    _LAYER + "input_layernorm.weight": (WIDTH,),
    _LAYER + "post_attention_layernorm.weight": (WIDTH,),
    _LAYER + "self_attn.q_proj.weight": (WIDTH, WIDTH),
    _LAYER + "self_attn.k_proj.weight": (KV_HEADS * HEAD, WIDTH),
    _LAYER + "self_attn.v_proj.weight": (KV_HEADS * HEAD, WIDTH),
    _LAYER + "self_attn.o_proj.weight": (WIDTH, WIDTH),
    _LAYER + "mlp.gate_proj.weight": (96, WIDTH),
    _LAYER + "mlp.up_proj.weight": (96, WIDTH),
    _LAYER + "mlp.down_proj.weight": (WIDTH, 96),
}


def random_weights():
    random = np.random.default_rng(0)
    return {
        name: random.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        for name, shape in _SHAPES.items()
    }


def sentencepiece_tokenizer():
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    marked = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": name, "special": True} | flags
            for index, name in enumerate(SPECIAL)
        ],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, space],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": marked,
            "pair": [*marked, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {token: index for index, token in enumerate(TOKENS)},
            "merges": MERGES,
        },
    }


def write_checkpoint(folder, weights=None, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config, indent=1))
    (folder / "tokenizer.json").write_text(json.dumps(sentencepiece_tokenizer(), indent=1))
    (folder / "tokenizer_config.json").write_text('{\n"bos_token": "<s>"\n}')
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}\nAnswer:")
    write_safetensors(folder / "model.safetensors", weights or random_weights())
    return folder


def last_logits(weights, tokens, frequencies):
    """RoPE turns the pairs (i, i + half) of each head, as in the hub's own code."""

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights[name]

    def project(x, name):
        return x @ weights[f"{_LAYER}{name}_proj.weight"].T

    def heads(x, name):
        split = project(x, f"self_attn.{name}").reshape(len(tokens), -1, HEAD).swapaxes(0, 1)
        return np.repeat(split, HEADS // len(split), axis=0)

    def turned(x):
        angles = np.outer(np.arange(len(tokens)), frequencies)
        return (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * np.exp(1j * angles)

    x = weights["model.embed_tokens.weight"][tokens].astype(float)
    inputs = norm(x, _LAYER + "input_layernorm.weight")
    query, keys = turned(heads(inputs, "q"))[:, -1], turned(heads(inputs, "k"))
    attention = np.exp(np.einsum("hd,htd->ht", query, keys.conj()).real / np.sqrt(HEAD))
    mixed = np.einsum("ht,htd->hd", attention / attention.sum(1, keepdims=True), heads(inputs, "v"))
    x = x[-1] + project(mixed.reshape(-1), "self_attn.o")
    inputs = norm(x, _LAYER + "post_attention_layernorm.weight")
    gate = project(inputs, "mlp.gate")
    x = x + project(gate / (1 + np.exp(-gate)) * project(inputs, "mlp.up"), "mlp.down")
    return weights["lm_head.weight"] @ norm(x, "model.norm.weight")
