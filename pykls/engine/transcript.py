"""Turns a changing answer into Text and Retract events."""

import codecs
import os
from collections.abc import Iterator

from pykls.engine.answer import Answer
from pykls.engine.events import Retract, Text


class Transcript:
    """What a reader of the events has on screen."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._shown_bytes = 0

    def grown(self, answer: Answer) -> Iterator[Text]:
        """Follow an answer that has only become longer."""
        fresh = answer.data[self._shown_bytes : answer.visible_bytes]
        text, size = codecs.utf_8_decode(fresh, "ignore", False)
        self._shown_bytes += size
        if text:
            self._parts.append(text)
            yield Text(text)

    def rewound(self, answer: Answer) -> Iterator[Text | Retract]:
        kept = answer.data[: answer.visible_bytes]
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
