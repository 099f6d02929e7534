"""How much text a model should see, and how much memory that takes."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from pykls._native import lib
from pykls.backend.stages import LOOKUP, Stages
from pykls.gguf.shards import ModelFile
from pykls.quantize.allocation.costs import LENGTH, WINDOWS
from pykls.quantize.gptq.walk import aims_at_outputs
from pykls.quantize.text import FEWEST_TOKENS, WINDOW_TOKENS

MOST_TOKENS = 2**22

_TOKENS_FOR_A_COLUMN = 3
_LEAST_USUAL_TOKENS = 16384
_PROGRAM_BYTES = 400e6
_SECONDS, _SECONDS_IN_BF16 = 9e-11, 3.3e-11  # for each weight and token of one file
_ROUNDING_SECONDS = 3e-7  # for each weight of one file
_WRITING_SHARE, _PROBING_SHARE = 0.35, 0.3  # of that
_SQUARE_MATRICES = 3  # two factors of H, and the drift


def cpu_seconds(weights: int, tokens: int, files: int, measured: int, writes: bool) -> int:
    """On a current processor, if the costs of so many tensors are `measured`."""
    passes = files + _WRITING_SHARE * writes
    probed = measured / 2 * WINDOWS * LENGTH * _PROBING_SHARE
    seconds = _SECONDS_IN_BF16 if lib.pykls_has_bf16() else _SECONDS
    return round(weights * (seconds * (passes * tokens + probed) + files * _ROUNDING_SECONDS))


def usual_tokens(stages: Stages) -> int:
    widest = max((each.input.shape[0] for each in stages.all if each.op != LOOKUP), default=0)
    return max(_LEAST_USUAL_TOKENS, _TOKENS_FOR_A_COLUMN * widest // WINDOW_TOKENS * WINDOW_TOKENS)


@dataclass(frozen=True)
class Memory:
    """In bytes. The model's file is mapped too, but the system can drop its pages at any time."""

    fixed: float
    each_token: float

    def needed(self, tokens: int) -> float:
        return self.fixed + tokens * self.each_token

    def check(self, tokens: int) -> None:
        free = free_memory()
        if self.needed(tokens) <= free:
            return
        fitting = int(0.95 * free - self.fixed) // int(self.each_token) // 1024 * 1024
        cure = f"use --tokens {fitting}, or " if fitting >= FEWEST_TOKENS else ""
        raise MemoryError(
            f"quantizing on {tokens:,} tokens needs about {self.needed(tokens) / 1e9:.1f} GB of "
            f"memory, and {free / 1e9:.1f} GB are free; {cure}close other programs"
        )


def memory(model: ModelFile, stages: Stages, length: int, threads: int) -> Memory:
    fixed, each_window, weights_before = 0.0, 0, 0
    for stage, following in zip(stages.all, [*stages.all[1:], None], strict=True):
        if stage.op == LOOKUP:
            continue
        source = stage.state_bytes
        if following and aims_at_outputs(stage):
            source = following.state_bytes + stage.products[0].size
        each_window = max(each_window, stage.state_bytes + source)
        # The last stage's weights are never all floats at once.
        weights = sum(model.tensors[n].tensor.elements for n in stage.names) * (
            4 if following else 2
        )
        columns = stage.input.shape[0]
        passing = sum(
            node.size for node in stage.products + stage.steps if node.owner == node.number
        )
        solving = 4 * columns * (_SQUARE_MATRICES * columns + 8 * length) + 2 * weights
        advancing = 2 * (weights + weights_before) + (2 * threads * passing if following else 0)
        fixed, weights_before = max(fixed, solving, advancing), weights
    return Memory(_PROGRAM_BYTES + fixed, each_window / length)


def free_memory() -> int:
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which psutil does not see
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    return free
