"""What text completions and chats have in common: their answers, on the engine."""

import itertools
import secrets
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from pykls.backend.grammar_host import GrammarSource
from pykls.backend.samplers import RANDOM_SEED
from pykls.chat.json_schema import schema_grammar
from pykls.chat.model import ChatModel
from pykls.engine.events import Delta, Done, Report, combine, finish_reason
from pykls.engine.guard_config import GuardConfig
from pykls.engine.request import Request
from pykls.engine.sequence import Sequence
from pykls.sampling.params import SamplingParams
from pykls.server import requests
from pykls.server.dialects.framing import Json
from pykls.server.errors import ApiError, too_long
from pykls.server.local.served import Served
from pykls.server.local.timings import Timings
from pykls.server.local.worker import Work

MAX_RECEIPT_TOKENS = 2**22  # in the prompts of all choices


@dataclass(frozen=True)
class Piece:
    """Of one choice: all of a whole answer, or a stream's next text, or its end."""

    index: int
    sequence: Sequence
    text: str
    tokens: slice
    report: Report | None = None  # at the end

    @property
    def finish_reason(self) -> str | None:
        if self.report is None:
            return None
        # A stop string has cut into the JSON.
        grammar = self.sequence.request.sampling.grammar
        is_broken = self.report.stop_cause == "stop" and grammar and grammar.is_schema
        return "length" if is_broken else finish_reason(self.report)


