"""How each supported architecture's settings and weights are laid out in GGUF."""

from typing import Any

from pykls.convert.architectures.base import Architecture
from pykls.convert.architectures.gemma import Gemma3
from pykls.convert.architectures.gpt2 import Gpt2
from pykls.convert.architectures.granite import Granite
from pykls.convert.architectures.llama import LlamaArchitecture
from pykls.convert.architectures.mistral import Mistral
from pykls.convert.architectures.phi import Phi3
from pykls.convert.architectures.qwen import Qwen2, Qwen3, Qwen3Moe
from pykls.convert.architectures.smollm3 import SmolLm3
from pykls.convert.config import USE_UPSTREAM

_BY_MODEL_TYPE: dict[str, type[Architecture]] = {
    "llama": LlamaArchitecture,
    "gpt2": Gpt2,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "phi3": Phi3,
    "smollm3": SmolLm3,
    "mistral": Mistral,
    "granite": Granite,
}


def architecture_of(settings: dict[str, Any]) -> Architecture:
    model_type = str(settings.get("model_type"))
    if model_type not in _BY_MODEL_TYPE:
        known = ", ".join(_BY_MODEL_TYPE)
        raise ValueError(f"pykls converts {known}, but not {model_type}; {USE_UPSTREAM}")
    if settings.get("quantization_config"):
        raise ValueError("these weights are quantized already; convert the original model")
    return _BY_MODEL_TYPE[model_type](settings)
