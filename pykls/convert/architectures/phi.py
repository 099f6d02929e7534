"""Phi-3, Phi-3.5 and Phi-4."""

from typing import Any, ClassVar

import gguf

from pykls.convert.architectures.base import RopeDecoder
from pykls.convert.config import ModelConfig


class Phi3(RopeDecoder):
    kind = gguf.MODEL_ARCH.PHI3
    rope_kinds = ("longrope",)
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    splitting_rules = ("dbrx", "gpt-4o")  # of Phi-4, and of Phi-4-mini

    def write_settings(self, writer: gguf.GGUFWriter) -> None:
        super().write_settings(writer)
        if not self._rope.tensors():  # upstream's files state this even without LongRoPE
            original = self.config.size("original_max_position_embeddings", self._context)
            writer.add_rope_scaling_orig_ctx_len(original)
        window = self.config.size("sliding_window") if self.config.get("sliding_window") else 0
        writer.add_sliding_window(window)
        self._warn_of_window(window)

    def needed_tensors(self) -> list[str]:
        fused = [f"blk.{layer}.attn_qkv.weight" for layer in range(self.layers)]
        return [*super().needed_tensors(), *fused]

    def _rope_size(self) -> int:
        settings = ModelConfig(self.config.values | self._rope_section())
        return int(self._head_size * settings.number("partial_rotary_factor", 1))
