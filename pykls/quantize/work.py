"""A folder in the cache that outlives an interrupted run, for the same command to find."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from pykls.evaluation.runner import Window
from pykls.gguf.atomic import atomic_output
from pykls.gguf.digest import sha256_of
from pykls.hub.cache import cache_folder
from pykls.hub.inventory import note_inputs
from pykls.quantize.allocation.costs import Costs
from pykls.quantize.text import Calibration

# Part of each folder's name, so that no release takes up work that it would misread.
_LAYOUT_VERSION = 3
_TEXT = "text"  # the first thing that is worth keeping
_COSTS = "costs"


@contextmanager
def work_folder(
    inputs: Sequence[Path], settings: object, say: Callable[[str], None]
) -> Iterator[Path]:
    """Removed at the end, unless the work was interrupted, or ran out of disk or memory."""
    versions = (_LAYOUT_VERSION, version("pykls"), version("llama-cpp-python"))
    key = hashlib.sha256(ascii((versions, sha256_of(inputs), settings)).encode()).hexdigest()[:16]
    folder = cache_folder() / "quantize" / key
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / "lock", blocking=False))
        except Timeout:
            raise OSError("another process is running the same quantization") from None
        note_inputs(folder, inputs)
        for killed in folder.rglob(".pykls-*"):
            shutil.rmtree(killed, ignore_errors=True)
        is_kept, is_resumed = False, (folder / _TEXT).exists()
        try:
            if is_resumed:
                say("Going on from an interrupted run.")
            yield folder
        except BaseException as error:
            if isinstance(error, ValueError):  # the same command would fail again
                if is_kept := is_resumed:
                    say(f"The earlier work is still in {folder}.")
            elif is_kept := (folder / _TEXT).exists():
                say(f"The same command will go on from here. The work so far is in {folder}.")
            raise
        finally:
            stack.close()
            if not is_kept:
                shutil.rmtree(folder, ignore_errors=True)


def save_costs(folder: Path, costs: Costs) -> None:
    with atomic_output(folder / _COSTS) as pending:
        pending.write_text(json.dumps(costs), encoding="ascii")


def load_costs(folder: Path) -> Costs | None:
    if not (path := folder / _COSTS).exists():
        return None
    saved = json.loads(path.read_bytes())
    return {name: {int(kind): cost for kind, cost in each.items()} for name, each in saved.items()}


def save_text(folder: Path, text: Calibration) -> None:
    parts = [[window.tolist() for window in part] for part in (text.fit, text.tune)]
    judge = [(window.tokens.tolist(), window.first) for window in text.judge]
    with atomic_output(folder / _TEXT) as pending:
        pending.write_text(json.dumps([*parts, judge]), encoding="ascii")


def load_text(folder: Path) -> Calibration | None:
    if not (path := folder / _TEXT).exists():
        return None
    fit, tune, judge = json.loads(path.read_bytes())
    return Calibration(
        list(np.array(fit, np.intc)),
        list(np.array(tune, np.intc)),
        [Window(np.array(each, np.intc), first, at) for at, (each, first) in enumerate(judge)],
    )
