"""Decides whether an answer has run away, and where it was last sound.

The e-CUSUM channels see repetition. That alone is no alarm: the answer must then go on for a good
while with next to nothing new, beyond what the prompt asks for.
"""

import math
from functools import cached_property
from typing import NamedTuple

from pykls.guard import staleness
from pykls.guard.allowance import Allowance, read_allowance
from pykls.guard.calls import CallFinder, CallKey, CallReader, WrittenCall
from pykls.guard.cusum import DRIFT, Channels, Cusum
from pykls.guard.finding import Cause, Finding, Runaway
from pykls.guard.items import ends_in_padding, last_number, split_items
from pykls.guard.repeats import Repeats, find_repeats

_HOLD = 40  # stale bytes, from which on a stream holds text back
_CALLS_IN_AN_ANSWER = 12
_CALLS_AT_LIMIT = 3
_SURPLUS_ITEMS = 60
_LEAST_REVIEW_BYTES = 48
_LONGEST_WAIT_BYTES = 120
_REVIEWED_PAST_BYTES = 8192  # before the stale text
_REVIEW_SHARE = 32  # a review may read the whole answer, so they thin out as it grows
# Trouble that began longer ago is no one wrong turn, and a rewind would lose good work.
_LONGEST_DRIFT = 8192


class _State(NamedTuple):
    end: int = 0
    start: int = 0  # of the answer proper, after any reasoning
    stale: int = 0
    stale_from: int = 0
    very_stale: int = 0
    repeating_from: int = 0
    suspicion: float = 0.0


