"""Holds an answer to its grammar. A JSON schema binds only once the reasoning is over."""

import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property

import numpy as np

from pykls.backend.arrays import Logits
from pykls.backend.grammar_host import GrammarSource, Mask, Matcher
from pykls.engine.answer_context import AnswerContext
from pykls.engine.request import Request
from pykls.guard.reasoning import Delimiters

_PATIENCE = 0.02  # seconds
_TRIED_FOR_EACH = 12
_THREADS = ThreadPoolExecutor(thread_name_prefix="pykls grammar")


class Constraint:
    """It is also the guard's `Grammar`."""

    def __init__(self, context: AnswerContext, source: GrammarSource, request: Request) -> None:
        reasoning, self._prefix = request.reasons_first, list(request.grammar_prefix)
        self._context: AnswerContext = weakref.proxy(context)  # which holds this
        self._answer, self._reasoning = context.answer, reasoning
        self._vocab = vocab = context.answer.vocab
        self._matcher, self._probe = (
            Matcher(vocab.grammars, source, vocab.end_tokens) for _ in range(2)
        )
        self._start = None if reasoning else 0  # the first token under the grammar
        self._overshooting: dict[bytes, list[int]] = {}
        self._next: Future[Mask] | None = None
        self.was_slow = False
        self._is_schema, self._n_allowed = source.is_schema, 0  # by the last whole mask

    @property
    def is_bound(self) -> bool:
        return self._start is not None

    def rewind(self, length: int) -> None:
        self._next = None
        if self._reasoning and length <= (self._start or 0):
            self._start = None

    def is_ready(self, is_alone: bool) -> bool:
        """Starts on the next mask. Other answers wait for it once, and briefly."""
        seconds = _PATIENCE * (is_alone or self._next is None)
        self.was_slow = self._next is not None and self.was_slow
        self._next = self._next or _THREADS.submit(self._mask)
        is_done = bool(wait([self._next], seconds).done)
        self.was_slow |= not is_done
        return is_done

    def allowed(self, logits: Logits, needed: int) -> Mask:
        """If only the best `needed` of them count, it may leave out worse ones."""
        begun, self._next = self._next, None
        if begun:
            return begun.result()
        if needed and (best := self._best(logits, needed)):
            return self._only(*best)
        mask = self._mask()
        self._n_allowed = int(np.count_nonzero(mask))
        return mask

    def _best(self, logits: Logits, needed: int) -> list[int]:
        """llama.cpp's GBNF takes time for each token that it is asked about."""
        count = _TRIED_FOR_EACH * (needed + 1)
        if self._is_schema or not self.is_bound or not count < self._n_allowed:
            return []
        tried = np.argpartition(logits, -count)[-count:].tolist()
        tokens = self._prefix + self._answer.tokens[self._start :]
        found = self._matcher.allowed_among(tokens, [], tried)
        assert found
        # The order of tokens that tie depends on all the others.
        ranked = np.sort(logits[found[0]])[-needed - 1 :]
        return found[0] if len(ranked) > needed and (ranked[:-1] < ranked[1:]).all() else []

    def _mask(self) -> Mask:
        if self._start is None:
            block = self._answer.block
            opened = block.delimiters if block.has_opened else None
            mask = self._to_the_end(opened) if opened else self._at_the_start()
            if mask is not None:
                return mask
        return self._matcher.allowed(self._prefix + self._answer.tokens[self._start :])

    def _only(self, *tokens: int) -> Mask:
        mask = np.zeros(self._vocab.n_tokens, np.bool_)
        mask[list(tokens)] = True
        return mask

    @cached_property
    def _beginnings(self) -> tuple[Mask, list[list[int]]]:
        """The grammar's own first tokens; and those of a block's opening, and of a header."""
        assert self._reasoning
        opening, header = self._reasoning.way_in or self._reasoning.opening, self._reasoning.header
        own = self._only() if header else self._matcher.allowed([])
        ways = [self._vocab.insertable(text) for text in (opening, header) if text]
        return own, [tokens for tokens in ways if not own[tokens[0]]]

    def _at_the_start(self) -> Mask | None:
        (own, ways), written = self._beginnings, self._answer.tokens
        following = [way[len(written) :] for way in ways if way[: len(written)] == written]
        if not written or (following and all(following)):
            return self._only(*(rest[0] for rest in following)) | (own if not written else False)
        self._start = len(written) if following else 0
        return None

    def _to_the_end(self, reasoning: Delimiters) -> Mask | None:
        """The block is free, but what leads from its closing to the answer is not."""
        answer = self._answer
        closing, rest = reasoning.closing, reasoning.way_out.partition(reasoning.closing)[2]
        if answer.block.is_open:
            mask = np.ones(self._vocab.n_tokens, np.bool_)
            mask[self._vocab.end_tokens] = False
            for size in range(len(closing)):
                if answer.text.endswith(closing[:size]):
                    mask[self._past(closing[size:], rest, is_whole=not size)] = False
            return mask
        opened = answer.text_offset(answer.block.start)
        end = answer.text.index(closing, opened) + len(closing) + len(rest)
        if (missing := end - len(answer.text)) > 0:
            return self._only(self._vocab.insertable(rest[-missing:])[0])
        self._start = answer.tokens_within(end - 1) + 1
        return None

    def _past(self, ending: bytes, rest: bytes, is_whole: bool) -> list[int]:
        """Tokens that end the closing, and go on with something else than `rest`."""
        if ending not in self._overshooting:
            pieces = (self._vocab.piece(token, True) for token in range(self._vocab.n_tokens))
            self._overshooting[ending] = [
                token
                for token, piece in enumerate(pieces)
                if (ending in piece if is_whole else piece.startswith(ending))
                and not rest.startswith(piece.partition(ending)[2])
            ]
        return self._overshooting[ending]

    def may_end(self, keep: int, insertion: bytes) -> bool | None:
        length, trial = self._context.as_tokens(keep, insertion)
        if self._start is None or length < self._start:
            return None
        tokens = self._prefix + self._answer.tokens[self._start : length]
        found = self._probe.allowed_among(tokens, trial, [])
        return None if found is None else bool(found[1])
