"""What text completions and chats have in common."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import llama_cpp
from llama_cpp.llama_grammar import LlamaGrammar

from pykls.backend.binding import context_limit, keeps_all_logits
from pykls.chat.model import MOST_CHARS_PER_TOKEN, ChatModel
from pykls.compat.llama import latest_trace
from pykls.guard.settings import Guard
from pykls.server import requests
from pykls.server.errors import ApiError, too_long
from pykls.server.worker import Json

MAX_CONTROL_TOKENS = 32768


@dataclass(frozen=True)
class Served:
    llm: ChatModel
    name: str
    sampling: dict[str, Any]  # where a request is silent

    def check_length(self, chars: int) -> None:
        if chars > context_limit(self.llm) * MOST_CHARS_PER_TOKEN:
            raise too_long(f"{chars:,} characters", context_limit(self.llm))

    def check_control_tokens(self, text: str) -> None:
        """llama.cpp takes time by the square of their number."""
        if self.llm.count_control_tokens(text) > MAX_CONTROL_TOKENS:
            raise ApiError(400, f"a text may spell out {MAX_CONTROL_TOKENS:,} control tokens")

    def check_logprobs(self) -> None:
        if not keeps_all_logits(self.llm):
            raise ApiError(400, "logprobs need a server that was started with --logits-all")


class Generation:
    """Checks a request when it arrives, so that a bad one need not wait for its turn."""

    def __init__(self, served: Served, request: requests.GenerationRequest, max_tokens: int | None):
        self._served, self._request = served, request
        given = request.model_dump(include=set(requests.Sampling.model_fields), exclude_none=True)
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        self.arguments: dict[str, Any] = served.sampling | given
        self.arguments |= {
            "stop": [stop for stop in stops if stop],
            # The largest seed is llama.cpp's sign for none.
            "seed": secrets.randbits(31) if request.seed == -1 else request.seed % (2**32 - 1),
            "logit_bias": self._logit_bias(),
            "stream": request.stream,
        }
        if max_tokens is not None:
            self.arguments["max_tokens"] = max_tokens
        if request.grammar:
            self.arguments["grammar"] = LlamaGrammar.from_string(request.grammar)
        self.oversight = _oversight(request, served.llm.guard_settings)
        self._streamed_chars = 0
        self._id, self._created = secrets.token_hex(12), int(time.time())

    def _logit_bias(self) -> dict[int, float]:
        llm, biases = self._served.llm, self._request.logit_bias
        if self._request.logit_bias_type == "tokens":
            self._served.check_length(sum(map(len, biases)))
            return {
                token: bias
                for text, bias in biases.items()
                for token in llm.tokenize(text.encode(), add_bos=False, special=True)
            }
        if not all(
            key.isdecimal() and len(key) < 10 and int(key) < llm.n_vocab() for key in biases
        ):
            raise ApiError(400, f"logit_bias takes token ids below {llm.n_vocab():,} as its keys")
        return {int(key): bias for key, bias in biases.items()}

    @contextmanager
    def running(self) -> Iterator[ChatModel]:
        llm = self._served.llm
        if self._request.min_tokens:
            floor = llama_cpp.MinTokensLogitsProcessor(self._request.min_tokens, llm.token_eos())
            self.arguments["logits_processor"] = llama_cpp.LogitsProcessorList([floor])
        with llm.overseen(**self.oversight):
            yield llm

    def streamed(self, piece: str, is_last: bool) -> str:
        """The answer's new text, up to the end of this piece.

        With logprobs, and in what it held back, llama-cpp-python drops every character that spans
        tokens. So its pieces only tell us how far the answer is settled.
        """
        trace = latest_trace(self._served.llm)
        assert trace is not None
        answer, start = trace.answer, self._streamed_chars
        size = answer.visible_bytes if answer.ending == "stop" else len(answer.data)
        text = answer.data[:size].decode(errors="ignore")
        if is_last:
            self._streamed_chars = len(text)
        elif (at := text.find(piece, start)) >= 0:
            self._streamed_chars = at + len(piece)
        return text[start : self._streamed_chars]

    def envelope(self, prefix: str, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"{prefix}-{self._id}",
            "object": kind,
            "created": self._created,
            "model": self._served.name,
            "choices": choices,
        }

    def report(self) -> Json:
        report = self._served.llm.last_report
        return {"pykls": asdict(report)} if report else {}

    def usage(self) -> Json:
        llm = self._served.llm
        report, trace = llm.last_report, latest_trace(llm)
        prompt = trace.prompt_tokens if trace else 0
        kept = report.decoded_tokens - report.discarded_tokens if report else 0
        counts = {"prompt_tokens": prompt, "completion_tokens": kept, "total_tokens": prompt + kept}
        return {"usage": counts}


def _oversight(request: requests.GenerationRequest, usual: Guard) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if isinstance(request.guard, requests.GuardSettings):
        changes["guard"] = replace(usual, **request.guard.model_dump(exclude_none=True))
    elif request.guard is not None:
        changes["guard"] = request.guard and usual
    if (budget := request.reasoning_budget) is not None:
        changes["reasoning_budget"] = None if budget < 0 else budget
    return changes
