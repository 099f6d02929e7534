"""One sequence's place in a context, whatever kind of memory the model has."""

import numpy as np

from pykls.backend import state
from pykls.backend.arrays import Logits, Tokens
from pykls.backend.context import Context
from pykls.engine.checkpoints import Checkpoint, Checkpoints


def shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    first, second = first[:length], second[:length]
    # The first test is the usual case, and spares each token several calls of NumPy.
    if first.tobytes() == second.tobytes():
        return length
    differences = np.flatnonzero(first != second)
    return int(differences[0]) if len(differences) else length


class Slot:
    """It trusts only its own record of what it holds, so sequences may come and go at any step."""

    # A template may end a prompt with tokens that the next turn lacks, such as <think>.
    _unsettled_tail = 16
    tokens: Tokens = np.empty(0, dtype=np.intc)

    def __init__(self, context: Context, seq_id: int) -> None:
        self.seq_id = seq_id
        self.checkpoints = Checkpoints(context.n_seq_max)
        self.parked: state.SequenceState | None = None  # its memory, while out of the context
        self._context = context

    def seek(self, tokens: Tokens, mark: str | None = None) -> Logits | None:
        """Keep what can be kept of `tokens`. Returns the logits after them, if at hand.

        With a `mark`, it goes back only to a checkpoint that has it.
        """
        shared = shared_length(self.tokens, tokens)
        # No memory holds logits, so the last token is always decoded again.
        if self._truncate(min(shared, len(tokens) - 1)):
            return None
        found = self.checkpoints.latest(shared, mark)
        if not mark and self._undo_draft(found.length if found else 0, shared, len(tokens)):
            return None
        is_restored = found and state.restore_checkpoint(self._context, self.seq_id, found.state)
        if found and is_restored and self._truncate(found.length):
            return found.logits if found.length == len(tokens) else None
        self.clear()
        return None

    def _undo_draft(self, least: int, shared: int, wanted: int) -> bool:
        if (saved := self.checkpoints.before_draft) is None:
            return False
        length, data = saved
        is_best = least < length <= min(shared, wanted - 1)
        is_restored = is_best and state.restore_checkpoint(self._context, self.seq_id, data)
        return is_restored and self._truncate(length)

    def expect_draft(self) -> None:
        """Recurrent memory cannot drop the tokens that turn out wrong, so it is saved first."""
        if self._context.is_recurrent:
            data = state.save_checkpoint(self._context, self.seq_id)
            self.checkpoints.before_draft = None if data is None else (len(self.tokens), data)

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
        return n_prompt - self._unsettled_tail if self._context.loses_past else 0

    def record(self, start: int, batch: list[int], logits: Logits, n_prompt: int) -> None:
        """The model has read this batch, and ended with these logits."""
        self.tokens = np.concatenate([self.tokens[:start], batch], dtype=np.intc)
        if not self._context.loses_past:
            return
        length = start + len(batch)
        if (marks := self._marks(start, length, n_prompt)) or self.checkpoints.is_due(length):
            data = state.save_checkpoint(self._context, self.seq_id)
            if data is not None:
                self.checkpoints.add(Checkpoint(length, data, logits.copy(), marks))

    def _marks(self, start: int, end: int, n_prompt: int) -> set[str]:
        """The next turn often parts from this one where its prompt ended."""
        return {"prompt"} if end == self.settled_length(n_prompt) else set()

    def park(self, most_bytes: int) -> bool:
        """Leave the context, unless that takes more than `most_bytes`."""
        context = self._context
        if self.parked is None and len(self.tokens):
            if state.size_of(context, self.seq_id) > most_bytes:
                return False
            self.parked = state.save(context, self.seq_id, len(self.tokens))
            if self.parked is None:
                return False
            context.clear(self.seq_id)
        return self.parked is None or self.parked.nbytes <= most_bytes

    def unpark(self, length: int) -> None:
        """Come back, with at least so many of its tokens."""
        saved, self.parked = self.parked, None
        if saved is None:
            return
        saved = saved if self._context.loses_past else saved.prefix(length)
        self.tokens = self.tokens[: saved.n_tokens]
        if not state.restore(self._context, self.seq_id, saved):
            self.clear()

    def copy_from(self, other: "Slot", length: int) -> None:
        """At least so many of its tokens. The copy is parked."""
        self.clear()
        context = self._context
        length = len(other.tokens) if context.loses_past else length
        self.parked = other.parked or state.save(context, other.seq_id, length)
        if self.parked:
            self.tokens = other.tokens[: self.parked.n_tokens]
            self.checkpoints.copy_from(other.checkpoints)
