"""Stock quantization, as llama-quantize does it."""

import io
import os
import pickle
import re
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gguf import LlamaFileType
from tqdm import tqdm

from pykls.backend.arrays import Floats
from pykls.backend.children import child_command
from pykls.gguf.header import TYPE_NAMES

FLOAT_TYPES = ("F32", "F16")
# The types that ggml makes without an importance matrix.
QUANTIZED_TYPES = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
TYPES = (*FLOAT_TYPES, "BF16", *QUANTIZED_TYPES)
POW2_TYPES = tuple(name for name in QUANTIZED_TYPES if name != "IQ4_XS")
# Those that it makes only with one, or badly without.
SMALLEST_TYPES = (
    *("Q2_K_S", "IQ3_M", "IQ3_S", "IQ3_XS", "IQ3_XXS"),
    *("IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"),
)

TYPE_NUMBERS = {name.upper(): number for number, name in TYPE_NAMES.items()}

_BEGUN = re.compile(r"\[ *(\d+)/ *(\d+)\] ")
_PLANNED = re.compile(r"^\[ *\d+/ *\d+\] (.+?) +- \[.* -> .* \((\w+)\)$", re.MULTILINE)


def checked_type(name: str, pow2: bool = False) -> str:
    types, how = (POW2_TYPES, " with --pow2") if pow2 else (TYPES, "")
    if name.upper() not in types:
        raise ValueError(f"cannot convert to {name}{how}; the types are {', '.join(types)}")
    return name.upper()


def file_type(name: str) -> LlamaFileType:
    return LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"]


@dataclass(frozen=True)
class Mix:
    """One of llama-quantize's types, and the tensors that depart from it."""

    name: str
    types: Mapping[str, int] = field(default_factory=dict)


def quantize(
    source: Path,
    target: Path,
    mix: Mix | str,
    importance: Mapping[str, Floats] | None = None,
    threads: int = 0,
    label: str | None = None,
    keep_split: bool = False,
) -> None:
    """With a `label`, a terminal shows the progress. Shards take `target` as their stem."""
    with tqdm(desc=label, unit=" tensors", disable=None if label else True) as progress:

        def follow(line: str) -> None:
            if begun := _BEGUN.match(line):
                progress.total = int(begun[2])
                progress.update(int(begun[1]) - progress.n)

        mix = Mix(mix) if isinstance(mix, str) else mix
        _run(source, target, mix, importance, follow, nthread=threads, keep_split=keep_split)


def planned_types(source: Path, scratch: Path, mix: Mix) -> dict[str, int]:
    """The new type of each tensor that gets one. The mix is that for an importance matrix."""
    log = _run(source, scratch, mix, {}, dry_run=True)
    return {name: TYPE_NUMBERS[kind.upper()] for name, kind in _PLANNED.findall(log)}


def _run(
    source: Path,
    target: Path,
    mix: Mix,
    importance: Mapping[str, Floats] | None,
    follow: Callable[[str], None] = lambda line: None,
    **settings: int,
) -> str:
    """Returns llama.cpp's log."""
    settings |= {"ftype": int(file_type(mix.name)), "allow_requantize": True}
    overrides = [(f"^{re.escape(name)}$", kind) for name, kind in mix.types.items()]
    job = os.fsencode(source), os.fsencode(target), settings, overrides, importance
    command = child_command("quantize_worker")
    pipe, lines = subprocess.PIPE, []
    with subprocess.Popen(command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe) as child:
        assert child.stdin
        assert child.stderr
        try:
            with suppress(OSError):  # the pipe broke, and the log says why
                pickle.dump(job, child.stdin)
                child.stdin.flush()
            with io.TextIOWrapper(child.stderr, "utf-8", "replace") as printed:
                for line in printed:
                    lines.append(line)
                    follow(line)
            child.wait()
        finally:
            child.kill()
    log = "".join(lines)
    if child.returncode:
        # ggml does not say why a write failed. If the disk is to blame, this fails too, and says.
        with target.open("ab") as file:
            file.write(bytes(2**20))
        last_line = ["it was killed", *log.strip().splitlines()][-1]
        raise RuntimeError(f"ggml could not quantize to {mix.name}: {last_line}")
    return log
