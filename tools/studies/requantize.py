"""Sets power-of-two files beside llama-quantize's: size, KL and perplexity.

    python -m tools.studies.requantize F16.gguf --text wiki.test.raw [--imatrix FILE] [--f16-output]
        [--types Q4_K_M ...] [--variants source alone promoted promoted-alone rewritten]

llama-quantize must be on the PATH. Both sides get the same threads and importance matrix. Intervals
are 90%, and those of the ratios are paired. "rewritten" is the paper's control: each scale is
rounded to the nearest power of two, and the integers are kept.
"""

import argparse
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from pykls.backend.log import quiet_log
from pykls.evaluation.intervals import Bootstrap
from pykls.evaluation.markdown import interval
from pykls.evaluation.scores import Scores
from pykls.quantize.check import kl_of
from tools.studies.filter import Texts, prepare_texts, run

_TYPES = ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"]
_VARIANTS = ["source", "alone", "promoted", "promoted-alone", "rewritten"]
# Where a block's d, and a k-quant's dmin, lie among its 16-bit words.
SCALE_WORDS = {
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL"), slice(0, 1)),
    **dict.fromkeys(("Q4_K", "Q5_K"), slice(0, 2)),
    **dict.fromkeys(("Q3_K", "Q6_K"), slice(-1, None)),
    "Q2_K": slice(-2, None),
}


def scales_of(reader: gguf.GGUFReader) -> Iterator[NDArray[np.float16]]:
    """Views of each tensor's scales, found without pykls."""
    for tensor in reader.tensors:
        if words := SCALE_WORDS.get(tensor.tensor_type.name):
            block_bytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]
            yield tensor.data.reshape(-1, block_bytes).view(np.float16)[:, words]


def count_other_scales(path: Path) -> int:
    fractions = (np.abs(np.frexp(each)[0]) for each in scales_of(gguf.GGUFReader(path)))
    return sum(int(np.count_nonzero((each != 0.5) & (each != 0))) for each in fractions)


def rewrite_scales(stock: Path, output: Path) -> None:
    shutil.copy(stock, output)
    for scales in scales_of(gguf.GGUFReader(output, "r+")):
        magnitudes = np.maximum(np.abs(scales.astype(np.float32)), 2.0**-24)
        scales[:] = np.sign(scales) * np.exp2(np.rint(np.log2(magnitudes)))


def _execute(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def make_stock(kind: str, output: Path, options: argparse.Namespace) -> None:
    flags = ["--imatrix", options.imatrix] if options.imatrix else []
    if options.f16_output:
        flags += ["--output-tensor-type", "f16", "--token-embedding-type", "f16"]
    _execute("llama-quantize", *flags, options.reference, output, kind, options.threads)


def make_ours(variant: str, stock: Path, output: Path, options: argparse.Namespace) -> None:
    if variant == "rewritten":
        rewrite_scales(stock, output)
        return
    flags: list[object] = ["-o", output, "-t", options.threads]
    flags += ["--imatrix", options.imatrix] if options.imatrix else []
    flags += [] if variant.endswith("alone") else ["--source", options.reference]
    flags += ["--promote"] if variant.startswith("promoted") else []
    _execute(sys.executable, "-m", "pykls", "requantize", stock, *flags)


def measure(path: Path, texts: Texts, threads: int) -> Scores:
    ((scores,),) = run(path, [], texts, threads).values()
    return scores


def show(label: str, path: Path, scores: Scores, stock: Scores) -> None:
    bootstrap = Bootstrap(scores.documents, level=0.9)
    cells = [
        label,
        f"{path.stat().st_size:,}",
        f"{kl_of(scores).mean():.4f}",
        interval(bootstrap.ratio(kl_of(scores), kl_of(stock)), ".3f"),
        interval(bootstrap.mean(scores.surprise).through(math.exp), ".4g"),
        interval(bootstrap.mean(scores.surprise - stock.surprise).through(math.expm1), "+.2%"),
        f"{count_other_scales(path):,}",
    ]
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reference", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--imatrix", type=Path)
    parser.add_argument("--f16-output", action="store_true")
    parser.add_argument("--types", nargs="+", default=_TYPES)
    parser.add_argument("--variants", nargs="+", choices=_VARIANTS, default=_VARIANTS[:2])
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--threads", type=int, default=2)
    parser.set_defaults(prompts=None)
    options = parser.parse_args()

    print("| File | Bytes | KL | KL over stock's | Perplexity | Against stock's | Other scales |")
    print("|---" * 7 + "|")
    with quiet_log(), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stock, ours = folder / "stock.gguf", folder / "ours.gguf"
        texts = prepare_texts(options, stack)
        for kind in options.types:
            make_stock(kind, stock, options)
            baseline = measure(stock, texts, options.threads)
            show(f"{kind} stock", stock, baseline, baseline)
            for variant in options.variants:
                make_ours(variant, stock, ours, options)
                show(f"{kind} {variant}", ours, measure(ours, texts, options.threads), baseline)


if __name__ == "__main__":
    main()
