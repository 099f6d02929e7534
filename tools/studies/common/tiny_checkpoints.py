"""Tiny checkpoints with random weights, whose configs are laid out as the published ones are."""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from pykls.gguf.shards import open_model

Json = dict[str, Any]

# A summary reads only the first rows of the embedding, so it holds for any vocabulary.
ROWS = 256
PROMPT = [(37 * position + 11) % ROWS for position in range(48)]

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_theta": 500.0,
}
_QWEN = _SIZES | {"sliding_window": 16, "use_sliding_window": False, "max_window_layers": 1}
_QWEN2 = _QWEN | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
_QWEN3 = _QWEN | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 32}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_GEMMA = _SIZES | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 6,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 16,
    "rope_local_base_freq": 50.0,
}
_GEMMA_TEXT = _GEMMA | {"architectures": ["Gemma3ForCausalLM"], "sliding_window_pattern": 6}
_VISION = {"model_type": "siglip_vision_model", "image_size": 28, "patch_size": 14} | {
    name: _SIZES[name] for name in ("hidden_size", "num_hidden_layers", "num_attention_heads")
}
_PHI = _SIZES | {
    "model_type": "phi3",
    "architectures": ["Phi3ForCausalLM"],
    "original_max_position_embeddings": 512,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
_MISTRAL = _SIZES | {
    "model_type": "mistral",
    "architectures": ["MistralForCausalLM"],
    "sliding_window": None,
    "tie_word_embeddings": False,
}
_GRANITE = _SIZES | {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
_QWEN3_MOE = _QWEN3 | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
    "num_experts": 12,  # enough that their names do not sort as their numbers do
    "num_experts_per_tok": 3,
    "tie_word_embeddings": False,
}


def _longrope(pairs: int, original: int) -> Json:
    factors = {"short_factor": np.linspace(1, 2, pairs), "long_factor": np.linspace(1, 9, pairs)}
    scaling = {"type": "longrope"} | {name: each.tolist() for name, each in factors.items()}
    return {"rope_scaling": scaling, "original_max_position_embeddings": original}


CONFIGS: dict[str, Json] = {
    "qwen2": _QWEN2 | {"tie_word_embeddings": True},
    "qwen2-yarn": _QWEN2 | {"tie_word_embeddings": False, "rope_scaling": _YARN},
    "qwen3": _QWEN3 | {"tie_word_embeddings": False},
    "gemma3": _GEMMA_TEXT,
    "gemma3-vision": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "mm_tokens_per_image": 4,
        "text_config": _GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": _VISION,
    },
    "gemma3-custom": _GEMMA_TEXT
    | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 8, "final_logit_softcapping": 3.0},
    "phi3": _PHI,
    "phi3-long": _PHI | _longrope(8, original=32),
    "phi4": _PHI
    | _longrope(6, original=256)
    | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True},
    "mistral": _MISTRAL,
    "mistral-nemo": _MISTRAL | {"head_dim": 32},
    "granite": _GRANITE
    | {
        "attention_multiplier": 0.0625,
        "embedding_multiplier": 12.0,
        "logits_scaling": 2.0,
        "residual_multiplier": 0.22,
        "tie_word_embeddings": True,
    },
    "granite-biased": _GRANITE
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}
    | {"attention_multiplier": 0.125, "logits_scaling": 1.0},
    "qwen3-moe": _QWEN3_MOE,
    "qwen3-moe-fused": _QWEN3_MOE,
}


def config_of(case: str, vocabulary_size: int) -> Json:
    config: Json = json.loads(json.dumps(CONFIGS[case]))
    config.get("text_config", config)["vocab_size"] = vocabulary_size
    return config


def weights_of(config: Json) -> dict[str, NDArray[np.float32]]:
    text = config.get("text_config", config)
    shapes = dict(_shapes(text))
    if text is not config:
        shapes = {f"language_model.{name}": shape for name, shape in shapes.items()}
        shapes["vision_tower.vision_model.post_layernorm.weight"] = (text["hidden_size"],)
        shapes["multi_modal_projector.mm_soft_emb_norm.weight"] = (text["hidden_size"],)
    gain = text["model_type"] != "gemma3_text"
    return {
        name: np.random.RandomState(zlib.crc32(name.encode()))
        .normal(gain and "norm" in name, 0.15, shape)
        .astype(np.float32)
        for name, shape in shapes.items()
    }


