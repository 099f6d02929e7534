"""The parts of `pykls quantize`: the replayed graph, the fit and the rounding."""

from contextlib import closing

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pykls._native import ffi, lib, use_kernels
from pykls.backend.graph import trace
from pykls.backend.stages import Stages
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.gguf.shards import open_model
from pykls.quantize.gptq.activations import multiplier, token_weights
from pykls.quantize.gptq.feedback import COMPENSATED_TYPES, Rounder
from pykls.quantize.gptq.fit import Batch, Probe, Samples, fit
from pykls.quantize.gptq.matrices import Matrix, round_plainly
from pykls.quantize.gptq.products import STRIPE, Operand
from pykls.quantize.gptq.stage import Assignment, Fitted, round_stage
from pykls.quantize.gptq.threads import Threads
from tests.helpers.quantized import random_weights, write_tensors
from tests.helpers.tiny_models import GRAPHS, KINDS, MIXTURES, write_model

COLUMNS, ROWS = 512, 40  # the rows fill no whole number of the kernel's lanes
CODEBOOKS = [kind for kind in COMPENSATED_TYPES if kind.name[:3] in ("IQ1", "IQ2", "IQ3")]
SEARCHED = [kind for kind in COMPENSATED_TYPES if kind not in CODEBOOKS]
each_type = pytest.mark.parametrize("kind", SEARCHED, ids=lambda kind: kind.name)


def correlated(tokens, seed, columns=COLUMNS):
    mixing = np.random.default_rng(0).normal(size=(columns, columns)) / np.arange(1, columns + 1)
    return (np.random.default_rng(seed).normal(size=(tokens, columns)) @ mixing.T).astype("f4")


def samples_of(inputs, targets=None, aims_at_outputs=False):
    def batch(part):
        weights = np.ones(len(inputs[part]), np.float32)
        return Batch(inputs[part], weights, None if targets is None else targets[part])

    return Samples([batch(slice(256, None))], [batch(slice(256))], aims_at_outputs)


def fitted(samples, weights, lengths=(16, 32)):
    with closing(Threads(2)) as threads:
        probe = Probe(np.arange(len(weights)), weights)
        return fit(samples, probe, lambda: weights, lengths, threads)


def decoded(data, kind):
    """By the gguf package, which shares no code with ours."""
    return gguf.dequantize(np.frombuffer(data, np.uint8), kind).reshape(-1, COLUMNS)


@pytest.fixture(scope="module")
def usual_fit():
    return fitted(samples_of(correlated(4096, 1)), random_weights(ROWS, COLUMNS))


