"""Moves a llama.cpp context to any token sequence, whatever kind of memory the model has."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from pykls.backend import binding as _upstream
from pykls.backend.arrays import Logits, Tokens
from pykls.engine.checkpoints import SEQUENCE, Checkpoints

# A template may end a prompt with tokens that the next turn lacks, such as <think>.
_UNSETTLED_TAIL = 16


def check_open(llm: llama_cpp.Llama) -> None:
    if not llm.ctx:
        raise ValueError("this Llama has been closed")


def check_can_generate(llm: llama_cpp.Llama) -> None:
    """llama.cpp would follow a null pointer in these cases."""
    check_open(llm)
    if llm.model_params.vocab_only or not llama_cpp.llama_get_memory(llm.ctx):
        raise ValueError("this model cannot generate: it is an encoder, or only its vocabulary")


def logits_row(llm: llama_cpp.Llama, index: int) -> Logits:
    """A view of one output of the last batch, which the next batch overwrites."""
    pointer: Any = llama_cpp.llama_get_logits_ith(llm.ctx, index)
    if not pointer:
        raise ValueError("there are no logits for that token; evaluate it first")
    row: Any = (ctypes.c_float * llm.n_vocab()).from_address(ctypes.addressof(pointer.contents))
    return np.frombuffer(row, dtype=np.float32)


class CachedModel:
    """The decoding loop's view of a `llama_cpp.Llama`, for one answer.

    It trusts only what the Llama says is in its cache, so other calls may come in between. Until
    a rewind, it decodes the same batches as `Llama.generate`, and so gets the same bits.
    """

    def __init__(self, llm: llama_cpp.Llama, checkpoints: Checkpoints) -> None:
        check_can_generate(llm)
        self._llm = llm
        self._window = llama_cpp.llama_model_n_swa(llm.model)
        self._loses_past = (
            llama_cpp.llama_model_is_recurrent(llm.model)
            or llama_cpp.llama_model_is_hybrid(llm.model)
            or (self._window > 0 and not llm.context_params.swa_full)
        )
        self._checkpoints = checkpoints
        self._prompt_done = False
        self._guesses: list[int] = []
        self._drafted = range(0)  # the lengths whose logits the last batch holds

    def logits_after(self, tokens: Tokens) -> Logits:
        logits = self._reach(tokens, draft=self._prompt_done)
        self._prompt_done = True
        return logits

    def set_draft(self, guesses: Sequence[int]) -> None:
        self._guesses = list(guesses)

    def truncate(self, tokens: Tokens) -> None:
        if self._shared_length(tokens) == len(tokens):
            self._reach(tokens, draft=False)

    def _shared_length(self, tokens: Tokens) -> int:
        length = min(len(tokens), self._llm.n_tokens)
        differences = np.flatnonzero(self._llm.input_ids[:length] != tokens[:length])
        return int(differences[0]) if len(differences) else length

    def _reach(self, tokens: Tokens, draft: bool) -> Logits:
        llm, length = self._llm, len(tokens)
        check_can_generate(llm)
        shared = self._shared_length(tokens)
        if shared == length and _upstream.has_live_logits(llm):
            was_drafted = length in self._drafted and self._drafted[-1] == llm.n_tokens
            if length == llm.n_tokens or was_drafted:
                return logits_row(llm, length - 1 - llm.n_tokens)

        _upstream.forget_logits(llm)
        self._drafted = range(0)
        # No cache holds logits, so the last token is always decoded again.
        if not self._drop_tail(min(shared, length - 1)):
            checkpoint = self._checkpoints.latest(shared, for_prompt=not self._prompt_done)
            if not (
                checkpoint and checkpoint.restore(llm.ctx) and self._drop_tail(checkpoint.length)
            ):
                llm.reset()
                llama_cpp.llama_memory_clear(self._memory, False)
            elif length == checkpoint.length:
                return checkpoint.logits
        return self._decode(tokens, self._draft(tokens) if draft else [])

    def _decode(self, tokens: Tokens, drafts: list[int]) -> Logits:
        llm = self._llm
        pending = tokens[llm.n_tokens :].tolist()
        if drafts and len(pending) + len(drafts) > llm.n_batch:
            self._read(pending[:-1])
            pending = pending[-1:]
        if self._prompt_done:
            self._read(pending + drafts)
        else:
            is_split = self._loses_past and not self._checkpoints.matches_stock
            settled = max(len(pending) - _UNSETTLED_TAIL, 0) if is_split else len(pending)
            self._read(pending[:settled], ends_prompt=True)
            self._read(pending[settled:])
        self._drafted = range(len(tokens), llm.n_tokens + 1)
        return logits_row(llm, -1 - len(drafts))

    def _read(self, tokens: list[int], ends_prompt: bool = False) -> None:
        llm, checkpoints = self._llm, self._checkpoints
        for start in range(0, len(tokens), llm.n_batch):
            batch, before = tokens[start : start + llm.n_batch], llm.n_tokens
            _upstream.forget_logits(llm)  # Ctrl-C may come after the batch, but before its count
            llm.eval(batch)
            if not self._loses_past:
                continue
            is_aligned = len(batch) == llm.n_batch and checkpoints.is_aligned(before)
            is_last = ends_prompt and start + len(batch) == len(tokens)
            if is_aligned or is_last or checkpoints.is_due(llm.n_tokens):
                logits = logits_row(llm, -1)
                checkpoints.save(llm, logits, is_aligned=is_aligned, ends_prompt=is_last)

    def _draft(self, tokens: Tokens) -> list[int]:
        llm = self._llm
        room = min(_upstream.context_limit(llm) - len(tokens), llm.n_batch - 1)
        drafts, self._guesses = self._guesses, []
        if room <= 0 or not _upstream.keeps_all_logits(llm):
            return []
        if llm.draft_model is not None:
            drafts += list(llm.draft_model(np.append(tokens, np.array(drafts, dtype=np.intc))))
        return [int(token) for token in drafts[:room]]

    @property
    def _memory(self) -> Any:
        return llama_cpp.llama_get_memory(self._llm.ctx)

    def _drop_tail(self, keep: int) -> bool:
        memory = self._memory
        held = llama_cpp.llama_memory_seq_pos_max(memory, SEQUENCE) + 1
        if keep == 0 or held < keep:
            return False
        if held > keep:
            # A sliding window reports success even when it has overwritten cells that we need.
            oldest = llama_cpp.llama_memory_seq_pos_min(memory, SEQUENCE)
            if self._window > 0 and oldest > max(0, keep - self._window + 1):
                return False
            if not llama_cpp.llama_memory_seq_rm(memory, SEQUENCE, keep, -1):
                return False
        self._llm.n_tokens = keep
        return True
