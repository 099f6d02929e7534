"""Runs many answers to one prompt for little more than the cost of the first.

The logits after every prefix are saved, and so is the model's memory of the first answer. A later
answer is handed saved logits for as long as it follows a known path, and reaches the model only
where it leaves one. In exact mode its tokens are those of a run of its own.
"""

import hashlib
import pickle
from collections.abc import Generator, Iterable
from pathlib import Path

import numpy as np

from pykls.backend import state
from pykls.backend.arrays import Logits, Tokens
from pykls.backend.context import Context, Entry
from pykls.engine.slot import Slot, shared_length
from pykls.sampling.logprobs import best_tokens, log_sum_exp

# Yields tokens, and is sent the logits that follow them.
Script = Generator[Tokens, Logits, None]

_KEPT = 64  # of a row. Samplers keep 40, and the others share the rest of the mass
_COPY_GAIN = 2


class Stage:
    """What is known of the answers to one prompt."""

    def __init__(self, path: Path, context: Context) -> None:
        self._rows_path, self._memory_path = path.with_suffix(".rows"), path.with_suffix(".memory")
        self._rows: dict[bytes, tuple[Tokens, Logits, float]] = {}
        self._n_vocab = context.vocab.n_tokens
        self.first = Slot(context, 0)  # only ever parked
        if self._rows_path.exists():
            self._rows = pickle.loads(self._rows_path.read_bytes())
        if self._memory_path.exists():
            self.first.tokens, self.first.parked = pickle.loads(self._memory_path.read_bytes())

    def logits(self, tokens: Tokens) -> Logits | None:
        if (row := self._rows.get(_key(tokens))) is None:
            return None
        best, values, others = row
        logits = np.full(self._n_vocab, others, dtype=np.float32)
        logits[best] = values
        return logits

    def learn(self, tokens: Tokens, logits: Logits) -> None:
        best, rest = best_tokens(logits, _KEPT), logits.copy()
        rest[best] = logits.min()
        others = log_sum_exp(rest) - np.log(len(rest))
        self._rows[_key(tokens)] = best, logits[best], float(others)

    def save(self) -> None:
        _write(self._rows_path, self._rows)

    def keep_memory(self, context: Context, slot: Slot) -> None:
        if not self.first.parked and len(slot.tokens):
            self.first.tokens = slot.tokens
            self.first.parked = state.save(context, slot.seq_id, len(slot.tokens))
            _write(self._memory_path, (self.first.tokens, self.first.parked))


def _key(tokens: Tokens) -> bytes:
    return hashlib.blake2b(tokens.tobytes(), digest_size=12).digest()


def _write(path: Path, value: object) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(value))
    partial.replace(path)


class _Player:
    def __init__(self, stage: Stage, script: Script) -> None:
        self.stage, self._script = stage, script
        self.wanted = next(script, None)
        self.go_on()

    def go_on(self) -> None:
        """Until it wants logits that are not known."""
        while self.wanted is not None and (logits := self.stage.logits(self.wanted)) is not None:
            try:
                self.wanted = self._script.send(logits)
            except StopIteration:
                self.wanted = None


def rehearse(context: Context, n_slots: int, scripts: Iterable[tuple[Stage, Script]]) -> None:
    """Several at once, each in a slot."""
    slots = [Slot(context, seq_id) for seq_id in range(n_slots)]
    waiting = (_Player(*each) for each in scripts)
    playing: dict[Slot, _Player] = {}
    while True:
        # One alone reads the first prompt, whose beginning the others copy.
        for slot in slots if len(slots[0].tokens) else slots[:1]:
            if slot not in playing:
                if not (player := next((e for e in waiting if e.wanted is not None), None)):
                    break
                playing[slot] = player
        if not playing:
            return
        entries: list[Entry] = []
        batches: dict[Slot, list[int]] = {}
        for slot, player in playing.items():
            assert player.wanted is not None
            _seek(slot, player.wanted, [player.stage.first, *slots])
        for slot, player in playing.items():
            assert player.wanted is not None
            start = len(slot.tokens)
            batch = player.wanted[start : start + context.n_batch - len(entries)].tolist()
            last = start + len(batch) - 1
            entries += [(each, at, slot.seq_id, at == last) for at, each in enumerate(batch, start)]
            batches |= {slot: batch} if batch else {}
        for (slot, batch), logits in zip(batches.items(), context.decode(entries), strict=True):
            player = playing[slot]
            slot.record(len(slot.tokens), batch, logits, 0)
            player.stage.learn(slot.tokens, logits)
            player.go_on()
            wanted = player.wanted
            if wanted is None or shared_length(slot.tokens, wanted) < len(slot.tokens):
                player.stage.keep_memory(context, slot)
                player.stage.save()
            if wanted is None:
                del playing[slot]


def _seek(slot: Slot, tokens: Tokens, others: list[Slot]) -> None:
    shared = {each: shared_length(each.tokens, tokens) for each in (slot, *others)}
    best = max(shared, key=shared.__getitem__)
    if shared[best] >= shared[slot] + _COPY_GAIN:
        slot.copy_from(best, shared[best])
        slot.unpark(shared[best])
    slot.seek(tokens)
