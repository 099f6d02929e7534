"""Which sequences run, and in which slots."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pykls.backend.arrays import Tokens
from pykls.backend.context import Context
from pykls.engine.request import Requester
from pykls.engine.sequence import Sequence
from pykls.engine.slot import Slot, shared_length
from pykls.sampling.logprobs import Logprob

# Copying a token's memory takes a small part of the time that reading it does.
_COPIES_PER_READ = 32
_FEWEST_COPIED = 16
# The next turn may part from a prompt this far before its end, at a <think> for one.
_PROMPT_TAIL = 4
_SPARE_CELLS = 256
# Saving a cell that lies among other sequences' takes as long as attending to it so many times.
_READS_PER_SAVE = 512


class _SlotPrompt(NamedTuple):
    """A slot's latest."""

    tokens: Tokens
    logprobs: list[Logprob]  # as far as they are known
    n_top: int | None
    cache_key: object = None


def _cache_key(sequence: Sequence) -> object:
    return sequence.request.requester.cache_key


class Scheduler:
    """Serves each requester's first sequence in the order of arrival, then their second ones.

    A sequence runs if it fits beside those before it. Attention spans all cells in use, whoever
    owns them. So idle slots are parked outside the context, once that is worth its cost.
    """

    def __init__(self, context: Context, slots: list[Slot], cache_bytes: int) -> None:
        self.sequences: list[Sequence] = []
        self.running: dict[Sequence, Slot] = {}
        self.spare_cells = 0  # that the next step has for drafts
        self._context = context
        self._idle = slots  # the least recently used first
        self._cache_bytes = cache_bytes
        self._prompts = dict.fromkeys(slots, _SlotPrompt(np.empty(0, dtype=np.intc), [], None))
        self._dues = dict.fromkeys(slots, 0.0)  # what parking would cost, in scattered cells
        self._peak_cells = 0

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.sequences:
            self.sequences.remove(sequence)
        self._release(sequence)

    def schedule(self) -> None:
        """Settle `running` for the next step."""
        room, admitted, starting = self._context.n_cells, list[Sequence](), list[Sequence]()
        n_slots = len(self._idle) + len(self.running)
        for sequence in self._in_turn():
            cells = len(sequence.tokens)
            fits = (cells <= room or not admitted) and len(admitted) < n_slots
            if sequence.request.requester.is_paused or not fits:
                self._release(sequence)
                continue
            admitted.append(sequence)
            if sequence not in self.running:
                if self._awaits_prefix(sequence, starting):
                    continue
                starting.append(sequence)
            room -= cells
        for sequence in starting:
            self._start(sequence)
        if self.running and self._context.is_unified:
            room -= self._park(room)
        self.spare_cells = room
        for sequence, slot in self.running.items():
            if slot.parked:
                slot.unpark(shared_length(slot.tokens, sequence.tokens))

    def _in_turn(self) -> list[Sequence]:
        ranks = defaultdict[Requester, Iterator[int]](itertools.count)
        return sorted(self.sequences, key=lambda each: next(ranks[each.request.requester]))

    def _release(self, sequence: Sequence) -> None:
        if slot := self.running.pop(sequence, None):
            self._idle.append(slot)

    def _awaits_prefix(self, sequence: Sequence, starting: list[Sequence]) -> bool:
        """Whether another is about to read most of its prompt, which it can then copy."""
        for other in (*self.running, *starting):
            if other.trace.prefilled or other.is_slow or _cache_key(other) != _cache_key(sequence):
                continue
            read = len(self.running[other].tokens) if other in self.running else 0
            shared = shared_length(other.tokens, sequence.tokens)
            if shared >= max(sequence.n_prompt // 2, read + _FEWEST_COPIED):
                return True
        return False

    def _start(self, sequence: Sequence) -> None:
        """In the slot that matches best if that loses nothing, else in the stalest, by a copy."""
        tokens, slots = sequence.tokens, (*self._idle, *self.running.values())
        key = _cache_key(sequence)
        own = [slot for slot in slots if self._prompts[slot].cache_key == key]
        shared = {slot: shared_length(slot.tokens, tokens) * (slot in own) for slot in slots}
        best = max(slots, key=shared.__getitem__)
        earlier = self._prompts[best]
        n_prompt = len(earlier.tokens)
        continues = shared[best] >= max(n_prompt - _PROMPT_TAIL, n_prompt // 2 + 1)
        slot = best if continues and best in self._idle else self._idle[0]
        gain = shared[best] - shared[slot]
        if gain >= max(_FEWEST_COPIED, len(best.tokens) // _COPIES_PER_READ):
            slot.copy_from(best, shared[best])
        elif slot not in own or (
            shared[slot] < len(slot.tokens) // _COPIES_PER_READ and slot.parked
        ):
            slot.clear()
        self._dues[slot] = min(self._dues[slot], shared[slot])
        self._idle.remove(slot)
        self.running[sequence] = slot

        request, scored = sequence.request, sequence.prompt_logprobs
        prompt = tokens[: sequence.n_prompt]
        is_alike = best in own and request.logprobs == earlier.n_top
        if request.prompt_logprobs and is_alike and not scored:
            scored += earlier.logprobs[: max(shared_length(earlier.tokens, prompt) - 1, 0)]
        self._prompts[slot] = _SlotPrompt(prompt, scored, request.logprobs, key)
        sequence.trace.started = sequence.trace.started or time.perf_counter()

    def _park(self, free_cells: int) -> int:
        """A slot goes once it has cost the others what saving it does. Gives the cells kept."""
        room, left = self._cache_bytes, 0
        for slot in reversed(self._idle):
            self._dues[slot] -= len(slot.tokens) / _READS_PER_SAVE
            if self._dues[slot] > 0 and not slot.parked and left + len(slot.tokens) <= free_cells:
                left += len(slot.tokens)
                continue
            if not slot.park(room):
                slot.clear()
            room, self._dues[slot] = room - (slot.parked.nbytes if slot.parked else 0), 0
        cells = self._context.n_cells - free_cells
        if len(self.running) > 1:
            self._peak_cells = max(self._peak_cells, cells)
            for slot in self.running.values():
                self._dues[slot] += 1
        elif not left and self._peak_cells > cells * 5 // 4 + _SPARE_CELLS:
            # The last one left is spread over cells that the others have given back.
            next(iter(self.running.values())).park(self._cache_bytes)
            self._peak_cells = 0
        return left
