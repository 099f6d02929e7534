"""The ways of decoding that the study of runaways compares."""

import ctypes
from bisect import bisect_left
from dataclasses import asdict
from functools import partial
from typing import Any
from unittest import mock

import llama_cpp
import numpy as np

import pykls
from pykls.backend.arrays import Logits, Tokens
from pykls.compat.memory import StockContext, StockSlot
from tools.bench.paired import text_of
from tools.studies.common.martingale import Martingale
from tools.studies.common.saved import Row

RIVALS = ("penalty", "dry")
GUARDS = ("ours", "ours streamed")
METHODS = ("stock", *RIVALS, *GUARDS)

_REPEAT_PENALTY = 1.1
# The multiplier that is usually advised, and llama.cpp's defaults for the rest.
_DRY = (0.8, 1.75, 2, 1024)
_DRY_BREAKERS = (b"\n", b":", b'"', b"*")


class StockWithDry(llama_cpp.Llama):
    uses_dry = False
    written: list[int]

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self.written = []
        for token in super().generate(*args, **kwargs):
            self.written.append(int(token))
            yield token

    def _init_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._init_sampler(*args, **kwargs)
        if self.uses_dry:
            chain: Any = sampler.sampler
            count = llama_cpp.llama_sampler_chain_n(chain)
            members = [llama_cpp.llama_sampler_chain_remove(chain, 0) for _ in range(count)]
            breakers = (ctypes.c_char_p * len(_DRY_BREAKERS))(*_DRY_BREAKERS)
            vocab: Any = llama_cpp.llama_model_get_vocab(self.model)
            dry = llama_cpp.llama_sampler_init_dry(vocab, *_DRY, breakers, len(breakers))
            for member in (dry, *members):
                llama_cpp.llama_sampler_chain_add(chain, member)
        return sampler


class _Replaying(StockSlot):
    """Until its first rewind our guard only watches, so stock's tokens need no second decoding."""

    def __init__(self, known: list[int], llm: pykls.Llama, context: StockContext) -> None:
        super().__init__(llm, context)
        self._known, self._n_vocab = known, llm.n_vocab()
        self._prompt = self._length = 0

    def seek(self, tokens: Tokens, mark: str | None = None) -> Logits | None:
        self._prompt = self._prompt or len(tokens)
        if len(tokens) - self._prompt != self._length or self._length >= len(self._known):
            self._known = []
            return super().seek(tokens, mark)
        logits = np.full(self._n_vocab, -1e4, dtype=np.float32)
        logits[self._known[self._length]] = 0
        self._length += 1
        return logits


class Contenders:
    def __init__(self, path: str, context: int, threads: int, gpu_layers: int) -> None:
        settings: dict[str, Any] = {"n_ctx": context, "n_gpu_layers": gpu_layers, "verbose": False}
        settings["n_threads"] = settings["n_threads_batch"] = threads
        self._stock: Any = StockWithDry(path, **settings)
        self._guarded = pykls.Llama(path, guard=pykls.Guard(), kls=False, **settings)

    def stock(self, question: str, settings: dict[str, Any]) -> Row:
        martingale = Martingale(settings["temperature"])

        def listen(tokens: Tokens, logits: Logits) -> Logits:
            martingale.observe(int(tokens[-1]), logits)
            return logits

        listeners = llama_cpp.LogitsProcessorList([listen])
        row = self.unguarded(question, settings | {"logits_processor": listeners})
        return row | {"martingale": martingale.alarms_at_end()}

    def rival(self, method: str, question: str, settings: dict[str, Any]) -> Row:
        if method == "penalty":
            return self.unguarded(question, settings | {"repeat_penalty": _REPEAT_PENALTY})
        with mock.patch.object(self._stock, "uses_dry", True):
            return self.unguarded(question, settings)

    def unguarded(self, question: str, settings: dict[str, Any]) -> Row:
        # A warm cache changes the last bits of logits, so every answer starts from an empty one.
        self._stock.reset()
        messages: Any = [{"role": "user", "content": question}]
        response: Any = self._stock.create_chat_completion(messages, **settings)
        choice = response["choices"][0]
        return {
            "text": choice["message"]["content"],
            "tokens": self._stock.written,
            "decoded_tokens": response["usage"]["completion_tokens"],
            "stop_cause": "eos" if choice["finish_reason"] == "stop" else "length",
        }

    def guarded(self, method: str, question: str, settings: dict[str, Any], stock: Row) -> Row:
        llm = self._guarded
        llm.reset()
        with mock.patch("pykls.compat.answering.StockSlot", partial(_Replaying, stock["tokens"])):
            if method == "ours":
                row = {"text": text_of(llm, question, "whole", settings)}
            else:
                row = _stream(llm, question, settings)
        assert llm.last_report
        return row | asdict(llm.last_report)


def _stream(llm: pykls.Llama, question: str, settings: dict[str, Any]) -> Row:
    """Also counts how often each number of tokens had been decoded and not sent."""
    messages: Any = [{"role": "user", "content": question}]
    chunks: Any = llm.create_chat_completion(messages, stream=True, **settings)
    text, held = "", []
    for chunk in chunks:
        if (content := chunk["choices"][0]["delta"].get("content")) and (trace := llm._trace):
            text += content
            answer = trace.answer
            sent = bisect_left(range(len(answer)), len(text.encode()), key=answer.offset)
            held.append(len(answer) - sent)
    return {"text": text, "held": np.bincount(np.array(held, dtype=int)).tolist()}
