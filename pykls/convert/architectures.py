"""How each supported architecture's settings and weights are laid out in GGUF."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import gguf
import numpy as np
from numpy.typing import NDArray

Weights = NDArray[np.float32]

USE_UPSTREAM = "use llama.cpp's convert_hf_to_gguf.py"


class Architecture(ABC):
    kind: ClassVar[gguf.MODEL_ARCH]
    layers_setting: ClassVar[str]
    activations: ClassVar[tuple[str, ...]]  # the first is the default
    activation_setting: ClassVar[str]
    buffers: ClassVar[tuple[str, ...]]  # name endings of saved tensors that are not weights

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self.layers = self._size(self.layers_setting)
        self.vocabulary_size = self._size("vocab_size")
        activation = config.get(self.activation_setting, self.activations[0])
        if activation not in self.activations:
            raise ValueError(f"the activation {activation} is not supported; {USE_UPSTREAM}")

    @abstractmethod
    def write_settings(self, writer: gguf.GGUFWriter) -> None: ...

    @abstractmethod
    def arrange(self, name: str, weights: Weights) -> Weights:
        """Reorder one tensor, given by its GGUF name, the way llama.cpp reads it."""

    def arranged_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def derived_tensors(self) -> dict[str, Weights]:
        return {}

    def _size(self, setting: str, default: int | None = None) -> int:
        value = self._config.get(setting) or default
        if not isinstance(value, int) or not 0 < value < 2**31:
            raise ValueError(f"config.json: {setting} must be a positive integer, got {value!r}")
        return value


class _LlamaArchitecture(Architecture):
    kind = gguf.MODEL_ARCH.LLAMA
    layers_setting = "num_hidden_layers"
    activation_setting = "hidden_act"
    activations = ("silu", "swish")
    buffers = (".rotary_emb.inv_freq",)

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._heads = self._size("num_attention_heads")
        self._head_size = self._size("head_dim", self._size("hidden_size") // self._heads)
        self._rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self._rope_base = _number(config | self._rope, "rope_theta", 10_000)
        self._rope_type = self._rope.get("rope_type", self._rope.get("type", "default"))
        if self._rope_type not in ("default", "linear", "llama3"):
            raise ValueError(f"RoPE scaling {self._rope_type} is not supported; {USE_UPSTREAM}")

    def write_settings(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(self._size("max_position_embeddings", 2048))
        writer.add_embedding_length(self._size("hidden_size"))
        writer.add_feed_forward_length(self._size("intermediate_size"))
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._size("num_key_value_heads", self._heads))
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(_number(self._config, "rms_norm_eps", 1e-6))
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self._rope_base)
        writer.add_vocab_size(self.vocabulary_size)
        if self._rope_type == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(_number(self._rope, "factor"))

    def arrange(self, name: str, weights: Weights) -> Weights:
        if ".attn_q." not in name and ".attn_k." not in name:
            return weights
        # The hub's RoPE pairs row i of a head with row i + half; ggml's pairs neighbours.
        halves = weights.reshape(-1, 2, self._head_size // 2, *weights.shape[1:])
        return halves.swapaxes(1, 2).reshape(weights.shape)

    def derived_tensors(self) -> dict[str, Weights]:
        if self._rope_type != "llama3":
            return {}
        # Slow rotations are stretched by the whole factor, fast ones not at all, the rest between.
        frequencies = self._rope_base ** -(np.arange(0, self._head_size, 2) / self._head_size)
        turns = _number(self._rope, "original_max_position_embeddings") * frequencies / math.tau
        band = [_number(self._rope, "low_freq_factor"), _number(self._rope, "high_freq_factor")]
        speed = np.interp(turns, band, [1 / _number(self._rope, "factor"), 1])
        return {"rope_freqs.weight": (1 / speed).astype(np.float32)}


class _Gpt2(Architecture):
    kind = gguf.MODEL_ARCH.GPT2
    layers_setting = "n_layer"
    activation_setting = "activation_function"
    activations = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu")
    buffers = (".attn.bias", ".attn.masked_bias")

    def write_settings(self, writer: gguf.GGUFWriter) -> None:
        if self._config.get("scale_attn_by_inverse_layer_idx"):
            raise ValueError("llama.cpp cannot run scale_attn_by_inverse_layer_idx")
        width = self._size("n_embd")
        writer.add_context_length(self._size("n_positions", 1024))
        writer.add_embedding_length(width)
        writer.add_feed_forward_length(self._size("n_inner", 4 * width))
        writer.add_head_count(self._size("n_head"))
        writer.add_layer_norm_eps(_number(self._config, "layer_norm_epsilon", 1e-5))

    def arrange(self, name: str, weights: Weights) -> Weights:
        # GPT-2 keeps the matrices of its blocks as input by output.
        return weights.T if name.startswith("blk.") else weights

    def arranged_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[::-1] if name.startswith("blk.") else shape


def architecture_of(config: dict[str, Any]) -> Architecture:
    model_type = config.get("model_type")
    if model_type not in ("llama", "gpt2"):
        raise ValueError(
            f"pykls converts the llama and gpt2 architectures, not {model_type}; {USE_UPSTREAM}"
        )
    if config.get("quantization_config"):
        raise ValueError("these weights are quantized already; convert the original model")
    return _LlamaArchitecture(config) if model_type == "llama" else _Gpt2(config)


def _number(settings: dict[str, Any], name: str, default: float | None = None) -> float:
    value = settings.get(name, default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"config.json: {name} must be a positive number, got {value!r}")
    return float(value)
