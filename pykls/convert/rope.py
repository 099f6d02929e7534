"""RoPE and its ways of scaling, as GGUF settings and tensors."""

import math
from typing import Any

import gguf
import numpy as np

from pykls.convert.checkpoint import Weights
from pykls.convert.config import USE_UPSTREAM, ModelConfig

_ORIGINAL = "original_max_position_embeddings"
# llama.cpp reads none of these from a file of our architectures.
_USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True} | dict.fromkeys(
    ("attention_factor", "mscale", "mscale_all_dim")
)


class Rope:
    def __init__(
        self, config: ModelConfig, given: dict[str, Any], size: int, kinds: tuple[str, ...]
    ) -> None:
        """`given` is RoPE's own section. Before transformers 5, some of it lay in `config`."""
        self._settings = settings = ModelConfig(config.values | given)
        kind = given.get("rope_type") or given.get("type") or "default"
        self._kind = "longrope" if kind == "su" else kind
        if self._kind not in ("default", *kinds):
            raise ValueError(
                f"RoPE scaling {kind} is not supported for {config.get('model_type')}; "
                f"{USE_UPSTREAM}"
            )
        if self._kind == "yarn":
            settings.require(_USUAL_YARN)
        self.base = settings.number("rope_theta", 10_000)
        self._size = size
        self._context = config.size("max_position_embeddings")
        # Where both are given, transformers takes the outer one.
        self._original = config.size(_ORIGINAL, settings.size(_ORIGINAL, self._context))

    def write_settings(self, writer: gguf.GGUFWriter) -> None:
        writer.add_rope_dimension_count(self._size)
        writer.add_rope_freq_base(self.base)
        if self._kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self._kind))
            writer.add_rope_scaling_factor(self._settings.number("factor"))
        if self._kind in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(self._original)
        if self._kind == "longrope":
            stretch = self._settings.number("factor", self._context / self._original)
            usual = math.sqrt(1 + math.log(max(stretch, 1), max(self._original, 2)))
            writer.add_rope_scaling_attn_factors(self._settings.number("attention_factor", usual))

    def tensors(self) -> dict[str, Weights]:
        """Each holds what the frequencies are divided by."""
        if self._kind == "llama3":
            return {"rope_freqs.weight": self._llama3_factors()}
        if self._kind != "longrope":
            return {}
        return {
            f"rope_factors_{reach}.weight": np.array(
                self._settings.numbers(f"{reach}_factor", self._size // 2), np.float32
            )
            for reach in ("long", "short")
        }

    def _llama3_factors(self) -> Weights:
        # Slow rotations are stretched by the whole factor, fast ones not at all, the rest between.
        number = self._settings.number
        frequencies = self.base ** -(np.arange(0, self._size, 2) / self._size)
        turns = number(_ORIGINAL) * frequencies / math.tau
        band = [number("low_freq_factor"), number("high_freq_factor")]
        return np.array(1 / np.interp(turns, band, [1 / number("factor"), 1]), np.float32)
