"""Refuses a file whose settings llama.cpp would answer by aborting the process."""

import math
import struct
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from pykls._checks import INT32_MAX, check_integer, check_number
from pykls.gguf.header import SCALAR_FORMATS, Array
from pykls.gguf.shards import ModelFile

_MAX_LAYERS = 512  # llama.cpp's, as is the next
_MAX_EXPERTS = 1024
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_CHOICES = {
    "rope.scaling.type": ("none", "linear", "yarn", "longrope"),
    "classifier.activation": ("gelu", "silu", "tanh"),
}
# Other architectures may state a size for RoPE and never use it, so theirs cannot be judged.
_FULL_ROPE = ("llama", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "smollm3", "mistral3", "olmo2")
_PARTIAL_ROPE = ("gemma", "gemma2", "gemma3", "phi3")


class _Settings:
    """The keys that are named after the architecture, as llama.cpp will see them."""

    def __init__(self, model: ModelFile, kv_overrides: Mapping[str, Any]) -> None:
        self.model, self.key = model, model.setting_key
        self.architecture = model.metadata.get("general.architecture")
        prefix = self.key("")
        self.values = {
            key.removeprefix(prefix): value
            for key, value in {**model.metadata, **kv_overrides}.items()
            if key.startswith(prefix)
        }

    def per_layer(self, name: str, default: Any = 0) -> list[Any]:
        """One value, unless the layers differ."""
        value = self.values.get(name, default)
        if isinstance(value, Array) and (layout := SCALAR_FORMATS.get(value.element_type)):
            data = self.model.shards[0].read(value.span[: _MAX_LAYERS * struct.calcsize(layout)])
            return np.frombuffer(data, layout).tolist() or [default]
        return [value]

    def count(self, name: str, low: int, high: int, default: int = 0, since: str = "") -> int:
        """The largest among the layers. `since` names the setting from which the range follows."""
        label = self.key(name)
        if since:
            label = f"{self.key(since)} is {self.values.get(since, 0)}, so {label}"
        return check_integer(label, max(self.per_layer(name, default)), low, high)


def check_hparams(model: ModelFile, kv_overrides: Mapping[str, Any] | None = None) -> None:
    settings = _Settings(model, kv_overrides or {})
    try:
        layers = settings.count("block_count", 1, _MAX_LAYERS, default=1)
        settings.count("nextn_predict_layers", 0, layers, since="block_count")
        _check_experts(settings)
        _check_numbers(settings)
        _check_heads(settings)
    except ValueError as error:
        raise ValueError(f"llama.cpp cannot run {model.path}: {error}") from None
    check_tokens_differ(model)


def _check_experts(settings: _Settings) -> None:
    experts = settings.count("expert_count", 0, _MAX_EXPERTS)
    if experts <= 1 and settings.architecture in ("hunyuan-dense", "hunyuan_vl"):
        return  # llama.cpp takes these for dense
    settings.count("expert_used_count", min(experts, 1), experts, since="expert_count")
    groups = settings.count("expert_group_count", 0, max(experts - 1, 0), since="expert_count")
    if groups > 1:
        if experts % groups:
            raise ValueError(f"{settings.key('expert_group_count')} must divide {experts} experts")
        settings.count("expert_group_used_count", 1, groups - 1, since="expert_group_count")


def _check_numbers(settings: _Settings) -> None:
    for name, value in settings.values.items():
        if name.endswith("_epsilon"):
            check_number(settings.key(name), value, 0, _FLOAT32_MAX)
        elif name in _CHOICES and value not in _CHOICES[name]:
            choices = ", ".join(_CHOICES[name])
            raise ValueError(f"{settings.key(name)} must be one of {choices}, got {value!r}")
        elif isinstance(value, float) and math.isnan(value):
            raise ValueError(f"{settings.key(name)} is NaN")


def _check_heads(settings: _Settings) -> None:
    if settings.architecture not in (*_FULL_ROPE, *_PARTIAL_ROPE, "gpt2"):
        return
    if not (heads := settings.count("attention.head_count", 0, INT32_MAX)):
        return  # llama.cpp reports this itself
    usual = settings.count("embedding_length", 0, INT32_MAX) // heads
    size = settings.count("attention.key_length", 0, INT32_MAX, usual)
    if settings.architecture not in _PARTIAL_ROPE:
        values = settings.count("attention.value_length", 0, INT32_MAX, usual)
        if values != size:
            key = settings.key("attention.key_length")
            raise ValueError(f"{key} is {size}, and must equal the values' length, {values}")
    if settings.architecture == "gpt2":
        return
    least = size if settings.architecture in _FULL_ROPE else 2
    for name in settings.values.keys() & {"rope.dimension_count", "rope.dimension_count_swa"}:
        if settings.count(name, 2 if name.endswith("swa") else least, size) % 2:
            raise ValueError(f"{settings.key(name)} must be even, got {settings.values[name]}")


def head_sizes(model: ModelFile, part: str, kv_overrides: Mapping[str, Any] | None) -> list[int]:
    """`part` is "key" or "value". The layers with a sliding window may have a size of their own."""
    settings = _Settings(model, kv_overrides or {})
    heads = settings.count("attention.head_count", 0, INT32_MAX)
    usual = settings.count("embedding_length", 0, INT32_MAX) // heads if heads else 0
    size = settings.count(f"attention.{part}_length", 0, INT32_MAX, usual)
    return [size, settings.count(f"attention.{part}_length_swa", 0, INT32_MAX, size)]


def check_tokens_differ(model: ModelFile) -> None:
    # llama.cpp gives each empty token a name of its own.
    tokens = list(filter(None, model.shards[0].strings(model.vocabulary)))
    if len(set(tokens)) < len(tokens):
        token = Counter(tokens).most_common(1)[0][0].decode(errors="replace")
        raise ValueError(f"tokenizer.ggml.tokens in {model.path} repeats {token!r:.50}")
