"""Guesses that an answer goes on as it, or its prompt, did after the same tokens before."""

from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from pykls.backend.arrays import Tokens

MOST_DRAFTED = 31
# How often a guess is right, by the length of its match, until an answer shows otherwise. These are
# about the rates in GPT-4's answers to Arena-Hard.
_LENGTHS = (1, 2, 3, 4, 6, 10, 16, 32)
_PRIORS = (0.2, 0.4, 0.48, 0.6, 0.68, 0.75, 0.86, 0.95)
_HOPELESS = 0.1
_PRIOR_WEIGHT = 4  # in guesses
_MEMORY = 0.97  # what is left of a guess's weight after each later one of its length


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # for each, that it and all before it are right


class Drafter(Protocol):
    """Guesses at the next tokens of one answer."""

    def propose(self, tokens: Tokens, useful: int) -> Draft:
        """The answer has room for `useful` of them."""

    def forget_guess(self) -> None:
        """After a rewind, what follows the last guess says nothing about it."""
        return


def longest_match(tokens: Tokens) -> tuple[int, int]:
    """Where the latest of the longest earlier copies of their end ends, and its length."""
    last, end, length = len(tokens) - 1, 0, 0
    places = np.flatnonzero(tokens[:last] == tokens[last])
    while len(places) and length < _LENGTHS[-1]:
        end, length = int(places[-1]) + 1, length + 1
        places = places[places >= length]
        places = places[tokens[places - length] == tokens[last - length]]
    return end, length


class NgramDrafter(Drafter):
    """It scores every guess, tried or not, so learning costs the model nothing."""

    def __init__(self, is_end: Callable[[int], bool]) -> None:
        self._is_end = is_end
        self._right = [_PRIOR_WEIGHT * prior for prior in _PRIORS]
        self._seen = [float(_PRIOR_WEIGHT)] * len(_PRIORS)
        self._guess: tuple[int, int, list[int]] = (0, 0, [])  # its place, its match, its tokens

    def forget_guess(self) -> None:
        self._guess = (0, 0, [])

    def propose(self, tokens: Tokens, useful: int = MOST_DRAFTED) -> Draft:
        self._learn(tokens)
        end, length = longest_match(tokens)
        # A copy that runs into the end of the text is a cycle, and goes round again.
        guess = np.resize(tokens[end : end + MOST_DRAFTED], MOST_DRAFTED).tolist() if length else []
        self._guess = (len(tokens), length, guess)
        draft, chance = Draft([], []), 1.0
        for matched, token in enumerate(guess[:useful], length):
            kind = bisect_right(_LENGTHS, matched) - 1
            chance *= self._right[kind] / self._seen[kind]
            if chance < _HOPELESS or self._is_end(token):
                break
            draft.tokens.append(token)
            draft.chances.append(chance)
        return draft

    def _learn(self, tokens: Tokens) -> None:
        place, length, guess = self._guess
        written = tokens[place : place + len(guess)].tolist()
        for matched, (guessed, token) in enumerate(zip(guess, written, strict=False), length):
            kind = bisect_right(_LENGTHS, matched) - 1
            self._right[kind] = _MEMORY * self._right[kind] + (guessed == token)
            self._seen[kind] = _MEMORY * self._seen[kind] + 1
            if guessed != token:
                return
