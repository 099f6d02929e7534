"""The dense models of Qwen 1.5 to 3, and Qwen 3's mixtures of experts."""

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


class Qwen3Moe(Qwen2):
    kind = gguf.MODEL_ARCH.QWEN3MOE
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {
        "num_key_value_heads": 4,
        "norm_topk_prob": False,
    }
    fixed: ClassVar[dict[str, Any]] = Qwen3.fixed | {
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "use_sliding_window": False,  # here it covers every layer, whatever max_window_layers says
    }

    def write_settings(self, writer: gguf.GGUFWriter) -> None:
        super().write_settings(writer)
        size = self.config.size
        # transformers 5 saves the count under the first name.
        writer.add_expert_count(size("num_local_experts", size("num_experts", 128)))
        writer.add_expert_used_count(size("num_experts_per_tok", 8))
        writer.add_expert_feed_forward_length(size("moe_intermediate_size", 768))
