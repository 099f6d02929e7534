"""Shows an answer to the guard as text, and turns the guard's text back into tokens."""

import hashlib
from dataclasses import replace
from typing import Protocol

import numpy as np

from pykls.backend.arrays import Tokens
from pykls.engine.answer import Answer
from pykls.guard.endings import ends_character
from pykls.guard.remedy import Grammar, Host, SamplingOverride
from pykls.sampling.params import SamplingParams

_TOP_K = 40
_MIN_P = 0.07


class Binding(Grammar, Protocol):
    @property
    def is_bound(self) -> bool: ...


class AnswerContext(Host):
    can_try = True

    def __init__(self, answer: Answer, params: SamplingParams, prompt: Tokens) -> None:
        super().__init__(answer.block)
        self.answer, self.text = answer, answer.text
        self.constraint: Binding | None = None
        self.max_tokens = answer.max_tokens
        self.temperature = params.temperature
        self.sent_tokens = 0
        self._params = params
        # A greedy answer depends on the prompt alone, and so must its retries.
        material = prompt.astype("<i4") if params.is_greedy else np.array(params.seed, dtype="<u4")
        self._seed_material = material.tobytes()

    @property
    def grammar(self) -> Grammar | None:
        """Reasoning that comes before a schema is free."""
        is_free = self.constraint and not self.constraint.is_bound and self.answer.block.is_open
        return None if is_free else self.constraint

    @property
    def sent(self) -> int:
        return self.answer.text_offset(self.sent_tokens)

    @property
    def start(self) -> int:
        block = self.answer.block
        return self.answer.text_offset(block.start if block.is_open else block.extent)

    def tokens_in(self, keep: int | None = None) -> int:
        return len(self.answer) if keep is None else self.answer.tokens_within(keep)

    def can_write(self, keep: int, insertion: bytes) -> bool:
        length, tokens = self.as_tokens(keep, insertion)
        return length + len(tokens) < self.max_tokens

    def as_tokens(self, keep: int, insertion: bytes) -> tuple[int, list[int]]:
        """How many tokens stay, and those that follow. One that `keep` splits is written anew."""
        answer = self.answer
        length = answer.tokens_within(keep)
        if answer.text_offset(length) < keep:
            while length > self.sent_tokens and not self._ends_character(length):
                length -= 1
        rest = bytes(answer.text[answer.text_offset(length) : keep])
        if rest and not (self._ends_character(length) and answer.is_visible(length)):
            length, rest = answer.tokens_within(keep) + 1, b""
        text = rest + insertion if insertion else rest.rstrip()
        return length, answer.vocab.insertable(text) if text else []

    def _ends_character(self, length: int) -> bool:
        return ends_character(self.answer.text, self.answer.text_offset(length))

    def sampling(self, override: SamplingOverride) -> SamplingParams:
        digest = hashlib.sha256(bytes([override.attempt]) + self._seed_material).digest()
        # 31 bits, since llama.cpp takes 2**32 - 1 as a request for a random seed.
        seed = int.from_bytes(digest[:4], "little") >> 1
        if override.temperature is None:
            return replace(self._params, seed=seed)
        min_p = override.min_p or _MIN_P
        return SamplingParams(override.temperature, _TOP_K, 1.0, min_p, seed=seed)
