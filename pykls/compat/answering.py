"""Runs one answer of a Llama on the engine."""

import inspect
import random
import secrets
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import llama_cpp
import numpy as np

from pykls._native import Handle
from pykls.backend.arrays import Tokens, check_tokens
from pykls.backend.samplers import RANDOM_SEED
from pykls.compat import completion
from pykls.compat.checked import CheckedLlama
from pykls.compat.completion import Arguments
from pykls.compat.memory import StockContext, StockSlot
from pykls.compat.sequence import Detokenize, StockSequence, own_detokenize
from pykls.engine.batch_costs import BatchCosts
from pykls.engine.drafter import Draft, Drafter, NgramDrafter
from pykls.engine.engine import Engine
from pykls.engine.events import Delta, Done, Event, Report, combine, finish_reason
from pykls.engine.guard_config import GuardConfig
from pykls.engine.request import Request
from pykls.engine.sequence import Sequence
from pykls.engine.trace import DecodeTrace
from pykls.guard.settings import Guard
from pykls.receipts.issuer import ReceiptIssuer
from pykls.receipts.record import Record

if TYPE_CHECKING:  # pydantic is slow to load
    from pykls.chat.turn import ChatTurn

_AT_LOAD = inspect.signature(llama_cpp.Llama.__init__).parameters
# They change the logits, and a verifier has the file alone.
_ALTERING = ("lora_path", "kv_overrides", "attention_type", "rope_", "yarn_")


def receipt_obstacle(arguments: Arguments, exact: bool, has_own_filter: bool) -> str | None:
    """Which of a Llama's own arguments a receipt cannot vouch for."""
    if not exact:
        return "needs exact mode; load the model with exact=True"
    if has_own_filter:
        return "cannot vouch for a Filter of your own; load the model with kls=True or False"
    for name, value in arguments.items():
        if name.startswith(_ALTERING) and value not in (_AT_LOAD[name].default, None, {}, ""):
            return f"cannot vouch for {name}, which is no part of the model's file"
    return None


@dataclass
class ChatCall:
    """What the completions have in common that a chat handler makes for one call."""

    guard: GuardConfig
    reports: list[Report] = field(default_factory=list)
    turn: "ChatTurn | None" = None  # in place of a chat handler
    events: list[Event] | None = None  # for `stream_events`, which takes them from here
    receipt: bool = False


@dataclass
class _StockDrafter(Drafter):
    """What was sent to `generate`, and then the `draft_model`'s tokens."""

    llm: llama_cpp.Llama
    sent: list[int]

    def propose(self, tokens: Tokens, useful: int) -> Draft:
        """All of it, as if sure, since only a batch of stock's size has stock's bits."""
        guess, self.sent[:] = list(self.sent), ()
        if self.llm.draft_model is not None:
            guess += list(self.llm.draft_model(np.append(tokens, np.array(guess, dtype=np.intc))))
        return Draft([int(token) for token in guess], [1.0] * len(guess))


