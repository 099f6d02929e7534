"""The drop-in for `llama_cpp.Llama`.

Chat handlers, embeddings and saved states stay llama-cpp-python's work. Completions and `generate`
run on the engine.
"""

import functools
import inspect
import json
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import llama_cpp

from pykls._checks import check_integer
from pykls.backend.arrays import check_tokens
from pykls.backend.devices import arithmetic_of
from pykls.backend.grammar_host import Matcher
from pykls.chat.reasoning import delimiters_of
from pykls.chat.template import ChatTemplate, template_variables
from pykls.compat.answering import ChatCall, EngineLlama
from pykls.compat.checked import in_turn
from pykls.compat.completion import Arguments, sampling_params
from pykls.compat.memory import StockContext
from pykls.compat.monitor import Monitor
from pykls.compat.receipts import obstacle_at_load
from pykls.engine.batch_costs import BatchCosts
from pykls.engine.events import Done, Event, Report, Text, combine
from pykls.engine.guard_config import GuardConfig, stored_channels
from pykls.engine.issuer import ReceiptIssuer
from pykls.engine.side_questions import SideQuestions
from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.shards import ModelFile, open_model
from pykls.guard.reasoning import ReasoningState
from pykls.guard.settings import Guard
from pykls.sampling.chain import Chain
from pykls.sampling.filter import Filter, fresh_state, stored_filter, suited_filter, table_index

# Bound once, in case a program later points llama_cpp.Llama at our class.
_Stock = llama_cpp.Llama

_Method = TypeVar("_Method", bound=Callable[..., Any])
_signature = functools.cache(inspect.signature)
_CHAT_ARGUMENTS = {"llama", *_signature(_Stock.create_chat_completion).parameters}


def _overrides(stock: _Method) -> Callable[[Callable[..., Any]], _Method]:
    """Gives an override the signature and the documentation of the stock method."""
    return cast(Any, functools.wraps(stock, assigned=("__doc__",)))  # type: ignore[no-any-return]


def _bind(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Arguments:
    """The stock method's arguments by name, with its own defaults."""
    bound = _signature(stock).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "self"}


def _schemas_in(arguments: Arguments) -> list[str]:
    """Those that a chat handler may turn into a grammar, in this process and with no limit."""
    schemas = []
    with suppress(AttributeError, TypeError, ValueError):  # the handler will say what is wrong
        schemas.append(json.dumps((arguments["response_format"] or {}).get("schema")))
        if (arguments["tool_choice"] or arguments["function_call"] or "none") != "none":
            tools = [tool.get("function") for tool in arguments["tools"] or ()]
            for function in (*tools, *(arguments["functions"] or ())):
                schemas.append(json.dumps(function.get("parameters")))
    return [each for each in schemas if each != "null"]


def _table_filter(model: ModelFile, lora_path: str | None, in_use: Arithmetic) -> Filter | None:
    kls = stored_filter(model, in_use)
    if kls and lora_path:
        warnings.warn(
            "the filter table was fitted without this LoRA adapter, so it is off", stacklevel=3
        )
        return None
    return kls


