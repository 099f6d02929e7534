"""The dense models of Qwen 1.5 to 3."""

from typing import Any, ClassVar

import gguf

from pykls.convert.architectures.base import RopeDecoder


class Qwen2(RopeDecoder):
    kind = gguf.MODEL_ARCH.QWEN2
    rope_kinds = ("linear", "yarn")
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 32768}
    splitting_rules = ("qwen2",)

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        # Nearly every config names a window. Those that switch it on often give it no layers.
        first_sliding = self.config.get("max_window_layers", 28)
        if self.config.get("sliding_window") and first_sliding in range(self.layers):
            self.config.require({"use_sliding_window": False})


class Qwen3(Qwen2):
    kind = gguf.MODEL_ARCH.QWEN3
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {"head_dim": 128}
    fixed: ClassVar[dict[str, Any]] = {"attention_bias": False}
