"""One sequence's place in a context, whatever kind of memory the model has."""

import numpy as np

from pykls.backend.arrays import Logits, Tokens
from pykls.backend.context import Context, State
from pykls.engine.checkpoints import Checkpoint, Checkpoints

# A template may end a prompt with tokens that the next turn lacks, such as <think>.
_UNSETTLED_TAIL = 16


def shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class Slot:
    """It trusts only its own record of what it holds, so sequences may come and go at any step."""

    # Whether a prompt is owed the bits that llama-cpp-python gets by reading it from the start.
    matches_stock = False

    def __init__(self, context: Context, seq_id: int) -> None:
        self.seq_id = seq_id
        self.checkpoints = Checkpoints(context.n_seq_max)
        self.parked: State | None = None  # its memory, while that is out of the context
        self._context = context
        self._tokens: Tokens = np.empty(0, dtype=np.intc)

    @property
    def tokens(self) -> Tokens:
        return self._tokens

    @tokens.setter
    def tokens(self, tokens: Tokens) -> None:
        self._tokens = tokens

    def seek(self, tokens: Tokens, is_prompt: bool = False) -> Logits | None:
        """Keep what can be kept of `tokens`. Returns the logits after them, if at hand."""
        context, shared = self._context, shared_length(self.tokens, tokens)
        # No memory holds logits, so the last token is always decoded again.
        if self._truncate(min(shared, len(tokens) - 1)):
            return None
        found = self.checkpoints.latest(shared, aligned=is_prompt and self.matches_stock)
        is_restored = found and context.restore(self.seq_id, found.state, partial=True)
        if found and is_restored and self._truncate(found.length):
            return found.logits if found.length == len(tokens) else None
        self.clear()
        return None

    def _truncate(self, length: int) -> bool:
        if not (length and self._context.truncate(self.seq_id, length)):
            return False
        self.tokens = self.tokens[:length]
        self.checkpoints.forget_after(length)
        return True

    def clear(self) -> None:
        self._context.clear(self.seq_id)
        self.tokens, self.parked = self.tokens[:0], None
        self.checkpoints.forget_after(0)

    def settled_length(self, n_prompt: int) -> int:
        """Where a prompt's checkpoint is due, which its batches must not pass over; or 0."""
        tail = 0 if self.matches_stock else _UNSETTLED_TAIL
        return n_prompt - tail if self._context.loses_past else 0

    def record(self, start: int, batch: list[int], logits: Logits, n_prompt: int) -> None:
        """The model has read this batch, and ended with these logits."""
        self.tokens = np.concatenate([self.tokens[:start], batch], dtype=np.intc)
        if not self._context.loses_past:
            return
        checkpoints, length = self.checkpoints, start + len(batch)
        is_full = self.matches_stock and len(batch) == self._context.n_batch
        is_aligned = is_full and checkpoints.is_aligned(start)
        ends_prompt = length == self.settled_length(n_prompt)
        if is_aligned or ends_prompt or checkpoints.is_due(length):
            state = self._context.save(self.seq_id, partial=True)
            if state is not None:
                checkpoints.add(Checkpoint(length, state, logits.copy(), is_aligned, ends_prompt))

    def park(self, most_bytes: int) -> None:
        """Leave the context. What takes more than `most_bytes` is dropped."""
        if self.parked is None and len(self.tokens):
            fits = self._context.state_size(self.seq_id) <= most_bytes
            self.parked = self._context.save(self.seq_id) if fits else None
            self._context.clear(self.seq_id)
            if self.parked is None:
                self.clear()

    def unpark(self) -> None:
        state, self.parked = self.parked, None
        if state is not None and not self._context.restore(self.seq_id, state):
            self.clear()

    def copy_from(self, other: "Slot") -> None:
        """The copy is parked."""
        self.clear()
        self.parked = self._context.save(other.seq_id) if other.parked is None else other.parked
        if self.parked is not None:
            self.tokens = other.tokens
            self.checkpoints.copy_from(other.checkpoints)
