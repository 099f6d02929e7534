"""Another server's answer as the guard reads it, and the frames that the client has yet to get."""

from bisect import bisect_right
from collections import deque
from weakref import proxy

from pykls._checks import INT32_MAX
from pykls.engine.events import Alarm
from pykls.guard.calls import CallKey, call_key, parsed
from pykls.guard.controller import GuardController
from pykls.guard.early_exit import EarlyExit, ReasoningBudget
from pykls.guard.reasoning import Delimiters, ReasoningState
from pykls.guard.remedy import Grammar, Host, Remedy, Steps
from pykls.guard.settings import Guard
from pykls.server.dialects.dialect import Dialect, MessagePart, PartKind
from pykls.server.proxy.probe import Abilities
from pykls.server.proxy.schema_check import SchemaCheck

THINK = Delimiters(b"<think>", b"</think>", b"\n</think>\n\n")

# A frame of the server's, or a part for which we must write one.
Outgoing = bytes | MessagePart


def estimated_tokens(written: bytes | str) -> int:
    return -(-len(written) // 3)


class RelayedAnswer(Host):
    """Its text is the reasoning, the content and the calls. Each event with text is one token.

    It is also the guard's `CallFinder`, and a `Grammar` that knows only whether the text may end.
    """

    def __init__(
        self, dialect: Dialect, guard: Guard | None, budget: ReasoningBudget, able: Abilities | None
    ) -> None:
        prompt = dialect.prompt.encode(errors="replace")
        temperature = dialect.sampling.get("temperature")
        self.temperature = float(temperature) if isinstance(temperature, int | float) else 0.8
        self.max_tokens, self.is_capped = dialect.max_tokens or INT32_MAX, bool(dialect.max_tokens)
        self.request, self.opinion = dialect.user_request(), None
        self.guard = GuardController(guard or Guard(), self.request, call_finder=proxy(self))
        self.abilities = able
        self._is_guarded, self._budget = guard is not None, budget
        self._is_prose = dialect.schema is None and not dialect.body.get("tools")
        self._early_exit = EarlyExit(budget, self.request, False, self._is_prose)
        self.parts: list[MessagePart] = []
        self.alarms: list[Alarm] = []
        self.open_from: int | None = None  # of a call
        self._ended: tuple[int, int, CallKey] | None = None
        self._schema = None if dialect.schema is None else SchemaCheck(dialect.schema)
        super().__init__(ReasoningState([THINK], prompt))  # for a block left in the content
        self.text = bytearray()
        # After each number of parts: the bytes, the tokens, and where the answer proper starts.
        self._ends, self._tokens, self._starts = [0], [0], [0]
        self._waiting: deque[tuple[int, Outgoing]] = deque()  # each with the parts up to its end
        self._sent_parts = 0

    def steps(self, ending: str | None) -> Steps:
        self._early_exit.keeps_room = self._is_guarded and self._can_go_on
        guards = self.guard.remedies(self, ending) if self._is_guarded else iter(())
        return self._early_exit.steps(self, ending, guards)

    @property
    def needs_probe(self) -> bool:
        """Reasoning has begun that we may have to end, and it is not known whether we could."""
        is_limited = self._budget.tokens == "auto" or (self._is_guarded and self.is_capped)
        return is_limited and not (self.abilities or self.sent) and self.way_out is not None

    @property
    def is_separate(self) -> bool:
        """The server gives the reasoning in a field of its own."""
        return bool(self.parts) and self.parts[0].kind is PartKind.REASONING

    @property
    def _can_go_on(self) -> bool:
        able = self.abilities or Abilities()
        return not self._schema and (able.keeps_thought if self.is_separate else able.continues)

    @property
    def can_try(self) -> bool:  # type: ignore[override]
        """llama-server's streams have no logprobs with tools."""
        has_logprobs = bool(self.abilities and self.abilities.has_logprobs)
        return has_logprobs and self._can_go_on and self._is_prose

    @property
    def delimiters(self) -> Delimiters | None:
        return THINK if self.is_separate else super().delimiters

    @property
    def size(self) -> int:
        """Less any call that is still open."""
        return len(self.text) if self.open_from is None else self.open_from

    @property
    def sent(self) -> int:
        return self._ends[self._sent_parts]

    @property
    def start(self) -> int:
        return self._starts[-1] if self.way_out is None else self._ends[self.block.start]

    @property
    def way_out(self) -> bytes | None:
        if self.block.is_open:
            return THINK.way_out
        return b"\n" if self.last_kind is PartKind.REASONING else None

    @property
    def grammar(self) -> Grammar | None:
        return self if self._schema and self.way_out is None else None

    def may_end(self, keep: int, insertion: bytes) -> bool | None:
        """Never False, since no server can go on under its grammar."""
        text = bytes(self.text[self.start : keep]) + insertion
        return bool(self._schema and self._schema.fits(text)) or None

    def find(self, text: bytearray, piece: bytes) -> tuple[int, int, CallKey] | None:
        return self._ended if self.last_kind is PartKind.CALL_END else None

    def restart(self, length: int, done: int) -> None:
        self.open_from = None

    def tokens_in(self, keep: int | None = None) -> int:
        return self._tokens[-1 if keep is None else self.parts_within(keep)]

    def can_write(self, keep: int, insertion: bytes) -> bool:
        return self.room_after(keep, insertion) > 1

    def room_after(self, keep: int, insertion: bytes) -> int:
        return self.max_tokens - self.tokens_in(keep) - estimated_tokens(insertion)

    @property
    def last_kind(self) -> PartKind | None:
        return self.parts[-1].kind if self.parts else None

    def parts_within(self, size: int) -> int:
        return bisect_right(self._ends, size) - 1

    def append(self, part: MessagePart, tokens: int) -> None:
        piece = part.text.encode(errors="replace")
        if part.kind is PartKind.CALL:
            self.open_from, piece = len(self.text), piece + b"("
        is_reasoning = part.kind is PartKind.REASONING or self.block.is_open
        self.block.append(piece)
        self.text += piece
        self.parts.append(part)
        self._ends.append(len(self.text))
        self._tokens.append(self._tokens[-1] + tokens)
        self._starts.append(len(self.text) if is_reasoning else self._starts[-1])
        self.guard.step(piece, is_reasoning)

    def end_call(self, is_sure: bool = True) -> bool:
        """If one is open. Unless its end `is_sure`, its arguments have to show that."""
        if self.open_from is None:
            return False
        name, _, arguments = self.text[self.open_from :].decode().partition("(")
        if is_sure or parsed(arguments) is not None:
            self._ended = self.open_from, len(self.text) + 1, call_key(name, arguments)
            self.open_from = None
            self.append(MessagePart(PartKind.CALL_END, "\n"), 0)
        return self.open_from is None

    @property
    def may_pause(self) -> bool:
        """A server can go on from here. Templates trim a space at the end."""
        is_text = self.last_kind is PartKind.CONTENT and not self.guard.has_calls
        return is_text and not self.text[-1:].isspace()

    def hold(self, outgoing: Outgoing) -> None:
        """It stands for all the parts that have no frame yet."""
        self._waiting.append((len(self.parts), outgoing))

    def hold_own_frames(self) -> None:
        """For the parts whose frame is lost."""
        first = self._waiting[-1][0] if self._waiting else self._sent_parts
        self._waiting.extend(enumerate(self.parts[first:], first + 1))

    def release(self, everything: bool = False) -> list[Outgoing]:
        """What no remedy will want back."""
        safe = self.guard.suspect_from() if self._is_guarded and not everything else self.size
        safe = safe if everything else min(safe, self._early_exit.final_up_to(self))
        waiting, released = self._waiting, []
        while waiting and self._ends[waiting[0][0]] <= max(safe, self.sent):
            self._sent_parts, outgoing = waiting.popleft()
            released.append(outgoing)
        return released

    def kept_by(self, remedy: Remedy) -> list[MessagePart]:
        """The parts once it is carried out. Only an ending or an insertion splits one."""
        length = self.parts_within(remedy.keep)
        kept, rest = self.parts[:length], self.text[self._ends[length] : remedy.keep]
        if not (remedy.stop_cause or remedy.insertion or remedy.lead):
            return kept
        beside = self.parts[length] if rest else kept[-1] if kept else None
        kind = beside.kind if beside else PartKind.CONTENT
        if kind not in (PartKind.CONTENT, PartKind.REASONING):
            return kept
        text = (rest + remedy.insertion).decode(errors="ignore")
        added = (
            MessagePart(kind, text),
            MessagePart(PartKind.CONTENT, remedy.lead.decode(errors="ignore")),
        )
        return kept + [each for each in added if (each.text if kept else each.text.strip())]

    def apply(self, remedy: Remedy) -> None:
        length, kept = self.parts_within(remedy.keep), self.kept_by(remedy)
        written = self._tokens[-1]
        if remedy.rule:
            self.alarms.append(Alarm(written, self._tokens[length], remedy.name, remedy.rule))
        if remedy.name == "none":
            return
        self.guard.rewind(length)
        self.discarded_tokens += written - self._tokens[length]
        del self.parts[length:], self.text[self._ends[length] :]
        del self._ends[length + 1 :], self._tokens[length + 1 :], self._starts[length + 1 :]
        self.block.truncate(length)
        # A frame without text at the very end may open what was dropped.
        waiting = self._waiting
        while waiting:
            before = waiting[-2][0] if len(waiting) > 1 else self._sent_parts
            if before < waiting[-1][0] <= length:
                break
            waiting.pop()
        for part in kept[length:]:
            self.append(part, estimated_tokens(part.text))
        self.hold_own_frames()