class Llama(EngineLlama):
    """A `llama_cpp.Llama` that notices when an answer runs away, rewinds it and tries again.

    With no alarm, no filter and no exact mode, it gives the same tokens as `llama_cpp.Llama`.

    Args:
        model_path: A GGUF file, or any shard of one.
        guard: True, False or a `Guard`. With True, a call that has a `logits_processor` is watched
            but never rewound.
        kls: True for the file's filter table if it helped under the arithmetic in use, False for
            none, or a `Filter`.
        exact: Give the same bits whatever the batch, threads, cache or processor.
        speculate: Guess ahead where the answer copies earlier text. None does so in exact mode,
            where that cannot change the answer.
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
        speculate: bool | None = None,
        reasoning_budget: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(guard, bool | Guard):
            raise TypeError(f"guard must be True, False or a Guard, got {guard!r}")
        if not isinstance(kls, bool | Filter):
            raise TypeError(f"kls must be True, False or a Filter, got {kls!r}")
        if not isinstance(speculate, bool | None):
            raise TypeError(f"speculate must be True, False or None, got {speculate!r}")
        if reasoning_budget is not None:
            reasoning_budget = check_integer("reasoning_budget", reasoning_budget, 0)
        self._template_variables = template_variables(chat_template_kwargs, _CHAT_ARGUMENTS)
        arguments = _bind(_Stock.__init__, model_path, **kwargs)
        model = open_model(Path(model_path))
        super().__init__(model, model_path, arguments, kwargs, bool(exact))
        source = self.metadata.get("tokenizer.chat_template", "")
        template = functools.cache(functools.partial(ChatTemplate, source, self._vocab, ""))
        asker = SideQuestions(lambda said: template().side_question(said)) if source else None
        channels, delimiters = stored_channels(model), delimiters_of(source)
        self._guard = GuardConfig(guard, channels, delimiters, reasoning_budget, asker)
        self._kls, self._speculate, self._costs = kls, speculate, BatchCosts()
        self._call: ChatCall | None = None
        # With op_offload, a GPU gets large batches even if it holds no layer.
        may_use_gpu = bool(self.model_params.n_gpu_layers or self.context_params.op_offload)
        in_use = arithmetic_of(may_use_gpu, bool(exact))
        if isinstance(kls, Filter):
            chosen: Filter | None = suited_filter(kls, in_use)
        else:
            chosen = _table_filter(model, self.lora_path, in_use) if kls else None
        self._filter = fresh_state(chosen, self.n_vocab()) if chosen else None
        obstacle = obstacle_at_load(arguments, bool(exact), isinstance(kls, Filter))
        self._receipts = ReceiptIssuer(model, table_index(chosen), obstacle)

    @property
    def last_report(self) -> Report | None:
        """What pykls did to the latest answer. None until that answer has ended."""
        return self._last_report

    @property
    def last_receipt(self) -> dict[str, Any] | None:
        """Of the latest answer, once it has ended, if the call had `receipt=True`.

        Saved as JSON, it lets anyone check the answer with `pykls verify`.
        """
        return self._last_receipt

    def monitor(self, prompt_tokens: Iterable[int] = ()) -> Monitor:
        """The guard's detector alone, for an answer to these tokens."""
        with self._usage.held():
            vocab = self._vocab
            tokens = check_tokens("prompt_tokens", prompt_tokens, vocab.n_tokens)
            vocab.spell_all(range(vocab.n_tokens))  # after which it no longer needs the model
        prompt = vocab.spell_all(tokens.tolist())
        block = ReasoningState(self._guard.delimiters, prompt)
        watching = replace(self._guard, only_watches=True)
        return Monitor(watching.controller(watching.user_request(prompt)), block, vocab.spell)

    def stream_events(
        self, messages: list[llama_cpp.ChatCompletionRequestMessage], *args: Any, **kwargs: Any
    ) -> Generator[Event, None, None]:
        """Answer a chat at once, for interfaces that can erase what they have shown.

        Takes the arguments of `create_chat_completion`. The `Text` events, less what `Retract`
        events take back, add up to its whole answer. `Done` comes last.
        """
        return self._usage.in_turns(self._events((messages, *args), kwargs))

    def _events(self, args: Sequence[Any], kwargs: Arguments) -> Iterator[Event]:
        events: list[Event] = []
        call, has_events = ChatCall(events=events), False
        for chunk in self._chat(call, args, kwargs, stream=True):
            has_events = has_events or bool(events)
            # A chat handler of the caller's may answer without streaming a completion.
            if not has_events and (content := chunk["choices"][0]["delta"].get("content")):
                yield Text(content)
            while events:
                yield events.pop(0)
        yield from events
        yield Done(combine(call.reports or [Report([], 0, 0, self._draw_seed(), "stop")]))

    @_overrides(_Stock.create_chat_completion)
    @in_turn
    def create_chat_completion(self, *args: Any, **kwargs: Any) -> Any:
        response = self._chat(ChatCall(), args, kwargs)
        return self._usage.in_turns(response) if isinstance(response, Iterator) else response

    def _chat(self, call: ChatCall, args: Sequence[Any], kwargs: Arguments, **forced: Any) -> Any:
        given = template_variables(kwargs.pop("chat_template_kwargs", None), _CHAT_ARGUMENTS)
        call.receipt = self._wants_receipt(kwargs)
        if call.receipt and hasattr(self.chat_handler, "clip_model_path"):
            raise ValueError("a receipt cannot vouch for a chat handler that reads images")
        arguments = _bind(_Stock.create_chat_completion, *args, **kwargs) | forced
        if isinstance(arguments["messages"], Sequence):
            call.messages = list(arguments["messages"])
        if schemas := _schemas_in(arguments):
            self._vocab.grammars.call("check_conversion", schemas)
            call.schemas = "".join(schemas)
        response: Any
        with self._serving(call):
            if variables := self._template_variables | given:
                name: Any = self.chat_format
                handler: Any = self.chat_handler or self._chat_handlers.get(name)
                handler = handler or llama_cpp.llama_chat_format.get_chat_completion_handler(name)
                response = handler(llama=self, **arguments, **variables)
            else:
                response = super().create_chat_completion(**arguments)
        return self._served(call, response) if isinstance(response, Iterator) else response

    def _wants_receipt(self, kwargs: Arguments) -> bool:
        """Takes our argument out. A stream is refused here, and not at its first chunk."""
        if not kwargs.pop("receipt", False):
            return False
        self._last_receipt = None
        if self._has_own_generate:
            raise ValueError("a receipt cannot vouch for a subclass's own generate")
        self._receipts.prepare()
        return True

    @property
    def _has_own_generate(self) -> bool:
        return getattr(self.generate, "__func__", None) is not _GENERATE

    @contextmanager
    def _serving(self, call: ChatCall) -> Iterator[None]:
        outer, self._call = self._call, call
        try:
            yield
        finally:
            self._call = outer

    def _served(self, call: ChatCall, chunks: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self._serving(call):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    @_overrides(_Stock.create_completion)
    @in_turn
    def create_completion(self, *args: Any, **kwargs: Any) -> Any:
        self._check_can_generate()
        call = ChatCall(receipt=self._wants_receipt(kwargs))
        arguments = _bind(_Stock.create_completion, *args, **kwargs)
        if self._has_own_generate:
            response = self._complete_by_generate(arguments)
        else:
            response = self._complete(arguments, self._call or call)
            response = response if arguments["stream"] else next(response)
        return self._usage.in_turns(response) if arguments["stream"] else response

    @_overrides(_Stock.__call__)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.pop("receipt", False):
            return super().__call__(*args, **kwargs)
        arguments: Any = _bind(_Stock.__call__, *args, **kwargs) | {"receipt": True}
        return self.create_completion(**arguments)

    def _complete_by_generate(self, arguments: Arguments) -> Any:
        """A caller's own `generate` expects to be called, as the stock code calls it."""
        criteria = arguments["stopping_criteria"]

        def has_ended(*given: Any) -> bool:
            """The stock code drops the text if `generate` ends and no criterion holds."""
            cause = self._last_report and self._last_report.stop_cause
            return cause in ("wrapped_up", "gave_up", "calls_dropped") or bool(
                criteria and criteria(*given)
            )

        self._last_report = None
        arguments["stopping_criteria"] = has_ended
        return super().create_completion(**arguments)

    @_overrides(_Stock.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self._usage.in_turns(self._generate(_bind(_Stock.generate, *args, **kwargs)))

    @_overrides(_Stock.sample)
    @in_turn
    def sample(self, *args: Any, **kwargs: Any) -> int:
        context = StockContext(self)
        if self.n_tokens == 0:
            raise ValueError("there is nothing to sample from; call eval first")
        arguments = _bind(_Stock.sample, *args, **kwargs)
        rows = 1 if arguments["idx"] is None else self.n_tokens - arguments["idx"]
        check_integer("the tokens from idx on", rows, 1)
        params = sampling_params(self, arguments, self._draw_seed())
        vocab, source = self._vocab, params.grammar
        allowed = Matcher(vocab.grammars, source, vocab.end_tokens).allowed([]) if source else None
        chain = Chain(vocab.n_tokens, params, exact=context.is_exact)
        logits = context.logits(rows)[0].copy()
        return chain.sample(logits, self.input_ids[: self.n_tokens], allowed)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **_Stock.__getstate__(self),
            **self._overruled,
            "exact": self._device is not None,
            "speculate": self._speculate,
            "guard": self._guard.guard,
            "kls": self._kls,
            "reasoning_budget": self._guard.reasoning_budget,
            "chat_template_kwargs": self._template_variables,
        }


_GENERATE = Llama.generate
