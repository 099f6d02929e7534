"""What the user asks of each file: a type or a size, and types for particular tensors."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from pykls.backend.llama_quantize import POW2_TYPES, QUANTIZED_TYPES, SMALLEST_TYPES, TYPE_NUMBERS
from pykls.gguf.shards import ModelFile

TYPES = (*QUANTIZED_TYPES, *SMALLEST_TYPES)
TENSOR_TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K", "IQ3_S", "IQ3_XXS", "Q2_K", "IQ2_S", "IQ2_XS", "IQ2_XXS"),
    *("IQ1_M", "IQ1_S"),
)

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?) ?(?:([KMGT])(I?))?B?", re.ASCII)
_MOST_BITS = 32


def mix_name(name: str) -> str:
    """llama-quantize takes a k-quant's own name for that of its medium mix."""
    return re.sub(r"^Q[345]_K$", r"\g<0>_M", name.upper())


@dataclass(frozen=True)
class Goal:
    name: str  # as in the file's
    size_bytes: int | None = None
    bits_per_weight: float | None = None

    @property
    def is_sized(self) -> bool:
        return (self.size_bytes, self.bits_per_weight) != (None, None)

    @classmethod
    def of_type(cls, name: str, pow2: bool) -> "Goal":
        types, how = (POW2_TYPES, " with --pow2") if pow2 else (TYPES, "")
        if (full := mix_name(name)) not in types:
            raise ValueError(f"cannot quantize to {name}{how}; the types are {', '.join(types)}")
        return cls(full)

    @classmethod
    def of_size(cls, size: int | str) -> "Goal":
        if not (found := _SIZE.fullmatch(str(size).strip().upper())):
            raise ValueError(f"a size is in bytes, or like 950MB, 1.1GB or 1GiB; got {size!r:.40}")
        number, prefix, binary = found.groups("")
        unit = (1024 if binary else 1000) ** ("KMGT".index(prefix) + 1 if prefix else 0)
        return cls(f"{number}{prefix}{binary.lower()}B", round(float(number) * unit))

    @classmethod
    def of_bits(cls, bits: float) -> "Goal":
        if not 0 < bits <= _MOST_BITS:
            raise ValueError(
                f"bits per weight must be above 0 and at most {_MOST_BITS}, got {bits}"
            )
        return cls(f"{bits:g}bpw", bits_per_weight=bits)


@dataclass(frozen=True)
class TensorTypes:
    """As llama-quantize's flags of these names."""

    tensor_type: Sequence[str] = ()  # each PATTERN=TYPE. The first that matches counts
    output_tensor_type: str | None = None
    token_embedding_type: str | None = None

    def of(self, source: ModelFile) -> dict[str, int]:
        matrices = [name for name, ref in source.tensors.items() if len(ref.tensor.shape) > 1]
        types: dict[str, int] = {}
        for given in reversed(self.tensor_type):
            pattern, _, kind = given.rpartition("=")
            try:
                found = [name for name in matrices if pattern and re.search(pattern, name, re.I)]
            except re.error as error:
                raise ValueError(f"--tensor-type {given} has a bad pattern: {error}") from None
            if not found:
                fault = "matches no matrix" if pattern else "must be like attn_v=Q6_K"
                raise ValueError(f"--tensor-type {given} {fault}")
            types |= dict.fromkeys(found, _number(kind))
        ends = {}
        if self.output_tensor_type and source.output_matrix:
            ends[source.output_matrix.name] = _number(self.output_tensor_type)
        if self.token_embedding_type:
            number = _number(self.token_embedding_type)
            if ends.setdefault("token_embd.weight", number) != number:
                raise ValueError(
                    "this model's output matrix is its embedding, so --output-tensor-type and "
                    "--token-embedding-type cannot differ"
                )
        return types | ends

    def flags(self) -> list[str]:
        given = [("--tensor-type", each) for each in self.tensor_type]
        given += [("--output-tensor-type", self.output_tensor_type or "")]
        given += [("--token-embedding-type", self.token_embedding_type or "")]
        return [f"{flag} {shlex.quote(value)}" for flag, value in given if value]


def _number(name: str) -> int:
    if name.upper() not in TENSOR_TYPES:
        raise ValueError(f"no tensor can have the type {name}; there are {', '.join(TENSOR_TYPES)}")
    return TYPE_NUMBERS[name.upper()]
