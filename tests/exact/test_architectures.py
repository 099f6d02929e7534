"""Exact mode on current architectures and types, and on embeddings."""

import functools
from contextlib import closing

import llama_cpp
import numpy as np
import pytest

from pykls import Llama
from pykls.evaluation.readings import CACHES, RunConfig, fixed_tokens, read
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.evaluation.verify import fingerprint, kernels
from pykls.exact.coverage import CODEBOOK_TYPES, TYPES, check_covered
from pykls.exact.engines import cpu_engines
from pykls.gguf.shards import open_model
from tests.conftest import TINY
from tests.engine.test_engine import LOOPING, asking, finish, prompt
from tests.helpers.models import chat_model
from tests.helpers.serving import serving
from tests.helpers.tiny_families import GENERATORS, ORIGINAL_CONTEXT, write_family

TOKENS = fixed_tokens(50, 256)
TEXTS = ["A river.", "The Rhine rises in the Alps, and reaches the sea in Holland.", "Why", "Tea?"]
GOLDEN = {
    "smollm3": "1-50-a286bdf54ba5cd5e",
    "granite": "1-50-1d7e44e8e84057a1",
    "mistral3": "1-50-02014bd48c9aed1d",
    "phi3": "1-50-60410d42080180fe",
    "gemma2": "1-50-ee629479db54278e",
    "gemma3": "1-50-c92144e3caa4a154",
    "gemma4": "1-50-24ff0f48870c6a90",
    "qwen3moe": "1-50-6f284e8c41fc5c8a",
    "gpt-oss": "1-50-eef76857b43501ea",
    "lfm2": "1-50-ccf18c812592f610",
    "qwen35": "1-50-39a7f6a316c777c9",
}


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return functools.cache(lambda name: write_family(folder / f"{name}.gguf", name))


def all_logits(llm):
    llm.eval(TOKENS)
    return llm.scores[: len(TOKENS)].copy()


def exact_and_stock(path, **options):
    options = TINY | {"logits_all": True} | options
    return all_logits(Llama(path, exact=True, **options)), all_logits(
        llama_cpp.Llama(str(path), **options)
    )


def fingerprints(path, ways):
    with closing(Runner(open_model(path), RuntimeOptions(1, exact=True))) as runner:
        return {fingerprint(read(runner, TOKENS, way)) for way in ways}


@pytest.mark.parametrize("name", GENERATORS)
def test_each_architecture_keeps_its_golden_bits_every_way(path_of, name):
    ways = [RunConfig(1), RunConfig(1, 7), RunConfig(1, 1), RunConfig(2)]
    ways += [RunConfig(1, cache=cache) for cache in CACHES]
    found = fingerprints(path_of(name), ways)
    for engine in cpu_engines():
        with kernels(engine):
            found |= fingerprints(path_of(name), [RunConfig(1, 19)])
    assert found == {GOLDEN[name]}


@pytest.mark.parametrize("name", GENERATORS)
def test_each_architecture_agrees_with_stock(path_of, name):
    # Stock looks GELU up in a table of F16.
    np.testing.assert_allclose(
        *exact_and_stock(path_of(name)), atol=0.03 if "gemma" in name else 0.002
    )


@pytest.mark.parametrize("is_unified", [False, True])
@pytest.mark.parametrize("name", ["gemma4", "gpt-oss", "lfm2", "qwen35"])
def test_sequences_side_by_side_get_the_bits_of_each_alone(path_of, name, is_unified):
    texts = [fixed_tokens(20, 256, salt) for salt in range(3)]
    entries = [(text[at], at, n, at == 19) for at in range(20) for n, text in enumerate(texts)]
    with closing(Runner(open_model(path_of(name)), RuntimeOptions(1, exact=True))) as runner:
        with runner.context(20, len(texts), kv_unified=is_unified) as context:
            context.decode(entries[:31])
            together = context.decode(entries[31:]).copy()
        for text, row in zip(texts, together, strict=True):
            with runner.context(20) as context:
                alone = context.decode([(token, at, 0, True) for at, token in enumerate(text)])
                assert alone[-1].tobytes() == row.tobytes()


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_neighbours_and_the_guards_rewinds_change_no_answer(path_of, name):
    def answers(n_parallel):
        with closing(
            chat_model(path_of(name), exact=True, n_ctx=1024, n_parallel=n_parallel)
        ) as model:
            requests = [asking(model, prompt(40), 150, sampling=LOOPING)]
            requests += [asking(model, prompt(length), seed=length) for length in (1, 41, 90)]
            return [(each.answer.logprobs, each.report()) for each in finish(model, *requests)]

    alone = answers(1)
    assert alone[0][1].discarded_tokens > 0
    assert answers(4) == alone


