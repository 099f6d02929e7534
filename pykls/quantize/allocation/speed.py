"""How long stock llama.cpp takes to decode a token, with given types."""

from collections.abc import Mapping

from gguf import GGMLQuantizationType as Type

from pykls.backend.stages import LOOKUP, Stages
from pykls.gguf.shards import ModelFile

# For each weight, on two cores of an x86 CPU. The quickest are those that llama.cpp repacks.
_PICOSECONDS = {
    14: (Type.Q2_K, Type.Q4_K, Type.Q4_0, Type.IQ4_NL),
    21: (Type.Q3_K,),
    23: (Type.IQ4_XS, Type.Q6_K),
    24: (Type.Q5_K,),
    25: (Type.Q4_1, Type.Q5_0),
    26: (Type.Q8_0, Type.IQ1_M),
    27: (Type.Q5_1, Type.IQ2_S, Type.IQ1_S),
    36: (Type.IQ3_XXS, Type.IQ2_XS, Type.IQ2_XXS),
    54: (Type.IQ3_S,),
}
_SECONDS = {int(kind): time * 1e-12 for time, kinds in _PICOSECONDS.items() for kind in kinds}
_LEAST_SPEED = 0.96  # of the peer's
_UNNOTICED_SECONDS = 0.01  # nobody reads that fast


class DecodingTime:
    def __init__(self, source: ModelFile, stages: Stages) -> None:
        self._read: dict[str, int] = {}  # the weights that a token needs
        for stage in (each for each in stages.all if each.op != LOOKUP):
            experts = stage.routing.shape[0] if stage.routing else 1
            for name in stage.names:
                tensor = source.tensors[name].tensor
                self._read[name] = tensor.elements // tensor.matrices * experts

    def seconds(self, name: str, kind: int) -> float:
        return self._read.get(name, 0) * _SECONDS[kind]

    def allowed(self, peer: Mapping[str, int], growth: float) -> float:
        """For a file that has `growth` times the bytes of one with the peer's types."""
        seconds = sum(self.seconds(name, kind) for name, kind in peer.items())
        return max(seconds * growth / _LEAST_SPEED, _UNNOTICED_SECONDS)
