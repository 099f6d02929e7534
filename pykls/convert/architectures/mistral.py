"""The dense models of Mistral, which llama.cpp runs as Llama."""

from typing import Any, ClassVar

from pykls.convert.architectures.base import RopeDecoder
from pykls.convert.architectures.llama import LlamaArchitecture


class Mistral(LlamaArchitecture):
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
    }
    splitting_rules = ("tekken",)
    copies_tokenizer = False
    needed_tensors = RopeDecoder.needed_tensors

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        # Only a null switches the window off. If it is not named, transformers assumes v0.1's.
        if settings.get("sliding_window", 4096):
            self._warn_of_window(self.config.size("sliding_window", 4096))
