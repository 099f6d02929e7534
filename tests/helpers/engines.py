"""For comparing exact mode's engines."""

import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest

from pykls.evaluation.readings import RunConfig, fixed_tokens, read
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.exact.engines import trusted_engine
from pykls.gguf.shards import open_model
from tools.studies.common.arithmetic import engine_product

ROOT = Path(__file__).parents[2]


def random_weights(name, rows, length, random):
    """Any bits at all, as long as the scales are finite."""
    kind = gguf.GGMLQuantizationType[name]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    if block == 1:
        return kind, gguf.quantize(random.normal(size=(rows, length)).astype(np.float32), kind)
    data = random.integers(0, 256, (rows * length // block, size), dtype=np.uint8)
    first = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}.get(name, 0)
    data[:, first + 1 : first + 4 : 2] &= 0xBF
    return kind, data.reshape(rows, -1)


def assert_same_product(engine, name, rows, length, tokens):
    random = np.random.default_rng([rows, length, tokens])
    kind, data = random_weights(name, rows, length, random)
    given = random.standard_t(3, (tokens, length)).astype(np.float32)
    found, expected = (
        engine_product(each, kind, data, rows, given)
        for each in (engine, trusted_engine("portable"))
    )
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32))


def rows_of(path, count, batch=37, gpu_layers=0):
    way = RunConfig(1, batch, "restored with a hole" if batch > 1 else "rewound")
    with closing(Runner(open_model(path), RuntimeOptions(1, gpu_layers, exact=True))) as runner:
        return read(runner, fixed_tokens(count, runner.n_vocab), way).rows


def built(target, *programs):
    if missing := [name for name in ("make", "flock", *programs) if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    (ROOT / "build").mkdir(exist_ok=True)
    # Two workers may want the same target.
    subprocess.run(["flock", f"{target}.lock", "make", "-s", target], cwd=ROOT, check=True)
    return ROOT / target
