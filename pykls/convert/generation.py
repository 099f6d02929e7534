"""What a checkpoint says about generating: its sampling defaults, and the tokens that end text."""

import warnings
from pathlib import Path
from typing import Any

import gguf

from pykls._checks import check_integer, check_number
from pykls.convert.checkpoint import GENERATION_CONFIG, read_json
from pykls.convert.config import FLOAT32_MAX

_RENAMED = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_FLOATS = (
    *(*_RENAMED, "penalty_repeat", "top_p", "min_p"),
    *("xtc_probability", "xtc_threshold", "mirostat_tau", "mirostat_eta"),
)
_INTEGERS = ("top_k", "penalty_last_n", "mirostat")


class GenerationConfig:
    """It is only advice, so what is wrong in it is left out with a warning."""

    def __init__(self, folder: Path) -> None:
        self._settings: dict[str, Any] = {}
        if (folder / GENERATION_CONFIG).is_file():
            try:
                self._settings = read_json(folder / GENERATION_CONFIG)
            except ValueError as error:
                _ignore(error)

    def end_tokens(self, config: dict[str, Any], n_tokens: int) -> list[int]:
        """If it names none, those of the model's `config`."""
        source, named = GENERATION_CONFIG, self._settings.get("eos_token_id")
        if named is None:
            source, named = "config.json", config.get("eos_token_id")
        tokens = []
        for token in named if isinstance(named, list) else [named] * (named is not None):
            try:
                tokens.append(check_integer(f"{source}: eos_token_id", token, 0, n_tokens - 1))
            except ValueError as error:
                _ignore(error)
        return list(dict.fromkeys(tokens))

    def write_sampling(self, writer: gguf.GGUFWriter) -> None:
        given = {name: value for name, value in self._settings.items() if value is not None}
        for name, value in given.items():
            if name == "repetition_penalty" and "penalty_repeat" in given:
                continue
            short = _RENAMED.get(name, name)
            key, label = f"general.sampling.{short}", f"{GENERATION_CONFIG}: {name}"
            try:
                if name in _FLOATS:
                    writer.add_float32(key, check_number(label, value, 0, FLOAT32_MAX))
                elif name in _INTEGERS:
                    whole = int(value) if isinstance(value, float) and value.is_integer() else value
                    writer.add_int32(key, check_integer(label, whole, -1))
                elif name == "sequence" and isinstance(value, str):
                    writer.add_string(key, value)
            except ValueError as error:
                _ignore(error)


def _ignore(error: ValueError) -> None:
    warnings.warn(f"{error!s:.300}; ignoring it", stacklevel=3)
