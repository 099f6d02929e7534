"""Writes a receipt's answer again, draw by draw, from logits that are computed in batches.

It uses nothing of the guard's, so that a receipt outlives the guard that it describes.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from pykls._native import Handle
from pykls.backend.arrays import Logits, Tokens
from pykls.backend.context import Context
from pykls.backend.grammar_host import Matcher
from pykls.engine.answer import Answer
from pykls.engine.slot import Slot
from pykls.engine.trace import LogitsDigest, Penalties
from pykls.guard.reasoning import ReasoningState
from pykls.receipts.record import SETTINGS
from pykls.receipts.schema import Action, Receipt
from pykls.receipts.unsteered import Unsteered, new_chain
from pykls.sampling.demotion import contenders, demote
from pykls.sampling.params import SamplingParams

_QUOTED_BYTES = 40


class Discrepancy(Exception):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class AnswerPart:
    origin: str  # "drawn" by the model alone, "steered", "resampled" or "inserted"
    start: int  # in tokens of the answer
    tokens: int
    text: str


def new_answer(receipt: Receipt, context: Context) -> Answer:
    stops = [stop.encode() for stop in receipt.stop]
    return Answer(context.vocab, receipt.max_tokens, ReasoningState((), b""), stops)


class Replay:
    def __init__(self, receipt: Receipt, context: Context, kls: Handle, alone: Unsteered) -> None:
        self._receipt, self._context, self._slot = receipt, context, Slot(context, 0)
        self._vocab = vocab = context.vocab
        self._n_prompt = len(receipt.prompt_tokens)
        self._answer, self._origins = new_answer(receipt, context), list[str]()
        params = receipt.params.forbidding_end(vocab, self._n_prompt, receipt.min_tokens)
        self._alone, self._chain = alone, new_chain(params, receipt.prompt_tokens, vocab, kls)
        source = params.grammar
        self._matcher = Matcher(vocab.grammars, source, vocab.end_tokens) if source else None
        self._digest = LogitsDigest()
        self._action: Action | None = None  # the latest
        self._penalties: Penalties = {}

    def run(self, stretches: list[list[int]]) -> Iterator[None]:
        """Yields for each token that holds. Raises `Discrepancy` at the first thing that fails."""
        receipt = self._receipt
        for action, stretch in zip([None, *receipt.guard], stretches, strict=True):
            if action:
                self._act(action)
            tokens = np.array(receipt.prompt_tokens + self._answer.tokens + stretch, dtype=np.intc)
            first = len(tokens) - len(stretch)
            for at, row in enumerate(self._rows(tokens[:-1], first) if stretch else (), first):
                self._write(int(tokens[at]), row, tokens[:at])
                yield
        self._check_ending()
        self._check_cut()
        if str(self._digest) != receipt.logits_sha256:
            raise Discrepancy(
                "logits_sha256", f"every draw holds, but the logits' digest is {self._digest}"
            )

    def passages(self) -> list[AnswerPart]:
        answer, found, start = self._answer, [], 0
        departure = len(answer) if self._alone.departure is None else self._alone.departure
        later = ["steered" if each == "drawn" else each for each in self._origins[departure:]]
        for origin, group in groupby(self._origins[:departure] + later):
            end = start + len(list(group))
            data = answer.data[answer.offset(start) : min(answer.offset(end), answer.final_bytes)]
            found.append(AnswerPart(origin, start, end - start, data.decode(errors="replace")))
            start = end
        return found

    def spelled(self) -> str:
        """The answer with its control tokens, so that a new turn does not pass for more of it."""
        answer, cut = self._answer, self._answer.final_bytes
        whole = bisect_right(range(answer.n_tokens + 1), cut, key=answer.offset) - 1
        text = answer.text[: answer.text_offset(whole)] + answer.data[answer.offset(whole) : cut]
        return text.decode(errors="ignore")

    def _rows(self, tokens: Tokens, first: int) -> Iterator[Logits]:
        """The logits that follow `first` tokens, and each later one."""
        context, slot = self._context, self._slot
        if (at_hand := slot.seek(tokens[:first])) is not None:
            yield at_hand
        while (start := len(slot.tokens)) < len(tokens):
            end = min(start + context.n_batch, max(start, first - 1) + context.max_outputs)
            batch = tokens[start:end].tolist()
            wanted = min(first, start + len(batch)) - 1
            rows = context.decode(
                [(token, at, 0, at >= wanted) for at, token in enumerate(batch, start)]
            )
            slot.record(start, batch, rows[-1], 0)
            if len(slot.tokens) >= first:
                yield from rows

    @property
    def _is_inserting(self) -> bool:
        action = self._action
        return action is not None and len(self._answer) < action.keep + action.inserted

    def _act(self, action: Action) -> None:
        if self._is_inserting:
            raise Discrepancy("guard", "the guard is said to insert more tokens than follow")
        if action.erased:
            self._answer.truncate(action.keep)
            self._chain.rewind(action.keep)
            del self._origins[action.keep :]
        self._action, self._penalties = action, {}
        self._alone.depart(action.keep)  # even an erasure alone resets the filter
        self._chain.end_override()
        if resampling := action.resampling:
            for draw, token, nats in resampling.penalties:
                self._penalties.setdefault(draw, {})[token] = nats
            params = SamplingParams(**{k: v for k, v in resampling if k in (*SETTINGS, "seed")})
            self._chain.begin_override(params, self._steer if self._penalties else None)

    def _steer(self, tokens: Tokens, logits: Logits) -> Logits:
        assert self._action
        if penalties := self._penalties.get(len(self._answer) - self._action.keep):
            logits = logits.copy()
            among = contenders(logits, self._vocab.is_eog)
            if not penalties.keys() <= set(among.tolist()):
                raise Discrepancy("guard", f"{self._place} has a penalty on an unlikely token")
            demote(logits, among, penalties)
        return logits

    @property
    def _place(self) -> str:
        before = self._answer.data[-_QUOTED_BYTES:].decode(errors="ignore")
        return f"token {len(self._answer):,}" + (f", after {before!r}," if before else "")

    def _write(self, claimed: int, logits: Logits, tokens: Tokens) -> None:
        answer, action = self._answer, self._action
        if answer.ending:
            raise Discrepancy("tokens", f"{self._place} follows the end ({answer.ending})")
        self._digest.add(logits)
        resampling = action and action.resampling
        if self._is_inserting:
            origin = "inserted"
            self._chain.force(claimed)
        elif action and resampling and len(answer) < action.keep + resampling.tokens:
            origin = "resampled"
        else:
            origin = "drawn"
            self._chain.end_override()
        if origin != "inserted" and (drawn := self._draw(logits, tokens)) != claimed:
            said, found = (
                f"{self._vocab.verbatim([each])!r} ({each})" for each in (claimed, drawn)
            )
            whose = "the receipt's" if origin == "drawn" else "the guard's recorded"
            raise Discrepancy(
                "tokens", f"{self._place} is {said}, but {whose} settings and seed draw {found}"
            )
        self._alone.follow(len(answer), claimed, logits, tokens)
        answer.append(claimed)
        self._origins.append(origin)

    def _draw(self, logits: Logits, tokens: Tokens) -> int:
        try:
            allowed = self._matcher.allowed(self._answer.tokens) if self._matcher else None
            return self._chain.sample_or_end(logits, tokens, allowed, self._vocab)
        except ValueError as error:
            raise Discrepancy("sampling", f"{self._place} cannot be drawn: {error}") from None

    def _check_ending(self) -> None:
        claimed, ending, action = self._receipt.ended_by, self._answer.ending, self._action
        if claimed == "guard":
            holds = action is not None and len(self._answer) == action.keep + action.inserted
        else:
            holds = ending == (None if claimed == "caller" else claimed)
        if not holds:
            found = f"it ends by {ending}" if ending else "it would go on"
            raise Discrepancy("ended_by", f"the answer is said to end by {claimed}, but {found}")

    def _check_cut(self) -> None:
        """Any answer may be cut short, but "Nothing" must not pass for "No", nor 100 for 1."""
        answer, cut = self._answer, self._answer.final_bytes
        before, after = answer.final_text[-1:], answer.data[cut:].decode(errors="ignore")[:1]
        if before.isalnum() and after.isalnum():
            last = bisect_left(range(len(answer)), cut, key=answer.offset)
            self._alone.depart(last - 1, "stop")
