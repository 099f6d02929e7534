"""An answer with what only llama-cpp-python's callers bring: criteria to stop, and a tokenizer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import llama_cpp

from pykls.backend.arrays import Logits, Tokens
from pykls.backend.context import Context
from pykls.compat.checked import CheckedLlama, CheckedTokenizer
from pykls.engine.answer import Answer
from pykls.engine.request import Request
from pykls.engine.sequence import Sequence

Detokenize = Callable[[list[int]], bytes]

_DETOKENIZE = llama_cpp.Llama.detokenize
_UNFINISHED = "\N{REPLACEMENT CHARACTER}".encode()  # how Hugging Face's show half a character


def own_detokenize(llm: CheckedLlama, prompt: list[int], lead: list[int]) -> Detokenize | None:
    """For text that is not just the tokens' pieces, as a caller's tokenizer may give."""
    is_usual = type(llm.tokenizer_) is CheckedTokenizer
    if is_usual and not lead and getattr(llm.detokenize, "__func__", None) is _DETOKENIZE:
        return None
    return lambda tokens: llm.detokenize(lead + tokens, prev_tokens=prompt)


class _DetokenizedAnswer(Answer):
    def __init__(self, detokenize: Detokenize, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._detokenize = detokenize

    def _last_piece(self) -> bytes:
        text = self._detokenize(self.tokens)
        while text.endswith(_UNFINISHED):
            text = text.removesuffix(_UNFINISHED)
        return text[len(self.data) :]


class StockSequence(Sequence):
    def __init__(
        self,
        request: Request,
        context: Context,
        criteria: Callable[[Tokens, Logits], bool] | None,
        detokenize: Detokenize | None,
    ) -> None:
        self._criteria = criteria
        if detokenize:
            self._new_answer = partial(_DetokenizedAnswer, detokenize)
        super().__init__(request, context)

    def _accept(self, token: int, logits: Logits, is_inserted: bool) -> None:
        # Tokens that were read ahead are not shown, or else come again.
        if self._criteria and self._fork is None and self._criteria(self.tokens, logits.copy()):
            self.ended_by = "stop"
        else:
            super()._accept(token, logits, is_inserted)
