"""One sequence of tokens, read in the ways that should make no difference."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pykls.backend.arrays import Logits
from pykls.backend.capture import capturing
from pykls.backend.context import Context
from pykls.backend.state import restore_checkpoint, save_and_restore_all, save_checkpoint
from pykls.evaluation.runner import Runner

CACHES = ("warm", "rewound", "restored with a hole")
_OTHER_SEQUENCE = 1


@dataclass(frozen=True)
class RunConfig:
    threads: int
    batch: int = 512
    cache: str = "cold"


@dataclass
class LogitHashes:
    """Hashes by position: of the logits, and of each layer's output if that was asked for."""

    rows: dict[int, bytes] = field(default_factory=dict)
    layers: dict[str, dict[int, bytes]] = field(default_factory=dict)


def fixed_tokens(count: int, n_vocab: int, salt: int = 0) -> list[int]:
    """The same on every machine, whatever its NumPy."""
    digests = (hashlib.sha256(b"%d %d" % (salt, at)).digest() for at in range(count))
    return [int.from_bytes(digest[:4], "little") % n_vocab for digest in digests]


def read(
    runner: Runner, tokens: list[int], way: RunConfig, with_layers: bool = False
) -> LogitHashes:
    reading, kept = LogitHashes(), [range(0)]

    def note_layer(name: str, values: Logits) -> None:
        if positions := kept[0]:
            hashes = map(_hash, values.reshape(len(positions), -1))
            reading.layers.setdefault(name, {}).update(zip(positions, hashes, strict=True))

    settings: dict[str, Any] = {"n_threads": way.threads}
    if with_layers:
        settings["cb_eval"] = capturing(r"l_out-\d+", note_layer)
    sequences = 2 if way.cache == "restored with a hole" else 1
    length = -(-len(tokens) // sequences)  # every way has the same size, on which LongRoPE depends
    with runner.context(length, sequences, way.batch, kv_unified=True, **settings) as context:
        for source, sequence, span in _plan(context, way.cache, tokens, runner.n_vocab):
            for start in range(0, len(span), way.batch):
                batch = span[start : start + way.batch]
                kept[0] = batch if source is tokens else range(0)
                entries = [(source[at], at, sequence, source is tokens) for at in batch]
                reading.rows.update(zip(kept[0], map(_hash, context.decode(entries)), strict=True))
    return reading


def _plan(
    context: Context, cache: str, tokens: list[int], n_vocab: int
) -> Iterator[tuple[Sequence[int], int, range]]:
    """Which tokens to read next, into which sequence. It edits the cache in between."""
    count = len(tokens)
    half, others = count // 2, fixed_tokens(count, n_vocab, salt=1)
    if cache == "cold":
        yield tokens, 0, range(count)
    elif cache == "warm":  # the context has served another prompt
        yield others, 0, range(half)
        context.truncate(0, 0)
        yield tokens, 0, range(count)
    elif cache == "rewound":
        yield tokens, 0, range(half)
        checkpoint = save_checkpoint(context, 0) if context.loses_past else None
        yield others, 0, range(half, min(half + 100, count))
        if checkpoint is not None:
            restore_checkpoint(context, 0, checkpoint)
        context.truncate(0, half)
        yield tokens, 0, range(half, count)
    else:  # later tokens come to lie before earlier ones, and a hole is left
        yield others, _OTHER_SEQUENCE, range(half)
        yield tokens, 0, range(half)
        context.truncate(_OTHER_SEQUENCE, 0)
        yield tokens, 0, range(half, half + half // 2)
        save_and_restore_all(context)
        yield tokens, 0, range(half + half // 2, count)


def _hash(row: Logits) -> bytes:
    return hashlib.sha256(row.astype("<f4", copy=False).data).digest()
