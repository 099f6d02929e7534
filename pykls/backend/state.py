"""Copies of a context's memory, kept outside it."""

import ctypes
from dataclasses import dataclass, replace
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from pykls.backend.context import Context

_PART_TOKENS = 1024
# Without flash attention, llama.cpp copies scattered cells one number at a time, and first lists
# them all, in 30 times their size.
_SMALL_PART_TOKENS = 32
_UNREWINDABLE = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class SequenceState:
    """Of one sequence."""

    parts: list[Bytes]
    n_tokens: int
    part_tokens: int = 0  # if there may be several

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.parts))

    def prefix(self, length: int) -> "SequenceState":
        """With at least so many tokens."""
        if not self.part_tokens:
            return self
        parts = self.parts[: -(-length // self.part_tokens)]
        return replace(
            self, parts=parts, n_tokens=min(self.n_tokens, len(parts) * self.part_tokens)
        )


def save(context: Context, sequence: int, n_tokens: int) -> SequenceState | None:
    """With a spare sequence, only its first `n_tokens` are saved."""
    spare, parts = context.spare_sequence, []
    if spare is None:
        whole = _get(context, sequence)
        return None if whole is None else SequenceState([whole], n_tokens)
    size = _PART_TOKENS if context.has_flash_attn else _SMALL_PART_TOKENS
    size = min(size, context.window or size)  # a part keeps only the cells in its own window
    for start in range(0, n_tokens, size):
        context.copy(sequence, spare, start, min(start + size, n_tokens))
        try:
            part = _get(context, spare)
        finally:
            context.clear(spare)
        if part is None:
            return None
        parts.append(part)
    return SequenceState(parts, n_tokens, size)


def restore(context: Context, sequence: int, state: SequenceState) -> bool:
    """Into an empty sequence."""
    if (spare := context.spare_sequence) is None:
        return _set(context, sequence, state.parts[0])
    for part in state.parts:
        if not _set(context, spare, part):
            return False
        context.copy(spare, sequence)
        context.clear(spare)
    return True


def save_checkpoint(context: Context, sequence: int) -> Bytes | None:
    """Of only the memory that cannot drop its tail."""
    return _get(context, sequence, _UNREWINDABLE)


def restore_checkpoint(context: Context, sequence: int, data: Bytes) -> bool:
    return _set(context, sequence, data, _UNREWINDABLE)


def size_of(context: Context, sequence: int, flags: int = 0) -> int:
    return int(llama_cpp.llama_state_seq_get_size_ext(context.pointer, sequence, flags))


def save_and_restore_all(context: Context) -> None:
    data = np.empty(llama_cpp.llama_state_get_size(context.pointer), dtype=np.uint8)
    size = llama_cpp.llama_state_get_data(context.pointer, _pointer(data), len(data))
    context.clear()
    if not llama_cpp.llama_state_set_data(context.pointer, _pointer(data), size):
        raise RuntimeError("llama.cpp could not restore its own state")


def _pointer(data: Bytes) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


def _get(context: Context, sequence: int, flags: int = 0) -> Bytes | None:
    data = np.empty(size_of(context, sequence, flags), dtype=np.uint8)
    get = llama_cpp.llama_state_seq_get_data_ext
    return data if get(context.pointer, _pointer(data), len(data), sequence, flags) else None


def _set(context: Context, sequence: int, data: Bytes, flags: int = 0) -> bool:
    set_data = llama_cpp.llama_state_seq_set_data_ext
    return bool(set_data(context.pointer, _pointer(data), len(data), sequence, flags))
