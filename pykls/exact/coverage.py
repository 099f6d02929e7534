"""What exact mode covers, as far as a model's header and settings tell."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType

from pykls.backend.limits import reads_both_ways
from pykls.gguf.shards import ModelFile, open_model

ARCHITECTURES = ("llama", "qwen2", "qwen3", "gpt2")
TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
)
_LANES = 8  # of a sum of floats


def check_covered(model: ModelFile, arguments: Mapping[str, Any]) -> None:
    """`arguments` are any of `llama_cpp.Llama`. The device checks each node besides."""
    metadata = model.metadata | (arguments.get("kv_overrides") or {})
    architecture = metadata.get("general.architecture")
    if architecture not in ARCHITECTURES:
        raise ValueError(
            f"exact mode covers {', '.join(ARCHITECTURES)}, but {model.path.name} is "
            f"{architecture}; run it without exact mode"
        )
    if metadata.get(f"{architecture}.expert_count"):
        raise ValueError("exact mode does not cover mixtures of experts; run this one without it")
    if reads_both_ways(arguments, model):
        raise ValueError(
            "exact mode needs causal attention, or else a token's logits depend on the rest of its "
            "batch; run this model without it"
        )
    if "rope_factors_long.weight" in model.tensors:
        raise ValueError(
            "exact mode does not cover LongRoPE, whose angles depend on the size of the context; "
            "run this model without it"
        )
    for name, ref in model.tensors.items():
        if ref.tensor.type_name not in TYPES:
            raise ValueError(
                f"exact mode does not cover {ref.tensor.type_name}, the type of {name}; take a "
                f"k-quant, or make a file with `llama-quantize --allow-requantize {model.path} "
                "exact.gguf Q8_0`"
            )
    if arguments.get("embedding"):
        raise ValueError("exact mode does not cover embeddings; run them without it")
    for name in ("type_k", "type_v"):
        if arguments.get(name) not in (None, GGMLQuantizationType.F16):
            raise ValueError(f"exact mode needs an F16 cache; leave {name} out")
    if arguments.get("lora_path"):
        _check_adapter(Path(arguments["lora_path"]))


def _check_adapter(path: Path) -> None:
    """llama.cpp plans no graph with an adapter before the first batch, which is late to refuse."""
    try:
        tensors = open_model(path).tensors
    except (OSError, ValueError):
        return  # loading it will say what is wrong
    for name, ref in tensors.items():
        if name.endswith(".lora_b") and (rank := ref.tensor.shape4[0]) % _LANES:
            raise ValueError(
                f"exact mode needs a LoRA rank that is a multiple of {_LANES}, but {path.name} has "
                f"{rank}; merge it into the model with `llama-export-lora`"
            )
