"""Tells an answer's reasoning from its content, as the text arrives."""

from functools import cache, partial

from pykls.backend.vocab import Vocab
from pykls.engine.answer import Answer
from pykls.server.tools import without_start_of


class ReasoningSplitter:
    def __init__(self, answer: Answer, is_constrained: bool) -> None:
        """Under a grammar all is content, even if the template opened a block."""
        self._answer = answer
        self._visible = cache(
            partial(_visible, answer.vocab)
        )  # asked for at every token of reasoning
        self._text = ""
        self._reasoning_sent = 0
        self._is_past = is_constrained
        self._strips_space = False

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """New reasoning, without its delimiters, and new content."""
        reasoning = ""
        if not self._is_past:
            self._text += text
            settled, text = self._split(is_last)
            reasoning = settled[self._reasoning_sent :]
            self._reasoning_sent += len(reasoning)
        if self._strips_space:
            text = text.lstrip()
            self._strips_space = not text
        return reasoning, text

    def _split(self, is_last: bool) -> tuple[str, str]:
        block = self._answer.block
        if block.delimiters is None:
            self._is_past = is_last or not block.is_under_way
            return "", self._text if self._is_past else ""

        chars = self._answer.reasoning_chars
        self._is_past = is_last or (not block.is_under_way and len(self._text) >= chars)
        self._strips_space = True
        opening, ending = map(self._visible, (block.delimiters.opening, block.delimiters.way_out))
        inside, after = self._text[:chars].lstrip(), self._text[chars:]
        if block.is_header_alone or (opening.startswith(inside) and not self._is_past):
            inside = ""
        inside = inside.removeprefix(opening)
        if ending and ending in inside:
            inside, _, rest = inside.rpartition(ending)
            after = rest + after
        elif not self._is_past:
            inside = without_start_of(ending, inside)
        return inside.strip(), after if self._is_past else ""


def _visible(vocab: Vocab, delimiter: bytes) -> str:
    """Control tokens leave no text."""
    tokens = vocab.tokenize(delimiter, add_special=False, special=True)
    return vocab.detokenize(tokens).decode(errors="ignore").strip()
