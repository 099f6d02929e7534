"""The dense models of Granite: Llama, with four more scales."""

import gguf

from pykls.convert.architectures.base import RopeDecoder
from pykls.convert.architectures.llama import LlamaArchitecture


class Granite(LlamaArchitecture):
    kind = gguf.MODEL_ARCH.GRANITE
    splitting_rules = ("refact", "dbrx")  # of Granite 3, and of Granite 4
    copies_tokenizer = False
    needed_tensors = RopeDecoder.needed_tensors

    def write_settings(self, writer: gguf.GGUFWriter) -> None:
        super().write_settings(writer)
        # Each is always written, since llama.cpp's defaults are not those of transformers.
        writer.add_attention_scale(self.config.number("attention_multiplier", 1))
        writer.add_embedding_scale(self.config.number("embedding_multiplier", 1))
        writer.add_residual_scale(self.config.number("residual_multiplier", 1))
        writer.add_logit_scale(self.config.number("logits_scaling", 1))
