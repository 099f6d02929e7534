"""A llama.cpp context: its batches, and the memory of each sequence."""

import ctypes
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from pykls._checks import INT32_MAX
from pykls._native import ffi
from pykls._native.cpu import usable_cores
from pykls.backend import rpc
from pykls.backend.arrays import Logits
from pykls.backend.log import quiet_log
from pykls.backend.vocab import Vocab

MAX_SLOTS = 255  # llama.cpp has 256 sequences, and we keep one spare
CANNOT_GENERATE = "this model cannot generate: it is an encoder, or only its vocabulary"
_SIBLING_BATCH = 128

Entry = tuple[int, int, int, bool]  # token, position, sequence, whether its logits are wanted


class Device(Protocol):
    """A ggml device that runs the whole of a model: exact mode's."""

    def claim_model(self, params: Any) -> None: ...

    def claim_context(self, params: Any) -> None: ...

    def raise_any_refusal(self) -> None: ...


def is_recurrent(model: Any) -> bool:
    """Or hybrid."""
    return bool(llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model))


class Context:
    max_outputs = 128  # rows of logits in a batch, to keep memory low at any vocabulary size
    _last_used: ClassVar[Any] = None  # the pointer of one

    def __init__(self, pointer: Any, params: Any, vocab: Vocab, device: Device | None) -> None:
        self.pointer, self.vocab, self._device = pointer, vocab, device
        self._params = params  # a callback in them must outlive the context
        self._model: Any = llama_cpp.llama_get_model(pointer)
        self._memory: Any = llama_cpp.llama_get_memory(pointer)
        self._batch: Any = None
        self.n_cells: int = llama_cpp.llama_n_ctx(pointer)
        self.n_ctx: int = llama_cpp.llama_n_ctx_seq(pointer)  # for one sequence
        self.n_batch: int = llama_cpp.llama_n_batch(pointer)
        self.n_seq_max: int = llama_cpp.llama_n_seq_max(pointer)
        self.is_exact, self.is_unified = device is not None, bool(params.kv_unified)
        self.window: int = llama_cpp.llama_model_n_swa(self._model)
        self.is_recurrent = is_recurrent(self._model)
        self.loses_past = self.is_recurrent or (self.window > 0 and not params.swa_full)
        self.has_flash_attn = params.flash_attn_type != llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.spare_sequence: int | None = None  # for `state`, in a unified cache

    @property
    def can_generate(self) -> bool:
        return bool(self._memory)

    def check_can_generate(self) -> None:
        if not self.can_generate:  # llama.cpp would follow a null pointer
            raise ValueError(CANNOT_GENERATE)

    def leave_cores(self, count: int) -> None:
        """To other processes. llama.cpp's threads spin for each other, so none may lack a core."""
        most, params = max(usable_cores() - count, 1) if count else INT32_MAX, self._params
        threads = min(params.n_threads, most), min(params.n_threads_batch, most)
        llama_cpp.llama_set_n_threads(self.pointer, *threads)

    def sibling(self, n_ctx: int) -> "Context":
        """A small one for the same model and device. Its caller closes it."""
        params = type(self._params).from_buffer_copy(self._params)
        params.n_ctx = min(n_ctx, llama_cpp.llama_model_n_ctx_train(self._model))
        params.n_batch = params.n_ubatch = min(self.n_batch, _SIBLING_BATCH)
        params.n_seq_max, params.embeddings = 1, False
        with quiet_log():
            pointer = llama_cpp.llama_init_from_model(self._model, params)
        if not pointer:
            raise ValueError(f"llama.cpp cannot make a context of {n_ctx:,} tokens")
        return Context(pointer, params, self.vocab, self._device)

    def close(self) -> None:
        pointer, self.pointer = self.pointer, None
        if pointer:
            Context._last_used = None
            llama_cpp.llama_free(pointer)
            self.free_batch()

    def free_batch(self) -> None:
        batch, self._batch = self._batch, None
        if batch:
            llama_cpp.llama_batch_free(batch)

    def decode(self, entries: Sequence[Entry]) -> Logits:
        """A row of logits for each entry that wants one, valid until the next call."""
        self._run(entries)
        return self.logits(sum(entry[3] for entry in entries))

    def logits(self, rows: int) -> Logits:
        """A view of the last batch's last rows."""
        shape = (rows, self.vocab.n_tokens)
        if not rows:
            return np.empty(shape, dtype=np.float32)
        if not (pointer := llama_cpp.llama_get_logits_ith(self.pointer, -rows)):
            raise ValueError("there are no logits for that token; evaluate it first")
        floats = ffi.cast("void *", ctypes.addressof(pointer.contents))
        return np.ndarray(shape, np.float32, ffi.buffer(floats, 4 * rows * self.vocab.n_tokens))

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Their pooled embedding, from a context that was made for embeddings."""
        if self._memory:
            self.clear()
        self._run([(token, at, 0, True) for at, token in enumerate(tokens)])
        pointer: Any = llama_cpp.llama_get_embeddings_seq(self.pointer, 0)
        is_ranking = self._params.pooling_type == llama_cpp.LLAMA_POOLING_TYPE_RANK
        count = llama_cpp.llama_model_n_cls_out if is_ranking else llama_cpp.llama_model_n_embd_out
        return np.array(pointer[: count(self._model)], dtype=np.float32)

    def _take_turn(self) -> None:
        """An RPC server forgets every context's graph when any of them frees a buffer.

        llama.cpp would still ask for it, and abort. A change of mode makes it send a new one.
        """
        if rpc.added and Context._last_used != self.pointer:
            Context._last_used = self.pointer
            for embeddings in (not self._params.embeddings, self._params.embeddings):
                llama_cpp.llama_set_embeddings(self.pointer, embeddings)

    def _run(self, entries: Sequence[Entry]) -> None:
        if len(entries) > self.n_batch:
            raise ValueError(f"a batch holds {self.n_batch:,} tokens, got {len(entries):,}")
        batch = self._batch = self._batch or llama_cpp.llama_batch_init(self.n_batch, 0, 1)
        batch.n_tokens = len(entries)
        for index, (token, position, sequence, wanted) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        self._take_turn()
        status = llama_cpp.llama_decode(self.pointer, batch)
        if self._device:
            self._device.raise_any_refusal()
        if status:
            raise RuntimeError(f"llama_decode returned {status}")

    def clear(self, sequence: int | None = None) -> None:
        if sequence is None:
            llama_cpp.llama_memory_clear(self._memory, False)
        else:
            llama_cpp.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def truncate(self, sequence: int, length: int) -> bool:
        """False if the memory cannot go on from there."""
        held: int = llama_cpp.llama_memory_seq_pos_max(self._memory, sequence) + 1
        # A hybrid memory tells of its recurrent part, though its attention cells may go further.
        if held < length or (held == length and not self.loses_past):
            return held == length
        # A sliding window reports success even when it has overwritten cells that we need.
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, sequence)
        if held > length and self.window > 0 and oldest > max(0, length - self.window + 1):
            return False
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, sequence, length, -1))

    def copy(self, source: int, target: int, start: int = -1, end: int = -1) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, start, end)
