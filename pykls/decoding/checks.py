"""Range checks whose errors name the argument, the interval and the value."""

from collections.abc import Iterable
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

INT32_MAX = 2**31 - 1

Tokens = NDArray[np.intc]
Logits = NDArray[np.float32]


def check_integer(name: str, value: object, low: int, high: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be an integer from {low:,} to {high:,}, got {value!r}")
    return int(value)


def check_number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, got {value!r}")
    return float(value)


def check_tokens(name: str, tokens: Iterable[int], n_vocab: int) -> Tokens:
    ids = np.asarray(tokens if isinstance(tokens, np.ndarray) else list(tokens))
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a flat sequence of token ids")
    outside = ids[(ids < 0) | (ids >= n_vocab)]
    if outside.size:
        raise ValueError(f"{name} must hold token ids from 0 to {n_vocab - 1}, got {outside[0]}")
    return ids.astype(np.intc)
