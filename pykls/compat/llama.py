"""The drop-in for `llama_cpp.Llama`.

Prompts, logprobs, caches and the shapes of responses stay llama-cpp-python's work. We replace
`generate`, which all of them read their tokens from.
"""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import llama_cpp

from pykls._checks import check_integer
from pykls.backend import binding as _upstream
from pykls.backend.arrays import check_tokens
from pykls.backend.vocab import Pieces
from pykls.compat.call import Arguments, Call, build_chain, draw_seed, new_block, start_decoder
from pykls.compat.checked import CheckedLlama
from pykls.compat.monitor import Monitor
from pykls.compat.request import Paused, Request, template_variables, until_paused
from pykls.engine.events import Done, Event, Report, Text, combine
from pykls.engine.guard_config import GuardConfig, stored_channels
from pykls.engine.sequence import DecodeTrace
from pykls.engine.slot import check_can_generate, check_open, logits_row
from pykls.engine.transcript import Transcript
from pykls.gguf.shards import ModelFile, open_model
from pykls.guard.calls import stuck_calls
from pykls.guard.settings import Guard
from pykls.sampling.filter import Filter, fresh_state, stored_filter

# Bound once, in case a program later points llama_cpp.Llama at our class.
_Stock = llama_cpp.Llama

_Method = TypeVar("_Method", bound=Callable[..., Any])
_signature = functools.cache(inspect.signature)


def _overrides(stock: _Method) -> Callable[[Callable[..., Any]], _Method]:
    """Gives an override the signature and the documentation of the stock method."""
    return cast(Any, functools.wraps(stock, assigned=("__doc__",)))  # type: ignore[no-any-return]


def _bind(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Arguments:
    """The stock method's arguments by name, with its own defaults."""
    bound = _signature(stock).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "self"}


def _table_filter(model: ModelFile, lora_path: str | None, exact: bool) -> Filter | None:
    kls = stored_filter(model, exact=exact)
    if kls and lora_path:
        warnings.warn(
            "the filter table was fitted without this LoRA adapter, so it is off", stacklevel=3
        )
        return None
    return kls