class EngineLlama(CheckedLlama):
    _guard: GuardConfig
    _filter: Handle
    _receipts: ReceiptIssuer
    _speculate: bool | None
    _costs: BatchCosts
    _trace: DecodeTrace | None = None  # of the answer that is being written, or was last
    _last_report: Report | None = None
    _last_receipt: Record | None = None

    def _draw_seed(self) -> int:
        """Where llama.cpp would draw one unseen, we draw it, so as to report it."""
        seed = int(self._seed) % 2**32
        return secrets.randbits(31) if seed == RANDOM_SEED else seed

    def _complete(self, arguments: Arguments, call: ChatCall) -> Generator[Any, None, None]:
        """Yields the whole response, or a stream's chunks."""
        self._last_report = self._last_receipt = None
        prompt = completion.prompt_tokens(self, arguments["prompt"], arguments["suffix"])
        completion.load_cached(self, prompt)
        seed, cap, stop = arguments["seed"], arguments["max_tokens"], arguments["stop"]
        self.set_seed(random.Random(int(self._seed)).randint(0, 2**32) if seed is None else seed)
        # After an empty prompt, llama-cpp-python counts the start token as a part of the answer.
        lead = [] if len(arguments["prompt"]) or self._vocab.bos < 0 else [self._vocab.bos]
        is_streamed, logprobs = arguments["stream"], arguments["logprobs"]
        is_live = is_streamed and call.events is not None
        most = max(int(min(cap, self._n_ctx)) - len(lead), 1) if cap and cap > 0 else None
        detokenize = own_detokenize(self, prompt, lead)
        if call.receipt and detokenize:
            raise ValueError(
                "a receipt cannot vouch for an empty prompt, or for another tokenizer than the "
                "model's"
            )
        options = {
            "max_tokens": most,
            "stop": [stop] if isinstance(stop, str) else stop if isinstance(stop, list) else [],
            "stream": is_streamed and not is_live,
            "logprobs": None if logprobs is None else max(int(logprobs), 0),
            "prompt_logprobs": logprobs is not None and arguments["echo"] and not is_streamed,
            "detokenize": detokenize,
            "receipt": call.receipt,
            **(call.turn.options if call.turn else {}),
        }
        if self.verbose:
            self._ctx.reset_timings()
        with self._answering(prompt, arguments, call, [], **options) as (engine, sequence, ended):
            model = self.model_path if arguments["model"] is None else arguments["model"]
            responses: Any = completion.Responses(sequence, arguments, model, len(lead))
            if call.turn and not is_live:
                from pykls.compat.chat import ChatResponses

                responses = ChatResponses(call.turn, sequence, model)
            for event in engine.run(sequence):
                if isinstance(event, Done):
                    ended.append(event.report)
                    if call.receipt:
                        self._last_receipt = self._receipts.issue(sequence, self._n_ctx)
                elif isinstance(event, Delta):
                    yield from responses.chunks(event.text, event.tokens)
                elif is_live and call.events is not None:
                    call.events.append(event)
                    yield from responses.chunks("", slice(0))
        if self.verbose:
            self._ctx.print_timings()
        if self.cache:
            written = sequence.answer.tokens[: sequence.answer.n_tokens]
            self.cache[prompt + lead + written] = self.save_state()
        reason = finish_reason(ended[0])
        if is_live:
            yield from responses.chunks(sequence.answer.final_text, slice(0))
        if is_streamed:
            yield from responses.chunks("", slice(0), reason)
        else:
            yield responses.whole(reason)

    def _generate(self, arguments: Arguments) -> Generator[int, Iterable[int] | None, None]:
        earlier = self.input_ids[: 0 if arguments["reset"] else self.n_tokens].tolist()
        prompt, guesses = earlier + list(arguments["tokens"]), list[int]()
        # Its caller may read the model's logits after each token, so we guess only on request.
        options: Arguments = {"stream": True, "speculate": bool(self._speculate)}
        call = ChatCall(self._guard)
        with self._answering(prompt, arguments, call, guesses, **options) as started:
            engine, sequence, ended = started
            answer, sent = sequence.answer, 0
            while True:
                while not sequence.commit():
                    if sequence.ended_by:
                        ended.append(sequence.report())
                        return
                    engine.resume(sequence)  # a reader who goes on past the end gets more
                    engine.step()
                    if sequence.error:
                        raise sequence.error
                sent += 1
                is_over = sent == len(answer) and answer.at_eos
                ended[:] = [sequence.report()] if is_over else []
                given = yield answer.tokens[sent - 1]
                guesses[:], ended[:] = () if given is None else given, ()

    @contextmanager
    def _answering(
        self,
        prompt: list[int],
        arguments: Arguments,
        call: ChatCall,
        guesses: list[int],
        detokenize: Detokenize | None = None,
        **options: Any,
    ) -> Iterator[tuple[Engine, Sequence, list[Report]]]:
        """The caller adds the report to the list once its reader has had the whole answer."""
        self._last_report = self._last_receipt = self._trace = None
        context = StockContext(self)
        slot = StockSlot(self, context)
        # Vision handlers leave arbitrary numbers where the image lies, but those are never decoded.
        cached = llama_cpp.Llama.longest_token_prefix(slot.tokens.tolist(), prompt)
        check_tokens("the prompt", prompt[cached:], self._vocab.n_tokens)
        sampling = completion.sampling_params(self, arguments, self._draw_seed())
        sampling = replace(sampling, grammar=call.turn.grammar) if call.turn else sampling
        # We cannot wind back what a caller's processor remembers, so only a Guard risks it.
        has_state = any(
            type(each) is not llama_cpp.MinTokensLogitsProcessor
            for each in sampling.logits_processor
        )
        only_watches = has_state and not isinstance(self._guard.guard, Guard)
        # A stream's reader may tell its processor something after each token.
        is_safe = context.is_exact and not (has_state and arguments.get("stream"))
        speculate = options.pop(
            "speculate", is_safe if self._speculate is None else self._speculate
        )
        drafter: Drafter | None = None
        if speculate and self.draft_model is None:
            drafter = NgramDrafter(self._vocab.is_eog)
        elif self._logits_all:
            drafter = _StockDrafter(self, guesses)
        guard = replace(call.guard, only_watches=only_watches)
        request = Request(prompt, sampling, guard, self._filter, drafter=drafter, **options)
        if request.receipt:
            self._receipts.check(request, self._n_ctx)
        engine, ended = Engine(context, [slot], costs=self._costs), list[Report]()
        sequence = StockSequence(request, context, arguments["stopping_criteria"], detokenize)
        engine.resume(sequence)
        self._trace = sequence.trace
        try:
            yield engine, sequence, ended
        except GeneratorExit:
            self._wind_back(sequence, slot)
            raise
        else:
            self._wind_back(sequence, slot)
        finally:
            call.reports.append(ended[0] if ended else sequence.report("cancelled"))
            if self._trace is sequence.trace:
                self._last_report = combine(call.reports)

    def _wind_back(self, sequence: Sequence, slot: StockSlot) -> None:
        """To where stock would be. A dropped stream may be collected long after later calls."""
        if self._trace is not sequence.trace or self._usage.is_closed:
            return
        with self._usage.turn():
            if self._trace is sequence.trace:
                if sequence.request.stream:
                    sequence.drop_uncommitted()
                # The last token is read only when the next is wanted.
                tokens = sequence.own_tokens
                read = tokens[: max(len(tokens) - 1, sequence.n_prompt)]
                # Stock leaves a rejected draft in the model.
                is_ours = not isinstance(sequence.request.drafter, _StockDrafter)
                is_ahead = is_ours and sequence.trace.drafted and len(slot.tokens) > len(read)
                if sequence.was_rewound or is_ahead:
                    slot.rest_at(read)
