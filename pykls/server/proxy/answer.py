"""Another server's answer as the guard reads it, and the frames that the client has yet to get."""

import asyncio
import json
from bisect import bisect_right
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

from pykls._checks import INT32_MAX
from pykls.engine.events import Alarm
from pykls.guard.detector import Detector
from pykls.guard.finding import Finding
from pykls.guard.reasoning import Delimiters, ReasoningState
from pykls.guard.remedy import END, Grammar, Remedy
from pykls.server.proxy.schema_check import SchemaCheck
from pykls.server.wire.dialect import Dialect, MessagePart, PartKind
from pykls.server.wire.framing import Json

# The most text that a stream holds back. Half a tool call cannot be ended, so those get more.
MAX_HELD_BYTES = 4096
MAX_HELD_CALL_BYTES = 65_536

_THINK = Delimiters(b"<think>", b"</think>", b"\n</think>\n\n")
# A detector indexes the prompt, at half a millisecond for each kB. No stream should wait for that.
_LONG_PROMPT_BYTES = 2048
_INDEXERS = ThreadPoolExecutor(thread_name_prefix="prompt-index")
_BYTES_PER_TOKEN = 3  # of what we write
_IN_A_CALL = (PartKind.CALL, PartKind.ARGUMENTS)

# A frame of the server's, or a part for which we must write one.
Outgoing = bytes | MessagePart


class _JsonEndings:
    """A `Grammar` that knows only whether the text may end."""

    def __init__(self, answer: "RelayedAnswer", schema: Json) -> None:
        self._answer, self._check = answer, SchemaCheck(schema)

    def next_bytes(self, keep: int, insertion: bytes) -> bytes | None:
        if self._check.is_spent:
            return None
        text = self._answer.text[self._answer.start : keep] + insertion
        return END if self._check.fits(text) else b""


