"""How to sample when the user does not say: as the file's publisher advises."""

import warnings
from typing import Any

from pykls._checks import INT32_MAX, check_integer, check_number
from pykls.gguf.shards import ModelFile

TEMPERATURE = 0.6
CONTEXT = 4096
FLASH_ATTN = "auto"

# For each key under general.sampling: our argument, and its range. Integers mark a count.
_SAMPLING: dict[str, tuple[str, Any, Any]] = {
    "temp": ("temperature", 0.0, 100.0),
    "top_k": ("top_k", -1, INT32_MAX),
    "top_p": ("top_p", 0.0, 1.0),
    "min_p": ("min_p", 0.0, 1.0),
    "penalty_repeat": ("repeat_penalty", 0.01, 100.0),
    "mirostat": ("mirostat_mode", 0, 2),
    "mirostat_tau": ("mirostat_tau", 0.0, 100.0),
    "mirostat_eta": ("mirostat_eta", 0.0, 1.0),
    "penalty_last_n": ("last_n_tokens_size", -1, INT32_MAX),
}


def sampling_defaults(model: ModelFile) -> dict[str, Any]:
    """Fields of `SamplingParams`."""
    found: dict[str, Any] = {"temperature": TEMPERATURE}
    for name, (argument, low, high) in _SAMPLING.items():
        key = f"general.sampling.{name}"
        if key in model.metadata:
            check = check_integer if isinstance(low, int) else check_number
            try:
                found[argument] = check(key, model.metadata[key], low, high)
            except ValueError as error:
                warnings.warn(f"{error!s:.200}; ignoring it", stacklevel=2)
    if found.get("last_n_tokens_size") == -1:  # llama.cpp's sign for the whole context
        found["last_n_tokens_size"] = INT32_MAX
    return found
