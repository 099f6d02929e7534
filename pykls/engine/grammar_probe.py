"""Asks llama.cpp's grammar what may follow a part of the answer, on a sampler of its own."""

import weakref
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from pykls._native import ffi
from pykls.backend.binding import HOST
from pykls.backend.samplers import Sampler
from pykls.engine.answer_context import AnswerContext
from pykls.guard.remedy import END


class GrammarProbe:
    """A `Grammar`. Questions about later and later places cost one pass over the answer."""

    def __init__(self, context: AnswerContext, text: str, root: str) -> None:
        self._context: AnswerContext = weakref.proxy(context)  # which holds this probe
        self._source, self._end_token = (text, root), context.answer.vocab.eos
        self._accepted: list[int] = []

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler.grammar(self._context.answer.vocab, *self._source)

    @cached_property
    def _characters(self) -> Mapping[int, bytes]:
        characters = [bytes([code]) for code in (*b"\t\n", *range(0x20, 0x7F))]
        spelled = ((self._context.as_tokens(0, each)[1], each) for each in characters)
        ends = {self._end_token: END} if self._end_token >= 0 else {}
        return {tokens[0]: each for tokens, each in spelled if len(tokens) == 1} | ends

    def next_bytes(self, keep: int, insertion: bytes) -> bytes | None:
        length, tokens = self._context.as_tokens(keep, insertion)
        self._move_to(self._context.answer.tokens[:length])
        sampler = self._sampler.clone()
        for token in tokens:
            # Accepting a token that the grammar rules out would abort the process.
            if not _allowed(sampler, [token]):
                return None
            HOST.sampler_accept(sampler.handle, token)
        characters = self._characters
        return b"".join(characters[token] for token in _allowed(sampler, list(characters)))

    def _move_to(self, tokens: list[int]) -> None:
        if tokens[: len(self._accepted)] != self._accepted:
            self._sampler.reset()
            self._accepted = []
        for token in tokens[len(self._accepted) :]:
            HOST.sampler_accept(self._sampler.handle, token)
        self._accepted = tokens


def _allowed(sampler: Sampler, tokens: list[int]) -> list[int]:
    candidates = ffi.new("pykls_candidate[]", [(token, 0.0, 0.0) for token in tokens])
    HOST.sampler_apply(
        sampler.handle, ffi.new("pykls_candidates *", (candidates, len(tokens), -1, False))
    )
    return [each.id for each in candidates if np.isfinite(each.logit)]
