"""Decides whether an answer has run away, and what is to be done.

The e-CUSUM sees repetition. That is a runaway only once the answer has also had no new word for a
good while, and has no reason to repeat itself.
"""

from dataclasses import replace
from enum import Enum, auto

from pykls.guard.calls import CallFinder, CallReader
from pykls.guard.cusum import Channels, Cusum
from pykls.guard.endings import ends_character, json_endings, sentence_starts, wrap_ups
from pykls.guard.remedy import (
    MAX_HELD_BYTES,
    Controller,
    Finding,
    Host,
    Opinion,
    Question,
    Remedy,
    SamplingOverride,
    Steps,
)
from pykls.guard.repeats import Repeats, first_echo
from pykls.guard.request import UserRequest
from pykls.guard.settings import Guard, GuardLimits
from pykls.guard.trials import agree


class State(Enum):
    WATCHING = auto()  # a stream holds back what repeats
    LOOKING_AHEAD = auto()  # prose repeats, and the model has a little longer to leave by itself
    ALLOWING = auto()  # the repeats may be wanted, so they flow


class GuardController(Controller):
    def __init__(
        self,
        guard: Guard,
        request: UserRequest,
        channels: Channels | None = None,
        call_finder: CallFinder | None = None,
    ) -> None:
        self.state = State.WATCHING
        self._guard, self._request, self._limits = guard, request, GuardLimits()
        self._cusum = Cusum(channels or Channels(), float(guard.sensitivity))
        self._text, self._reader = self._cusum.text, CallReader(call_finder)
        self._start = 0  # of the answer proper
        self._has_new_call = self._keeps_duplicates = self._is_stuck = False
        self._next_review = 0
        self._retries: list[tuple[str, int]] = []  # each with its rule, and what it kept

    def step(
        self, piece: bytes, is_reasoning: bool = False, token: int = 0, entropy: float = 0.0
    ) -> Finding:
        found = self._cusum.step(piece, is_reasoning)
        self._start = len(self._text) if is_reasoning else self._start
        self._has_new_call = not is_reasoning and self._reader.read(self._text, piece)
        if self._has_new_call:
            self._is_stuck = self._are_fruitless()
        if not found.suspicion or self._stale < self._limits.suspect:
            self.state = State.WATCHING
        return Finding(tuple(found.scores), found.suspicion)

    @property
    def looks_ahead(self) -> bool:
        return self.state is State.LOOKING_AHEAD

    @property
    def has_calls(self) -> bool:
        return bool(self._reader.calls) or self._reader.open_from is not None

    def rewind(self, length: int) -> None:
        self._cusum.rewind(length)
        self._reader.truncate(len(self._text))
        self._start, self._is_stuck = min(self._start, len(self._text)), self._are_fruitless()
        self.state, self._next_review = State.WATCHING, 0
        if any(cut >= len(self._text) for _, cut in self._retries[-1:]):
            self._cusum.restart()  # a retry is not to blame for repeats that had been sent

    def suspect_from(self) -> int:
        text, calls, held = self._text, self._reader.calls, len(self._text)
        if self.state is not State.ALLOWING:
            is_reasoning = self._start == held
            held = self._at(self._cusum.found.suspect_from) if is_reasoning else self._onset
            echo = first_echo(text, 0, held, held)
            held = held if echo is None else echo
            held = held if self.looks_ahead else max(held, len(text) - MAX_HELD_BYTES)
        if self._is_stuck or self._ends_in_duplicates:
            held = min(held, calls[0].start if self._is_stuck else calls[-1].sound_end)
        return self._reader.whole_up_to(held)

    def remedies(self, host: Host, ending: str | None) -> Steps:
        if host.way_out is not None:
            steps = self._in_reasoning(host, host.way_out, ending)
        else:
            steps = self._in_the_answer(host, ending)
        for step in steps:
            if isinstance(step, Remedy):
                self._cusum.restart()
            yield step

    def _at(self, pieces: int) -> int:
        return self._cusum.ends[pieces]

    @property
    def _stale(self) -> float:
        """Bytes since the piece with the last new word, times the sensitivity."""
        stale_from = self._at(min(self._cusum.found.stale_from + 1, len(self._cusum.ends) - 1))
        return (len(self._text) - stale_from) * float(self._guard.sensitivity)

    @property
    def _onset(self) -> int:
        """Where the repeats began."""
        found = self._cusum.found
        return self._at(max(found.suspect_from, found.stale_from))

    def _review(self, host: Host, ending: str | None) -> Repeats | None:
        """Each may read the whole answer, so they thin out as that grows."""
        end, stale_from = len(self._text), self._at(self._cusum.found.stale_from)
        if self._stale < self._limits.suspect or (end < self._next_review and not ending):
            return None
        self._next_review = end + max((end - stale_from) // 16, end // 64, 16)
        return Repeats(self._text, host.start, max(stale_from, host.start))

    def _in_the_answer(self, host: Host, ending: str | None) -> Steps:
        if self._has_new_call or (ending and self._reader.calls):
            yield from self._among_calls(host, ending)
        if ending == "length" and (start := self._reader.open_from) is not None:
            yield Remedy("give_up", max(start, host.sent), stop_cause="length", rule="half_call")
        # A penalty makes a model vary its repeats, so after a retry less will do.
        is_padding = self._retries and self._stale >= self._limits.padding
        is_suspect = (self._cusum.found.suspicion > 0 or is_padding) and ending != "eos"
        repeats = self._review(host, ending) if is_suspect else None
        if repeats and self._tried("loop") and not (host.grammar or repeats.is_structured):
            yield from self._rescues(host, "loop", ending)
        elif repeats and (repeats.repetitions > 1 or self._stale >= self._limits.ceiling):
            yield from self._among_repeats(host, repeats, ending)

    def _among_repeats(self, host: Host, repeats: Repeats, ending: str | None) -> Steps:
        limits, request, repetitions = self._limits, self._request, repeats.repetitions
        is_enough = repetitions >= limits.repetitions or bool(ending)
        is_tripped = self._cusum.found.suspicion >= 1 and is_enough
        is_prose = repeats.is_blank or (not host.grammar and repeats.is_prose)
        is_own = is_prose and request.holds(repeats.cycle)
        is_counted = is_prose and limits.counts[0] <= request.count <= limits.counts[1]
        fewest = limits.items if is_prose else 0  # any letter has a few lines
        is_given = max(repetitions, fewest) <= request.given_items and not repeats.is_blank
        # Facts that outweigh the model's word. A completion's loop often begins in its prompt.
        is_dictated = is_own and not request.is_completion and repeats.open_the_answer
        is_due = is_given or is_dictated or (is_own and is_counted)
        if is_tripped and not is_due and host.opinion is None:
            yield Question(is_last=ending is not None)
        is_disowned = host.opinion is Opinion.UNASKED and not is_due
        is_task = is_counted and repeats.open_the_answer
        is_wanted = is_due or is_task or host.opinion is Opinion.ASKED

        if is_disowned or (is_prose and not is_wanted):
            self.state = State.LOOKING_AHEAD if is_prose else State.WATCHING
            patience = limits.loop
            if is_prose:  # under a low limit, less is at stake
                may_end = is_own or self._may_end(repeats, is_disowned)
                patience = limits.doubtful_loop if may_end else min(patience, host.max_tokens)
            if is_tripped and (ending or self._stale >= patience):
                yield from self._rescues(host, "loop" if is_prose else "unasked_data", ending)
        elif self._stale >= limits.ceiling and self._cusum.found.suspicion >= 1:
            if repetitions > max(request.most_items, request.given_items):
                yield self._giving_up(host, len(self._text), "ceiling")
        elif is_wanted or host.opinion is not None or self._stale >= limits.loop:
            self.state = State.ALLOWING

    def _may_end(self, repeats: Repeats, is_disowned: bool) -> bool:
        """Whether the model has a cue to stop by: a list's round number, a count, or the task."""
        limits, request = self._limits, self._request
        is_task = not is_disowned and repeats.open_the_answer
        count = max(request.given_items, 0 if is_disowned else request.most_items)
        if repeats.item is None:
            return repeats.repetitions <= count or (is_task and repeats.are_sentences)
        return repeats.item <= max(count, limits.copies if is_task else limits.items)

    def _cut(self, host: Host, at: int) -> int:
        floor = max(host.sent, host.start)
        at = max(self._reader.whole_up_to(at), floor)
        return next(at for at in range(at, -1, -1) if at == floor or ends_character(self._text, at))

    def _giving_up(self, host: Host, at: int, rule: str) -> Remedy:
        return Remedy("give_up", self._cut(host, at), stop_cause="gave_up", rule=rule)

    def _rescues(self, host: Host, rule: str, ending: str | None) -> Steps:
        text, onset = bytes(self._text), self._onset
        if rule == "loop":  # with the variations that led up to it
            began = self._at(self._cusum.found.suspect_from)
            stale_from = self._at(self._cusum.found.stale_from)
            onset = min(max(began, stale_from - self._limits.lead_in), stale_from)
        if host.opinion is None:
            yield Question(is_last=True)
        if host.opinion is Opinion.ASKED:  # which a host may learn only once it has let go
            if not ending:
                yield from (Remedy("resume", len(text)), self._giving_up(host, len(text), rule))
            return
        echo = first_echo(text, host.start, onset, (onset + len(text)) // 2)
        cut = self._cut(host, min(onset if echo is None else echo, len(text.rstrip())))
        if self.has_calls:
            yield self._giving_up(host, cut, rule)
            return
        # A penalty would break a structure's syntax.
        is_free = not (host.grammar or json_endings(text, host.start, cut))
        if is_free and (override := self._retry(host, rule, cut)):
            yield from _resamples(host, cut, override, rule)
        yield from (replace(each, rule=rule) for each in wrap_ups(text, host, cut))

    def _retry(self, host: Host, rule: str, cut: int) -> SamplingOverride | None:
        """If one is left. What is erased has a budget of its own, twice the answer's."""
        limits, attempt = self._limits, len(self._retries) + 1
        # Earlier ones that did not get the answer far.
        failures = sum(each == rule and at + limits.loop > cut for each, at in self._retries)
        erased = host.discarded_tokens + host.tokens_in() - host.tokens_in(cut)
        is_spent = attempt > self._guard.max_retries or erased > 2 * host.max_tokens
        if is_spent or (failures >= len(limits.penalties) and rule != "reasoning"):
            return None
        self._retries.append((rule, cut))
        penalty = limits.penalties[: failures + 1][-1]
        return SamplingOverride(limits.retry_tokens, attempt, penalty=penalty)

    def _tried(self, rule: str) -> int:
        return sum(each == rule for each, _ in self._retries)

    def _in_reasoning(self, host: Host, way_out: bytes, ending: str | None) -> Steps:
        limits, found, text = self._limits, self._cusum.found, self._text
        if found.suspicion < 1 or ending == "eos" or (len(text) < self._next_review):
            return
        # Reasoning may draft the copies that were asked for.
        repeats = self._review(host, ending)
        if repeats and self._stale < limits.ceiling and self._request.holds(repeats.cycle):
            return
        onset = self._at(found.onset)
        if len(text) - onset > limits.longest_rewind:
            onset = max(onset, self._at(found.suspect_from))
        onset = max(sentence_starts(text, onset - limits.lead_in, onset), default=onset)
        cut, tried = self._cut(host, onset), self._tried("reasoning")
        may_close = not host.grammar and host.can_write(cut, way_out)
        if may_close and (yield from agree(text, [len(text), cut], way_out)):
            yield Remedy("close_reasoning", cut, way_out, rule="reasoning")
        left = limits.reasoning_temperatures[tried : self._guard.max_retries]
        if left and (override := self._retry(host, "reasoning", cut)):
            override = replace(override, temperature=max(left[0], host.temperature))
            marker = f"\n\n{self._guard.marker}".encode(errors="replace")
            is_due = self._guard.marker and tried and len(left) == 1 and not host.grammar
            if is_due and host.can_write(cut, marker):
                yield Remedy("marker", cut, marker, override, rule="reasoning")
            yield from _resamples(host, cut, override, "reasoning")
        if may_close:
            yield Remedy("close_reasoning", cut, way_out, rule="reasoning")
        yield self._giving_up(host, cut, "reasoning")

    @property
    def _ends_in_duplicates(self) -> bool:
        calls = self._reader.calls
        is_recent = bool(calls) and len(self._text) - calls[-1].end < self._limits.loop
        return is_recent and calls[-1].copy > 1 and not self._keeps_duplicates

    def _are_fruitless(self) -> bool:
        """Every call of this answer has kept getting the same result."""
        limits, request = self._limits, self._request
        counts = (request.fruitless_calls(call.key) for call in self._reader.calls)
        return bool(self._reader.calls) and all(
            equal >= limits.fruitless_calls or alike >= limits.fruitless_alike_calls
            for equal, alike in counts
        )

    def _among_calls(self, host: Host, ending: str | None) -> Steps:
        calls, request = self._reader.calls, self._request
        if not request.parallel_calls and len(calls) > 1:
            yield Remedy("drop_calls", calls[0].end, stop_cause="calls_dropped", rule="one_call")
        elif self._ends_in_duplicates and calls[-1].copy > self._limits.repetitions:
            yield from self._among_duplicates(host, calls[-1].copy, ending)
        if ending == "eos" and self._is_stuck:
            yield from self._when_stuck(host)

    def _among_duplicates(self, host: Host, copies: int, ending: str | None) -> Steps:
        if host.opinion is None:
            yield Question(is_last=ending is not None)
        if host.opinion is Opinion.ASKED or (ending == "eos" and copies in self._request.numbers):
            self._keeps_duplicates = True
            return
        is_counted = not ending and copies <= self._request.count
        is_flood = ending == "length" or copies > self._limits.equal_calls
        if is_flood and (host.opinion is Opinion.UNASKED or not is_counted):
            if host.opinion is None:
                yield Question(is_last=True)
            keep = max(self._reader.calls[-1].sound_end, host.sent)
            cause = "calls_dropped" if host.opinion is Opinion.UNASKED else "wrapped_up"
            yield Remedy("drop_calls", keep, stop_cause=cause, rule="equal_calls")

    def _when_stuck(self, host: Host) -> Steps:
        """The model may begin with something else. If it does not, it means the call."""
        if host.opinion is None:
            yield Question(is_last=True)
        if host.opinion is Opinion.ASKED:
            return
        call = self._text[self._reader.calls[0].start :]
        cut = max(len(self._text) - len(call.lstrip()), host.sent)
        if not self._tried("stuck_call") and (override := self._retry(host, "stuck_call", cut)):
            is_disowned = host.opinion is Opinion.UNASKED
            penalty = self._limits.penalty_on_a_call if is_disowned else override.penalty
            override = replace(override, tokens=1, penalty=penalty, forbids_calls=is_disowned)
            yield from _resamples(host, cut, override, "stuck_call")
        yield Remedy("none", len(self._text), rule="stuck_call")


def _resamples(host: Host, cut: int, override: SamplingOverride, rule: str) -> Steps:
    """A host that cannot continue an answer may yet begin it again."""
    for keep in dict.fromkeys([cut, host.sent]):
        yield Remedy("resample", keep, override=override, rule=rule)
