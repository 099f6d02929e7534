"""Log-probabilities of a model's own logits."""

import codecs
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pykls._native import ffi, lib
from pykls.backend.arrays import Logits, Tokens

_LEAST = -9999.0  # as OpenAI has it, since JSON has no infinity


class Logprob(NamedTuple):
    token: int
    logprob: float | None  # None for a text's first token
    top: list[tuple[int, float]]  # the likeliest tokens in its place, best first


def best_tokens(logits: Logits, count: int) -> Tokens:
    """In the order of their ids, with ties settled the same way by every NumPy."""
    count = min(count, len(logits))
    least = np.partition(logits, -count)[-count] if count else np.inf
    above = np.flatnonzero(logits > least)
    tied = np.flatnonzero(logits == least)[: count - len(above)]
    return np.sort(np.concatenate([above, tied])).astype(np.intc)


def log_sum_exp(logits: Logits) -> float:
    """NumPy's exponential differs from one CPU to the next."""
    return float(lib.pykls_log_sum_exp(ffi.from_buffer("float[]", logits), len(logits)))


def logprob_of(token: int, logits: Logits, n_top: int, exact: bool) -> Logprob:
    if not np.isfinite(peak := logits.max()):
        raise RuntimeError("the model's logits are NaN; its file or this build may be broken")
    tokens = [token, *best_tokens(logits, n_top).tolist()]
    if exact:
        values = logits[tokens].astype(np.float64) - log_sum_exp(logits)
    else:  # in llama-cpp-python's order of operations, and so with its bits
        values = (logits[tokens] - peak) - np.log(np.exp(logits - peak).sum())
    own, *top = zip(tokens, np.maximum(values, _LEAST).tolist(), strict=True)
    return Logprob(*own, sorted(top, key=lambda pair: -pair[1]))


def completion_logprobs(
    found: Sequence[Logprob], pieces: Sequence[bytes], offset: int, name: Callable[[int], str]
) -> dict[str, list[Any]]:
    """In the form of OpenAI's text completions. `pieces` spell the text, from `offset` on."""
    decoder, offsets = codecs.getincrementaldecoder("utf-8")("ignore"), []
    for piece in pieces:
        offsets.append(offset)
        offset += len(decoder.decode(piece))

    def top(each: Logprob) -> dict[str, float] | None:
        if each.logprob is None:
            return None
        named: dict[str, float] = {}
        for token, logprob in (*each.top, (each.token, each.logprob)):
            named.setdefault(name(token), logprob)  # of two with one name, the likelier
        return named

    return {
        "tokens": [name(each.token) for each in found],
        "text_offset": offsets,
        "token_logprobs": [each.logprob for each in found],
        "top_logprobs": [top(each) for each in found],
    }
