"""An answer's tokens and bytes, and whether its reader will take it as ended."""

from bisect import bisect_right
from collections.abc import Sequence

from pykls.backend.vocab import Vocab
from pykls.guard.reasoning import ReasoningState
from pykls.sampling.logprobs import Logprob


class Answer:
    def __init__(
        self, vocab: Vocab, max_tokens: int, block: ReasoningState, stops: Sequence[bytes]
    ) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []  # of each token, if they were asked for
        self.data = bytearray()  # as its reader sees it, without control tokens
        self.text = bytearray()  # as the guard reads it
        self.max_tokens = max_tokens
        self.block = block
        self.vocab = vocab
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
        self._ends.append(self.vocab.is_eog(token))
        self.block.append(piece := self.vocab.spell(token))
        self.text += piece
        self._text_ends.append(len(self.text))
        if not self.at_eos:
            self.data += self._last_piece()
        if self._stop is None:
            found = [self.data.find(stop, max(0, start - len(stop) + 1)) for stop in self._stops]
            if any(at >= 0 for at in found):
                self._stop = len(self), min(at for at in found if at >= 0)

    def _last_piece(self) -> bytes:
        return self.vocab.piece(self.tokens[-1])

    def truncate(self, length: int) -> None:
        if length < len(self):
            del self.data[self._starts[length] :]
            del self.text[self.text_offset(length) :], self._text_ends[length:]
            del self._starts[length:], self._ends[length:], self.tokens[length:]
            del self.logprobs[length:]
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
    def reasoning_tokens(self) -> int:
        """With the delimiters."""
        return min(self.block.extent, self.n_tokens) if self.block.has_opened else 0

    @property
    def reasoning_chars(self) -> int:
        """How much of the text is the reasoning block, with any delimiters that show."""
        return len(self.data[: self.offset(self.block.extent)].decode(errors="ignore"))

    @property
    def thought(self) -> str:
        """The reasoning, with no delimiters."""
        if not (self.block.has_opened and (tags := self.block.delimiters)):
            return ""
        block = self.text[: self.text_offset(self.reasoning_tokens)].lstrip()
        inside = block.removeprefix(tags.opening).partition(tags.closing)[0]
        return inside.decode(errors="ignore").strip()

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
    def n_tokens(self) -> int:
        """As usage counts them: without the token that ended the answer."""
        return len(self) - self.at_eos

    @property
    def final_bytes(self) -> int:
        return self._stop[1] if self._stop else len(self.data)

    @property
    def final_text(self) -> str:
        return self.data[: self.final_bytes].decode(errors="ignore")

    def visible_bytes(self, length: int) -> int:
        """How much of the first tokens is neither a stop string nor, so far, the start of one."""
        if self._stop and self._stop[0] <= length:
            return self._stop[1]
        end = self.offset(length)
        begun = (
            size
            for stop in self._stops
            for size in range(1, min(len(stop), end + 1))
            if stop[size - 1] == self.data[end - 1] and self.data.endswith(stop[:size], 0, end)
        )
        return end - max(begun, default=0)
