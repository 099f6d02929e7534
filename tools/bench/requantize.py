"""Times `pykls requantize` beside llama-quantize, and takes its peak memory on a large file.

    python -m tools.bench.requantize F16.gguf [--imatrix FILE] [--types Q4_K_M ...] [--gigabytes 8]

llama-quantize must be on the PATH. The two take turns, and the best of each one's runs counts.
The large file holds random Q8_0 and Q4_K tensors of a gigabyte each. It needs twice that in disk.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tools.studies.requantize import make_ours, make_stock

_ROW = 16384
_RUNS = 3


def compare(kind: str, folder: Path, options: argparse.Namespace) -> None:
    stock, ours = folder / "stock.gguf", folder / "ours.gguf"
    times = [
        (make_stock(kind, stock, options), make_ours("source", stock, ours, options))
        for _ in range(options.runs)
    ]
    theirs, best = np.min(times, axis=0)
    print(f"{kind}: llama-quantize {theirs:.2f} s, pykls {best:.2f} s, {best / theirs:.2f}x")


def write_large(path: Path, gigabytes: int) -> None:
    writer, random, tensors = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0), []
    for index in range(gigabytes):
        kind = Type.Q8_0 if index % 4 else Type.Q4_K
        length, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (_ROW // length, size), dtype=np.uint8)
        blocks.view(np.float16)[:, : 2 if kind == Type.Q4_K else 1] = 3e-4
        tensors.append(np.broadcast_to(blocks.ravel(), (10**9 // blocks.size + 1, blocks.size)))
        shape, size = tensors[-1].shape, tensors[-1].nbytes
        writer.add_tensor_info(f"tensor.{index}", shape, np.dtype(np.uint8), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(np.ascontiguousarray(tensor))
    writer.close()


def watch(*arguments: object) -> str:
    """A child's peak starts at its parent's, so a small process in between starts the command."""
    command = [sys.executable, "-m", "pykls", *map(str, arguments)]
    starter = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    started = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", starter, *command])
    megabytes = int(printed.split()[-1]) * (1 if sys.platform == "darwin" else 1024) / 1e6
    return f"{time.perf_counter() - started:.1f} s, at most {megabytes:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reference", type=Path)
    parser.add_argument("--imatrix", type=Path)
    parser.add_argument("--types", nargs="*", default=["Q3_K_M", "Q4_K_M", "Q4_0", "Q8_0"])
    parser.add_argument("--gigabytes", type=int, default=0)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=_RUNS)
    parser.set_defaults(f16_output=False)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind in options.types:
            compare(kind, folder, options)
        if options.gigabytes:
            large, output = folder / "large.gguf", folder / "output.gguf"
            write_large(large, options.gigabytes)
            cost = watch("requantize", large, "-o", output, "-t", options.threads)
            print(f"requantizing {large.stat().st_size / 1e9:.1f} GB: {cost}")
            print(f"inspecting the result: {watch('inspect', output)}")


if __name__ == "__main__":
    main()
