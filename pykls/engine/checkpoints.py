"""Saved states of memory that cannot drop its tail: recurrent, hybrid, or a short window."""

from dataclasses import dataclass

from pykls.backend.arrays import Logits
from pykls.backend.state import Bytes

INTERVAL = 128  # tokens; within a prompt, one batch
MOST = 32
_FEWEST = 5
_MOST_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Checkpoint:
    length: int
    state: Bytes
    logits: Logits
    marks: set[str]  # the latest with each mark is never thinned out


class Checkpoints:
    """Along the tokens in one slot, dense near their end and sparse far back."""

    def __init__(self, n_slots: int = 1) -> None:
        self._most_bytes = _MOST_BYTES // n_slots
        self._saved: list[Checkpoint] = []
        self.before_draft: tuple[int, Bytes] | None = None  # a length, and the state there

    def copy_from(self, other: "Checkpoints") -> None:
        self._saved, self.before_draft = list(other._saved), other.before_draft

    def __len__(self) -> int:
        return len(self._saved)

    def forget_after(self, length: int) -> None:
        while self._saved and self._saved[-1].length > length:
            self._saved.pop()
        if self.before_draft and self.before_draft[0] > length:
            self.before_draft = None

    def latest(self, length: int, mark: str | None = None) -> Checkpoint | None:
        """The best one to go on from, given that `length` tokens stay."""
        usable = (each for each in reversed(self._saved) if mark is None or mark in each.marks)
        return next((each for each in usable if each.length <= length), None)

    def is_due(self, length: int) -> bool:
        return length - (self._saved[-1].length if self._saved else 0) >= INTERVAL

    def add(self, checkpoint: Checkpoint) -> None:
        self._saved.append(checkpoint)
        while len(self) > min(MOST, max(_FEWEST, self._most_bytes // len(checkpoint.state))):
            del self._saved[self._least_useful()]

    def _least_useful(self) -> int:
        saved = self._saved
        needed = {mark: at for at, each in enumerate(saved) for mark in each.marks}.values()

        def gap_for_its_age(at: int) -> float:
            gap = saved[at + 1].length - (saved[at - 1].length if at else 0)
            return gap / (saved[-1].length - saved[at].length + 1)

        return min((at for at in range(len(saved) - 1) if at not in needed), key=gap_for_its_age)
