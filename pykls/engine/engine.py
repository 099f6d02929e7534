"""Continuous batching: each step decodes the next tokens of all running sequences at once."""

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pykls.backend.arrays import Logits
from pykls.backend.context import Context, Entry
from pykls.engine.batch_costs import BatchCosts
from pykls.engine.events import Delta, Event
from pykls.engine.request import Request
from pykls.engine.scheduler import Scheduler
from pykls.engine.sequence import Sequence
from pykls.engine.slot import Slot

CACHE_MIB = 2048


@dataclass(frozen=True)
class _Chunk:
    """One sequence's part of a batch."""

    sequence: Sequence
    slot: Slot
    start: int
    tokens: list[int]
    n_outputs: int  # at its end

    def entries(self) -> list[Entry]:
        first = self.start + len(self.tokens) - self.n_outputs
        seq_id = self.slot.seq_id
        return [
            (token, at, seq_id, at >= first) for at, token in enumerate(self.tokens, self.start)
        ]


class Engine:
    def __init__(
        self,
        context: Context,
        slots: list[Slot] | None = None,
        cache_mib: int = CACHE_MIB,
        prefill_tokens: tuple[int, int] | None = None,
        costs: BatchCosts | None = None,
    ) -> None:
        """`prefill_tokens` are the most in one step: alone, and beside answers under way."""
        slots = slots or [Slot(context, seq_id) for seq_id in range(context.n_seq_max)]
        self.context, self.n_slots = context, len(slots)
        self._scheduler = Scheduler(context, slots, cache_mib * 2**20)
        self._prefill_tokens = prefill_tokens or (context.n_batch, context.n_batch)
        self._costs = costs or BatchCosts()
        self._favours_oldest, self._n_slow = False, 0

    def add(self, request: Request) -> Sequence:
        self.context.check_can_generate()
        sequence = Sequence(request, self.context)
        self.resume(sequence)
        return sequence

    def resume(self, sequence: Sequence) -> None:
        """A finished one gets one more step."""
        if sequence not in self._scheduler.sequences:
            self._scheduler.sequences.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)

    def run(self, sequence: Sequence) -> Generator[Event | Delta, None, None]:
        """The events of one that has the engine to itself."""
        try:
            while not sequence.is_finished:
                self.step()
                yield from sequence.events()
        finally:
            self.abort(sequence)

    def step(self) -> None:
        """Afterwards, each sequence's `events` tell what is new. A failure stays with its own."""
        scheduler = self._scheduler
        scheduler.schedule()
        pending = []
        for sequence, slot in scheduler.running.items():
            with _failing(sequence):
                if self.n_slots > 1 and not sequence.is_ready(len(scheduler.running) == 1):
                    continue
                trace = sequence.trace
                logits = slot.seek(sequence.tokens[: sequence.position])
                if trace.cached_tokens is None:
                    trace.cached_tokens = len(slot.tokens)
                if logits is None:
                    pending.append((sequence, slot))
                else:
                    self._hand(sequence, logits)
        if self.n_slots > 1 and (slow := self.context.vocab.grammars.n_slow) != self._n_slow:
            self._n_slow = slow
            self.context.leave_cores(slow)
        if pending:
            began = time.perf_counter()
            self._decode(self._with_drafts(self._batch(pending)), began)
        for sequence in [each for each in scheduler.running if each.is_finished]:
            scheduler.remove(sequence)

    def _batch(self, pending: list[tuple[Sequence, Slot]]) -> list[_Chunk]:
        """Answers under way come first. Then, in turns, the shortest prompt or the oldest."""
        context, chunks = self.context, []
        left = {sequence: len(sequence.tokens) - len(slot.tokens) for sequence, slot in pending}
        answers = sum(count == 1 for count in left.values())
        room = min(answers + self._prefill_tokens[answers > 0], context.n_batch)
        outputs = context.max_outputs
        self._favours_oldest = by_age = not self._favours_oldest
        ages = {sequence: at + 2 for at, sequence in enumerate(self._scheduler.sequences)}
        places = {
            each: ages[each] if by_age and count > 1 else count for each, count in left.items()
        }
        for sequence, slot in sorted(pending, key=lambda pair: places[pair[0]]):
            if room <= 0:
                break
            start, wanted = len(slot.tokens), sequence.position - 1
            end = min(start + room, wanted + max(outputs, 1))
            if start < (settled := slot.settled_length(sequence.n_prompt)):
                end = min(end, settled)
            tokens = sequence.tokens[start:end].tolist()
            if sequence.begins_trial and start < len(sequence.own_tokens):
                slot.expect_draft()
            chunks.append(
                _Chunk(sequence, slot, start, tokens, max(start + len(tokens) - wanted, 1))
            )
            room, outputs = room - len(tokens), outputs - chunks[-1].n_outputs
        return chunks

    def _with_drafts(self, chunks: list[_Chunk]) -> list[_Chunk]:
        """As much of each answer's guess as makes the whole batch quicker."""
        context, drafted = self.context, []
        size = sum(len(chunk.tokens) for chunk in chunks)
        outputs = sum(chunk.n_outputs for chunk in chunks)
        room = min(
            context.n_batch - size, context.max_outputs - outputs, self._scheduler.spare_cells
        )
        useful = float(size)
        for chunk in chunks:
            sequence, answer = chunk.sequence, chunk.sequence.answer
            is_decoding = len(chunk.tokens) == 1 and chunk.start + 1 == len(sequence.tokens)
            if is_decoding and sequence.trace.prefilled and (drafter := sequence.drafter):
                tokens, chances = list[int](), list[float]()
                with _failing(sequence):
                    left = max(answer.max_tokens - len(answer) - 1, 0)
                    tokens, chances = drafter.propose(sequence.tokens, left)
                del chances[max(min(room, context.n_ctx - len(sequence.tokens)), 0) :]
                if length := self._costs.best_length(chances, size, useful, context.is_recurrent):
                    chunk.slot.expect_draft()
                    sequence.expect_draft()
                    tokens = chunk.tokens + tokens[:length]
                    chunk = replace(chunk, tokens=tokens, n_outputs=len(tokens))
                    size, room = size + length, room - length
                    useful += sum(chances[:length])
            drafted.append(chunk)
        return drafted

    def _decode(self, chunks: list[_Chunk], began: float | None = None) -> None:
        try:
            rows = self.context.decode([entry for chunk in chunks for entry in chunk.entries()])
        except Exception as error:
            if len(chunks) == 1:
                chunks[0].sequence.error = error
                return
            # Find whose fault it was. A part of the batch may have been read.
            for chunk in chunks:
                if self.context.truncate(chunk.slot.seq_id, chunk.start):
                    self._decode([chunk])
            return
        # Outside exact mode a batch's size changes its bits, so it must not depend on a clock.
        if began and self.context.is_exact and len(chunks) == 1:
            (chunk,) = chunks
            if chunk.sequence.trace.prefilled and chunk.n_outputs == len(chunk.tokens):
                self._costs.record(chunk.n_outputs, time.perf_counter() - began)
        for chunk in chunks:
            own, rows = rows[: chunk.n_outputs], rows[chunk.n_outputs :]
            with _failing(chunk.sequence):
                chunk.slot.record(chunk.start, chunk.tokens, own[-1], chunk.sequence.n_prompt)
                self._advance(chunk, own)

    def _advance(self, chunk: _Chunk, rows: Logits) -> None:
        """Through the rows, for as long as the sequence's own tokens are those that were read."""
        sequence = chunk.sequence
        first, trace = len(chunk.tokens) - len(rows), sequence.trace
        known = len(sequence.tokens)
        trace.drafted += max(chunk.start + len(chunk.tokens) - known, 0)
        for at, row in enumerate(rows, first):
            position = chunk.start + at + 1
            is_due = (
                sequence.position == position and sequence.tokens[position - 1] == chunk.tokens[at]
            )
            if not is_due or (at > first and (sequence.is_finished or sequence.was_rewound)):
                return
            if position > known:
                trace.accepted += 1
                sequence.finalize_all()
            self._hand(sequence, row)

    def _hand(self, sequence: Sequence, logits: Logits) -> None:
        sequence.advance(logits)
        if sequence.has_question:
            asker = sequence.request.guard.side_questions
            assert asker
            sequence.hear(*asker.ask(self.context, sequence.user_request))


@contextmanager
def _failing(sequence: Sequence) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        sequence.error = error