class RelayedAnswer:
    """A `PolicyContext`. Its text is the reasoning, the content, and the calls in tags.

    Each event that brings text counts as one token.
    """

    def __init__(self, dialect: Dialect, sensitivity: float) -> None:
        prompt, schema = dialect.prompt.encode(errors="replace"), dialect.schema
        temperature = dialect.sampling.get("temperature")
        self.temperature = float(temperature) if isinstance(temperature, int | float) else 0.8
        self.max_tokens = dialect.max_tokens or INT32_MAX
        stuck = dialect.stuck_calls
        self._new_detector = partial(Detector, prompt, None, sensitivity, stuck)
        is_slow = len(prompt) > _LONG_PROMPT_BYTES
        self._indexing = _INDEXERS.submit(self._new_detector) if is_slow else None
        self._may_run_ahead = is_slow and not stuck  # by one piece of text, which cannot repeat
        self.parts: list[MessagePart] = []
        self.alarms: list[Alarm] = []
        self.discarded_tokens = 0
        self.is_constrained = schema is not None
        self._grammar = None if schema is None else _JsonEndings(self, schema)
        self._block = ReasoningState([_THINK], prompt)  # where the server leaves it in the content
        self._text = bytearray()
        # After each number of parts: the bytes, the tokens, and whether the last is reasoning.
        self._ends, self._tokens, self._is_reasoning = [0], [0], [False]
        self._waiting: deque[tuple[int, Outgoing]] = deque()  # each with the parts up to its end
        self._sent_parts = 0

    @cached_property
    def detector(self) -> Detector:
        detector = self._indexing.result() if self._indexing else self._new_detector()
        self._indexing, self._may_run_ahead = None, False
        if self.parts:
            detector.step(self.text, self._is_reasoning[-1])
        return detector

    @property
    def awaits_detector(self) -> bool:
        if self._indexing is None or self._indexing.done():
            return False
        return bool(self.parts) or not self._may_run_ahead

    async def wait_for_detector(self) -> None:
        if self._indexing:
            await asyncio.wrap_future(self._indexing)

    @property
    def text(self) -> bytes:
        return bytes(self._text)

    @property
    def sent(self) -> int:
        return self._ends[self._sent_parts]

    @property
    def start(self) -> int:
        if self.way_out is not None:
            return self._ends[self._block.start]
        reasoning = (at for at in reversed(range(len(self._ends))) if self._is_reasoning[at])
        return self._ends[next(reasoning, 0)]

    @property
    def way_out(self) -> bytes | None:
        if self._block.is_open:
            return _THINK.way_out
        return b"\n" if self.last_kind is PartKind.REASONING else None

    @property
    def grammar(self) -> Grammar | None:
        return self._grammar if self.way_out is None else None

    @property
    def decoded_tokens(self) -> int:
        return self._tokens[-1] + self.discarded_tokens

    def tokens_in(self, keep: int | None = None) -> int:
        return self._tokens[-1 if keep is None else self.parts_within(keep)]

    def can_write(self, keep: int, insertion: bytes) -> bool:
        return self.tokens_in(keep) + len(insertion) // _BYTES_PER_TOKEN + 1 < self.max_tokens

    @property
    def last_kind(self) -> PartKind | None:
        return self.parts[-1].kind if self.parts else None

    @property
    def is_in_call(self) -> bool:
        return self.last_kind in _IN_A_CALL

    def parts_within(self, size: int) -> int:
        return bisect_right(self._ends, size) - 1

    def size_of(self, parts: int) -> int:
        return self._ends[parts]

    def append(self, part: MessagePart, tokens: int) -> Finding | None:
        """None if the detector is to read it later."""
        is_ahead = self._may_run_ahead and not self.parts and part.call is None
        detector = None if is_ahead else self.detector
        if part.kind is PartKind.CALL:
            piece = f'<tool_call>\n{{"name": {json.dumps(part.text)}, "arguments": '.encode()
        elif part.kind is PartKind.CALL_END:
            piece = (b"{}" if self.last_kind is PartKind.CALL else b"") + b"}\n</tool_call>"
        else:
            piece = part.text.encode(errors="replace")
        is_reasoning = part.kind is PartKind.REASONING or self._block.is_open
        self._block.append(piece)
        self._text += piece
        self.parts.append(part)
        self._ends.append(len(self._text))
        self._tokens.append(self._tokens[-1] + tokens)
        self._is_reasoning.append(is_reasoning)
        return detector.step(piece, is_reasoning) if detector else None

    def hold(self, outgoing: Outgoing) -> None:
        """It stands for all the parts that have no frame yet."""
        self._waiting.append((len(self.parts), outgoing))

    def hold_own_frames(self) -> None:
        """For the parts whose frame is lost."""
        first = self._waiting[-1][0] if self._waiting else self._sent_parts
        self._waiting.extend(enumerate(self.parts[first:], first + 1))

    def release(self, everything: bool = False) -> list[Outgoing]:
        """What no remedy will want back."""
        safe = size = len(self._text)
        if not (everything or self._may_run_ahead):
            is_calling = self.is_in_call or self.last_kind is PartKind.CALL_END
            most = MAX_HELD_CALL_BYTES if is_calling else MAX_HELD_BYTES
            safe = max(self.detector.suspect_from(), size - most, self.sent)
        waiting, released = self._waiting, []
        while waiting and self._ends[waiting[0][0]] <= safe:
            self._sent_parts, outgoing = waiting.popleft()
            released.append(outgoing)
        return released

    def kept_by(self, remedy: Remedy) -> list[MessagePart]:
        """The parts once it is carried out. Only an ending or an insertion splits one."""
        length = self.parts_within(remedy.keep)
        kept, rest = self.parts[:length], self._text[self._ends[length] : remedy.keep]
        if not (remedy.stop_cause or remedy.insertion):
            return kept
        beside = self.parts[length] if rest else kept[-1] if kept else None
        kind = beside.kind if beside else PartKind.CONTENT
        if kind not in (PartKind.CONTENT, PartKind.REASONING):
            return kept
        text = (rest + remedy.insertion).decode(errors="ignore")
        return [*kept, MessagePart(kind, text)] if text else kept

    def apply(self, remedy: Remedy, is_alarm: bool = True) -> None:
        length, kept = self.parts_within(remedy.keep), self.kept_by(remedy)
        if is_alarm:
            self.alarms.append(Alarm(self._tokens[-1], self._tokens[length], remedy.name))
        if remedy.name == "none":
            return
        self.detector.rewind(length)
        self.discarded_tokens += self._tokens[-1] - self._tokens[length]
        del self.parts[length:], self._text[self._ends[length] :]
        del self._ends[length + 1 :], self._tokens[length + 1 :], self._is_reasoning[length + 1 :]
        self._block.truncate(length)
        # A frame without text at the very end may open what was dropped.
        waiting = self._waiting
        while waiting:
            before = waiting[-2][0] if len(waiting) > 1 else self._sent_parts
            if before < waiting[-1][0] <= length:
                break
            waiting.pop()
        for part in kept[length:]:
            self.append(part, len(part.text) // _BYTES_PER_TOKEN or 1)
        self.hold_own_frames()

    def call_start(self, keep: int) -> int | None:
        """Of the call that `keep` would split."""
        length = self.parts_within(keep)
        is_between = self._ends[length] == keep
        if is_between and not (length and self.parts[length - 1].kind in _IN_A_CALL):
            return None
        at = length - 1 if is_between else length
        if self.parts[at].kind in (PartKind.CONTENT, PartKind.REASONING):
            return None
        while at and self.parts[at].kind is not PartKind.CALL:
            at -= 1
        return self._ends[at]
