"""Results on disk, so that a run can be resumed."""

import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pykls.gguf.atomic import atomic_output

_Result = TypeVar("_Result")


class Work:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def once(self, name: str, inputs: object, compute: Callable[[], _Result]) -> _Result:
        """`inputs` prints as all that the result depends on."""
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
        path = self._folder / f"{name}-{digest}.pickle"
        if not path.exists():
            result = compute()
            with atomic_output(path) as pending:
                pending.write_bytes(pickle.dumps(result))
        kept: _Result = pickle.loads(path.read_bytes())
        return kept
