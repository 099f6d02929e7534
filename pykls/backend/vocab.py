"""A model's vocabulary: from text to tokens and back."""

import ctypes
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp

from pykls.backend.arrays import check_tokens
from pykls.backend.grammar_host import GrammarHost

_USUAL_PIECE_BYTES = 32
_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_DIGITS_TO_LETTERS = bytes.maketrans(b"0123456789", b"abcdefghij")


class Vocab:
    """It borrows from the model, which must stay loaded."""

    def __init__(self, model: Any, path: Path) -> None:
        self.grammars = GrammarHost(path.absolute())  # whoever frees the model closes it
        self.pointer: Any = llama_cpp.llama_model_get_vocab(model)
        self.n_tokens: int = llama_cpp.llama_vocab_n_tokens(self.pointer)
        self.bos: int = llama_cpp.llama_vocab_bos(self.pointer)
        self.eos: int = llama_cpp.llama_vocab_eos(self.pointer)
        self.adds_bos: bool = llama_cpp.llama_vocab_get_add_bos(self.pointer)
        self._pieces: tuple[dict[int, bytes], ...] = ({}, {})  # without and with control tokens

    def tokenize(self, text: bytes, add_special: bool = True, special: bool = False) -> list[int]:
        size = len(text) + 2
        while True:
            tokens: Any = (llama_cpp.llama_token * size)()
            count = llama_cpp.llama_tokenize(
                self.pointer, text, len(text), tokens, size, add_special, special
            )
            if count >= 0:
                return list(tokens[:count])
            size = -count

    def insertable(self, text: bytes) -> list[int]:
        """Tokens for text that goes into the middle of an answer."""
        # SentencePiece would put a space before the first word, so a line feed takes that instead.
        lead, tokens = (self.tokenize(each, False, True) for each in (b"\n", b"\n" + text))
        return (
            tokens[len(lead) :] if tokens[: len(lead)] == lead else self.tokenize(text, False, True)
        )

    def retokenized(self, tokens: Iterable[int]) -> list[int]:
        """The tokens that the tokenizer gives for the text that these spell."""
        # SentencePiece puts a space first and after each special token, and would do so again.
        lead = b" " if self.verbatim(self.tokenize(b"a", False)).startswith(" ") else b""
        special = _CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
        text, is_first = bytearray(), True
        for token in tokens:
            text += self.piece(token, True).removeprefix(lead * is_first)
            is_first = bool(llama_cpp.llama_vocab_get_attr(self.pointer, token) & special)
        return self.tokenize(text.decode(errors="replace").encode(), False, True)

    def piece(self, token: int, special: bool = False) -> bytes:
        known, size = self._pieces[bool(special)], _USUAL_PIECE_BYTES
        while token not in known:
            buffer = ctypes.create_string_buffer(size)
            written = llama_cpp.llama_token_to_piece(self.pointer, token, buffer, size, 0, special)
            if written >= 0:
                known[token] = buffer.raw[:written]
            size = -written
        return known[token]

    def detokenize(self, tokens: Iterable[int], special: bool = False) -> bytes:
        ids = check_tokens("tokens", tokens, self.n_tokens).tolist()  # llama.cpp would abort
        text = b"".join(self.piece(token, special) for token in ids)
        # SentencePiece puts a space after the start token, which is no part of the text.
        return text.removeprefix(b" ") if ids[:1] == [self.bos] else text

    def verbatim(self, tokens: Iterable[int]) -> str:
        """All that the model reads, control tokens included."""
        return b"".join(self.piece(token, True) for token in tokens).decode(errors="replace")

    def spell(self, token: int) -> bytes:
        """As the guard reads it. A token with no text can be repeated too, so it gets a word."""
        text = self.piece(token, True) if 0 <= token < self.n_tokens else b""
        return text or b" %s " % str(token).encode().translate(_DIGITS_TO_LETTERS)

    def spell_all(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self.spell(token) for token in tokens if 0 <= token < self.n_tokens)

    def is_eog(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(self.pointer, token))

    @cached_property
    def end_tokens(self) -> list[int]:
        return [token for token in range(self.n_tokens) if self.is_eog(token)]

    @cached_property
    def suppressed(self) -> list[int]:
        """Tokens that the file's publisher says are never to be sampled."""
        count = ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(self.pointer, ctypes.pointer(count))
        return [token for token in tokens[: count.value] if 0 <= token < self.n_tokens]

    def name(self, token: int) -> str:
        text = llama_cpp.llama_vocab_get_text(self.pointer, token) if token >= 0 else b""
        return text.decode(errors="replace")

    def control_names(self) -> list[str]:
        return [
            self.name(token)
            for token in range(self.n_tokens)
            if llama_cpp.llama_vocab_get_attr(self.pointer, token) & _CONTROL
        ]