class Generation:
    """Checks a request when it arrives, so that a bad one need not wait for its turn."""

    def __init__(
        self,
        served: Served,
        request: requests.GenerationRequest,
        prompts: list[list[int]],
        kind: str,
        grammar: GrammarSource | None,
        guard: GuardConfig,
    ) -> None:
        llm = served.llm
        if (longest := max(map(len, prompts))) >= llm.n_ctx:
            raise too_long(f"{longest} tokens", llm.n_ctx)
        if not all(prompts):
            raise ApiError(400, "the prompt is empty, and this model adds no start token")
        self._served, self._request, self._prompts = served, request, prompts
        given = request.model_dump(include=set(requests.Sampling.model_fields), exclude_none=True)
        self.sampling = SamplingParams(
            **served.sampling | given,
            seed=secrets.randbits(31) if request.seed == -1 else request.seed,
            logit_bias=self._logit_bias(),
            grammar=grammar,
        )
        self._guard = guard
        salt = request.cache_salt if request.cache_prompt else object()
        served.requester.cache_key = served.requester.cache_key, salt
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        self.stop = [stop for stop in stops if stop]
        self._id, self._created = f"{kind}-{secrets.token_hex(12)}", int(time.time())
        self._reports: dict[int, Report] = {}
        self._timings = Timings()
        if request.receipt:
            if sum(map(len, prompts)) * request.n > MAX_RECEIPT_TOKENS:
                raise ApiError(
                    400, f"receipts may hold {MAX_RECEIPT_TOKENS:,} prompt tokens in all"
                )
            llm.receipts.prepare()  # here, so that other answers need not wait for the hash

    def _logit_bias(self) -> dict[int, float]:
        request, vocab, biases = self._request, self._served.llm.vocab, dict[int, float]()
        is_text = request.logit_bias_type == "tokens"
        self._served.check_length(sum(len(k) for k in request.logit_bias if not k.isdecimal()))
        for key, bias in request.logit_bias.items():
            if is_text or not key.removeprefix("-").isdecimal():
                tokens = vocab.tokenize(key.encode(), add_special=False, special=True)
                biases |= dict.fromkeys(tokens, bias)
            elif len(key) < 10 and 0 <= int(key) < vocab.n_tokens:
                biases[int(key)] = bias
            else:
                raise ApiError(400, f"logit_bias takes token ids below {vocab.n_tokens:,}, or text")
        return biases | dict.fromkeys(vocab.end_tokens if request.ignore_eos else (), -np.inf)

    @property
    def n_choices(self) -> int:
        return len(self._prompts) * self._request.n

    def results(
        self,
        kind: str,
        choices_of: Callable[[Piece], Iterator[Json]],
        cap: int | None,
        **options: Any,
    ) -> Work:
        """A stream's chunks, or the whole response. `options` are fields of `Request`."""
        request, choices = self._request, []
        with closing(self._pieces(cap, **options)) as pieces:
            for piece in pieces:
                if piece is None:
                    yield None
                    continue
                for choice in choices_of(piece):
                    report = piece.report if choice["finish_reason"] else None
                    choice |= self._ending(piece) if report else {}
                    if request.stream:
                        yield self._chunk(kind, choice, report)
                    else:
                        choices.append(choice)
        if not request.stream:
            yield self._whole(kind, choices)
        elif request.stream_options.include_usage:
            yield self._envelope(kind, []) | self._usage()

    def _pieces(
        self, max_tokens: int | None, **options: Any
    ) -> Generator[Piece | None, None, None]:
        """None waits for the engine's next step."""
        engine = self._served.llm.engine
        options["max_tokens"] = None if max_tokens == -1 else max_tokens
        waiting, running = iter(range(self.n_choices)), dict[int, Sequence]()
        outcome = "cancelled"
        try:
            while len(self._reports) < self.n_choices:
                # The rest join the queue later, so that other clients get their turns in between.
                for index in itertools.islice(waiting, engine.n_slots - len(running)):
                    running[index] = engine.add(self._engine_request(index, options))
                yield None
                for index, sequence in list(running.items()):
                    if sequence.is_finished or self._request.stream:
                        yield from self._news(index, sequence)
                    if sequence.is_finished:
                        del running[index]
            outcome = ", ".join(sorted({each.stop_cause for each in self._reports.values()}))
        except Exception as error:
            outcome = f"failed: {error!s:.200}"
            raise
        finally:
            for index, sequence in running.items():
                engine.abort(sequence)
                if index not in self._reports:
                    self._count(index, sequence)
            alarms = sum(len(report.alarms) for report in self._reports.values())
            self._served.log(f"{self._id}: {self._timings}; alarms: {alarms}; end: {outcome}")

    def _engine_request(self, index: int, options: dict[str, Any]) -> Request:
        llm, request = self._served.llm, self._request
        number, choice = divmod(index, request.n)
        return llm.request(
            self._prompts[number],
            replace(self.sampling, seed=(self.sampling.seed + choice) % RANDOM_SEED),
            guard=self._guard,
            min_tokens=request.min_tokens,
            stop=self.stop,
            stream=request.stream,
            receipt=request.receipt,
            requester=self._served.requester,
            **options,
        )

    def _ending(self, piece: Piece) -> Json:
        """More fields for the choice that this piece ends. The first has vLLM's name."""
        llm, answer, fields = self._served.llm, piece.sequence.answer, dict[str, Any]()
        rest = answer.data[answer.final_bytes :].decode(errors="ignore")
        own = (each for each in self.stop if each not in llm.template.stop)
        if stop := next(filter(rest.startswith, own), None):
            fields["stop_reason"] = stop
        if self._request.receipt:
            fields["receipt"] = llm.receipts.issue(piece.sequence, llm.n_ctx, self._served.name)
        return fields

    def _news(self, index: int, sequence: Sequence) -> Generator[Piece, None, None]:
        for event in sequence.events():
            if isinstance(event, Delta):
                yield Piece(index, sequence, event.text, event.tokens)
            elif isinstance(event, Done):
                self._reports[index] = event.report
                self._count(index, sequence)
                answer = sequence.answer
                rest = ("", 0) if self._request.stream else (answer.final_text, answer.n_tokens)
                yield Piece(index, sequence, rest[0], slice(rest[1]), event.report)

    def _count(self, index: int, sequence: Sequence) -> None:
        # A prompt counts once, however many choices it has.
        self._timings.add(sequence.trace, with_prompt=index % self._request.n == 0)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._served.name,
            "choices": choices,
        }

    def _whole(self, kind: str, choices: list[Json]) -> Json:
        choices = sorted(choices, key=lambda choice: choice["index"])
        reports = [self._reports[index] for index in range(self.n_choices)]
        if len(reports) > 1:
            choices = [each | {"pykls": asdict(reports[each["index"]])} for each in choices]
        return self._envelope(kind, choices) | self._usage() | {"pykls": asdict(combine(reports))}

    def _chunk(self, kind: str, choice: Json, report: Report | None = None) -> Json:
        chunk = self._envelope(kind, [choice]) | ({"pykls": asdict(report)} if report else {})
        is_last = report and len(self._reports) == self.n_choices
        return chunk | ({"timings": self._timings.as_json()} if is_last else {})

    def _usage(self) -> Json:
        return {"usage": self._timings.usage(), "timings": self._timings.as_json()}


def grammar_of(served: Served, request: requests.GenerationRequest) -> GrammarSource | None:
    host, form = served.llm.vocab.grammars, request.response_format
    given = request.json_schema, form.wanted if form else None
    schemas = [each for each in given if each is not None]
    if schemas and request.grammar:
        raise ApiError(400, "a request may have a grammar or a JSON schema, but not both")
    if len(schemas) > 1 and all(schemas) and schemas[0] != schemas[1]:
        raise ApiError(400, "json_schema and response_format name different schemas")
    if schemas:
        return schema_grammar(host, max(schemas, key=len))
    if not request.grammar:
        return None
    host.call("check", source := GrammarSource(request.grammar))
    return source


def guard_for(request: requests.GenerationRequest, llm: ChatModel) -> GuardConfig:
    guard, settings = llm.guard.guard, llm.settings.guard
    if isinstance(request.guard, requests.GuardSettings):
        guard = replace(settings, **request.guard.model_dump(exclude_none=True))
    elif request.guard is not None:
        guard = request.guard and settings
    return replace(llm.guard, guard=guard, budget=request.budget(llm.guard.budget))