class Llama(CheckedLlama):
    """A `llama_cpp.Llama` that notices when an answer runs away, rewinds it and tries again.

    With no alarm, no filter and no exact mode, it gives the same tokens as `llama_cpp.Llama`.

    Args:
        model_path: A GGUF file, or any shard of one.
        guard: True, False or a `Guard`. With True, a call that has a `logits_processor` is watched
            but never rewound.
        kls: True for the file's filter table if it helped, False for none, or a `Filter`.
        exact: Give the same bits whatever the batch, threads, cache or processor.
        reasoning_budget: The most tokens in a reasoning block, which is then closed.
        chat_template_kwargs: Variables for the chat template, such as `enable_thinking`.
            `create_chat_completion` and `stream_events` take more of them under the same name.
        **kwargs: Every argument of `llama_cpp.Llama`.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        guard: bool | Guard = True,
        kls: bool | Filter = True,
        exact: bool = False,
        reasoning_budget: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(guard, bool | Guard):
            raise TypeError(f"guard must be True, False or a Guard, got {guard!r}")
        if not isinstance(kls, bool | Filter):
            raise TypeError(f"kls must be True, False or a Filter, got {kls!r}")
        if reasoning_budget is not None:
            reasoning_budget = check_integer("reasoning_budget", reasoning_budget, 0)
        self._template_variables = template_variables(chat_template_kwargs)
        arguments = _bind(_Stock.__init__, model_path, **kwargs)
        model = model_path if isinstance(model_path, ModelFile) else open_model(Path(model_path))
        super().__init__(model, model_path, arguments, kwargs, bool(exact))
        self._oversight = GuardConfig(guard, stored_channels(model), reasoning_budget)
        self._pieces = Pieces(self)
        self._trace: DecodeTrace | None = None
        self._kls = kls
        self._request: Request | None = None
        self._calls = 0
        self._last_report: Report | None = None
        chosen = _table_filter(model, self.lora_path, bool(exact)) if kls is True else kls
        self._filter = fresh_state(chosen, self.n_vocab()) if chosen else None

    @property
    def last_report(self) -> Report | None:
        """What pykls did to the latest answer. None until that answer has ended."""
        return self._last_report

    def monitor(self, prompt_tokens: Iterable[int] = ()) -> Monitor:
        """The guard's detector alone, for an answer to these tokens."""
        check_open(self)
        tokens = check_tokens("prompt_tokens", prompt_tokens, self.n_vocab())
        self._pieces.read_all()
        prompt = self._pieces.text(tokens.tolist())
        return Monitor(self._oversight.watcher(prompt), new_block(self, prompt), self._pieces)

    def stream_events(
        self, messages: list[llama_cpp.ChatCompletionRequestMessage], *args: Any, **kwargs: Any
    ) -> Generator[Event, None, None]:
        """Answer a chat at once, for interfaces that can erase what they have shown.

        Takes the arguments of `create_chat_completion`. The `Text` events, less what `Retract`
        events take back, add up to its whole answer. `Done` comes last.
        """
        request = Request(pause_at_stream=True)
        chunks: list[Any] = []
        completion = self._prepare_chat(request, chunks, messages, *args, **kwargs)
        if completion is not None:
            yield from self._complete_live(completion, request)
        # A chat handler of the caller's may answer without streaming a completion.
        for chunk in chunks:
            if content := chunk["choices"][0]["delta"].get("content"):
                yield Text(content)
        yield Done(combine(request.reports or [Report([], 0, 0, draw_seed(self), "stop")]))

    def _prepare_chat(
        self, request: Request, chunks: list[Any], *args: Any, **kwargs: Any
    ) -> Arguments | None:
        """Run the chat handler until it asks for a streamed completion, and return what it asks."""
        with self._serving(request):
            prepared = until_paused(lambda: chunks.extend(self._chat(args, kwargs, stream=True)))
        return cast(Arguments | None, prepared)

    def _chat(self, args: Sequence[Any], kwargs: Arguments, **forced: Any) -> Any:
        given = template_variables(kwargs.pop("chat_template_kwargs", None))
        arguments = _bind(_Stock.create_chat_completion, *args, **kwargs) | forced
        if self._request and isinstance(arguments["messages"], Sequence):
            self._request.stuck_calls = stuck_calls(arguments["messages"])
        if variables := self._template_variables | given:
            return _upstream.chat_handler(self)(llama=self, **arguments, **variables)
        return super().create_chat_completion(**arguments)

    def _complete_live(self, arguments: Arguments, request: Request) -> Iterator[Event]:
        # The stock code checks the prompt, loads its cache and sets the seed. Then we decode, and
        # last it runs again over the finished tokens, so that the text is exactly its own.
        arguments = arguments | {"stream": False}
        call = self._new_call(request, arguments)
        call.pause_when_ready = True
        decoder = until_paused(lambda: self._stock_completion(call, arguments))
        arguments["seed"] = _upstream.seed(self)
        transcript = Transcript()
        try:
            while not decoder.finished:
                if alarm := decoder.step():
                    yield alarm
                    yield from transcript.rewound(decoder.answer)
                else:
                    yield from transcript.grown(decoder.answer)
            response = self._complete_whole(call, arguments)
        finally:
            call.end(None)
        yield from transcript.become(response["choices"][0]["text"])

    @_overrides(_Stock.create_chat_completion)
    def create_chat_completion(self, *args: Any, **kwargs: Any) -> Any:
        request = Request()
        with self._serving(request):
            response = self._chat(args, kwargs)
        return self._served(request, response) if isinstance(response, Iterator) else response

    @contextmanager
    def _serving(self, request: Request) -> Iterator[None]:
        outer, self._request = self._request, request
        try:
            yield
        finally:
            self._request = outer

    def _served(self, request: Request, chunks: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self._serving(request):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    @_overrides(_Stock.create_completion)
    def create_completion(self, *args: Any, **kwargs: Any) -> Any:
        check_can_generate(self)
        arguments = _bind(_Stock.create_completion, *args, **kwargs)
        request = self._request or Request()
        if not arguments["stream"]:
            return self._complete_whole(self._new_call(request, arguments), arguments)
        if request.pause_at_stream:
            raise Paused(arguments)
        return self._complete_streamed(request, arguments)

    def _new_call(self, request: Request, arguments: Arguments) -> Call:
        self._calls += 1
        self._last_report = self._trace = None
        number = self._calls

        def publish(report: Report) -> None:
            request.reports.append(report)
            # A stream that was dropped may be collected long after later calls.
            if number == self._calls:
                self._last_report = combine(request.reports)

        return Call(
            publish,
            is_latest=lambda: number == self._calls,
            criteria=arguments["stopping_criteria"],
            max_tokens=arguments.get("max_tokens"),
            stop=arguments.get("stop"),
            logit_bias=arguments.get("logit_bias") or {},
            stuck_calls=request.stuck_calls,
            whole=not arguments.get("stream", True),
        )

    def _stock_completion(self, call: Call, arguments: Arguments) -> Any:
        ours: Arguments = {"stopping_criteria": call, "logit_bias": None}
        return super().create_completion(**arguments | ours)

    def _complete_whole(self, call: Call, arguments: Arguments) -> Any:
        try:
            response = self._stock_completion(call, arguments)
            choice = response["choices"][0]
            choice["finish_reason"] = call.end(choice["finish_reason"])
            return response
        finally:
            call.end(None)

    def _complete_streamed(self, request: Request, arguments: Arguments) -> Iterator[Any]:
        call = self._new_call(request, arguments)
        try:
            with closing(self._stock_completion(call, arguments)) as chunks:
                for chunk in chunks:
                    choice = chunk["choices"][0]
                    if choice["finish_reason"] is not None:
                        choice["finish_reason"] = call.end(choice["finish_reason"])
                    yield chunk
        finally:
            call.end(None)

    @_overrides(_Stock.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        arguments = _bind(_Stock.generate, *args, **kwargs)
        call = arguments["stopping_criteria"]
        return (
            self._decode(call, arguments) if isinstance(call, Call) else self._generate(arguments)
        )

    def _generate(self, arguments: Arguments) -> Generator[int, Sequence[int] | None, None]:
        call = self._new_call(Request(), arguments)
        call.is_bare = True
        try:
            yield from self._decode(call, arguments)
            call.end("stop")
        finally:
            call.end("stop" if call.decoder and call.decoder.answer.at_eos else None)

    def _decode(
        self, call: Call, arguments: Arguments
    ) -> Generator[int, Sequence[int] | None, None]:
        if call.decoder is None:
            call.decoder = start_decoder(
                self,
                call,
                arguments,
                self._oversight,
                self._pieces,
                self._filter,
                self._checkpoints,
            )
            self._trace = call.decoder.trace
            if call.pause_when_ready:
                raise Paused(call.decoder)
        decoder = call.decoder
        with suppress(GeneratorExit):
            yield from decoder.tokens(call.whole)
        # Logprobs and the prompt cache read the model's state next.
        if call.is_latest() and self.ctx:
            decoder.drop_unsent()

    @_overrides(_Stock.sample)
    def sample(self, *args: Any, **kwargs: Any) -> int:
        check_can_generate(self)
        if self.n_tokens == 0:
            raise ValueError("there is nothing to sample from; call eval first")
        arguments = _bind(_Stock.sample, *args, **kwargs)
        index = -1 if arguments["idx"] is None else arguments["idx"] - self.n_tokens
        chain = build_chain(self, arguments, draw_seed(self))
        return chain.sample(logits_row(self, index), self.input_ids[: self.n_tokens])

    def __getstate__(self) -> dict[str, Any]:
        return {
            **_Stock.__getstate__(self),
            **self._overruled,
            "exact": _upstream.is_exact(self),
            "guard": self._oversight.guard,
            "kls": self._kls,
            "reasoning_budget": self._oversight.reasoning_budget,
            "chat_template_kwargs": self._template_variables,
        }


def chat_prompt(llm: Llama, messages: list[Any]) -> list[int]:
    """The tokens that the model would read before it answered these messages."""
    try:
        completion = llm._prepare_chat(Request(pause_at_stream=True), [], messages)
    except Exception as error:  # a template is a program, and can raise anything
        raise ValueError(f"the model's chat template failed: {error}") from None
    prompt = completion["prompt"] if completion else []
    return llm.tokenize(prompt.encode(), special=True) if isinstance(prompt, str) else list(prompt)


def is_filtering(llm: Llama) -> bool:
    return llm._filter is not None


def latest_trace(llm: Llama) -> DecodeTrace | None:
    """Of the answer that is being written, or was last."""
    return llm._trace
