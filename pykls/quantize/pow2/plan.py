"""What will happen to each tensor."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type

from pykls.gguf.header import data_bytes, is_quantized
from pykls.gguf.shards import ModelFile, TensorRef
from pykls.quantize.importance import Importance, read_importance
from pykls.quantize.pow2.encoder import ENCODED_TYPES
from pykls.quantize.pow2.scales import has_power_of_two_scales
from pykls.quantize.pow2.source import check_precision, check_source

# "kept" has power-of-two scales already, "unscaled" is a float type, and "skipped" has no encoder.
Action = Literal["requantized", "kept", "unscaled", "skipped"]

# The smallest types that keep the quality: the first if the rows suit a k-quant, else the second.
_PROMOTIONS: dict[int, tuple[Type, Type]] = {
    Type.Q4_0: (Type.Q4_K, Type.Q5_0),
    Type.Q4_1: (Type.Q4_K, Type.Q5_0),
    Type.IQ4_NL: (Type.Q4_K, Type.Q5_0),
    Type.Q5_0: (Type.Q5_K, Type.Q8_0),
    Type.Q5_1: (Type.Q5_K, Type.Q8_0),
}
# Without a source the new error adds to the old, so a type must fit the old grid or be far finer.
_PROMOTIONS_WITHOUT_SOURCE: dict[int, tuple[Type, Type]] = {
    Type.Q4_0: (Type.Q4_K, Type.Q8_0),
    Type.Q4_1: (Type.Q4_K, Type.Q8_0),
    Type.IQ4_NL: (Type.Q6_K, Type.Q8_0),
    Type.Q5_0: (Type.Q6_K, Type.Q8_0),
    Type.Q5_1: (Type.Q8_0, Type.Q8_0),
}
_VOCABULARY_TENSORS = ("token_embd.weight", "output.weight")


@dataclass(frozen=True)
class Step:
    ref: TensorRef
    action: Action
    new_type: int
    promoted_type: int  # what promotion makes of it, whether or not that was asked for
    source: TensorRef | None = None
    importance: Importance | None = None

    def growth(self, new_type: int) -> int:
        """In bytes, if the tensor took this type."""
        return data_bytes(new_type, self.ref.tensor.elements) - self.ref.tensor.known_bytes


@dataclass(frozen=True)
class Plan:
    model: ModelFile
    steps: dict[str, Step]
    inputs: list[Path]

    @property
    def work(self) -> list[Step]:
        return [step for step in self.steps.values() if step.action == "requantized"]

    @property
    def size_bytes(self) -> int:
        """Of the output, give or take padding and a dropped table."""
        return self.model.size_bytes + sum(step.growth(step.new_type) for step in self.work)

    @property
    def new_file_type(self) -> LlamaFileType | None:
        """Of the type that holds most of the layers' weights, if promotion changed which."""
        before, after = Counter[int](), Counter[int]()
        quantized = [step for step in self.steps.values() if step.action != "unscaled"]
        layers = [step for step in quantized if step.ref.name not in _VOCABULARY_TENSORS]
        for step in layers or quantized:
            before[step.ref.tensor.ggml_type] += step.ref.tensor.elements
            after[step.new_type] += step.ref.tensor.elements
        (old, _), (new, _) = before.most_common(1)[0], after.most_common(1)[0]
        if old == new:
            return None
        names = LlamaFileType.__members__
        return names.get(f"MOSTLY_{Type(new).name}") or names.get(f"MOSTLY_{Type(new).name}_S")


def make_plan(
    model: ModelFile,
    source: ModelFile | None = None,
    imatrix: Path | None = None,
    promote: bool = False,
) -> Plan:
    """Raises ValueError if the files do not belong together."""
    if not model.quantized_tensors:
        raise ValueError(
            f"{model.path} has no quantized tensors; quantize it first and pass it as --source, "
            "or run `pykls convert --pow2` on its safetensors"
        )
    if source:
        check_source(model, source)
    importance = read_importance(imatrix) if imatrix else {}
    if imatrix and importance.keys().isdisjoint(model.tensors):
        raise ValueError(f"{imatrix} is for another model: it names no tensor of {model.path}")
    steps = {
        name: _step(ref, source.tensors[name] if source else None, importance.get(name), promote)
        for name, ref in model.tensors.items()
    }
    inputs = [shard.path for file in (model, source) if file for shard in file.shards]
    return Plan(model, steps, inputs + list({entry.path for entry in importance.values()}))


def _step(
    ref: TensorRef, source: TensorRef | None, importance: Importance | None, promote: bool
) -> Step:
    old_type = ref.tensor.ggml_type
    if old_type not in ENCODED_TYPES:
        return Step(ref, "skipped" if is_quantized(old_type) else "unscaled", old_type, old_type)
    promoted = _promotion(ref, bool(source))
    new_type = promoted if promote else old_type
    if has_power_of_two_scales(ref):
        # Such a Q5_0 may have been promoted already, and a second pass must change nothing.
        may_be_promoted = (old_type, new_type) == (Type.Q5_0, Type.Q8_0)
        if new_type == old_type or may_be_promoted or not (source and ref.tensor.elements):
            return Step(ref, "kept", old_type, old_type)
    if source:
        check_precision(ref, source)
    if importance:
        importance.check(ref.tensor)
    return Step(ref, "requantized", new_type, promoted, source, importance)


def _promotion(ref: TensorRef, has_source: bool) -> int:
    table = _PROMOTIONS if has_source else _PROMOTIONS_WITHOUT_SOURCE
    fitting = (
        candidate
        for candidate in table.get(ref.tensor.ggml_type, ())
        if ref.tensor.shape4[0] % GGML_QUANT_SIZES[candidate][0] == 0
    )
    return next(fitting, ref.tensor.ggml_type)
