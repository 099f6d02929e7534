"""Each goal's tensor types, and the mix of llama.cpp's that its file has to beat."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from pykls.backend.llama_quantize import Mix, planned_types
from pykls.gguf.header import data_bytes, type_name
from pykls.gguf.shards import ModelFile
from pykls.quantize.allocation.choice import LADDER, choose_in_time, types_for
from pykls.quantize.allocation.costs import Costs
from pykls.quantize.allocation.speed import DecodingTime
from pykls.quantize.goals import Goal, mix_name

_ADDED_METADATA_BYTES = 1024


class Mixes:
    def __init__(self, source: ModelFile, pinned: Mapping[str, int], scratch: Path) -> None:
        self._source, self._pinned = source, pinned
        self.weights = sum(ref.tensor.elements for ref in source.tensors.values())
        self.overhead = sum(each.data_start for each in source.shards) + _ADDED_METADATA_BYTES
        self.planned = cache(lambda name: planned_types(source.path, scratch, Mix(name, pinned)))

    def _bytes_of(self, name: str, kind: int) -> int:
        size = data_bytes(kind, self._source.tensors[name].tensor.elements)
        return size + -size % self._source.shards[0].alignment

    def size(self, types: Mapping[str, int]) -> int:
        """Of the tensors."""
        refs = self._source.tensors.items()
        return sum(
            self._bytes_of(name, types.get(name, ref.tensor.ggml_type)) for name, ref in refs
        )

    def budget(self, goal: Goal) -> int:
        """For the tensors."""
        if goal.size_bytes is not None:
            return goal.size_bytes - self.overhead
        if goal.bits_per_weight:
            return int(goal.bits_per_weight * self.weights / 8)
        return self.size(self.planned(goal.name))

    def useful(self, goal: Goal) -> int:
        """The most that the tensors can take of a budget."""
        return self.size(self.planned(LADDER[0] if goal.is_sized else goal.name))

    def file_size(self, goal: Goal) -> int:
        """At most."""
        return self.overhead + min(self.budget(goal), self.useful(goal))

    def label(self, types: Mapping[str, int], peer: Mix) -> str:
        """For `general.file_type`: the peer's name, unless most weights have another type."""

        def commonest(chosen: Mapping[str, int]) -> int:
            counts = Counter[int]()
            for name, kind in chosen.items():
                counts[kind] += self._source.tensors[name].tensor.elements
            return max(counts, key=counts.__getitem__, default=0)

        is_alike = (kind := commonest(types)) == commonest(self.planned(peer.name))
        return peer.name if is_alike else mix_name(type_name(kind))

    def peer(self, goal: Goal) -> Mix:
        """For a size, the best that fits."""
        names = LADDER if goal.is_sized else [goal.name]
        for name in names:
            if self.size(types := self.planned(name)) <= self.budget(goal):
                self._check_pins(types)
                return Mix(name, self._pinned)
        least = min(self.size(self.planned(name)) for name in names)
        megabytes, bits = (least + self.overhead) / 1e6, 8 * least / self.weights
        raise ValueError(
            f"{goal.name} is too small: this model needs {megabytes + 0.05:,.1f} MB at the least, "
            f"or {bits + 0.005:.2f} bits per weight"
        )

    def _check_pins(self, types: Mapping[str, int]) -> None:
        for name, wanted in self._pinned.items():
            tensor = self._source.tensors[name].tensor
            if name in types and types[name] != wanted:
                raise ValueError(
                    f"{name} cannot be {type_name(wanted)}, whose blocks do not fill its rows of "
                    f"{tensor.shape[0]:,}; Q4_0 to Q8_0 and IQ4_NL need a multiple of only 32"
                )

    def choices(self, goals: Sequence[Goal]) -> dict[str, list[int]]:
        peers = [self.planned(self.peer(goal).name) for goal in goals]
        used = {kind for each in peers for name, kind in each.items() if name not in self._pinned}
        free = (name for name in peers[0] if name not in self._pinned)
        return {n: kinds for n in free if (kinds := types_for(self._source.tensors[n], used))}

    def allocated(self, goal: Goal, costs: Costs, time: DecodingTime) -> dict[str, int]:
        peer, choices = self.peer(goal), self.choices([goal])
        types = self.planned(peer.name)
        costs = {name: {kind: each[kind] for kind in choices[name]} for name, each in costs.items()}
        others = self.size(types) - sum(self._bytes_of(name, types[name]) for name in costs)
        budget = self.budget(goal)
        allowed = time.allowed({name: types[name] for name in costs}, budget / self.size(types))
        return types | choose_in_time(costs, self._bytes_of, budget - others, time.seconds, allowed)
