"""What a conversion asks of an architecture, and what Llama's descendants share."""

import warnings
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import gguf

from pykls.convert.checkpoint import Weights
from pykls.convert.config import USE_UPSTREAM, ModelConfig
from pykls.convert.rope import Rope


class Architecture(ABC):
    kind: ClassVar[gguf.MODEL_ARCH]
    layers_setting: ClassVar[str]
    activations: ClassVar[tuple[str, ...]]  # the first is the default
    activation_setting: ClassVar[str]
    buffers: ClassVar[tuple[str, ...]]  # name endings of saved tensors that are not weights
    defaults: ClassVar[dict[str, Any]] = {}  # what transformers assumes of a missing setting
    fixed: ClassVar[dict[str, Any]] = {}  # settings of which llama.cpp runs only this value
    splitting_rules: ClassVar[tuple[str, ...]] = ()  # llama.cpp's names of the likeliest ones
    # Whether tokenizer.json is copied as it stands. The first release did so for its
    # architectures, and converting one of them again must not change a prompt's tokens.
    copies_tokenizer: ClassVar[bool] = False

    def __init__(self, settings: dict[str, Any]) -> None:
        given = {name: value for name, value in settings.items() if value is not None}
        self.config = config = ModelConfig(self.defaults | given)
        self.layers = config.size(self.layers_setting)
        self.vocabulary_size = config.size("vocab_size")
        self.is_tied = bool(config.get("tie_word_embeddings"))
        activation = config.get(self.activation_setting, self.activations[0])
        if activation not in self.activations:
            raise ValueError(f"the activation {activation} is not supported; {USE_UPSTREAM}")
        config.require(self.fixed)

    @abstractmethod
    def write_settings(self, writer: gguf.GGUFWriter) -> None: ...

    def own_name(self, source: str) -> str | None:
        """A saved tensor's name within the language model, or None if it is no weight of that."""
        return None if source.endswith(self.buffers) else source

    def arrange(self, name: str, weights: Weights) -> Weights:
        """One tensor, given by its GGUF name, the way llama.cpp reads it."""
        return weights

    def arranged_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def derived_tensors(self) -> dict[str, Weights]:
        return {}

    def needed_tensors(self) -> list[str]:
        """Those that llama.cpp would load a file without, only to run another model or crash."""
        return []


class RopeDecoder(Architecture):
    """RMS norms, RoPE, grouped-query attention and a gated MLP, under Llama's names."""

    layers_setting = "num_hidden_layers"
    activation_setting = "hidden_act"
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")
    buffers = (".rotary_emb.inv_freq",)
    rope_kinds: ClassVar[tuple[str, ...]]

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        config = self.config
        self._width, self._heads = config.size("hidden_size"), config.size("num_attention_heads")
        self._kv_heads = config.size("num_key_value_heads", self._heads)
        if self._heads % self._kv_heads:  # llama.cpp would abort
            raise ValueError(
                f"config.json: num_key_value_heads must divide the {self._heads} attention heads, "
                f"got {self._kv_heads}"
            )
        self._head_size = config.size("head_dim", self._width // self._heads)
        self._context = config.size("max_position_embeddings")
        self._rope = Rope(config, self._rope_section(), self._rope_size(), self.rope_kinds)

    def write_settings(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(self._context)
        writer.add_embedding_length(self._width)
        writer.add_feed_forward_length(self.config.size("intermediate_size"))
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(self.config.number("rms_norm_eps", 1e-6))
        self._rope.write_settings(writer)
        writer.add_vocab_size(self.vocabulary_size)

    def derived_tensors(self) -> dict[str, Weights]:
        return self._rope.tensors()

    def needed_tensors(self) -> list[str]:
        return [] if self.is_tied else ["output.weight"]

    def _warn_of_window(self, window: int) -> None:
        if 0 < window < self._context:
            warnings.warn(
                f"llama.cpp ignores {self.config.get('model_type')}'s sliding_window, "
                f"so past {window:,} tokens its logits differ from the original's",
                stacklevel=2,
            )

    def _rope_section(self) -> dict[str, Any]:
        return self.config.section("rope_parameters") or self.config.section("rope_scaling")

    def _rope_size(self) -> int:
        return self._head_size