def test_longrope_depends_only_on_whether_the_context_outgrows_the_original(path_of):
    sizes = [ORIGINAL_CONTEXT // 2, ORIGINAL_CONTEXT, ORIGINAL_CONTEXT + 1, 4 * ORIGINAL_CONTEXT]
    pairs = [exact_and_stock(path_of("phi3"), n_ctx=size) for size in sizes]
    short, original, longer, long = (ours.tobytes() for ours, _ in pairs)
    assert short == original != longer == long
    for ours, stock in pairs:
        np.testing.assert_allclose(ours, stock, atol=0.002)


def test_every_way_of_verify_takes_the_same_factors_of_longrope(tmp_path):
    settings = {"rope.scaling.original_context_length": 256}
    model = open_model(write_family(tmp_path / "m.gguf", "phi3", settings))
    with closing(Runner(model, RuntimeOptions(1, exact=True))) as runner:
        cold, with_hole = (
            read(runner, fixed_tokens(255, 256), RunConfig(1, cache=c))
            for c in ("cold", CACHES[-1])
        )
    assert cold == with_hole


def test_a_temperature_that_libm_could_round_either_way_is_refused(path_of):
    model, scale = open_model(path_of("mistral3")), "mistral3.attention.temperature_scale"
    real = {"mistral3.rope.scaling.original_context_length": 16384}
    check_covered(model, {"kv_overrides": real})
    check_covered(model, {"kv_overrides": {"general.architecture": "llama4"}})
    # At one position, this scale gives a value next to the middle of two floats.
    with pytest.raises(ValueError, match="temperature"):
        check_covered(model, {"kv_overrides": real | {scale: 0.1255}})


def test_an_input_that_llama_cpp_computes_with_libm_is_refused(tmp_path):
    shapes = {"down": (16, 64), "up": (64, 16)}
    tensors = {
        f"blk.{layer}.ffn_norm_ada_{part}.weight": shape
        for layer in (0, 1)
        for part, shape in shapes.items()
    }
    with pytest.raises(ValueError, match=r"an input that llama\.cpp computes itself \(MUL_MAT"):
        Llama(write_family(tmp_path / "m.gguf", "mistral3", tensors=tensors), exact=True, **TINY)


def test_a_model_of_every_type_keeps_its_bits_and_agrees_with_stock(tmp_path):
    path = write_family(tmp_path / "m.gguf", "gemma4", width=256, types=CODEBOOK_TYPES + TYPES)
    found = fingerprints(path, [RunConfig(1), RunConfig(2, 1)])
    with kernels("portable"):
        assert fingerprints(path, [RunConfig(1, 7)]) == found
    ours, stock = exact_and_stock(path)
    # Stock rounds activations to 8 bits, which now and then changes a token's experts.
    assert np.median(np.std(ours - stock, axis=1)) < 0.1 * stock.std()


@pytest.mark.parametrize(
    ("name", "pooling"),
    [("bert", 0), ("bert", 1), ("bert", 2), ("gemma3", 1), ("qwen35", 1), ("qwen3moe", 3)],
)
def test_an_embedding_is_the_same_alone_or_in_any_batch_and_near_stocks(path_of, name, pooling):
    options = TINY | {"embedding": True, "pooling_type": pooling, "n_ctx": 512}
    llm = Llama(path_of(name), exact=True, **options)
    alone = [llm.embed(text, normalize=True) for text in TEXTS]
    assert llm.embed(TEXTS, normalize=True) == alone
    with kernels("portable"):
        other = Llama(path_of(name), exact=True, **options | {"n_batch": 64, "n_ubatch": 16})
        assert other.embed(TEXTS[::-1], normalize=True) == alone[::-1]
    stock = llama_cpp.Llama(str(path_of(name)), **options)
    np.testing.assert_allclose(alone[1], stock.embed(TEXTS[1], normalize=True), atol=0.001)
    assert llm.create_embedding(TEXTS)["usage"] == stock.create_embedding(TEXTS)["usage"]


def test_the_servers_embeddings_are_those_of_llama(path_of):
    llm = Llama(path_of("bert"), exact=True, embedding=True, **TINY | {"n_ctx": 512})
    with serving(chat_model(path_of("bert"), exact=True, embeddings=True)) as client:
        data = client.embeddings.create(model="bert", input=TEXTS).data
    assert [each.embedding for each in data] == np.float32(llm.embed(TEXTS, True)).tolist()


def test_attention_that_reads_both_ways_embeds_but_does_not_generate(path_of):
    llm = Llama(
        path_of("granite"), exact=True, embedding=True, attention_type=1, pooling_type=1, **TINY
    )
    assert llm.embed(TEXTS)[2] == llm.embed(TEXTS[2])
    with pytest.raises(ValueError, match="causal"):
        llm("Why", max_tokens=1)
