"""How to sample when the user does not say: as the file's publisher advises."""

import warnings
from collections.abc import Mapping
from typing import Any

from pykls._checks import INT32_MAX, check_integer, check_number
from pykls.gguf.shards import ModelFile

TEMPERATURE = 0.6
CONTEXT = 4096

# For each key under general.sampling: our argument, and its range. Integers mark a count.
_SAMPLING = {
    "temp": ("temperature", 0.0, 100.0),
    "top_k": ("top_k", -1, INT32_MAX),
    "top_p": ("top_p", 0.0, 1.0),
    "min_p": ("min_p", 0.0, 1.0),
    "penalty_repeat": ("repeat_penalty", 0.01, 100.0),
    "mirostat": ("mirostat_mode", 0, 2),
    "mirostat_tau": ("mirostat_tau", 0.0, 100.0),
    "mirostat_eta": ("mirostat_eta", 0.0, 1.0),
}
_LOADING = {"penalty_last_n": ("last_n_tokens_size", -1, INT32_MAX)}


def sampling_defaults(model: ModelFile) -> dict[str, Any]:
    """Arguments of a completion."""
    return {"temperature": TEMPERATURE} | _advised(model, _SAMPLING)


def loading_defaults(model: ModelFile) -> dict[str, Any]:
    """Arguments of `Llama`. llama.cpp writes -1 for a window as long as the context."""
    advised = _advised(model, _LOADING)
    return {name: INT32_MAX if value < 0 else value for name, value in advised.items()}


def _advised(model: ModelFile, keys: Mapping[str, tuple[str, Any, Any]]) -> dict[str, Any]:
    found = {}
    for name, (argument, low, high) in keys.items():
        key = f"general.sampling.{name}"
        if key in model.metadata:
            check = check_integer if isinstance(low, int) else check_number
            try:
                found[argument] = check(key, model.metadata[key], low, high)
            except ValueError as error:
                warnings.warn(f"{error!s:.200}; ignoring it", stacklevel=3)
    return found
