"""Runs a model over many tokens at once."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np

from pykls._native.cpu import usable_cores
from pykls.backend import binding as _upstream
from pykls.backend.arrays import Logits, Tokens
from pykls.compat.llama import Llama
from pykls.engine.slot import check_can_generate
from pykls.exact.device import raise_any_refusal
from pykls.gguf.shards import ModelFile

# Few enough rows of logits to keep memory low at any vocabulary size.
BATCH_TOKENS = 128

Entry = tuple[int, int, int, bool]  # token, position, sequence, whether its logits are wanted


@dataclass(frozen=True)
class Machine:
    threads: int | None = None  # all cores
    gpu_layers: int = 0
    exact: bool = False


@dataclass(frozen=True, eq=False)
class Window:
    """Tokens that are read together. Those from `first` on are predicted and scored."""

    tokens: Tokens
    first: int
    document: int  # windows of one document share this

    @property
    def targets(self) -> Tokens:
        return self.tokens[self.first :]


def count_targets(windows: Sequence[Window]) -> int:
    return sum(len(window.targets) for window in windows)


class Runner:
    def __init__(self, model: ModelFile, machine: Machine) -> None:
        self.file = model
        threads = machine.threads or usable_cores()
        self.llm = Llama(
            model.path,
            guard=False,
            kls=False,
            exact=machine.exact,
            n_ctx=BATCH_TOKENS,
            n_batch=BATCH_TOKENS,
            n_threads=threads,
            n_threads_batch=threads,
            n_gpu_layers=machine.gpu_layers,
            verbose=False,
        )
        check_can_generate(self.llm)
        self.n_vocab = self.llm.n_vocab()

    def close(self) -> None:
        self.llm.close()

    def predictions(self, windows: Sequence[Window]) -> Iterator[tuple[Window, slice, Logits]]:
        """The logits that predict each window's targets, a slice at a time.

        Each block of logits is valid until the next is asked for.
        """
        longest = max((len(window.tokens) for window in windows), default=1)
        with closing(Context(self, longest, sequences=1)) as context:
            for window in windows:
                context.clear()
                inputs, done = window.tokens[:-1].tolist(), 0
                entries = [
                    (token, at, 0, at + 1 >= window.first) for at, token in enumerate(inputs)
                ]
                for start in range(0, len(entries), BATCH_TOKENS):
                    logits = context.decode(entries[start : start + BATCH_TOKENS])
                    if len(logits):
                        yield window, slice(done, done + len(logits)), logits
                    done += len(logits)


class Context:
    """A llama.cpp context for one or more sequences of up to `length` tokens each."""

    def __init__(
        self, runner: Runner, length: int, sequences: int, batch: int = BATCH_TOKENS, **others: Any
    ) -> None:
        """`others` are fields of llama_context_params."""
        self._runner = runner
        self._others = others  # a callback must outlive the context
        settings = llama_cpp.llama_context_params.from_buffer_copy(runner.llm.context_params)
        settings.n_ctx, settings.n_seq_max = length * sequences, sequences
        for name, value in ({"n_batch": batch, "n_ubatch": batch} | others).items():
            setattr(settings, name, value)
        self._stack = ExitStack()
        with _upstream.quiet_log():
            self._context: Any = llama_cpp.llama_init_from_model(runner.llm.model, settings)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not make a context{_upstream.logged_cause()}")
        self._stack.callback(llama_cpp.llama_free, self._context)
        self._batch: Any = llama_cpp.llama_batch_init(batch, 0, 1)
        self._stack.callback(llama_cpp.llama_batch_free, self._batch)

    def close(self) -> None:
        self._stack.close()

    def clear(self) -> None:
        memory: Any = llama_cpp.llama_get_memory(self._context)
        llama_cpp.llama_memory_clear(memory, False)

    def forget(self, sequence: int, start: int) -> None:
        memory: Any = llama_cpp.llama_get_memory(self._context)
        llama_cpp.llama_memory_seq_rm(memory, sequence, start, -1)

    def copy(self, source: int, target: int) -> None:
        memory: Any = llama_cpp.llama_get_memory(self._context)
        llama_cpp.llama_memory_seq_cp(memory, source, target, -1, -1)

    def save_and_restore(self) -> None:
        size = llama_cpp.llama_state_get_size(self._context)
        state = (ctypes.c_uint8 * size)()
        saved = llama_cpp.llama_state_get_data(self._context, state, size)
        self.clear()
        if not llama_cpp.llama_state_set_data(self._context, state, saved):
            raise RuntimeError("llama.cpp could not restore its own state")

    def decode(self, entries: Sequence[Entry]) -> Logits:
        """A row of logits for each entry that wants one, valid until the next call."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, (token, position, sequence, wanted) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        status = llama_cpp.llama_decode(self._context, batch)
        raise_any_refusal()
        if status:
            raise RuntimeError(f"llama_decode returned {status} on {self._runner.file.path}")
        shape = (sum(entry[3] for entry in entries), self._runner.n_vocab)
        if not shape[0]:
            return np.empty(shape, dtype=np.float32)
        pointer: Any = llama_cpp.llama_get_logits(self._context)
        logits: Logits = np.ctypeslib.as_array(pointer, shape)
        if not np.isfinite(logits.sum()):
            raise ValueError(f"{self._runner.file.path} gives logits that are NaN or infinite")
        return logits
