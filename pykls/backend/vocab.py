"""Detokenizing in linear time.

After each token, llama-cpp-python's completion code detokenizes the whole answer again, with a
foreign call for every token of it.
"""

import ctypes
from collections.abc import Iterable
from typing import Any

import llama_cpp

from pykls.backend.arrays import check_tokens

_WORTH_REMEMBERING = 8
_USUAL_PIECE_BYTES = 32
_DIGITS_TO_LETTERS = bytes.maketrans(b"0123456789", b"abcdefghij")


class Detokenizer:
    def __init__(self) -> None:
        self._remembered: tuple[list[int], bool, bytes] = ([], False, b"")

    def detokenize(self, llm: llama_cpp.Llama, tokens: list[int], special: bool) -> bytes:
        tokens = list(tokens)
        known_tokens, known_special, text = self._remembered
        # A leading space may be dropped, so only text that has begun can simply be extended.
        if text and special == known_special and tokens[:-1] == known_tokens:
            text += _checked_text(llm, tokens[-1:], special)
        else:
            text = _checked_text(llm, tokens, special)
        if len(tokens) >= _WORTH_REMEMBERING:
            self._remembered = tokens, special, text
        return text


def piece(vocab: Any, token: int, special: bool = False) -> bytes:
    """One token's bytes. llama-cpp-python loses those of a token longer than its buffer."""
    size = _USUAL_PIECE_BYTES
    while True:
        buffer = ctypes.create_string_buffer(size)
        written = llama_cpp.llama_token_to_piece(vocab, token, buffer, size, 0, special)
        if written >= 0:
            return buffer.raw[:written]
        size = -written


class Pieces:
    """Each token's text, control tokens spelled out, as the guard reads it."""

    def __init__(self, llm: llama_cpp.Llama) -> None:
        self._vocab = llama_cpp.llama_model_get_vocab(llm.model)
        self._n_vocab = llm.n_vocab()
        self._known: dict[int, bytes] = {}

    def __call__(self, token: int) -> bytes:
        if token not in self._known:
            text = piece(self._vocab, token, special=True) if 0 <= token < self._n_vocab else b""
            # A token with no text can still be repeated, so it gets a word of its own.
            self._known[token] = text or b" %s " % str(token).encode().translate(_DIGITS_TO_LETTERS)
        return self._known[token]

    def text(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self(token) for token in tokens if 0 <= token < self._n_vocab)

    def read_all(self) -> None:
        """After this, it no longer needs the model."""
        self.text(range(self._n_vocab))


def insertable_tokens(llm: llama_cpp.Llama, text: bytes) -> list[int]:
    """Tokens for text that goes into the middle of an answer."""
    # SentencePiece would put a space before the first word, so a line feed takes that instead.
    lead, tokens = (llm.tokenize(each, False, True) for each in (b"\n", b"\n" + text))
    return tokens[len(lead) :] if tokens[: len(lead)] == lead else llm.tokenize(text, False, True)


def _checked_text(llm: llama_cpp.Llama, tokens: list[int], special: bool) -> bytes:
    if tokens and not 0 <= min(tokens) <= max(tokens) < llm.n_vocab():
        check_tokens("tokens", tokens, llm.n_vocab())  # llama.cpp would abort
    vocab = llama_cpp.llama_model_get_vocab(llm.model)
    text = b"".join(piece(vocab, token, special) for token in tokens)
    # SentencePiece puts a space after the start token, which is no part of the text.
    return text.removeprefix(b" ") if tokens[:1] == [llm.token_bos()] else text
