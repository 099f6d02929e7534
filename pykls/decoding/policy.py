"""The guard's remedies, from the mildest to the last, and the budget that bounds them."""

from pykls.decoding.boundaries import character_start, ends_whole, fence_closer, first_boundary
from pykls.decoding.detector import Detector, Finding, Scales
from pykls.decoding.guard import Guard
from pykls.decoding.remedy import Detour, Remedy, Situation
from pykls.decoding.sampling import Picking
from pykls.decoding.steering import Steering

_TEMPERATURE = 0.9
_TOP_K = 40
_MIN_P = 0.07
_DETOUR_TOKENS = 1024
# An answer that has run away once needs less evidence the next time.
_WARINESS = 2.0
# All work on an answer that has run away, as a multiple of max_tokens.
_WORK_SHARE = 1.5
_TRIES_IN_REASONING = 3
_TRIES_FROM_FLOOR = 3  # with nowhere further back to go
_FURTHER_BACK = 64
_BOUNDARY_TOKENS = 48
# Trouble that began longer ago is no one wrong turn, and a rewind would lose good work.
_LONGEST_REWIND = 2048


class Escalation:
    """Resample; go further back; in reasoning, the marker; at last, wrap up."""

    def __init__(
        self, guard: Guard, situation: Situation, detector: Detector, scales: Scales
    ) -> None:
        self._guard = guard
        self._situation = situation
        self._answer = situation.answer
        self._detector, self._scales = detector, scales
        self._tries = 0
        self._tries_from_floor = 0
        self._last_keep: int | None = None
        # How many tokens had been discarded at the first alarm outside reasoning.
        self._earlier_discards: int | None = None

    def react(self, finding: Finding, sent: int, discarded: int) -> Remedy | None:
        answer = self._answer
        if answer.block.is_open:
            floor = max(sent, answer.block.start)
            return self._in_reasoning(finding, floor, discarded) if finding.alarm else None
        if self._earlier_discards is None:
            if not finding.alarm:
                return None
            self._earlier_discards, self._last_keep, self._tries_from_floor = discarded, None, 0
            self._detector.set_scales(self._scales.keener(_WARINESS, 1))
        # A block that has closed stays closed, and what follows it has a budget of its own.
        floor, discarded = max(sent, answer.block.extent), discarded - self._earlier_discards
        if not finding.alarm:
            return self._end_if_spent(finding, floor, discarded)
        if self._can_retry(finding, discarded, self._guard.max_retries):
            return self._retry(finding, floor, marker=None)
        cut = self._cut(finding, floor)
        return self._wrap_up(cut, floor) or Remedy("give_up", cut, stop_cause="gave_up")

    def _room(self, length: int, discarded: int) -> float:
        """How many more tokens may be decoded after `length` that are kept."""
        cap = self._answer.max_tokens
        return min(cap, _WORK_SHARE * cap - discarded) - length

    def _end_if_spent(self, finding: Finding, floor: int, discarded: int) -> Remedy | None:
        answer, last = self._answer, len(self._answer) - 1
        if last < floor or self._room(len(answer), discarded) > _BOUNDARY_TOKENS:
            return None
        is_due = answer.ending == "length" or ends_whole(answer, last)
        return self._wrap_up(self._cut(finding, floor), floor) if is_due else None

    def _can_retry(self, finding: Finding, discarded: int, most_tries: int) -> bool:
        erased = len(self._answer) - finding.onset
        return (
            self._tries < min(most_tries, self._guard.max_retries)
            and self._tries_from_floor < _TRIES_FROM_FLOOR
            and erased <= _LONGEST_REWIND
            and self._room(finding.onset, discarded + erased) > _BOUNDARY_TOKENS
        )

    def _in_reasoning(self, finding: Finding, floor: int, discarded: int) -> Remedy:
        if self._can_retry(finding, discarded, _TRIES_IN_REASONING):
            is_last = self._tries + 1 == min(_TRIES_IN_REASONING, self._guard.max_retries)
            marker = self._guard.marker if is_last and self._tries else None
            return self._retry(finding, floor, marker)
        cut = self._cut(finding, floor)
        keep = self._boundary_near(cut, floor) or cut
        if way_out := self._situation.insertion(self._answer.block.way_out, keep):
            return Remedy("close_reasoning", keep, way_out)
        return Remedy("give_up", keep, stop_cause="gave_up")

    def _cut(self, finding: Finding, floor: int) -> int:
        """At the start of a loop; or, if the trouble is long and diffuse, where it is now."""
        is_long = len(self._answer) - finding.onset > _LONGEST_REWIND
        cut = max(finding.onset, finding.suspect_from) if is_long else finding.onset
        return character_start(self._answer, max(cut, floor), floor)

    def _retry(self, finding: Finding, floor: int, marker: str | None) -> Remedy:
        answer, situation = self._answer, self._situation
        keep = finding.onset
        # A try that goes straight back into the loop shows that the wrong turn came earlier.
        if self._last_keep is not None and keep < self._last_keep + _FURTHER_BACK:
            keep = min(keep, self._last_keep) - _FURTHER_BACK
        keep = max(keep, floor)
        earlier = range(keep, max(keep - _BOUNDARY_TOKENS, floor - 1), -1)
        keep = first_boundary(answer, earlier) or character_start(answer, keep, floor)
        self._tries_from_floor = self._tries_from_floor + 1 if keep == floor else 0
        self._tries, self._last_keep = self._tries + 1, keep

        picking = Picking(max(situation.picking.temp, _TEMPERATURE), _TOP_K, 1.0, _MIN_P)
        steering = Steering(answer.tokens, answer.piece, answer.is_end)
        detour = Detour(_DETOUR_TOKENS, picking, situation.seed(self._tries), steering)
        text = f"\n\n{marker}" if marker else ""
        insertion = situation.insertion(text.encode(errors="replace"), keep)
        return Remedy("marker" if insertion else "resample", keep, insertion, detour)

    def _boundary_near(self, length: int, floor: int) -> int | None:
        """The last one shortly before `length`, else the first shortly after, else the nearest."""
        end = len(self._answer)
        length = min(max(length, floor), end - 1)
        shortly_before = max(length - _BOUNDARY_TOKENS, floor - 1)
        for lengths in (
            range(length, shortly_before, -1),
            range(length + 1, min(length + _BOUNDARY_TOKENS, end)),
            range(shortly_before, max(length - _LONGEST_REWIND // 4, floor - 1), -1),
            range(length + _BOUNDARY_TOKENS, min(length + _LONGEST_REWIND // 4, end)),
        ):
            if (found := first_boundary(self._answer, lengths)) is not None:
                return found
        return None

    def _wrap_up(self, length: int, floor: int) -> Remedy | None:
        # Under a grammar, only the model can make the text whole.
        keep = self._boundary_near(length, floor) if self._situation.tokenize else None
        if keep is not None and keep > self._answer.block.extent:
            closer = fence_closer(self._answer, keep)
            insertion = self._situation.insertion(closer, keep)
            if insertion or not closer:
                return Remedy("wrap_up", keep, insertion, stop_cause="wrapped_up")
        return None
