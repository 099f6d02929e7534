"""SmolLM3: Llama, but every fourth layer has no RoPE."""

from typing import Any, ClassVar

import gguf

from pykls.convert.architectures.base import RopeDecoder
from pykls.convert.architectures.llama import LlamaArchitecture

_NO_ROPE_INTERVAL = 4  # llama.cpp knows no other


class SmolLm3(LlamaArchitecture):
    kind = gguf.MODEL_ARCH.SMOLLM3
    rope_kinds = ("linear", "yarn")
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    fixed: ClassVar[dict[str, Any]] = {
        "no_rope_layer_interval": _NO_ROPE_INTERVAL,
        "use_sliding_window": False,
    }
    splitting_rules = ("llama-bpe",)
    copies_tokenizer = False
    needed_tensors = RopeDecoder.needed_tensors

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        if len(given := self.config.get("no_rope_layers") or ()):
            has_rope = [int((layer + 1) % _NO_ROPE_INTERVAL > 0) for layer in range(len(given))]
            self.config.require({"no_rope_layers": has_rope})
