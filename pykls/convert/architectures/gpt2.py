"""GPT-2."""

from typing import Any, ClassVar

import gguf

from pykls.convert.architectures.base import Architecture
from pykls.convert.checkpoint import Weights


class Gpt2(Architecture):
    kind = gguf.MODEL_ARCH.GPT2
    layers_setting = "n_layer"
    activation_setting = "activation_function"
    activations = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu")
    buffers = (".attn.bias", ".attn.masked_bias")
    fixed: ClassVar[dict[str, Any]] = {"scale_attn_by_inverse_layer_idx": False}
    copies_tokenizer = True

    def write_settings(self, writer: gguf.GGUFWriter) -> None:
        width = self.config.size("n_embd")
        writer.add_context_length(self.config.size("n_positions", 1024))
        writer.add_embedding_length(width)
        writer.add_feed_forward_length(self.config.size("n_inner", 4 * width))
        writer.add_head_count(self.config.size("n_head"))
        writer.add_layer_norm_eps(self.config.number("layer_norm_epsilon", 1e-5))

    def arrange(self, name: str, weights: Weights) -> Weights:
        # GPT-2 keeps the matrices of its blocks as input by output.
        return weights.T if name.startswith("blk.") else weights

    def arranged_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[::-1] if name.startswith("blk.") else shape
