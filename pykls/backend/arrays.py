"""Arrays of tokens and logits, and a check on the first."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.intc]
Floats = NDArray[np.float32]
Logits = Floats
CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def check_tokens(name: str, tokens: Iterable[int], n_vocab: int) -> Tokens:
    ids = np.asarray(tokens if isinstance(tokens, np.ndarray) else list(tokens))
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a flat sequence of token ids")
    outside = ids[(ids < 0) | (ids >= n_vocab)]
    if outside.size:
        raise ValueError(f"{name} must hold token ids from 0 to {n_vocab - 1}, got {outside[0]}")
    return ids.astype(np.intc)
