"""From llama-cpp-python's arguments to a decoder."""

import math
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import llama_cpp
import numpy as np

from pykls._native import Handle
from pykls.backend import binding as _upstream
from pykls.backend.arrays import Logits, Tokens, check_tokens
from pykls.backend.vocab import Pieces, insertable_tokens, piece
from pykls.engine.answer import Answer
from pykls.engine.answer_context import AnswerContext
from pykls.engine.checkpoints import Checkpoints
from pykls.engine.events import Report
from pykls.engine.grammar_probe import GrammarProbe
from pykls.engine.guard_config import GuardConfig
from pykls.engine.sequence import Decoder, StopTest
from pykls.engine.slot import CachedModel
from pykls.guard.calls import CallKey
from pykls.guard.reasoning import ReasoningState, delimiters_of
from pykls.guard.settings import Guard
from pykls.sampling.chain import Chain, own_sampler
from pykls.sampling.params import Constraints, SamplingParams, grammar_sampler

Arguments = dict[str, Any]


@dataclass
class Call:
    """One completion, or one bare `generate`.

    llama-cpp-python's completion code tells `generate` nothing of where the answer will end, but
    does hand it the stopping criteria. So a Call travels in their place.
    """

    publish: Callable[[Report], None]
    is_latest: Callable[[], bool]  # no other call has used the model since this one began
    criteria: StopTest | None = None
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stuck_calls: frozenset[CallKey] = frozenset()
    is_bare: bool = False  # a direct call of `generate`
    whole: bool = False  # nobody sees a token before the answer is finished
    pause_when_ready: bool = False
    decoder: Decoder | None = None

    def __call__(self, tokens: Tokens, logits: Logits) -> bool:
        """The completion code's last check. It drops the text if `generate` ended and we say no."""
        if self.decoder and self.decoder.ended_by:
            return True
        return bool(self.criteria and self.criteria(tokens, logits))

    def end(self, finish_reason: str | None) -> str | None:
        """Publish the report, given the reader's reason for stopping. Returns the true reason."""
        if self.decoder is None:
            return finish_reason
        if finish_reason is None:
            cause = "cancelled"
        elif finish_reason == "length":
            cause = "length"
        else:
            cause = self.decoder.ended_by or ("eos" if self.decoder.answer.at_eos else "stop")
        self.publish(self.decoder.report(cause))
        self.decoder = None
        return "length" if cause in ("gave_up", "length") else finish_reason


def start_decoder(
    llm: llama_cpp.Llama,
    call: Call,
    arguments: Arguments,
    oversight: GuardConfig,
    pieces: Pieces,
    kls: Handle,
    checkpoints: Checkpoints,
) -> Decoder:
    """`arguments` are those of `Llama.generate`."""
    guard = oversight.guard
    # We cannot wind back what a caller's processor remembers, so only a Guard risks it.
    rewinds = isinstance(guard, Guard) or (guard and _can_rewind(arguments["logits_processor"]))
    model = CachedModel(llm, checkpoints)
    prompt = _prompt(llm, arguments)
    prompt_text = pieces.text(prompt.tolist())
    room = _upstream.context_limit(llm) - len(prompt)
    answer = _answer(llm, call, room, pieces, new_block(llm, prompt_text))
    seed = draw_seed(llm)
    chain = build_chain(
        llm, arguments, seed, logit_bias=call.logit_bias, kls=kls, entropy=oversight.is_papers
    )

    # A greedy answer depends on the prompt alone, and so must its retries.
    material = prompt.astype("<i4") if chain.picking.is_greedy else np.array(seed, dtype="<u4")
    tokenize = partial(insertable_tokens, llm)
    context = AnswerContext(answer, chain.picking, material.tobytes(), tokenize)
    if arguments["grammar"] is not None:
        vocab = llama_cpp.llama_model_get_vocab(llm.model)
        new_sampler = partial(grammar_sampler, arguments["grammar"], vocab)
        context.grammar = GrammarProbe(context, new_sampler, llm.token_eos())
    watcher = oversight.watcher(prompt_text, call.stuck_calls) if guard else None
    return Decoder(
        model,
        chain,
        context,
        prompt,
        seed=seed,
        watcher=watcher,
        policy=oversight.policy(watcher, context) if watcher and rewinds else None,
        should_stop=call.criteria,
        # A completion runs past its cap to finish a character, but must not run out of the context.
        context_limit=math.inf if call.is_bare else _upstream.context_limit(llm),
        reasoning_limit=partial(oversight.has_reasoned_enough, may_act=rewinds),
    )


