"""Saved states of memory that cannot drop its tail: recurrent, hybrid, or a short window."""

import ctypes
from dataclasses import dataclass
from typing import Any

import llama_cpp

from pykls.backend.arrays import Logits

SEQUENCE = 0
INTERVAL = 128  # tokens; within a prompt, one batch
MOST = 32
_FEWEST = 5
_MOST_BYTES = 2**30
_UNREWINDABLE_PART = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


@dataclass(frozen=True, eq=False)
class Checkpoint:
    length: int
    state: Any
    logits: Logits
    # All before it was read in whole batches, so it has the bits of a reading from the start.
    is_aligned: bool
    ends_prompt: bool

    def restore(self, context: Any) -> bool:
        return bool(
            llama_cpp.llama_state_seq_set_data_ext(
                context, self.state, len(self.state), SEQUENCE, _UNREWINDABLE_PART
            )
        )


class Checkpoints:
    """Along the tokens in one context, dense near their end and sparse far back."""

    def __init__(self) -> None:
        # Where llama-cpp-python would read a prompt from the start, we owe it the same bits.
        self.matches_stock = True
        self._saved: list[Checkpoint] = []

    def __len__(self) -> int:
        return len(self._saved)

    def forget_after(self, length: int) -> None:
        while self._saved and self._saved[-1].length > length:
            self._saved.pop()

    def latest(self, length: int, for_prompt: bool) -> Checkpoint | None:
        """The best one to go on from, given that `length` tokens stay."""
        any_will_do = not (for_prompt and self.matches_stock)
        usable = (each for each in reversed(self._saved) if any_will_do or each.is_aligned)
        return next((each for each in usable if each.length <= length), None)

    def is_due(self, length: int) -> bool:
        return length - (self._saved[-1].length if self._saved else 0) >= INTERVAL

    def is_aligned(self, length: int) -> bool:
        last = self._saved[-1] if self._saved else None
        return length == 0 or bool(last and last.length == length and last.is_aligned)

    def save(
        self, llm: llama_cpp.Llama, logits: Logits, *, is_aligned: bool, ends_prompt: bool
    ) -> None:
        size = llama_cpp.llama_state_seq_get_size_ext(llm.ctx, SEQUENCE, _UNREWINDABLE_PART)
        state = (ctypes.c_uint8 * size)()
        if llama_cpp.llama_state_seq_get_data_ext(
            llm.ctx, state, size, SEQUENCE, _UNREWINDABLE_PART
        ):
            self._saved.append(
                Checkpoint(llm.n_tokens, state, logits.copy(), is_aligned, ends_prompt)
            )
        while len(self) > min(MOST, max(_FEWEST, _MOST_BYTES // max(size, 1))):
            del self._saved[self._least_useful()]

    def _least_useful(self) -> int:
        saved = self._saved
        # The next turn often parts from this one where its prompt ended, however long the answer.
        needed = {
            max((at for at, each in enumerate(saved) if each.ends_prompt), default=-1),
            max((at for at, each in enumerate(saved) if each.is_aligned), default=-1),
        }

        def gap_for_its_age(at: int) -> float:
            gap = saved[at + 1].length - (saved[at - 1].length if at else 0)
            return gap / (saved[-1].length - saved[at].length + 1)

        return min((at for at in range(len(saved) - 1) if at not in needed), key=gap_for_its_age)
