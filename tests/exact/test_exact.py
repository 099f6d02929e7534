"""Exact mode on whole models."""

import ctypes
import json
import pickle
import platform
from contextlib import closing

import gguf
import llama_cpp
import numpy as np
import pytest
from click.testing import CliRunner

from pykls import Filter, Guard, Llama
from pykls.cli import cli
from pykls.compat.hooks import EXACT_ARGUMENTS
from pykls.evaluation import readings
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.evaluation.verify import fingerprint, kernels, verify
from pykls.exact.engines import cpu_engines
from pykls.gguf.shards import open_model
from tests.conftest import REAL, TINY
from tests.helpers.models import last_logits
from tests.helpers.tiny_models import GRAPHS, N_VOCAB, WIDTH, write_adapter, write_model

TOKENS = readings.fixed_tokens(40, 256)
YARN = {"rope_scaling_type": 2, "rope_freq_scale": 0.25, "yarn_orig_ctx": 256}
OWN_YARN = YARN | {"kv_overrides": {"llama.rope.scaling.attn_factor": 1.5}}


@pytest.fixture(scope="module", params=GRAPHS)
def graph(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("graph") / "m.gguf", request.param)


def logits_of(llm, tokens=TOKENS):
    llm.reset()
    llm.eval(tokens)
    return last_logits(llm)


def test_each_graph_keeps_its_bits_every_way(graph):
    verdict = verify(open_model(graph), True, 600, 1)
    assert len(verdict.outcomes) >= 7
    assert verdict.is_exact, verdict


@pytest.mark.parametrize(
    "options", [{}, {"rope_freq_scale": 0.5, "rope_freq_base": 500000.0}, YARN]
)
def test_each_graph_agrees_with_stock(graph, options):
    ours = logits_of(Llama(graph, exact=True, **TINY | options))
    np.testing.assert_allclose(
        ours, logits_of(llama_cpp.Llama(str(graph), **TINY | options)), atol=0.02
    )


@pytest.mark.parametrize("model", ["smollm_path", "gpt2_path"])
def test_a_real_model_keeps_its_bits_and_its_meaning(model, request):
    path = request.getfixturevalue(model)
    assert verify(open_model(path), True, 8, 1).is_exact
    llm = Llama(path, exact=True, **REAL)
    assert (
        " Friday"
        in llm("Monday, Tuesday, Wednesday, Thursday,", temperature=0)["choices"][0]["text"]
    )


def test_one_prompt_cold_warm_rewound_and_restored(tiny_path):
    llm = Llama(tiny_path, exact=True, **TINY)
    cold = logits_of(llm)
    llm.create_completion([*TOKENS[:20], 1, 2, 3], max_tokens=30)
    state = llm.save_state()
    for _ in range(2):
        llm.create_completion(TOKENS, max_tokens=1)
        assert last_logits(llm).tobytes() == cold.tobytes()
        llm.load_state(state)


@pytest.mark.parametrize("is_unified", [False, True])
def test_sequences_side_by_side_get_the_bits_of_each_alone(graph, is_unified):
    texts = [readings.fixed_tokens(20, 256, salt) for salt in range(3)]
    entries = [(text[at], at, n, True) for at in range(20) for n, text in enumerate(texts)]
    with closing(Runner(open_model(graph), RuntimeOptions(1, exact=True))) as runner:
        alone = [logits_of(Llama(graph, exact=True, **TINY), text) for text in texts]
        with runner.context(20, len(texts), kv_unified=is_unified) as context:
            context.decode(entries[:31])
            assert context.decode(entries[31:])[-3:].tobytes() == np.array(alone).tobytes()


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"mirostat_mode": 1},
        {"mirostat_mode": 2},
        {"typical_p": 0.8, "presence_penalty": 0.1, "frequency_penalty": 0.001},
    ],
)
def test_sampled_text_with_guard_and_filter_is_the_same_every_way(tiny_path, sampling):
    def answer(engine, batch, threads):
        machine = {"n_batch": batch, "n_threads": threads, "n_threads_batch": threads}
        with kernels(engine):
            kls = Filter.from_gains(np.full(259, 0.9, dtype=np.float32))
            llm = Llama(
                tiny_path, exact=True, kls=kls, guard=Guard(sensitivity=5), **TINY | machine
            )
            response = llm(TOKENS, max_tokens=200, seed=3, logit_bias={97: 22, 32: 18}, **sampling)
        return response["choices"][0]["text"], llm.last_report

    first = answer("portable", 512, 1)
    assert first[1].discarded_tokens > 0
    assert answer(cpu_engines()[-1], 7, 2) == first


def test_a_lora_adapter_keeps_its_bits_and_agrees_with_stock(tmp_path):
    output = np.random.default_rng(2).normal(0, 0.25, (N_VOCAB, WIDTH)).astype(np.float32)
    path = write_model(tmp_path / "m.gguf", extra_tensors={"output.weight": output})
    options = TINY | {"lora_path": str(write_adapter(tmp_path / "a.gguf", 8)), "lora_scale": 0.7}
    ours = logits_of(Llama(path, exact=True, **options))
    with kernels("portable"):
        assert logits_of(Llama(path, exact=True, n_batch=7, **options)).tobytes() == ours.tobytes()
    np.testing.assert_allclose(ours, logits_of(llama_cpp.Llama(str(path), **options)), atol=0.02)


