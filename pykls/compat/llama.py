"""The drop-in for `llama_cpp.Llama`.

Chat handlers, embeddings and saved states stay llama-cpp-python's work. Completions and `generate`
run on the engine.
"""

import functools
import inspect
import json
import os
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
from pykls.chat.assembly import assemble
from pykls.chat.reasoning import delimiters_of
from pykls.chat.template import ChatTemplate, template_variables, tool_template_of
from pykls.compat.answering import ChatCall, EngineLlama, receipt_obstacle
from pykls.compat.checked import in_turn
from pykls.compat.completion import Arguments, sampling_params
from pykls.compat.memory import StockContext
from pykls.compat.monitor import Monitor
from pykls.engine.batch_costs import BatchCosts
from pykls.engine.events import Done, Event, Report, Text, combine
from pykls.engine.guard_config import GuardConfig
from pykls.engine.side_questions import SideQuestions
from pykls.gguf.shards import open_model
from pykls.guard.early_exit import Budget, ReasoningBudget
from pykls.guard.reasoning import ReasoningState
from pykls.guard.settings import Guard
from pykls.sampling.chain import Chain
from pykls.sampling.filter import Filter

# Bound once, in case a program later points llama_cpp.Llama at our class.
_Stock = llama_cpp.Llama

OWN_FORMAT = "pykls"

_Method = TypeVar("_Method", bound=Callable[..., Any])
_signature = functools.cache(inspect.signature)
_CHAT_ARGUMENTS = {"llama", *_signature(_Stock.create_chat_completion).parameters}
_OWN_ARGUMENTS = {"receipt", "reasoning_budget", "reasoning_budget_message"}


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