def new_block(llm: llama_cpp.Llama, prompt: bytes) -> ReasoningState:
    return ReasoningState(delimiters_of(llm.metadata.get("tokenizer.chat_template", "")), prompt)


def build_chain(
    llm: llama_cpp.Llama,
    arguments: Arguments,
    seed: int,
    *,
    logit_bias: Mapping[int, float] | None = None,
    kls: Handle = None,
    entropy: bool = False,
) -> Chain:
    n_vocab, exact = llm.n_vocab(), _upstream.is_exact(llm)
    constraints = Constraints(
        logit_bias=logit_bias or {},
        penalty_window=min(llm.last_n_tokens_size, llm.n_ctx()),
        repeat_penalty=arguments["repeat_penalty"],
        frequency_penalty=arguments["frequency_penalty"],
        presence_penalty=arguments["presence_penalty"],
        grammar=arguments["grammar"],
    )
    return Chain(
        n_vocab,
        SamplingParams.from_arguments(arguments),
        seed,
        own=own_sampler(n_vocab, kls, entropy) if kls or entropy else None,
        processors=list(arguments["logits_processor"] or ()),
        constraints=constraints.build(n_vocab, llama_cpp.llama_model_get_vocab(llm.model), exact),
        exact=exact,
    )


def draw_seed(llm: llama_cpp.Llama) -> int:
    """The seed for llama.cpp. Where it would draw one unseen, we draw it, so as to report it."""
    seed = int(_upstream.seed(llm)) % 2**32
    return secrets.randbits(31) if seed == llama_cpp.LLAMA_DEFAULT_SEED else seed


def _can_rewind(processors: list[object] | None) -> bool:
    return all(type(each) is llama_cpp.MinTokensLogitsProcessor for each in processors or ())


def _prompt(llm: llama_cpp.Llama, arguments: Arguments) -> Tokens:
    earlier = llm.input_ids[: 0 if arguments["reset"] else llm.n_tokens]
    tokens = list(arguments["tokens"])
    # Vision handlers leave arbitrary numbers where the image lies, but those are never decoded.
    cached = llama_cpp.Llama.longest_token_prefix(llm.input_ids[: llm.n_tokens].tolist(), tokens)
    check_tokens("the prompt", tokens[cached:], llm.n_vocab())
    prompt = np.concatenate([earlier, np.array(tokens, dtype=np.intc)])
    if not len(prompt):
        raise ValueError("the prompt is empty, and this model adds no start token")
    return prompt


def _answer(
    llm: llama_cpp.Llama, call: Call, room: int, pieces: Pieces, block: ReasoningState
) -> Answer:
    vocab: Any = llama_cpp.llama_model_get_vocab(llm.model)
    stops = [call.stop] if isinstance(call.stop, str) else call.stop
    wanted = call.max_tokens if call.max_tokens and call.max_tokens > 0 else room
    return Answer(
        visible_piece=partial(piece, vocab),
        piece=pieces,
        block=block,
        is_end=partial(llama_cpp.llama_vocab_is_eog, vocab),
        max_tokens=max(1, int(min(wanted, room))),
        stops=[stop.encode() for stop in stops] if isinstance(stops, list) else [],
    )
