"""An answer's tokens and bytes, and whether its reader will take it as ended."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from pykls.guard.reasoning import ReasoningState


class Answer:
    def __init__(
        self,
        visible_piece: Callable[[int], bytes],
        piece: Callable[[int], bytes],
        is_end: Callable[[int], bool],
        max_tokens: int,
        block: ReasoningState,
        stops: Sequence[bytes] = (),
    ) -> None:
        """`piece` spells out control tokens, which the visible text leaves out."""
        self.tokens: list[int] = []
        self.data = bytearray()
        self.text = bytearray()  # as the guard reads it
        self.max_tokens = max_tokens
        self.block = block
        self.piece = piece
        self.is_end = is_end
        self._visible_piece = visible_piece
        self._stops = stops
        self._starts: list[int] = []  # of each token in `data`
        self._text_ends: list[int] = []
        self._ends: list[bool] = []  # kept, since a report may outlive the vocabulary
        self._stop: tuple[int, int] | None = None  # tokens up to the first stop string; its start

    def __len__(self) -> int:
        return len(self.tokens)

    def append(self, token: int) -> None:
        start = len(self.data)
        self.tokens.append(token)
        self._starts.append(start)
        self._ends.append(self.is_end(token))
        self.block.append(piece := self.piece(token))
        self.text += piece
        self._text_ends.append(len(self.text))
        if not self.at_eos:
            self.data += self._visible_piece(token)
        if self._stop is None:
            found = [self.data.find(stop, max(0, start - len(stop) + 1)) for stop in self._stops]
            if any(at >= 0 for at in found):
                self._stop = len(self), min(at for at in found if at >= 0)

    def truncate(self, length: int) -> None:
        if length < len(self):
            del self.data[self._starts[length] :]
            del self.text[self.text_offset(length) :], self._text_ends[length:]
            del self._starts[length:], self._ends[length:], self.tokens[length:]
            self.block.truncate(length)
        if self._stop and self._stop[0] > length:
            self._stop = None

    def offset(self, length: int) -> int:
        """How many bytes the first `length` tokens take."""
        return self._starts[length] if length < len(self) else len(self.data)

    def text_offset(self, length: int) -> int:
        return self._text_ends[length - 1] if length else 0

    def tokens_within(self, size: int) -> int:
        """How many whole tokens the first `size` bytes of `text` hold."""
        return bisect_right(self._text_ends, size)

    def is_visible(self, index: int) -> bool:
        return self.offset(index + 1) > self.offset(index)

    @property
    def reasoning_chars(self) -> int:
        """How much of the text is the reasoning block, with any delimiters that show."""
        return len(self.data[: self.offset(self.block.extent)].decode(errors="ignore"))

    @property
    def at_eos(self) -> bool:
        return self._ends[-1:] == [True]

    @property
    def ending(self) -> str | None:
        if self.at_eos:
            return "eos"
        if self._stop:
            return "stop"
        return "length" if len(self) >= self.max_tokens else None

    @property
    def visible_bytes(self) -> int:
        """How much of `data` is neither a stop string nor, so far, the start of one."""
        if self._stop:
            return self._stop[1]
        begun = (
            size
            for stop in self._stops
            for size in range(1, min(len(stop), len(self.data) + 1))
            if stop[size - 1] == self.data[-1] and self.data.endswith(stop[:size])
        )
        return len(self.data) - max(begun, default=0)