def _as_stock_has_it(response_format: Any) -> Any:
    """llama-cpp-python ignores OpenAI's spelling of a schema."""
    if not isinstance(response_format, Mapping) or response_format.get("type") != "json_schema":
        return response_format
    schema = (response_format.get("json_schema") or response_format).get("schema")
    return {"type": "json_object"} | ({"schema": schema} if schema else {})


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
        reasoning_budget: The most tokens in a reasoning block, or "auto" to end it once its
            answer is settled. A call may pass another.
        reasoning_budget_message: Written at the end of a block whose tokens are spent.
        chat_template_kwargs: Variables for the chat template, such as `enable_thinking`.
            `create_chat_completion` and `stream_events` take more of them under the same name.
        **kwargs: Every argument of `llama_cpp.Llama`. With `chat_format="pykls"`, a chat
            completion has its reasoning and its calls apart, as `pykls serve` gives them.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        guard: bool | Guard = True,
        kls: bool | Filter = True,
        exact: bool = False,
        speculate: bool | None = None,
        reasoning_budget: Budget = None,
        reasoning_budget_message: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(guard, bool | Guard):
            raise TypeError(f"guard must be True, False or a Guard, got {guard!r}")
        if not isinstance(kls, bool | Filter):
            raise TypeError(f"kls must be True, False or a Filter, got {kls!r}")
        if not isinstance(speculate, bool | None):
            raise TypeError(f"speculate must be True, False or None, got {speculate!r}")
        budget = ReasoningBudget(reasoning_budget, reasoning_budget_message)
        self._template_variables = template_variables(chat_template_kwargs, _CHAT_ARGUMENTS)
        arguments = _bind(_Stock.__init__, model_path, **kwargs)
        model = open_model(Path(model_path))
        super().__init__(model, model_path, arguments, kwargs, bool(exact))
        source = self.metadata.get("tokenizer.chat_template", "")
        parts = source, self._vocab, f"of {model.path}", tool_template_of(model)
        self._template = template = functools.cache(functools.partial(ChatTemplate, *parts))
        asker = SideQuestions(lambda said: template().side_question(said)) if source else None
        config = GuardConfig(guard, delimiters_of(source), budget, asker)
        self._kls, self._speculate, self._costs = kls, speculate, BatchCosts()
        self._call: ChatCall | None = None
        # With op_offload, a GPU gets large batches even if it holds no layer.
        may_use_gpu = bool(self.model_params.n_gpu_layers or self.context_params.op_offload)
        in_use = arithmetic_of(may_use_gpu, bool(exact))
        obstacle = receipt_obstacle(arguments, bool(exact), isinstance(kls, Filter))
        self._filter, self._guard, self._receipts = assemble(
            model, self.n_vocab(), in_use, kls, config, bool(self.lora_path), obstacle
        )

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
        call, has_events = replace(self._new_call(kwargs), events=events), False
        for chunk in self._chat(call, args, kwargs, stream=True):
            has_events = has_events or bool(events)
            # A chat handler of the caller's may answer without streaming a completion.
            if not has_events and (content := chunk["choices"][0].get("delta", {}).get("content")):
                yield Text(content)
            while events:
                yield events.pop(0)
        yield from events
        yield Done(combine(call.reports or [Report([], 0, 0, self._draw_seed(), "stop")]))

    @_overrides(_Stock.create_chat_completion)
    @in_turn
    def create_chat_completion(self, *args: Any, **kwargs: Any) -> Any:
        response = self._chat(self._new_call(kwargs), args, kwargs)
        return self._usage.in_turns(response) if isinstance(response, Iterator) else response

    def _chat(self, call: ChatCall, args: Sequence[Any], kwargs: Arguments, **forced: Any) -> Any:
        given = template_variables(kwargs.pop("chat_template_kwargs", None), _CHAT_ARGUMENTS)
        variables = self._template_variables | given
        if call.receipt and hasattr(self.chat_handler, "clip_model_path"):
            raise ValueError("a receipt cannot vouch for a chat handler that reads images")
        arguments = _bind(_Stock.create_chat_completion, *args, **kwargs) | forced
        name: Any = self.chat_format
        # Only llama-cpp-python's formats for functions know "required". The others ignore it.
        is_lost = arguments["tool_choice"] == "required" and "function" not in str(name)
        if self.chat_handler is None and (name == OWN_FORMAT or is_lost):
            return self._own_chat(call, arguments, variables)
        arguments["response_format"] = _as_stock_has_it(arguments["response_format"])
        if schemas := _schemas_in(arguments):
            self._vocab.grammars.call("check_conversion", schemas)
        messages = arguments["messages"]
        call.guard = replace(
            call.guard,
            messages=list(messages) if isinstance(messages, Sequence) else [],
            schemas="".join(schemas),
            has_tools=bool(arguments["tools"] or arguments["functions"]),
        )
        response: Any
        with self._serving(call):
            if variables:
                handler: Any = self.chat_handler or self._chat_handlers.get(name)
                handler = handler or llama_cpp.llama_chat_format.get_chat_completion_handler(name)
                response = handler(llama=self, **arguments, **variables)
            else:
                response = super().create_chat_completion(**arguments)
        return self._served(call, response) if isinstance(response, Iterator) else response

    def _own_chat(self, call: ChatCall, arguments: Arguments, variables: Arguments) -> Any:
        from pykls.compat.chat import new_turn  # pydantic is slow to load

        self._check_can_generate()
        template = self._template()
        call.turn = turn = new_turn(arguments, template, variables, call.guard)
        call.guard, stop = turn.guard, arguments["stop"] or []
        usual = _bind(_Stock.create_completion, turn.prompt)
        usual |= {name: value for name, value in arguments.items() if name in usual}
        usual |= {"stop": [*([stop] if isinstance(stop, str) else stop), *template.stop]}
        response = self._complete(usual | {"logprobs": None}, call)
        return response if arguments["stream"] else next(response)

    def _new_call(self, kwargs: Arguments) -> ChatCall:
        """Takes our arguments out. A stream is refused here, and not at its first chunk."""
        usual = self._guard.budget
        budget = ReasoningBudget(
            kwargs.pop("reasoning_budget", usual.tokens),
            kwargs.pop("reasoning_budget_message", usual.message),
        )
        call = ChatCall(replace(self._guard, budget=budget), receipt=kwargs.pop("receipt", False))
        if self._has_own_generate and budget != usual:
            raise ValueError("with a subclass's own generate, give reasoning_budget to Llama()")
        if call.receipt:
            self._last_receipt = None
            if self._has_own_generate:
                raise ValueError("a receipt cannot vouch for a subclass's own generate")
            self._receipts.prepare()
        return call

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
        call = self._new_call(kwargs)
        arguments = _bind(_Stock.create_completion, *args, **kwargs)
        if self._has_own_generate:
            response = self._complete_by_generate(arguments)
        else:
            response = self._complete(arguments, self._call or call)
            response = response if arguments["stream"] else next(response)
        return self._usage.in_turns(response) if arguments["stream"] else response

    @_overrides(_Stock.__call__)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (own := {name: kwargs.pop(name) for name in _OWN_ARGUMENTS & kwargs.keys()}):
            return super().__call__(*args, **kwargs)
        arguments: Any = _bind(_Stock.__call__, *args, **kwargs) | own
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
            "reasoning_budget": self._guard.budget.tokens,
            "reasoning_budget_message": self._guard.budget.message,
            "chat_template_kwargs": self._template_variables,
        }


_GENERATE = Llama.generate