def saved_layout(
    case: str, weights: dict[str, NDArray[np.float32]]
) -> dict[str, NDArray[np.float32]]:
    """A fused case has two tensors for all the experts of a layer, as in transformers 5."""
    if not case.endswith("-fused"):
        return weights
    saved = {name: each for name, each in weights.items() if ".experts." not in name}
    for layer in range(CONFIGS[case]["num_hidden_layers"]):
        prefix, experts = f"model.layers.{layer}.mlp.experts", range(CONFIGS[case]["num_experts"])
        gate, up, down = (
            np.stack([weights[f"{prefix}.{expert}.{part}_proj.weight"] for expert in experts])
            for part in ("gate", "up", "down")
        )
        saved[f"{prefix}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        saved[f"{prefix}.down_proj"] = down
    return saved


def _shapes(config: Json) -> Iterator[tuple[str, tuple[int, ...]]]:
    kind, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    inner = config.get("moe_intermediate_size") or inner
    head = config.get("head_dim", width // config["num_attention_heads"])
    q, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention = {"qkv": q + 2 * kv} if kind == "phi3" else {"q": q, "k": kv, "v": kv}
    mlp = {"gate_up": 2 * inner} if kind == "phi3" else {"gate": inner, "up": inner}
    norms = ["input", "post_attention"]
    block: dict[str, tuple[int, ...]] = {
        "self_attn.o_proj.weight": (width, q),
        "mlp.down_proj.weight": (width, inner),
        **{f"self_attn.{name}_proj.weight": (rows, width) for name, rows in attention.items()},
        **{f"mlp.{name}_proj.weight": (rows, width) for name, rows in mlp.items()},
    }
    if kind == "qwen2":
        block |= {f"self_attn.{name}_proj.bias": (rows,) for name, rows in attention.items()}
    if config.get("mlp_bias"):
        block |= {name.replace("weight", "bias"): shape[:1] for name, shape in block.items()}
    if experts := config.get("num_experts"):
        for name in ("gate_proj.weight", "up_proj.weight", "down_proj.weight"):
            shape = block.pop(f"mlp.{name}")
            block |= {f"mlp.experts.{expert}.{name}": shape for expert in range(experts)}
        block["mlp.gate.weight"] = (experts, width)
    if kind in ("qwen3", "qwen3_moe", "gemma3_text"):
        block |= {f"self_attn.{name}_norm.weight": (head,) for name in "qk"}
    if kind == "gemma3_text":
        norms += ["pre_feedforward", "post_feedforward"]
    block |= {f"{name}_layernorm.weight": (width,) for name in norms}
    yield "model.embed_tokens.weight", (config["vocab_size"], width)
    yield "model.norm.weight", (width,)
    if not config.get("tie_word_embeddings", True):
        yield "lm_head.weight", (config["vocab_size"], width)
    for layer in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in block.items())


def write_safetensors(path: Path, weights: dict[str, NDArray[np.float32]]) -> None:
    entries, end = {}, 0
    for name, tensor in weights.items():
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    data = b"".join(tensor.tobytes() for tensor in weights.values())
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def prompt_logits(path: Path) -> NDArray[np.float32]:
    """Of each position. The context is 256, so one LongRoPE case is long and the other short."""
    model = llama_cpp.Llama(
        str(path),
        n_ctx=256,
        n_threads=1,
        n_threads_batch=1,
        type_k=llama_cpp.GGML_TYPE_F32,
        type_v=llama_cpp.GGML_TYPE_F32,
        logits_all=True,
        verbose=False,
    )
    model.eval(PROMPT)
    logits = np.array(model.scores[: len(PROMPT)], np.float32)
    model.close()
    return logits


def tensor_digest(path: Path) -> str:
    digest = hashlib.sha256()
    for name, ref in sorted(open_model(path).tensors.items()):
        width, rows, experts = ref.tensor.shape4[:3]
        digest.update(f"{name} {ref.tensor.type_name} {width}".encode())
        digest.update(ref.read(range(width * min(rows, ROWS) * experts)))
    return digest.hexdigest()[:16]
