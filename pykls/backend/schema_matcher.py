"""JSON schemas, through llguidance."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from llguidance.llamacpp import lltokenizer_from_vocab

from pykls.backend.vocab import Vocab

# JSON allows any amount of space and of digits, and some models would never stop.
_ENOUGH = re.compile(rb"(?:\s{64}|\S[^\S\n]|(?P<digits>\d{20}))\Z")
_ODD_LINE_END = re.compile(rb"\n\s*[\n,:]|:\s*\n")
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')
# Time and memory have limits of their own, so these need only be above what people bring.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=5_000_000,
    step_max_items=2_000_000,
    max_lexer_states=2_000_000,
    max_grammar_size=5_000_000,
    verbose_errors=False,
)


class SchemaMatcher:
    def __init__(self, matcher: LLMatcher, compiler: "SchemaCompiler") -> None:
        self._matcher, self._compiler, self._ends = matcher, compiler, compiler.ends
        self._tokens: list[int] = []
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split())
            what = "a pattern in the JSON schema" if "regex" in cause else "the JSON schema"
            raise ValueError(f"{what} cannot be enforced: {cause}")

    def move(self, kept: int, more: list[int]) -> None:
        if dropped := sum(token not in self._ends for token in self._tokens[kept:]):
            self._matcher.rollback(dropped)
        self._tokens[kept:] = more
        self._matcher.consume_tokens([token for token in more if token not in self._ends])
        self._check()

    def allowed(self) -> tuple[bytes, bool]:
        may_end = self._matcher.is_accepting()
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, bitorder="little")
        mask[self._compiler.silent] = False
        tail = b"".join(map(self._compiler.vocab.piece, self._tokens[-64:]))[-128:]
        for unwanted in (self._compiler.odd, self._line_ends(tail, mask), self._spent(tail)):
            if may_end or np.count_nonzero(mask) > np.count_nonzero(mask[unwanted]):
                mask[unwanted] = False
        return np.packbits(mask, bitorder="little").tobytes(), may_end

    def _line_ends(self, tail: bytes, mask: Any) -> Any:
        """Unless a line may end here, as in JSON that is laid out for people."""
        solid = tail.rstrip()
        is_place = solid.endswith((b"{", b"[", b",")) or mask[self._compiler.closers].any()
        return [] if is_place and b"\n" not in tail[len(solid) :] else self._compiler.line_ends

    def _spent(self, tail: bytes) -> Any:
        """The tokens that would lengthen a run, outside a string, that is long enough."""
        piece, compiler = self._compiler.vocab.piece, self._compiler
        run = _ENOUGH.search(tail)
        if not run or b'"' in _STRING.sub(b"", b"".join(map(piece, self._tokens))):
            return []
        return compiler.digits if run["digits"] else compiler.blank

    def among(self, trial: list[int], candidates: list[int]) -> tuple[list[int], bool] | None:
        matcher = self._matcher.deep_copy()
        if trial and matcher.try_consume_tokens(trial) < len(trial):
            return None
        allowed = [each for each in candidates if matcher.validate_tokens([each])]
        return allowed, matcher.is_accepting()


class SchemaCompiler:
    def __init__(self, vocab: Vocab) -> None:
        self.vocab, self.ends = vocab, set(vocab.end_tokens)
        self._tokenizer = lltokenizer_from_vocab(vocab.pointer, eos_token=min(self.ends, default=0))
        pieces = [vocab.piece(token) for token in range(vocab.n_tokens)]

        def where(test: Callable[[bytes], object]) -> Any:
            return np.flatnonzero([bool(test(piece)) for piece in pieces])

        self.silent = where(lambda piece: not piece)  # the grammar would count text that none sees
        self.blank, self.digits = where(bytes.isspace), where(lambda piece: piece[:1].isdigit())
        self.closers = where(lambda piece: piece in (b"}", b"]"))
        self.line_ends = where(lambda piece: piece.lstrip(b" \t")[:1] in (b"\n", b"\r"))
        self.odd = where(_ODD_LINE_END.search)

    def fault(self, schema: str) -> str:
        grammar = LLMatcher.grammar_from_json_schema(schema)
        return LLMatcher.validate_grammar(grammar, limits=_LIMITS)

    def matcher(self, schema: str) -> SchemaMatcher:
        grammar = LLMatcher.grammar_from_json_schema(schema)
        return SchemaMatcher(LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS), self)