def test_other_models_in_the_process_are_unaffected(smollm_path, stock):
    before = logits_of(stock)
    exact = logits_of(Llama(smollm_path, exact=True, **REAL))
    assert logits_of(llama_cpp.Llama(str(smollm_path), **REAL)).tobytes() == before.tobytes()
    assert logits_of(stock).tobytes() == before.tobytes() != exact.tobytes()


def test_settings_that_would_leave_nodes_to_ggml_are_overruled(tiny_path):
    expected = logits_of(Llama(tiny_path, exact=True, **TINY))
    llm = Llama(tiny_path, exact=True, offload_kqv=False, use_mmap=False, split_mode=0, **TINY)
    for each in (llm, pickle.loads(pickle.dumps(llm))):
        assert logits_of(each).tobytes() == expected.tobytes()


def test_a_node_that_ggml_keeps_is_an_error(tiny_path, monkeypatch):
    monkeypatch.setitem(EXACT_ARGUMENTS, "offload_kqv", False)
    with pytest.raises(ValueError, match="another device"):
        logits_of(Llama(tiny_path, exact=True, **TINY))


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("recurrent", {}, r"no multiple of 8 \(MUL_MAT, in "),
        ("llama", {"type_k": 0}, "F16 cache"),
        ("llama", {"attention_type": 1}, "causal"),
        ("llama", {"kv_overrides": {"llama.attention.causal": False}}, "causal"),
        ("llama", {"kv_overrides": {"llama.rope.scaling.alpha": 1000.0}}, "alpha.*libm"),
        ("llama", {"kv_overrides": {"llama.attention.kv_lora_rank": 16}}, "latent.*libm"),
        ("llama", {"kv_overrides": {"general.architecture": "beam"}}, "temperature.*libm"),
        ("llama", OWN_YARN, r"YaRN with an attention factor of its own \(ROPE, in "),
        ("llama", {"rope_scaling_type": 2, "rope_freq_scale": 2.0}, "YaRN with these settings"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(tmp_path, kind, options, cause):
    with pytest.raises(ValueError, match=cause):
        Llama(write_model(tmp_path / "m.gguf", kind), exact=True, **TINY | options)


def test_a_lora_rank_that_is_not_covered_is_refused_before_any_batch(tiny_path, tmp_path):
    with pytest.raises(ValueError, match=r"multiple of 8, but a\.gguf has 4"):
        Llama(tiny_path, exact=True, lora_path=str(write_adapter(tmp_path / "a.gguf", 4)), **TINY)
    with pytest.raises(ValueError, match="not a LoRA adapter"):
        Llama(tiny_path, exact=True, lora_path=__file__, **TINY)


def test_a_type_that_is_not_covered_is_refused_with_its_cure(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    blocks = np.zeros((1, 66), dtype=np.uint8)
    writer.add_tensor("output.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.TQ2_0)
    for step in ("write_header_to_file", "write_kv_data_to_file", "write_tensors_to_file", "close"):
        getattr(writer, step)()
    with pytest.raises(ValueError, match=r"TQ2_0, the type of output\.weight.*llama-quantize"):
        Llama(tmp_path / "m.gguf", exact=True)


@pytest.mark.skipif(
    platform.platform().split("-")[0] != "Linux" or platform.machine() != "x86_64",
    reason="sets glibc's rounding",
)
def test_another_rounding_mode_is_an_error(tiny_path):
    llm, libm, upward = Llama(tiny_path, exact=True, **TINY), ctypes.CDLL("libm.so.6"), 0x800
    libm.fesetround(upward)
    try:
        with pytest.raises(ValueError, match="how floats round"):
            llm.eval([1])
    finally:
        libm.fesetround(0)
    assert np.isfinite(logits_of(llm)).all()


def test_verify_prints_a_fingerprint_and_where_stock_parts(tiny_path):
    result = CliRunner().invoke(cli, ["verify", str(tiny_path), "-n", "64", "-t", "1", "--json"])
    printed = json.loads(result.stdout)
    with closing(Runner(open_model(tiny_path), RuntimeOptions(1, exact=True))) as runner:
        reading = readings.read(
            runner, readings.fixed_tokens(64, 259), readings.RunConfig(1, batch=3)
        )
    assert printed["exact"]["fingerprint"] == fingerprint(reading)
    assert {each["first_layer"] for each in printed["exact"]["outcomes"]} == {None}
    assert 0 in {each["first_layer"] for each in printed["stock"]["outcomes"]}


def test_verify_fails_when_bits_differ(tiny_path, monkeypatch):
    monkeypatch.setattr(
        "pykls.evaluation.verify.RuntimeOptions", lambda threads, *_: RuntimeOptions(threads)
    )
    command = ["verify", str(tiny_path), "-n", "64", "-t", "1", "--no-stock"]
    result = CliRunner().invoke(cli, command, standalone_mode=False)
    assert (result.return_value, "from layer 0" in result.stdout) == (1, True)


def test_a_load_that_fails_leaves_no_refusal_behind(tiny_path, monkeypatch):
    # So that llama.cpp itself fails on the adapter, after the device has refused the graph.
    monkeypatch.setattr("pykls.compat.checked.check_adapter", lambda *_: None)
    healthy = Llama(tiny_path, exact=True, **TINY)
    with pytest.raises(ValueError, match="YaRN"):
        Llama(tiny_path, exact=True, lora_path=__file__, **TINY | OWN_YARN)
    assert np.isfinite(logits_of(healthy)).all()
