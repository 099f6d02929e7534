"""The guard's remedies, from the gentlest to the last, and the budget that bounds them."""

from pykls.guard.detector import Detector
from pykls.guard.endings import character_start, ends_whole
from pykls.guard.finding import Cause, Finding, Runaway
from pykls.guard.remedy import PolicyContext, Remedy, SamplingOverride
from pykls.guard.settings import Guard
from pykls.guard.wrap_up import boundary_near, wrap_up

# The penalty and the least temperature of a try, by how many before it got nowhere.
_STRENGTHS = ((4.0, 0.0), (8.0, 0.0))
_STRENGTHS_IF_WANTED = ((3.0, 0.0),)
_STRENGTHS_IN_REASONING = ((4.0, 0.6), (8.0, 0.9), (8.0, 0.9))
_STRENGTHS_FOR_A_CALL = ((10.0, 0.0), (20.0, 0.0))
_OVERRIDE_TOKENS = 1024
_PROGRESS_BYTES = 200
_EXTENSION = 4
_EXTENSION_FOR_DATA = 8
# A structure is closed only if it has gone on for this long since its grammar let it end.
_GRAMMAR_SLACK_BYTES = 500
_SENTENCE_TOKENS = 48


class Escalation:
    """Resample; take that back if the model insists; at last, wrap up."""

    def __init__(self, guard: Guard, context: PolicyContext, detector: Detector) -> None:
        self._guard, self._context, self._detector = guard, context, detector
        self._tries = 0
        self._failures = 0  # tries in a row that led to nothing new
        self._keep = 0  # of the latest try
        self._original: tuple[int, bytes] | None = None  # while every try has only rewritten it
        self._is_restored = False
        self._is_gentle = False  # the repeats may be wanted after all
        self._extension = _EXTENSION
        self._in_answer = False  # an alarm has come outside reasoning
        self._unbilled = 0  # tokens that were discarded under an earlier budget

    def react(self, finding: Finding) -> Remedy | None:
        context = self._context
        if context.way_out is not None:
            return self._in_reasoning(finding.runaway, context.way_out) if finding.runaway else None
        is_at_limit = context.tokens_in() >= context.max_tokens
        runaway = finding.runaway or (self._detector.at_limit() if is_at_limit else None)
        if runaway is None:
            return self._end_if_spent(is_at_limit) if self._detector.is_wary else None
        if not self._in_answer:
            self._in_answer, self._failures, self._keep = True, 0, -_PROGRESS_BYTES
            self._unbilled = context.decoded_tokens - context.tokens_in()
        if runaway.cause is Cause.STUCK_CALL:
            return self._for_stuck_call(self._cut(runaway))
        if context.grammar:
            return self._under_grammar(runaway, is_at_limit)
        cut = max(self._cut(runaway), self._keep)
        remedy = None
        if self._keep < 0:
            self._is_gentle = runaway.may_be_data or runaway.cause is Cause.SURPLUS
            self._extension = _EXTENSION_FOR_DATA if runaway.may_be_data else _EXTENSION
        if runaway.cause is not Cause.REPEATED_CALL and not self._is_restored:
            strengths = _STRENGTHS_IF_WANTED if self._is_gentle else _STRENGTHS
            remedy = self._retry(cut, strengths) or self._restore_if_insisting()
            self._detector.is_wary = remedy is not None and not self._is_restored
        is_boundary = runaway.cause is Cause.REPEATED_CALL and cut == runaway.onset
        return (
            remedy
            or wrap_up(context, cut, is_boundary)
            or Remedy("give_up", cut, stop_cause="gave_up")
        )

    def _cut(self, runaway: Runaway) -> int:
        floor = max(self._context.sent, self._context.start)
        return character_start(self._context.text, max(runaway.onset, floor), floor)

    def _room(self, keep: int | None = None) -> int:
        """How many more tokens may be decoded: in all, no more than without the guard."""
        context = self._context
        budget = context.max_tokens + self._unbilled - context.decoded_tokens
        return min(context.max_tokens - context.tokens_in(keep), budget)

    def _retry(self, cut: int, strengths: tuple[tuple[float, float], ...]) -> Remedy | None:
        context, text = self._context, self._context.text
        self._check_rewriting(text)
        is_stalled = self._tries > 0 and cut < self._keep + _PROGRESS_BYTES
        has_failed = self._original or is_stalled
        self._failures = self._failures + 1 if has_failed else 0
        if self._tries >= self._guard.max_retries or self._failures >= len(strengths):
            return None
        if self._room(cut) <= 2 * _SENTENCE_TOKENS:
            return None
        if self._keep < 0:
            self._original = cut, text
        self._tries, self._keep = self._tries + 1, cut
        penalty, least = strengths[self._failures]
        override = SamplingOverride(
            _SENTENCE_TOKENS if self._is_gentle else _OVERRIDE_TOKENS,
            attempt=self._tries,
            temperature=least if least > max(context.temperature, 0) else None,
            penalty=penalty,
            may_count_on=self._detector.allowance.items > 0 and not self._is_gentle,
        )
        return Remedy("resample", cut, override=override)

    def _check_rewriting(self, text: bytes) -> None:
        if self._original and not self._original[1].startswith(text):
            self._original = None

    def _restore_if_insisting(self) -> Remedy | None:
        """A model that writes the same under any penalty may mean it, so it gets longer."""
        if self._original is None:
            return None
        keep, context = self._original[0], self._context
        self._original, self._is_restored = None, True
        self._detector.extend(self._extension)
        self._unbilled = context.decoded_tokens - context.tokens_in(keep)
        return Remedy("restore", max(keep, context.sent))

    def _for_stuck_call(self, cut: int) -> Remedy | None:
        remedy = self._retry(cut, _STRENGTHS_FOR_A_CALL)
        if remedy is None:
            self._detector.allow_stuck_calls()
            return Remedy("none", len(self._context.text))
        return remedy

    def _under_grammar(self, runaway: Runaway, is_at_limit: bool) -> Remedy | None:
        """Nothing is resampled, since any value may be data."""
        remedy = wrap_up(self._context, runaway.onset)
        slack = 0 if is_at_limit else _GRAMMAR_SLACK_BYTES
        is_sure = remedy and len(self._context.text) - remedy.keep > slack
        return remedy if is_sure else None

    def _end_if_spent(self, is_at_limit: bool) -> Remedy | None:
        """A rescued answer ends at a whole sentence, a little before its budget does."""
        room = self._room()
        if room > _SENTENCE_TOKENS:
            return None
        context, text = self._context, self._context.text
        last = self._detector.last_piece_start
        if room <= 0 or is_at_limit or (last >= context.sent and ends_whole(text, last)):
            self._check_rewriting(text)
            return self._restore_if_insisting() or wrap_up(context, last)
        return None

    def _in_reasoning(self, runaway: Runaway, way_out: bytes) -> Remedy:
        context, cut = self._context, self._cut(runaway)
        keep = boundary_near(context.text, cut, max(context.sent, context.start)) or cut
        most = min(len(_STRENGTHS_IN_REASONING), self._guard.max_retries)
        self._keep = len(context.text)  # each try counts as a failure, and the next is stronger
        if self._tries < most and (remedy := self._retry(keep, _STRENGTHS_IN_REASONING)):
            marker = self._guard.marker if self._tries == most > 1 else None
            insertion = f"\n\n{marker}".encode(errors="replace")
            if marker and not context.grammar and context.can_write(keep, insertion):
                return Remedy("marker", keep, insertion, remedy.override)
            return remedy
        if not context.grammar and context.can_write(keep, way_out):
            return Remedy("close_reasoning", keep, way_out)
        return Remedy("give_up", keep, stop_cause="gave_up")
