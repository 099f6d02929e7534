"""What exact mode covers, as far as a model's header and settings tell."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from pykls.backend.limits import MAX_CONTEXT, reads_both_ways
from pykls.gguf.shards import ModelFile, open_model

TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
)
CODEBOOK_TYPES = (
    "MXFP4",
    "IQ4_XS",
    "IQ1_S",
    "IQ1_M",
    "IQ2_XXS",
    "IQ2_XS",
    "IQ2_S",
    "IQ3_XXS",
    "IQ3_S",
)
NOT_CAUSAL = (
    "exact mode needs causal attention, or else a token's logits depend on the rest of its batch; "
    "use this model for embeddings, or run it without exact mode"
)
_LANES = 8  # of a sum of floats

# llama.cpp derives some numbers with libm before it builds a graph, where the device cannot tell.
_LIBM_SETTINGS = {
    "rope.scaling.alpha": "a RoPE base that is scaled by alpha",
    "attention.kv_lora_rank": "latent attention",
}
_LIBM_ARCHITECTURES = ("beam", "mistral-large4")  # in the temperature of their attention
_LLAMA4_TEMPERATURE = 0.1, 8192  # its scale and length, which its files do not hold
_LIBM_ERROR = 2.0**-48  # sixteen times a float64's last place


def check_covered(model: ModelFile, arguments: Mapping[str, Any]) -> None:
    """`arguments` are any of `llama_cpp.Llama`. The device checks each node besides."""
    _check_free_of_libm(model.metadata | (arguments.get("kv_overrides") or {}))
    if reads_both_ways(arguments, model) and not arguments.get("embedding"):
        raise ValueError(NOT_CAUSAL)
    for name, ref in model.tensors.items():
        if ref.tensor.type_name not in (*TYPES, *CODEBOOK_TYPES):
            raise ValueError(
                f"exact mode does not cover {ref.tensor.type_name}, the type of {name}; take a "
                f"k-quant, or make a file with `llama-quantize --allow-requantize {model.path} "
                "exact.gguf Q8_0`"
            )
    for name in ("type_k", "type_v"):
        if arguments.get(name) not in (None, GGMLQuantizationType.F16):
            raise ValueError(f"exact mode needs an F16 cache; leave {name} (-ct{name[-1]}) out")
    if arguments.get("lora_path"):
        _check_adapter(Path(arguments["lora_path"]))


def _check_free_of_libm(metadata: Mapping[str, Any]) -> None:
    architecture = metadata.get("general.architecture")

    def setting(name: str) -> Any:
        return metadata.get(f"{architecture}.{name}")

    causes = [cause for name, cause in _LIBM_SETTINGS.items() if setting(name)]
    scale = setting("attention.temperature_scale")
    lengths = ("rope.scaling.original_context_length", "context_length")
    length = next(filter(None, map(setting, lengths)), 0)
    if architecture == "llama4":
        scale, length = _LLAMA4_TEMPERATURE
    if architecture in _LIBM_ARCHITECTURES or (scale and not _rounds_one_way(scale, length)):
        causes.append("this temperature of attention")
    if causes:
        raise ValueError(
            f"exact mode does not cover {causes[0]}, since llama.cpp computes it with libm, whose "
            "last bit differs among systems; run this model without exact mode"
        )


def _rounds_one_way(scale: Any, length: Any) -> bool:
    """Whether each 1 + scale * ln(1 + position // length) is the same float32 with any libm."""
    if not (
        isinstance(scale, float) and 0 < scale < 1e30 and isinstance(length, int) and length > 0
    ):
        return False
    steps = np.arange(1, MAX_CONTEXT // length + 2, dtype=np.float64)
    values = 1 + float(np.float32(scale)) * np.log(steps)
    low, high = ((values * (1 + sign * _LIBM_ERROR)).astype(np.float32) for sign in (-1, 1))
    return bool((low == high).all())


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
