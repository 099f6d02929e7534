"""Gemma 3, alone or as the language model of a multimodal checkpoint."""

import math
import re
from typing import Any, ClassVar

import gguf

from pykls.convert.architectures.base import RopeDecoder
from pykls.convert.checkpoint import Weights
from pykls.convert.config import ModelConfig
from pykls.convert.rope import Rope

_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_USUAL_PERIOD = 6  # of the layers that see everything, in transformers and in llama.cpp
_LAYERS_OF_27B = 62
_OUTER = ("eos_token_id", "tie_word_embeddings")


class Gemma3(RopeDecoder):
    kind = gguf.MODEL_ARCH.GEMMA3
    activation_setting = "hidden_activation"
    activations = ("gelu_pytorch_tanh", "gelu_new")
    rope_kinds = ("linear",)
    # The multimodal checkpoints leave out every setting that has its default.
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "rope_theta": 1_000_000,
        "tie_word_embeddings": True,
    }
    fixed: ClassVar[dict[str, Any]] = {
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    }

    def __init__(self, settings: dict[str, Any]) -> None:
        # A multimodal checkpoint may state these outside its language model's section.
        outer = {name: settings[name] for name in _OUTER if settings.get(name) is not None}
        super().__init__(settings | ModelConfig(settings).section("text_config") | outer)

    def write_settings(self, writer: gguf.GGUFWriter) -> None:
        super().write_settings(writer)
        config = self.config
        if config.get("final_logit_softcapping"):
            writer.add_final_logit_softcapping(config.number("final_logit_softcapping"))
        # llama.cpp aborts if there is a window that no layer uses.
        if any(sliding := self._sliding_layers()):
            writer.add_sliding_window(config.size("sliding_window"))
            if sliding != self._all_but_each(_USUAL_PERIOD):
                # Older builds read only a period, so the list is the last resort.
                period = [*sliding, False].index(False) + 1
                is_periodic = sliding == self._all_but_each(period)
                writer.add_sliding_window_pattern(period if is_periodic else sliding)
        # llama.cpp never scales the RoPE of these layers.
        local = {"rope_theta": config.get("rope_local_base_freq")}
        local |= ModelConfig(super()._rope_section()).section("sliding_attention")
        writer.add_rope_freq_base_swa(Rope(config, local, self._head_size, ()).base)

    def own_name(self, source: str) -> str | None:
        if _VISION.match(source):
            return None
        return super().own_name(source.replace("language_model.", "", 1))

    def arrange(self, name: str, weights: Weights) -> Weights:
        if not name.endswith("norm.weight"):
            return weights
        # Gemma stores a norm's gain less one.
        gain = weights + 1
        if ".attn_q_norm." in name:
            # llama.cpp guesses the queries' scale from the model's size, which is right for
            # Google's models. For any other, this norm makes up the difference.
            is_27b = self.layers == _LAYERS_OF_27B
            guess = self._width // self._heads if is_27b else self._head_size
            gain *= math.sqrt(guess / self.config.number("query_pre_attn_scalar"))
        return gain

    def _rope_section(self) -> dict[str, Any]:
        section = super()._rope_section()
        return ModelConfig(section).section("full_attention") or section

    def _sliding_layers(self) -> list[bool]:
        """Newer configs list the layers that see only a window. Older ones give a period."""
        if self.config.get("layer_types") is None:
            return self._all_but_each(self.config.size("sliding_window_pattern", _USUAL_PERIOD))
        kinds = self.config.listed("layer_types", self.layers)
        return [kind == "sliding_attention" for kind in kinds]

    def _all_but_each(self, period: int) -> list[bool]:
        return [(layer + 1) % period != 0 for layer in range(self.layers)]
