"""Runs a model over many tokens at once."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pykls._native.cpu import usable_cores
from pykls.backend.arrays import Logits, Tokens
from pykls.backend.context import Context
from pykls.backend.hparams import check_hparams
from pykls.backend.log import quiet_log
from pykls.backend.model import Model
from pykls.chat.template import ChatTemplate, template_of
from pykls.exact.coverage import check_covered
from pykls.exact.device import choose_device
from pykls.gguf.shards import ModelFile

BATCH_TOKENS = Context.max_outputs


@dataclass(frozen=True)
class RuntimeOptions:
    threads: int | None = None  # all cores
    gpu_layers: int = 0
    exact: bool = False
    ubatch: int | None = None  # the most tokens in one matmul; by default, a whole batch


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
    def __init__(
        self, model: ModelFile, machine: RuntimeOptions, weights: ModelFile | None = None
    ) -> None:
        """`weights` is a copy of the model in another type, to load in its place."""
        self.file, self.is_exact = model, machine.exact
        self._settings = {"n_ubatch": machine.ubatch} if machine.ubatch else {}
        self._threads = machine.threads or usable_cores()
        check_hparams(model)
        if machine.exact:
            check_covered(model, {})
        device = choose_device(machine.gpu_layers, weights or model) if machine.exact else None
        with quiet_log():
            self._model = Model((weights or model).path, machine.gpu_layers, device)
        self.vocab, self.n_vocab = self._model.vocab, self._model.vocab.n_tokens

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(template_of(self.file), self.vocab, f"of {self.file.path}")

    def close(self) -> None:
        self._model.close()

    def context(
        self, length: int, sequences: int = 1, batch: int = BATCH_TOKENS, **others: Any
    ) -> "closing[Context]":
        """For sequences of up to `length` tokens. `others` are fields of llama_context_params."""
        settings: dict[str, Any] = {"n_threads": self._threads, "n_seq_max": sequences}
        settings |= self._settings | others
        with quiet_log():
            context = self._model.new_context(length * sequences, batch, **settings)
        context.check_can_generate()
        return closing(context)

    def predictions(self, windows: Sequence[Window]) -> Iterator[tuple[Window, slice, Logits]]:
        """The logits that predict each window's targets, a slice at a time.

        Each block of logits is valid until the next is asked for.
        """
        longest = max((len(window.tokens) for window in windows), default=1)
        with self.context(longest) as context:
            for window in windows:
                context.clear()
                inputs, done = window.tokens[:-1].tolist(), 0
                entries = [
                    (token, at, 0, at + 1 >= window.first) for at, token in enumerate(inputs)
                ]
                for start in range(0, len(entries), BATCH_TOKENS):
                    logits = context.decode(entries[start : start + BATCH_TOKENS])
                    if not np.isfinite(logits.sum()):
                        raise ValueError(f"{self.file.path} gives logits that are NaN or infinite")
                    if len(logits):
                        yield window, slice(done, done + len(logits)), logits
                    done += len(logits)
