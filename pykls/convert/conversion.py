"""Safetensors to GGUF, one tensor at a time and without PyTorch."""

import math
import warnings
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import gguf
import numpy as np
from tqdm import tqdm

from pykls._text import shell_line
from pykls.backend.llama_quantize import FLOAT_TYPES, checked_type, file_type, quantize
from pykls.backend.model import trial_load
from pykls.backend.rounding import as_type
from pykls.convert.architectures import architecture_of
from pykls.convert.card import write_license, write_name_parts
from pykls.convert.checkpoint import (
    MODEL_CARD,
    Safetensors,
    read_json,
    warn_of_pooling,
    weight_files,
)
from pykls.convert.generation import GenerationConfig
from pykls.convert.plan import PlannedTensor, plan_tensors
from pykls.convert.vocabulary import Vocabulary
from pykls.gguf.atomic import atomic_output, check_free_space
from pykls.gguf.rewrite import check_not_input, check_replaceable
from pykls.gguf.shards import SOURCE_KEY

Result = TypeVar("Result")

_CLOSE_TYPES = ("Q8_0", "Q6_K")  # which lose little even so


def convert(
    folder: Path,
    output: Path,
    type_name: str,
    model_name: str,
    repository: str | None = None,
    requantize: Callable[[Path, Path, Path], Result] | None = None,
) -> Result | None:
    """Write the model in `folder` to `output`, which is left as it was if anything fails.

    `requantize` gets ggml's quantized file, the unquantized one, and the path to write.
    """
    type_name = checked_type(type_name)
    architecture = architecture_of(read_json(folder / "config.json"))
    warn_of_pooling(folder)
    checkpoint = Safetensors.open(folder)
    inputs = [*folder.glob("*.json"), *folder.glob("*.jinja"), *folder.glob(MODEL_CARD)]
    check_not_input(output, inputs + [folder / name for name in weight_files(folder)])
    check_replaceable(output)

    # BF16 has a wider range than F16, so it is made from F32.
    float_type = "F32" if type_name in ("F32", "BF16") else "F16"
    plan = plan_tensors(checkpoint, architecture, float_type)
    float_bytes = sum(tensor.size_bytes for tensor in plan)
    quantized_copies = (type_name not in FLOAT_TYPES) + bool(requantize)
    check_free_space(output, float_bytes + quantized_copies * float_bytes * 3 // 5)

    generation = GenerationConfig(folder)
    end_tokens = generation.end_tokens(architecture.config.values, architecture.vocabulary_size)
    vocabulary = Vocabulary(folder, architecture, end_tokens)

    with atomic_output(output) as pending:
        unquantized = pending if type_name in FLOAT_TYPES else pending.with_name("unquantized")
        writer = gguf.GGUFWriter(unquantized, gguf.MODEL_ARCH_NAMES[architecture.kind])
        writer.add_name(vocabulary.fitting_name(model_name))
        write_name_parts(writer, model_name, sum(math.prod(tensor.shape) for tensor in plan))
        write_license(writer, folder)
        if repository:
            writer.add_string(SOURCE_KEY, repository)
        writer.add_file_type(file_type(float_type))
        writer.add_block_count(architecture.layers)
        architecture.write_settings(writer)
        generation.write_sampling(writer)
        vocabulary.write(writer)
        _write_header(writer, plan)
        _append_tensors(unquantized, plan, f"Converting to {float_type}")
        trial_load(unquantized).close()
        if requantize:
            # ggml goes first, since it alone knows each tensor's type in a mix such as Q4_K_M.
            quantize(unquantized, stock := pending.with_name("stock"), type_name)
            return requantize(stock, unquantized, pending)
        if type_name not in FLOAT_TYPES:
            quantize(unquantized, pending, type_name, label=f"Quantizing to {type_name}")
    if "Q" in type_name and type_name not in _CLOSE_TYPES:
        source = shell_line([repository or str(folder)])
        better = f"pykls quantize {source} --type {type_name} -o FILE"
        advice = f"`{better}` takes longer, and makes one of the same size that loses far less"
        warnings.warn(f"this file was rounded without an imatrix; {advice}", stacklevel=2)
    return None


def _write_header(writer: gguf.GGUFWriter, plan: list[PlannedTensor]) -> None:
    for tensor in plan:
        writer.add_tensor_info(tensor.name, tensor.shape, tensor.dtype, tensor.size_bytes)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _append_tensors(path: Path, plan: list[PlannedTensor], label: str) -> None:
    """Not by the writer, whose call to NumPy does not tell why a write failed."""
    total = sum(tensor.size_bytes for tensor in plan)
    progress = tqdm(desc=label, total=total, unit="B", unit_scale=True, disable=None)
    with progress, path.open("ab") as file:
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        for tensor in plan:
            with np.errstate(over="ignore"):
                data = as_type(tensor.load(), tensor.dtype)
            if not np.isfinite(as_type(data, np.float32)).all():
                raise ValueError(
                    f"{tensor.name} holds NaN, infinity or values too large for {tensor.dtype}"
                )
            file.write(data.data)
            file.write(bytes(-data.nbytes % gguf.GGUF_DEFAULT_ALIGNMENT))
            progress.update(tensor.size_bytes)
