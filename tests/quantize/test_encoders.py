"""The C encoders, against the gguf package's dequantizer and ggml's own quantizer."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st

from pykls._native import ffi, lib, use_kernels
from pykls.gguf.header import Tensor
from pykls.gguf.shards import TensorRef
from pykls.quantize.pow2.encoder import ENCODED_TYPES, encode
from tests.helpers.quantized import random_weights, stock_bytes
from tools.studies.requantize import SCALE_WORDS

each_type = pytest.mark.parametrize("kind", ENCODED_TYPES, ids=lambda kind: kind.name)
K_QUANTS = [kind for kind in ENCODED_TYPES if kind.name.endswith("_K")]


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    """Gives the new blocks, and the sums of squares."""
    folder = tmp_path_factory.mktemp("pieces")

    def place(name, weights, kind):
        (folder / name).write_bytes(stock_bytes(weights, kind).tobytes())
        return TensorRef(name, Tensor(weights.shape[::-1], kind, 0), folder / name, 0)

    def run(weights, kind, source=Type.F32, new_type=None, importance=None):
        original = None if source is None else place("source", weights, source)
        span = range(weights.size)
        data, sums = encode(
            place("old", weights, kind), original, span, new_type or kind, importance
        )
        return np.frombuffer(data, np.uint8).reshape(len(weights), -1), sums

    return run


def squared_error(blocks, kind, weights, costs=1):
    return float((costs * (gguf.dequantize(blocks, kind) - weights).astype(float) ** 2).sum())


def scales(blocks, kind):
    halves = blocks.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]).view(np.float16)
    return halves[:, SCALE_WORDS[kind.name]]


@st.composite
def awkward_weights(draw):
    """Groups of 16 that are zero, constant, one-signed or spiked, at any magnitude."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    groups = random.normal(size=(32, 16)) * 2.0 ** random.integers(-3, 1, (32, 1))
    shapes = [np.zeros_like, np.ones_like, np.abs, lambda g: -np.abs(g), lambda g: g**5 / 30]
    for index, shape in draw(st.lists(st.tuples(st.integers(0, 31), st.sampled_from(shapes)))):
        groups[index] = shape(groups[index])
    groups = draw(st.sampled_from([np.positive, np.positive, *shapes]))(groups)
    groups = np.clip(groups, -8, 8) * 2.0 ** draw(st.integers(-40, 10))
    return groups.reshape(2, 256).astype(np.float32)


@each_type
@given(weights=awkward_weights(), has_source=st.booleans())
def test_any_weights_get_powers_of_two_and_an_honest_error(encoded, kind, weights, has_source):
    blocks, sums = encoded(weights, kind, Type.F32 if has_source else None)
    assert set(np.abs(np.frexp(scales(blocks, kind))[0]).flat) <= {0, 0.5}

    wanted = weights if has_source else gguf.dequantize(stock_bytes(weights, kind), kind)
    error, energy = squared_error(blocks, kind, wanted), float((wanted.astype(float) ** 2).sum())
    reported = sums.after if has_source else sums.after - sums.before
    assert reported == pytest.approx(error, rel=1e-3, abs=1e-9 * energy + 1e-30)
    # A step can be no finer than half precision's smallest number.
    step_share = 2.0 ** (2 - min(int(kind.name.lstrip("IQ")[0]), 6))
    assert error <= step_share**2 * energy + weights.size * (2.0**-24 * 13) ** 2


@each_type
def test_the_error_is_near_that_of_ggml_and_both_are_reported(encoded, kind):
    weights = random_weights(64, 512)
    blocks, sums = encoded(weights, kind)
    before = squared_error(stock_bytes(weights, kind), kind, weights)
    assert sums.before == pytest.approx(before, rel=1e-3)
    assert squared_error(blocks, kind, weights) < before * (1.03 if kind in K_QUANTS else 2.4)


@each_type
def test_without_a_source_the_estimates_are_near_the_truth(encoded, kind):
    weights = random_weights(64, 512)
    blocks, sums = encoded(weights, kind, source=None)
    before = squared_error(stock_bytes(weights, kind), kind, weights)
    after = squared_error(blocks, kind, weights)
    assert (sums.before, sums.after) == pytest.approx((before, after), rel=0.15)
    if kind in K_QUANTS:
        assert after < 1.25 * before


@each_type
def test_importance_moves_the_error_to_columns_that_matter_less(encoded, kind):
    weights, shares = random_weights(64, 512), random_weights(512, seed=1) ** 4
    shares = np.maximum(shares / shares.max(), np.float32(1e-9))
    plain, weighed = (encoded(weights, kind, importance=each)[0] for each in (None, shares))
    cost = squared_error(weighed, kind, weights, shares)
    assert cost < 0.99 * squared_error(plain, kind, weights, shares)
    if kind in K_QUANTS:
        assert cost < 1.1 * squared_error(stock_bytes(weights, kind, shares), kind, weights, shares)


@pytest.mark.parametrize("source", [Type.F16, Type.BF16, Type.Q8_0, Type.Q6_K])
def test_each_kind_of_source_is_read(encoded, source):
    weights = random_weights(8, 256)
    blocks, sums = encoded(weights, Type.Q4_K, source)
    held = gguf.dequantize(stock_bytes(weights, source), source)
    assert sums.after == pytest.approx(squared_error(blocks, Type.Q4_K, held), rel=1e-3)


def test_rows_may_end_inside_a_tile(encoded):
    weights, shares = random_weights(5, 96), np.linspace(0.01, 1, 96, dtype=np.float32)
    blocks, sums = encoded(weights, Type.Q5_1, importance=shares)
    assert sums.after == pytest.approx(squared_error(blocks, Type.Q5_1, weights), rel=1e-3)
    assert sums.after < 0.01 * sums.weights


@each_type
def test_every_kernel_writes_the_same_bytes(encoded, kind):
    weights, before = random_weights(16, 512), ffi.string(lib.pykls_kernels_name()).decode()
    results = []
    for name in ("portable", None):
        use_kernels(name)
        results.append([encoded(weights, kind, each)[0].tobytes() for each in (Type.F16, None)])
    use_kernels(before)
    assert results[0] == results[1]


def test_exactly_the_powers_of_two_among_halves_are_recognised():
    halves = np.arange(2**16, dtype=np.uint16)
    blocks = (ffi.from_buffer(half.tobytes() + bytes(32)) for half in halves)
    found = [lib.pykls_scales_are_powers_of_two((Type.Q8_0, block), 34) for block in blocks]
    powers = {sign * 2.0**exponent for sign in (-1, 0, 1) for exponent in range(-24, 16)}
    assert found == [float(value) in powers for value in halves.view(np.float16)]


@pytest.mark.parametrize("kind", K_QUANTS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("shape", [np.sign, lambda weights: weights - 1], ids=["signs", "negative"])
def test_a_source_never_does_worse_than_none(encoded, kind, shape):
    weights = shape(random_weights(16, 256))
    errors = [encoded(weights, kind, source)[0] for source in (Type.F32, None)]
    with_source, without = (squared_error(blocks, kind, weights) for blocks in errors)
    assert with_source <= 1.1 * without