@pytest.mark.parametrize("kind", sorted({*KINDS, *GRAPHS, *MIXTURES} - {"llama"}))
def test_stages_give_llama_cpps_logits(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(Operand, "of", lambda matrix: Operand(matrix, *matrix.shape))
    model = open_model(write_model(tmp_path / "model.gguf", kind))
    stages = Stages(trace(model, 48), model)
    texts = np.random.default_rng(1).integers(256, size=(2, 48)).astype(np.intc)
    # Side by side, so that anything shared between them would show.
    states = [stages.start(tokens) for tokens in texts]
    for index, stage in enumerate(stages.all):
        products = [multiplier(stage, model.tensors[name]) for name in stage.names]
        outputs = [[product(state) for product in products] for state in states]
        if not stage.is_last:
            states = [stages.advance(index, *pair) for pair in zip(states, outputs, strict=True)]
    with closing(Runner(model, RuntimeOptions(1))) as runner:
        for tokens, (logits,) in zip(texts, outputs, strict=True):
            with runner.context(48, flash_attn="on") as context:
                expected = context.decode([(int(t), at, 0, True) for at, t in enumerate(tokens)])
                if kind == "window":
                    logits = 30 * np.tanh(logits / 30)
                assert np.median(np.abs(logits - expected)) < 0.002 * expected.std()


@pytest.mark.parametrize("kind", ["attention", "gpt2"])
def test_a_product_that_joins_the_residual_is_recognised(tmp_path, kind):
    model = open_model(write_model(tmp_path / "model.gguf", kind))
    joining = {stage.names[0] for stage in Stages(trace(model, 8), model).all if stage.residual}
    assert {"blk.0.attn_output.weight", "blk.0.ffn_down.weight"} <= joining
    assert not any("_up" in name or "_q" in name for name in joining)


@pytest.mark.parametrize("seed", range(12))
def test_products_of_any_shape_and_layout(seed):
    random = np.random.default_rng(seed)
    rows, columns, terms = random.integers(1, (700, 200, 2500) if seed % 2 else (50, 50, 50))
    # Small integers, which BF16 holds, so that the products are exact.
    a, b = (
        np.asarray(random.integers(-9, 9, (count, terms)), np.float32, random.choice(["C", "F"]))
        for count in (rows + STRIPE, columns)
    )
    assert np.array_equal(Operand.of(a) @ Operand.of(b), a @ b.T)
    sums = np.ones((rows + 2, columns + 2), np.float32)
    Operand.of(a).cut(STRIPE, len(a)).add_product(Operand.of(b), sums[1:-1, 1:-1])
    assert np.array_equal(sums, np.pad(a[STRIPE:] @ b.T, 1) + 1)


@pytest.mark.parametrize("kind", CODEBOOKS, ids=lambda kind: kind.name)
def test_later_blocks_of_a_codebook_type_make_up_for_earlier_ones(kind):
    weights, unseen = random_weights(ROWS, COLUMNS), correlated(512, 2)
    found = fitted(samples_of(correlated(4096, 1)), weights, [256])
    ours = Rounder(found, kind, False)(range(ROWS), weights)
    theirs = round_plainly(weights, kind, (unseen**2).mean(axis=0), False)
    errors = [np.sum((unseen @ (decoded(each, kind) - weights).T) ** 2) for each in (ours, theirs)]
    assert errors[0] < 0.75 * errors[1]  # the last of two blocks keeps its own error


@each_type
@pytest.mark.parametrize("pow2", [False, True])
def test_feedback_beats_ggmls_rounding_on_new_inputs(usual_fit, kind, pow2):
    weights, unseen = random_weights(ROWS, COLUMNS), correlated(512, 2)
    ours = Rounder(usual_fit, kind, pow2)(range(ROWS), weights)
    theirs = round_plainly(weights, kind, (unseen**2).mean(axis=0), pow2)
    errors = [np.sum((unseen @ (decoded(each, kind) - weights).T) ** 2) for each in (ours, theirs)]
    assert len(ours) == len(theirs)
    assert errors[0] < 0.3 * errors[1]
    if kind != Type.IQ4_XS:
        assert lib.pykls_scales_are_powers_of_two((kind, ffi.from_buffer(ours)), len(ours)) == pow2


@each_type
def test_the_search_alone_is_as_good_as_ggmls(kind):
    weights = random_weights(ROWS, COLUMNS)
    white = np.tile(np.eye(COLUMNS, dtype=np.float32), (3, 1))[256:]
    ours = Rounder(fitted(samples_of(white), weights), kind, False)(range(ROWS), weights)
    theirs = round_plainly(weights, kind, np.ones(COLUMNS, np.float32), False)
    errors = [np.sum((decoded(each, kind) - weights) ** 2) for each in (ours, theirs)]
    assert errors[0] < 1.03 * errors[1]


@each_type
def test_odd_rows_stay_finite_and_every_kernel_gives_the_same_bytes(usual_fit, kind):
    weights = random_weights(6, COLUMNS)
    weights[0], weights[1], weights[2] = 0, 0.25, np.abs(weights[2]) + 1
    weights[3] *= 1e-9
    weights[4] *= 1e9
    data = Rounder(usual_fit, kind, False)(range(6), weights)
    result = decoded(data, kind)
    assert np.isfinite(result).all()
    assert not result[0].any()
    assert np.abs(result[1] - 0.25).mean() < 0.02
    assert np.abs(result[3]).max() < 1e-5
    use_kernels("portable")
    try:
        assert Rounder(usual_fit, kind, False)(range(6), weights) == data
    finally:
        use_kernels(None)


@pytest.mark.parametrize("aims_at_outputs", [False, True])
def test_drift_lessens_an_earlier_layers_error(aims_at_outputs):
    weights, random = random_weights(ROWS, 64), np.random.default_rng(3)
    source = random.normal(size=(8192, 64)).astype(np.float32)
    damaged = source @ (np.eye(64) + random.normal(0, 0.02, (64, 64))).astype(np.float32)
    targets = source @ weights.T if aims_at_outputs else source
    found = fitted(samples_of(damaged[:4096], targets[:4096], aims_at_outputs), weights)
    moved = found.wanted(range(ROWS), weights)[np.argsort(found.order)]
    before, after = (
        np.sum((damaged[4096:] @ each - source[4096:] @ weights.T) ** 2)
        for each in (weights.T, moved)
    )
    assert after < 0.4 * before  # half of it, which leaves a quarter of its square


def test_drift_that_is_only_noise_is_left_out():
    weights, random = random_weights(ROWS, 256), np.random.default_rng(4)
    inputs = random.normal(size=(600, 256)).astype(np.float32)
    noisy = inputs @ weights.T + random.normal(0, 0.5, (600, ROWS)).astype(np.float32)
    found = fitted(samples_of(inputs, noisy, aims_at_outputs=True), weights)
    moved = found.wanted(range(ROWS), weights)[np.argsort(found.order)]
    assert np.linalg.norm(moved - weights.T) < 0.03 * np.linalg.norm(weights)


@pytest.mark.parametrize("case", ["alike", "unlike", "few", "zero"])
def test_a_matrix_keeps_plain_rounding_unless_held_out_tokens_gain(tmp_path, case):
    weights = random_weights(ROWS, COLUMNS)
    ref = open_model(write_tensors(tmp_path / "m.gguf", {"w": (weights, "F32")})).tensors["w"]
    inputs = correlated(280 if case == "few" else 4096, 1) * (case != "zero")
    if case == "unlike":
        inputs[:256] = np.random.default_rng(5).normal(size=(256, COLUMNS))
    task = Assignment(Matrix(ref), Type.Q4_K, np.ones(COLUMNS, np.float32), is_tied=False)
    with closing(Threads(1)) as threads:
        (result,) = round_stage([task], samples_of(inputs), False, threads)
    plain = round_plainly(weights, Type.Q4_K, task.importance, False)
    assert result.is_compensated == (result.data != plain) == (case == "alike")


def test_an_outlier_among_the_inputs_costs_most_in_long_blocks(tmp_path):
    weights = random_weights(ROWS, COLUMNS)
    ref = open_model(write_tensors(tmp_path / "m.gguf", {"w": (weights, "F32")})).tensors["w"]
    inputs = np.random.default_rng(0).normal(size=(1024, COLUMNS)).astype(np.float32)
    inputs[:, ::256] = 50
    task = Assignment(Matrix(ref), Type.Q5_0, None, False)
    with closing(Threads(1)) as threads:
        found = Fitted([task], [Type.Q5_0], samples_of(inputs), threads)
    errors = decoded(gguf.quantize(inputs[:256], Type.Q8_0).tobytes(), Type.Q8_0) - inputs[:256]
    short, long = (found.activation_loss(task, block) for block in (32, 256))
    assert short == pytest.approx(np.sum((errors @ weights.T) ** 2), 0.05)
    assert 6 < long / short < 10


def test_the_error_of_a_sink_is_made_up_for():
    weights, random = random_weights(ROWS, COLUMNS), np.random.default_rng(0)
    inputs = random.normal(size=(8, 128, COLUMNS)).astype(np.float32)
    inputs[:, 0] = sink = (100 * random.normal(size=COLUMNS)).astype(np.float32)
    batches = [Batch(each, token_weights(each), None, starts_text=True) for each in inputs]
    found = fitted(Samples.of(batches, 2, False), weights)
    ours = Rounder(found, Type.Q4_K, False)(range(ROWS), weights)
    theirs = round_plainly(weights, Type.Q4_K, None, False)
    errors = [np.sum(((decoded(each, Type.Q4_K) - weights) @ sink) ** 2) for each in (ours, theirs)]
    assert errors[0] < 0.01 * errors[1]