class Detector:
    def __init__(
        self,
        prompt: bytes,
        channels: Channels | None = None,
        sensitivity: float = 1.0,
        stuck_calls: frozenset[CallKey] = frozenset(),
        call_finder: CallFinder | None = None,
    ) -> None:
        channels = channels or Channels()
        self.is_wary = False  # it has run away before, so a few repeats are enough
        self._patience = 1 / sensitivity
        self._extension = 1
        self._leniency = max(channels.leniency, 1)
        self._prompt = prompt
        self._cusum = Cusum(channels.keener(sensitivity), prompt)
        self._calls = CallReader(stuck_calls, call_finder)
        self._text = bytearray()
        self._states = [_State()]
        self._review: Repeats | None = None
        self._reviewed_at = self._quiet_until = 0

    @cached_property
    def allowance(self) -> Allowance:
        return read_allowance(self._prompt)

    @property
    def _asks_for_any(self) -> bool:
        return any(
            (self.allowance.items, self.allowance.own_copies, self.allowance.differing_items)
        )

    @property
    def last_piece_start(self) -> int:
        return self._states[-2:][0].end

    def step(
        self, piece: bytes, is_reasoning: bool = False, token: int = 0, entropy: float = 0.0
    ) -> Finding:
        """Take the answer's next piece of text. After an alarm the evidence starts from zero."""
        found, states = self._cusum.step(piece, is_reasoning), self._states
        self._text += piece
        before, end = states[-1], len(self._text)
        size, new = 0 if is_reasoning else found.pattern_bytes, found.new_patterns
        stale = staleness.advance(before.stale, size, new)
        state = _State(
            end,
            end if is_reasoning else before.start,
            stale,
            before.stale_from if stale else end,
            staleness.advance(before.very_stale, size, new, staleness.NEW_PATTERN_BYTES_AT_LIMIT),
            states[found.suspect_from].end if found.suspect_from < len(states) else end,
            found.suspicion,
        )
        states.append(state)
        if is_reasoning:
            runaway = self._drifting(found.onset) if found.suspicion >= 1 else None
        elif call := self._calls.read(self._text, piece):
            runaway = self._repeated_call(call) or self._loop(state)
        elif found.shares[DRIFT] >= 1 and end >= self._quiet_until:
            runaway = self._loop(state) or self._drifting(found.onset)
        else:
            runaway = self._loop(state) if stale else None
        if b"\n" in piece and not (runaway or is_reasoning):
            runaway = self._past_the_count(state)
        if self.is_wary and not runaway:
            padding = ends_in_padding(self._text, state.start)
            runaway = None if padding is None else Runaway(Cause.LOOP, padding)
        if runaway:
            self._quiet_until = end + end // _REVIEW_SHARE
            self._cusum.restart()
            states[-1] = state._replace(stale=0, stale_from=end, very_stale=0)
        return Finding(runaway, tuple(found.scores), found.suspicion)

    def _loop(self, state: _State) -> Runaway | None:
        if state.end < self._quiet_until:
            return None
        least = staleness.TIGHT_LOOP if state.suspicion >= 1 else staleness.LIST
        if self.is_wary:
            least = staleness.RELAPSE
        if state.stale < least * self._patience * self._extension:
            return None
        repeats = self._reviewed(state.stale_from)
        sound = repeats.unasked_from if self.is_wary else repeats.doubtless_from
        run = min(state.stale, state.end - sound)
        needed = staleness.RELAPSE if self.is_wary else staleness.needed(self._case(repeats))
        needed *= self._patience * self._extension
        if (missing := needed - run) > 0:
            self._quiet_until = state.end + self._interval(int(min(missing, _LONGEST_WAIT_BYTES)))
            return None
        return self._among_calls(1) or _runaway(repeats)

    def _case(self, repeats: Repeats) -> staleness.Case:
        state = self._states[-1]
        return staleness.Case(
            repeats,
            text=bytes(self._text[repeats.start :]),
            earlier_bytes=repeats.start - state.start,
            stale=state.stale,
            is_suspect=state.suspicion >= 1,
            allowance=self.allowance,
            patience=self._patience,
            leniency=self._leniency,
            was_restored=self._extension > 1,
        )

    def _drifting(self, onset_pieces: int) -> Runaway | None:
        state = self._states[-1]
        onset = self._states[onset_pieces].end
        if state.start == state.end and self.allowance.own_copies:
            # Reasoning may draft the copies that were asked for.
            text = bytes(self._text)
            if (
                find_repeats(text, 0, onset, self.allowance).unasked_from
                > state.end - staleness.TIGHT_LOOP
            ):
                self._cusum.restart()
                return None
        if state.start < state.end:
            self._quiet_until = state.end + self._interval(staleness.LOOP)
            if self._reviewed(onset).doubtless_from > state.end - staleness.LOOP:
                return None
        is_long = state.end - onset > _LONGEST_DRIFT
        return Runaway(Cause.LOOP, max(onset, state.repeating_from) if is_long else onset)

    def _past_the_count(self, state: _State) -> Runaway | None:
        """A numbered list that has left the prompt's count far behind, however new its items."""
        spare = _SURPLUS_ITEMS * self._patience * self._extension * self._leniency
        if (number := last_number(self._text)) < spare:
            return None
        asked = self.allowance
        if not asked.items or number != asked.most_differing + math.ceil(spare):
            return None
        items = split_items(bytes(self._text), state.start)
        starts = [item.start for item in items if item.number == asked.items + 1]
        return Runaway(Cause.SURPLUS, starts[-1], may_be_data=True) if starts else None

    def _repeated_call(self, call: WrittenCall) -> Runaway | None:
        if call.key in self._calls.stuck:
            return Runaway(Cause.STUCK_CALL, call.announced_at(self._text))
        is_many = call.copy > _CALLS_IN_AN_ANSWER
        return self._among_calls(_CALLS_IN_AN_ANSWER + self.allowance.items) if is_many else None

    def _among_calls(self, most_copies: int) -> Runaway | None:
        """If the text ends in a call that has been made more often than that."""
        for last in self._calls.calls[-1:]:
            is_latest = self._calls.suspect_from(len(self._text)) == last.sound_end
            if is_latest and last.copy > most_copies:
                return Runaway(Cause.REPEATED_CALL, last.sound_end)
        return None

    def at_limit(self) -> Runaway | None:
        state = self._states[-1]
        if self._calls.calls and (
            calls := self._among_calls(_CALLS_AT_LIMIT + self.allowance.items)
        ):
            return calls
        if state.very_stale < staleness.LOOP_AT_LIMIT * self._patience:
            return None
        repeats = self._reviewed(state.stale_from)
        is_junk = repeats.is_prose and (repeats.is_verbatim or repeats.laps < staleness.LIST_LAPS)
        is_junk |= repeats.is_verbatim and self.allowance.is_short_question
        run = state.end - (repeats.unasked_from if is_junk else repeats.doubtless_from)
        is_sure = (
            min(state.very_stale, run)
            >= staleness.needed_at_limit(self._case(repeats)) * self._patience
        )
        return _runaway(repeats) if is_sure else None

    def suspect_from(self) -> int:
        state = self._states[-1]
        suspect = state.stale_from if state.stale >= _HOLD else state.end
        suspect = min(suspect, state.repeating_from)
        if suspect < state.end and state.start < state.end and self._asks_for_any:
            if state.end - self._reviewed_at >= self._interval(0) and state.stale:
                self._reviewed(state.stale_from)
            if review := self._review:
                is_junk = review.is_verbatim or review.is_tags or review.is_prose
                suspect = max(suspect, review.unasked_from if is_junk else review.doubtless_from)
        if self.is_wary:
            suspect = min(suspect, state.end - staleness.RELAPSE)
        return min(suspect, self._calls.suspect_from(state.end))

    def _interval(self, least: int) -> int:
        return max(least, _LEAST_REVIEW_BYTES, len(self._text) // _REVIEW_SHARE)

    def _reviewed(self, stale_from: int) -> Repeats:
        text = bytes(self._text)
        start = max(self._states[-1].start, stale_from - _REVIEWED_PAST_BYTES)
        self._review = find_repeats(text, start, max(stale_from, start), self.allowance)
        self._reviewed_at = len(text)
        return self._review

    def rewind(self, length: int) -> None:
        self._cusum.rewind(length)
        del self._states[length + 1 :]
        del self._text[self._states[-1].end :]
        self._calls.truncate(len(self._text))
        self._review, self._reviewed_at, self._quiet_until = None, 0, 0

    def extend(self, factor: int) -> None:
        """Give the model that many times as long to move on."""
        self.is_wary, self._extension = False, factor

    def allow_stuck_calls(self) -> None:
        self._calls.stuck = frozenset()


def _runaway(repeats: Repeats) -> Runaway:
    is_surplus = repeats.unasked_from > repeats.start
    may_be_data = (
        not (repeats.is_verbatim or repeats.is_tags) and repeats.laps >= staleness.LIST_LAPS
    )
    return Runaway(Cause.SURPLUS if is_surplus else Cause.LOOP, repeats.unasked_from, may_be_data)
