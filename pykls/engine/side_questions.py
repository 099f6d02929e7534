"""Puts the guard's questions to the model, in a context that lasts only as long as they do."""

from collections.abc import Callable
from contextlib import closing, suppress

import numpy as np

from pykls.backend.context import Context
from pykls.engine.slot import Slot
from pykls.guard.referee import TOP_LOGPROBS, Hearing, Messages, Referee
from pykls.guard.remedy import Opinion
from pykls.guard.request import UserRequest
from pykls.sampling.logprobs import best_tokens

_CONTEXT = 1024
_MOST_KEPT_BYTES = 128 * 2**20


class SideQuestions:
    """For one model. The answer's own memory is never touched, so its bits stay as they are."""

    def __init__(self, tokens_of: Callable[[Messages], list[int]]) -> None:
        self.referee = Referee()
        self._tokens_of = tokens_of
        self._slot: Slot | None = None  # parked, since all questions begin alike

    def ask(self, beside: Context, request: UserRequest) -> tuple[Opinion, int]:
        """With the number of tokens that the model read for it."""
        hearing, read = Hearing(self.referee, request), 0
        if hearing.question is None:
            return hearing.opinion, read
        # There may be no room for a context, and a template may refuse the question.
        with suppress(ValueError, RuntimeError), closing(beside.sibling(_CONTEXT)) as context:
            slot, earlier, self._slot = Slot(context, 0), self._slot, None
            if earlier:
                slot.tokens, slot.parked = earlier.tokens, earlier.parked
                slot.unpark(len(slot.tokens))
            while hearing.question:
                tokens = self._tokens_of(hearing.question)
                slot.seek(np.array(tokens, dtype=np.intc))
                read += len(tokens) - len(slot.tokens)
                hearing.hear(_reply(context, slot, tokens))
            if not self.referee.has_failed and slot.park(_MOST_KEPT_BYTES):
                self._slot = slot
        return hearing.opinion, read


def _reply(context: Context, slot: Slot, tokens: list[int]) -> list[tuple[str, float]]:
    if len(tokens) > context.n_ctx:
        raise ValueError("the question is too long")
    while (start := len(slot.tokens)) < len(tokens):
        batch = tokens[start : start + context.n_batch]
        last = start + len(batch) - 1
        (logits,) = context.decode(
            [(each, at, 0, at == last) for at, each in enumerate(batch, start)]
        )
        slot.record(start, batch, logits, 0)
    best = best_tokens(logits, TOP_LOGPROBS).tolist()
    return [(context.vocab.verbatim([token]), float(logits[token])) for token in best]
