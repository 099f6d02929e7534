"""All the state of one answer. It is handed logits, and never calls the model."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from pykls.backend.arrays import Logits, Tokens
from pykls.backend.context import Context
from pykls.engine.answer import Answer
from pykls.engine.answer_context import AnswerContext
from pykls.engine.constraint import Constraint
from pykls.engine.drafter import Drafter, NgramDrafter
from pykls.engine.events import Alarm, Delta, Done, Event, Report
from pykls.engine.request import Request
from pykls.engine.retry_penalty import RetryPenalty
from pykls.engine.trace import DecodeTrace, GuardAction, LogitsDigest, Resampling
from pykls.engine.transcript import Stream, Transcript
from pykls.guard.reasoning import ReasoningState
from pykls.guard.remedy import Opinion, Question, Remedy, Steps
from pykls.guard.trials import MOST_TRIAL_TOKENS, TRIAL_LEAD, Trial
from pykls.sampling.chain import Chain
from pykls.sampling.logprobs import Logprob, logprob_of


@dataclass(frozen=True)
class _TokenRemedy:
    keep: int
    insertion: list[int]
    lasts: int
    stop_cause: str | None


class Sequence:
    _new_answer: Callable[..., Answer] = Answer

    def __init__(self, request: Request, model: Context) -> None:
        vocab, n_ctx, exact = model.vocab, model.n_ctx, model.is_exact
        if not request.prompt:
            raise ValueError("the prompt is empty, and this model adds no start token")
        self.request = request
        self.n_prompt = len(request.prompt)
        self.prompt_logprobs: list[Logprob] = []  # of each token but the first
        self.ended_by: str | None = None  # set where the answer itself does not tell
        self.error: Exception | None = None
        self.was_rewound = False  # since its last logits, so the model has read past its end
        self.logits_digest = LogitsDigest() if request.receipt else None
        self.has_question = False  # for the model, on the side
        self.begins_trial = False  # what the model reads next will be taken back
        self._drafter = request.drafter or NgramDrafter(vocab.is_eog)
        self._is_exact, self._n_ctx = exact, n_ctx
        self._tokens = np.array(request.prompt, dtype=np.intc)  # then the answer, then spare room

        guard, prompt, room = request.guard, vocab.spell_all(request.prompt), n_ctx - self.n_prompt
        max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        block = ReasoningState(guard.delimiters, prompt, request.opened)
        stops = [stop.encode() for stop in request.stop]
        self.answer = self._new_answer(vocab, max(max_tokens, 1), block, stops)
        self.trace = DecodeTrace(self.answer, self.n_prompt)

        params, n_vocab = request.sampling.within(n_ctx), vocab.n_tokens
        params = params.forbidding_end(vocab, self.n_prompt, request.min_tokens)
        self._chain = Chain(
            n_vocab,
            params,
            kls=request.kls,
            measures_entropy=guard.is_papers,
            vocab=vocab,
            prompt=request.prompt,
            exact=exact,
        )
        self._context = context = AnswerContext(self.answer, params, self._tokens)
        self._constraint = context.constraint = (
            Constraint(context, params.grammar, request) if params.grammar else None
        )
        grammar = params.grammar.text if params.grammar else ""
        self.user_request = guard.user_request(prompt, grammar)
        self._guard = guard.controller(self.user_request) if guard.guard else None
        context.opinion = None if guard.side_questions and guard.rewinds else Opinion.UNKNOWN
        self.early_exit = guard.early_exit(self.user_request, bool(params.grammar), request.stop)
        self._steps: Steps = iter(())
        self._trial: Trial | None = None
        self._trial_tokens = self._tokens
        self._side_tokens = 0
        can_look = guard.rewinds and request.can_be_repeated and not (exact or model.loses_past)
        self._may_look_ahead = can_look and not request.drafter
        self._fork: int | None = None  # from where tokens were read in batches, and are not shown
        self._looked_to = 0

        self._plan: _TokenRemedy | None = None  # the latest, while it lasts
        self._closed_at = math.inf  # where we closed a structure
        self._transcript, self._stream = Transcript(), Stream()
        self._alarms_told = 0
        self._delivered = 0  # of a stream's final tokens

    @property
    def own_tokens(self) -> Tokens:
        """The prompt and the answer."""
        return self._tokens[: self.n_prompt + len(self.answer)]

    @property
    def tokens(self) -> Tokens:
        """What the model has to read."""
        return self._trial_tokens if self._trial else self.own_tokens

    @property
    def position(self) -> int:
        """It wants the logits that follow so many of its tokens."""
        scored = len(self.prompt_logprobs) + 1
        is_scoring = self.request.prompt_logprobs and scored < self.n_prompt
        return scored if is_scoring else len(self.tokens)

    @property
    def is_finished(self) -> bool:
        return bool(self.ended_by or self.error or (self.answer.ending and not self._trial))

    @property
    def is_slow(self) -> bool:
        return bool(self._constraint and self._constraint.was_slow)

    def is_ready(self, is_alone: bool) -> bool:
        """For its logits. A grammar that is slow works on in the background meanwhile."""
        is_picking = not self._trial and self._next_inserted() is None
        return not (self._constraint and is_picking) or self._constraint.is_ready(is_alone)

    def advance(self, logits: Logits) -> None:
        """Take the logits at `position`: pick a token, and act on the alarm that it may raise."""
        request, trace = self.request, self.trace
        if (position := self.position) < self.n_prompt:
            token = request.prompt[position]
            self.prompt_logprobs.append(self._logprob(token, logits))
            return
        if self._trial:
            self._continue_trial(self._trial, logits)
            return
        trace.ended = time.perf_counter()
        trace.prefilled = trace.prefilled or trace.ended
        self.was_rewound = False
        if request.max_tokens == 0:
            self.ended_by = "length"
            return

        inserted = self._next_inserted()
        token = self._pick(logits) if inserted is None else self._chain.force(inserted)
        self._accept(token, logits, inserted is not None)

    def _accept(self, token: int, logits: Logits, is_inserted: bool) -> None:
        answer = self.answer
        if self.logits_digest:
            self.logits_digest.add(logits)
        if self.request.logprobs is not None:
            answer.logprobs.append(self._logprob(token, logits))
        self._append(token)
        if is_inserted:
            self._end_if_due()
        elif self._guard or answer.block.delimiters:
            steps = self.early_exit.steps(self._context, answer.ending, self._guards_steps())
            self._steps = iter(()) if answer.ending == "stop" else steps
            self._react()

    def hear(self, opinion: Opinion, tokens_read: int) -> None:
        """The reply to its question."""
        self._context.opinion = opinion
        self._side_tokens += tokens_read
        self._react()

    @property
    def drafter(self) -> Drafter | None:
        """If the next tokens may be guessed."""
        may_look = self._may_look_ahead and len(self.answer) >= self._looked_to
        is_looking = may_look and self._guard and self._guard.looks_ahead
        must_wait = self._trial or self.is_slow
        return self._drafter if (self.request.drafter or is_looking) and not must_wait else None

    def expect_draft(self) -> None:
        if self._may_look_ahead and self._fork is None:
            self._fork = len(self.answer)

    def events(self) -> Iterator[Event | Delta]:
        """What is new for the reader: `Delta`s for a stream, and else `Text` and `Retract`."""
        if self.error:
            raise self.error
        answer, alarms = self.answer, self.trace.alarms[self._alarms_told :]
        self._alarms_told += len(alarms)
        yield from alarms
        if self.request.stream:
            while self.commit():
                yield from self._stream.deltas(answer, self._delivered)
            if self.is_finished:
                yield from self._stream.rest(answer)
        elif self.is_finished:
            yield from self._transcript.become(answer.final_text)
        elif self._fork is None:
            yield from (self._transcript.rewound if alarms else self._transcript.grown)(answer)
        if self.is_finished:
            yield Done(self.report())

    def commit(self) -> bool:
        """Give a stream's reader one more token, unless it may yet be rewound."""
        if self._delivered == self._context.sent_tokens and not self._finalize_one():
            return False
        self._delivered += 1
        self._chain.commit(self._delivered)
        return True

    def finalize_all(self) -> None:
        """Between two tokens of one step. The guard must find a stream as if it had been read."""
        while self.request.stream and self._finalize_one():
            pass

    def _finalize_one(self) -> bool:
        answer, context = self.answer, self._context
        if context.sent_tokens in (len(answer), self._fork):
            return False
        if not self.is_finished:
            end = answer.text_offset(context.sent_tokens + 1)
            guard = self._guard if self.request.guard.rewinds else None
            if (guard and end > guard.suspect_from()) or end > self.early_exit.final_up_to(context):
                return False
        context.sent_tokens += 1
        return True

    def drop_uncommitted(self) -> None:
        """Undo all work past the reader's last token, as if there had been no looking ahead."""
        if self._delivered < len(self.answer):
            self._context.sent_tokens = self._delivered
            self._rewind(self._delivered)

    def report(self, stop_cause: str | None = None) -> Report:
        cause = stop_cause or self.ended_by or self.answer.ending or "cancelled"
        if cause in ("eos", "stop") and self._closed_at < math.inf:
            cause = "wrapped_up"
        discarded = self._context.discarded_tokens + self._side_tokens
        if self._may_look_ahead:
            discarded += self.trace.drafted - self.trace.accepted
        decoded = self.answer.n_tokens + discarded
        return Report(
            list(self.trace.alarms), decoded, discarded, self.request.sampling.seed, cause
        )

    def _logprob(self, token: int, logits: Logits) -> Logprob:
        return logprob_of(token, logits, self.request.logprobs or 0, self._is_exact)

    def _guards_steps(self) -> Steps:
        answer = self.answer
        for step in self._guard.remedies(self._context, answer.ending) if self._guard else ():
            if self.request.guard.rewinds:
                yield step
            elif isinstance(step, Remedy):
                yield Remedy("none", len(answer.text), rule=step.rule)

    def _begin_trial(self, trial: Trial) -> bool:
        """If the context has room for it."""
        keep, written = self._context.as_tokens(trial.keep, trial.insertion + TRIAL_LEAD)
        tokens = np.concatenate([self.own_tokens[: self.n_prompt + keep], written], dtype=np.intc)
        if len(tokens) + MOST_TRIAL_TOKENS > self._n_ctx:
            return False
        self._trial, self._trial_tokens = trial, tokens
        self._side_tokens += len(written)
        self.begins_trial = self.was_rewound = True
        return True

    def _continue_trial(self, trial: Trial, logits: Logits) -> None:
        token = int(logits.argmax())
        logprob = logprob_of(token, logits, 0, exact=True).logprob
        assert logprob is not None
        self._side_tokens += 1
        self._trial_tokens = np.append(self._trial_tokens, np.intc(token))
        self.begins_trial = False
        if not trial.hear(self.answer.vocab.piece(token), logprob):
            self._trial = None
            self._react()

    def _react(self) -> None:
        step = next(
            (s for s in self._steps if not isinstance(s, Trial) or self._begin_trial(s)), None
        )
        self.has_question = isinstance(step, Question)
        if isinstance(step, Remedy):
            self._apply(step)
        is_over = self.answer.ending or not (self._guard and self._guard.looks_ahead)
        if is_over and self._fork is not None and not self.has_question:
            # The model leaves by itself. It gets to do so one token at a time, with stock's bits.
            fork, self._fork, self._looked_to = self._fork, None, len(self.answer)
            self._rewind(fork)

    def _next_inserted(self) -> int | None:
        if self._plan is None:
            return None
        waiting = self._plan.insertion[len(self.answer) - self._plan.keep :]
        return waiting[0] if waiting else None

    def _pick(self, logits: Logits) -> int:
        if self._plan and len(self.answer) >= self._plan.keep + self._plan.lasts:
            self._chain.end_override()
            self._plan = None
        allowed = None
        if self._constraint:
            needed = 0 if self.request.kls else self._chain.logits_needed  # a filter reorders them
            allowed = self._constraint.allowed(logits, needed)
        return self._chain.sample_or_end(logits, self.tokens, allowed, self.answer.vocab)

    def _append(self, token: int) -> None:
        answer = self.answer
        length = self.n_prompt + len(answer)
        if length == len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * length)
        self._tokens[length] = token
        is_reasoning = answer.block.is_open
        answer.append(token)
        if self._guard:
            piece = answer.vocab.spell(token)
            finding = self._guard.step(piece, is_reasoning, token, self._chain.entropy)
            self.trace.findings.append((len(answer), finding))

    def _apply(self, remedy: Remedy) -> None:
        answer, context, override = self.answer, self._context, remedy.override
        if (written := remedy.insertion + remedy.lead) or remedy.stop_cause:
            keep, insertion = context.as_tokens(remedy.keep, written)
        else:
            keep, insertion = answer.tokens_within(remedy.keep), []
        alarm = Alarm(len(answer), keep, remedy.name, remedy.rule)
        self.trace.alarms.append(alarm)
        self.trace.alarm_steps.append(len(self.trace.findings))
        self.trace.erased.append(bytes(answer.data[answer.offset(keep) :]))
        if remedy.name == "none":
            return
        self._fork, self._looked_to = None, 0
        tried, erased = list(answer.tokens), answer.tokens[keep:]
        retry = resampling = None
        if override and override.penalty:
            vocab = answer.vocab
            retry = RetryPenalty(tried, keep, self.n_prompt, override, vocab.spell, vocab.is_eog)
        if erased:
            self._rewind(keep)
        self._plan = _TokenRemedy(
            keep, insertion, override.tokens if override else 0, remedy.stop_cause
        )
        self._chain.end_override()
        if override:
            penalties = retry.penalties if retry else {}
            resampling = Resampling(override.tokens, context.sampling(override), penalties)
            self._chain.begin_override(resampling.sampling, retry)
        action = GuardAction(remedy.name, keep, erased, len(insertion), resampling)
        self.trace.actions.append(action)
        if remedy.name == "close":
            self._closed_at = min(self._closed_at, keep)
        self._end_if_due()

    def _end_if_due(self) -> None:
        if self._plan and self._next_inserted() is None:
            self.ended_by = self._plan.stop_cause

    def _rewind(self, length: int) -> None:
        self._context.discarded_tokens += len(self.answer) - length
        self.answer.truncate(length)
        self._chain.rewind(length)
        if self._constraint:
            self._constraint.rewind(length)
        if self._guard:
            self._guard.rewind(length)
        self._drafter.forget_guess()
        if self._plan and length < self._plan.keep:
            self._plan = None
        if length < self._closed_at:
            self._closed_at = math.inf
        self.was_rewound = True
