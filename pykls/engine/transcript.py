"""Turns a changing answer into the events that its reader gets."""

import codecs
import os
from collections.abc import Iterator

from pykls.engine.answer import Answer
from pykls.engine.events import Delta, Retract, Text


class Transcript:
    """What a reader of the events has on screen."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._shown_bytes = 0

    def grown(self, answer: Answer) -> Iterator[Text]:
        """Follow an answer that has only become longer."""
        fresh = answer.data[self._shown_bytes : answer.visible_bytes(len(answer))]
        text, size = codecs.utf_8_decode(fresh, "ignore", False)
        self._shown_bytes += size
        if text:
            self._parts.append(text)
            yield Text(text)

    def rewound(self, answer: Answer) -> Iterator[Text | Retract]:
        kept = answer.data[: answer.visible_bytes(len(answer))]
        text, self._shown_bytes = codecs.utf_8_decode(kept, "ignore", False)
        yield from self.become(text)

    def become(self, text: str) -> Iterator[Text | Retract]:
        shown = "".join(self._parts)
        shared = len(os.path.commonprefix([shown, text]))  # noqa: RUF071 (these are not paths)
        self._parts = [text]
        if shared < len(shown):
            yield Retract(len(shown) - shared)
        if shared < len(text):
            yield Text(text[shared:])


class Stream:
    """Final tokens as text: one token at a time, or all those that share a character."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._text = ""
        self._start = self._end = 0  # the tokens in `_text`

    def deltas(self, answer: Answer, length: int) -> Iterator[Delta]:
        """Up to `length` tokens, less any that may begin a stop string."""
        visible = answer.visible_bytes(length)
        while self._end < min(length, answer.n_tokens) and answer.offset(self._end + 1) <= visible:
            self._read(answer, self._end + 1, visible)
            if not self._decoder.getstate()[0]:
                yield self._delta()

    def rest(self, answer: Answer) -> Iterator[Delta]:
        if self._start < answer.n_tokens:
            self._read(answer, answer.n_tokens, answer.final_bytes)
            yield self._delta()

    def _read(self, answer: Answer, end: int, visible: int) -> None:
        data = answer.data[answer.offset(self._end) : min(answer.offset(end), visible)]
        self._text += self._decoder.decode(data)
        self._end = end

    def _delta(self) -> Delta:
        delta = Delta(self._text, slice(self._start, self._end))
        self._text, self._start = "", self._end
        return delta
