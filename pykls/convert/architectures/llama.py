"""Llama, and the many models that are published under its name."""

from typing import Any, ClassVar

import gguf

from pykls.convert.architectures.base import RopeDecoder
from pykls.convert.checkpoint import Weights


class LlamaArchitecture(RopeDecoder):
    kind = gguf.MODEL_ARCH.LLAMA
    rope_kinds = ("linear", "llama3")
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}
    copies_tokenizer = True

    def arrange(self, name: str, weights: Weights) -> Weights:
        if ".attn_q." not in name and ".attn_k." not in name:
            return weights
        # The hub's RoPE pairs row i of a head with row i + half; ggml's pairs neighbours.
        halves = weights.reshape(-1, 2, self._head_size // 2, *weights.shape[1:])
        return halves.swapaxes(1, 2).reshape(weights.shape)

    def needed_tensors(self) -> list[str]:
        return []  # a config may have lost tie_word_embeddings, and has always converted so
