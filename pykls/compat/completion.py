"""A completion's arguments and responses, as llama-cpp-python has them."""

import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from pykls.backend.grammar_host import GrammarSource
from pykls.compat.checked import CheckedLlama
from pykls.engine.answer import Answer
from pykls.engine.sequence import Sequence
from pykls.engine.slot import shared_length
from pykls.sampling.logprobs import Logprob, completion_logprobs
from pykls.sampling.params import SamplingParams

Arguments = dict[str, Any]

_INFILL = 0  # the token with which llama-cpp-python marks each part of an infill prompt
_PARAMS = {each.name for each in fields(SamplingParams)}


def sampling_params(llm: CheckedLlama, arguments: Mapping[str, Any], seed: int) -> SamplingParams:
    """From the arguments of `create_completion`, `generate` or `sample`."""
    given = {name: value for name, value in arguments.items() if name in _PARAMS}
    if (grammar := arguments["grammar"]) is not None:
        given["grammar"] = GrammarSource(grammar._grammar, grammar._root)
    given |= {
        "temperature": arguments.get("temp", arguments.get("temperature")),
        "logit_bias": arguments.get("logit_bias") or {},
        "logits_processor": list(arguments["logits_processor"] or ()),
        "last_n_tokens_size": min(llm.last_n_tokens_size, llm._n_ctx),
        "seed": seed,
    }
    return SamplingParams(**given)


def prompt_tokens(llm: CheckedLlama, prompt: str | list[int], suffix: str | None) -> list[int]:
    tokens = (
        llm.tokenize(prompt.encode(), False, suffix is None)
        if isinstance(prompt, str)
        else list(prompt)
    )
    if suffix is not None:
        # A smiley takes the space that SentencePiece would put first, and is then dropped.
        adds_space = llm.metadata.get("tokenizer.ggml.add_space_prefix", "true") == "true"
        lead = "☺" if adds_space and suffix else ""
        after = (
            llm.tokenize((lead + suffix).encode(), False, False)[2 * len(lead) :] if suffix else []
        )
        first, second = (after, tokens) if llm.spm_infill else (tokens, after)
        tokens = [_INFILL, *first, _INFILL, *second, _INFILL]
    if isinstance(prompt, str) or suffix is not None:
        model, vocab = llm._model, llm._vocab
        start = next((each for each in (model.token_cls(), vocab.bos) if each >= 0), -1)
        eos = vocab.eos if model.add_eos_token() else -1
        end = model.token_sep() if model.token_sep() >= 0 else eos
        tokens = [start] * (vocab.adds_bos and start >= 0) + tokens + [end] * (end >= 0)
    if tokens[:2] == [llm._vocab.bos] * 2:
        name = llm._vocab.name(tokens[0])
        warnings.warn(
            f'Detected duplicate leading "{name}" in prompt', RuntimeWarning, stacklevel=2
        )
    if len(tokens) >= llm._n_ctx:
        raise ValueError(f"Requested tokens ({len(tokens)}) exceed context window of {llm.n_ctx()}")
    return tokens


def load_cached(llm: CheckedLlama, prompt: list[int]) -> None:
    """From the caller's prompt cache, if that holds more of the prompt than the context does."""
    if llm.cache and prompt in llm.cache:
        state, tokens = llm.cache[prompt], np.array(prompt)
        if shared_length(state.input_ids, tokens) > shared_length(
            llm.input_ids[: llm.n_tokens], tokens
        ):
            llm.load_state(state)


class Responses:
    def __init__(self, sequence: Sequence, arguments: Arguments, model: str, n_lead: int) -> None:
        self._sequence, self._arguments, self._n_lead = sequence, arguments, n_lead
        self._answer: Answer = sequence.answer
        self._offset = len(arguments["prompt"])
        self._head = {
            "id": f"cmpl-{uuid.uuid4()}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def chunks(self, text: str, tokens: slice, reason: str | None = None) -> Iterator[Any]:
        logprobs = self._logprobs(self._answer.logprobs[tokens]) if tokens.stop else None
        self._offset += len(text)
        yield self._response(text, logprobs, reason)

    def whole(self, reason: str) -> Any:
        answer, prompt, sequence = self._answer, self._arguments["prompt"], self._sequence
        text, found = answer.final_text, answer.logprobs[: answer.n_tokens]
        if self._arguments["echo"]:
            first = sequence.request.prompt[0]
            found = (
                [Logprob(first, None, [])] * (first != answer.vocab.bos)
                + sequence.prompt_logprobs
                + found
            )
            found[:1] = [each._replace(logprob=None) for each in found[:1]]
            if not isinstance(prompt, str):
                prompt = answer.vocab.detokenize(prompt).decode(errors="ignore")
            text, self._offset = prompt + text, 0
        written = answer.n_tokens + self._n_lead
        usage = {"prompt_tokens": sequence.n_prompt, "completion_tokens": written}
        usage["total_tokens"] = sequence.n_prompt + written
        return self._response(text, self._logprobs(found), reason) | {"usage": usage}

    def _logprobs(self, found: list[Logprob]) -> Any:
        if self._arguments["logprobs"] is None:
            return None
        piece = self._answer.vocab.piece
        pieces = [piece(each.token) for each in found]
        return completion_logprobs(
            found, pieces, self._offset, lambda token: piece(token).decode(errors="ignore")
        )

    def _response(self, text: str, logprobs: Any, reason: str | None) -> Any:
        choice = {"text": text, "index": 0, "logprobs": logprobs, "finish_reason": reason}
        return self._head | {"choices": [choice]}
