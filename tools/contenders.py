"""The ways of decoding that the study of runaways compares."""

import ctypes
from bisect import bisect_left
from dataclasses import asdict
from functools import partial
from typing import Any
from unittest import mock

import llama_cpp
import numpy as np
from martingale import Martingale
from paired import text_of

import pykls
from pykls.decoding.cache import CachedModel
from pykls.decoding.checkpoints import Checkpoints
from pykls.decoding.checks import Logits, Tokens
from pykls.llama import latest_course

Row = dict[str, Any]

RIVALS = ("penalty", "dry")
GUARDS = ("ours", "ours streamed", "paper", "paper streamed")
METHODS = ("stock", *RIVALS, *GUARDS)

_REPEAT_PENALTY = 1.1
# The multiplier that is usually advised, and llama.cpp's defaults for the rest.
_DRY = (0.8, 1.75, 2, 1024)
_DRY_BREAKERS = (b"\n", b":", b'"', b"*")


class StockWithDry(llama_cpp.Llama):
    uses_dry = False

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


class _Remembering(CachedModel):
    """The guards retrace stock's tokens and each other's, so logits are computed only once."""

    def __init__(
        self, known: dict[bytes, Logits], llm: llama_cpp.Llama, checkpoints: Checkpoints
    ) -> None:
        super().__init__(llm, checkpoints)
        self._known = known

    def logits_after(self, tokens: Tokens) -> Logits:
        key = tokens.tobytes()
        if key not in self._known:
            self._known[key] = super().logits_after(tokens).copy()
        return self._known[key]


class Contenders:
    def __init__(self, path: str, context: int, threads: int, gpu_layers: int) -> None:
        settings: dict[str, Any] = {"n_ctx": context, "n_gpu_layers": gpu_layers, "verbose": False}
        settings["n_threads"] = settings["n_threads_batch"] = threads
        self._stock: Any = StockWithDry(path, **settings)
        self._guards = {
            name: pykls.Llama(path, guard=guard, kls=False, **settings)
            for name, guard in (("ours", pykls.Guard()), ("paper", pykls.Guard.paper()))
        }
        self._known: dict[bytes, Logits] = {}

    def stock(self, question: str, settings: dict[str, Any]) -> Row:
        """The guards' answers to the same question must follow this."""
        martingale = Martingale(settings["temperature"])
        self._known.clear()

        def listen(tokens: Tokens, logits: Logits) -> Logits:
            self._known[tokens.tobytes()] = logits.copy()
            martingale.observe(int(tokens[-1]), logits)
            return logits

        listeners = llama_cpp.LogitsProcessorList([listen])
        row = self.unguarded(question, settings | {"logits_processor": listeners})
        state = self._stock.save_state()
        for llm in self._guards.values():
            llm.load_state(state)
        return row | {"martingale": martingale.summary()}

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
            "decoded_tokens": response["usage"]["completion_tokens"],
            "stop_cause": "eos" if choice["finish_reason"] == "stop" else "length",
        }

    def guarded(self, method: str, question: str, settings: dict[str, Any]) -> Row:
        name, _, way = method.partition(" ")
        llm = self._guards[name]
        with mock.patch("pykls.decoding.call.CachedModel", partial(_Remembering, self._known)):
            row = (
                _stream(llm, question, settings)
                if way
                else {"text": text_of(llm, question, "whole", settings)}
            )
        assert llm.last_report
        return row | asdict(llm.last_report)


def _stream(llm: pykls.Llama, question: str, settings: dict[str, Any]) -> Row:
    """Also counts how often each number of tokens had been decoded and not sent."""
    messages: Any = [{"role": "user", "content": question}]
    chunks: Any = llm.create_chat_completion(messages, stream=True, **settings)
    text, held = "", []
    for chunk in chunks:
        if (content := chunk["choices"][0]["delta"].get("content")) and (
            course := latest_course(llm)
        ):
            text += content
            answer = course.answer
            sent = bisect_left(range(len(answer)), len(text.encode()), key=answer.offset)
            held.append(len(answer) - sent)
    return {"text": text, "held": np.bincount(np.array(held, dtype=int)).tolist()}
