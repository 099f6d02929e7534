"""Times llama.cpp's top-k chain with and without our sampler in front of it, and the detector.

    python -m tools.bench.sampler

The chains take turns on the same logits. A time covers applying the chain and accepting the
token. Filling the candidate array, which costs both the same, is left out.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import numpy as np

import pykls
from pykls._native import ffi, lib
from pykls.backend.arrays import Logits
from pykls.backend.binding import HOST
from pykls.backend.samplers import Sampler, SamplerChain
from pykls.compat.memory import StockContext
from pykls.guard.controller import GuardController
from pykls.guard.remedy import Host
from pykls.guard.request import UserRequest
from pykls.guard.settings import Guard
from pykls.sampling.chain import own_sampler
from pykls.sampling.filter import fresh_state
from pykls.sampling.params import SamplingParams
from tools.dev import manifest

_DEFAULTS = SamplingParams()
_STEPS = 64


def gaussian_logits(n_vocab: int) -> Iterator[Logits]:
    random = np.random.default_rng(0)
    for _ in range(_STEPS):
        yield random.normal(0, 3, n_vocab).astype(np.float32)


def model_logits(n_vocab: int) -> Iterator[Logits]:
    """A real model's logits, whose likely tokens cluster. Its rarer half fills the larger size."""
    llm = pykls.Llama(pykls.resolve(manifest.model("smollm2")), guard=False, verbose=False)
    random = np.random.default_rng(0)
    filler = random.integers(llm.n_vocab() // 2, llm.n_vocab(), max(0, n_vocab - llm.n_vocab()))
    llm.set_seed(0)
    tokens = llm.generate(llm.tokenize(b"The history of the bicycle begins"))
    for _ in zip(range(_STEPS), tokens, strict=False):
        logits = StockContext(llm).logits(1)[0]
        tail = logits[filler] + random.normal(0, 0.5, len(filler)).astype(np.float32)
        yield np.concatenate([logits, tail])[:n_vocab]


def build_chains(n_vocab: int, active: int) -> dict[str, SamplerChain]:
    def chain(*first: Sampler) -> SamplerChain:
        return SamplerChain([*first, _DEFAULTS.picker(n_vocab)])

    def ours(filtered: bool, shortlist: int) -> SamplerChain:
        kls = fresh_state(pykls.Filter.from_gains(0.8, active), n_vocab) if filtered else None
        sampler = own_sampler(n_vocab, kls, measures_entropy=not filtered)
        lib.pykls_sampler_shortlist(sampler.handle, shortlist)
        return chain(sampler)

    return {
        "stock": chain(),
        "entropy, for Guard.paper": ours(False, _DEFAULTS.top_k),
        "filter": ours(True, _DEFAULTS.top_k),
        "the same, list kept whole": ours(True, 0),
    }


def compare(rows: list[Logits], active: int, rounds: int) -> None:
    n_vocab = len(rows[0])
    chains = build_chains(n_vocab, active)
    data, token = ffi.new("pykls_candidate[]", n_vocab), ffi.new("int32_t *")
    candidates = ffi.new("pykls_candidates *", {"data": data})
    times: dict[str, list[float]] = {name: [] for name in chains}
    for logits in rows * rounds:
        for name, chain in chains.items():
            lib.pykls_candidates_fill(candidates, ffi.from_buffer("float[]", logits), n_vocab)
            start = time.perf_counter()
            status = lib.pykls_chain_draw(HOST, chain.handle, chain.handle, candidates, token)
            times[name].append(time.perf_counter() - start)
            assert status == lib.PYKLS_OK
    for name, seconds in times.items():
        ratio = statistics.fmean(seconds) / statistics.fmean(times["stock"])
        print(f"  {name:28}{statistics.fmean(seconds) * 1e6:6.0f} us a token  {ratio:.2f}x")


def time_detector(tokens: int) -> None:
    """From Python, on words that soon repeat, so that each is counted at every scale."""
    words = [
        b" w%c%c" % tuple(pair) for pair in np.random.default_rng(0).integers(97, 101, (tokens, 2))
    ]
    guard, host = GuardController(Guard(), UserRequest([])), Host()
    start = time.perf_counter()
    for word in words:
        guard.step(word)
        next(guard.remedies(host, None), None)
    each = (time.perf_counter() - start) / tokens
    print(f"the detector, over {tokens:,} tokens: {each * 1e6:.1f} us a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--active", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    print(f"kernels: {ffi.string(lib.pykls_kernels_name()).decode()}")
    for name, source in [("Gaussian logits", gaussian_logits), ("SmolLM2's logits", model_logits)]:
        print(name)
        compare(list(source(options.vocabulary)), options.active, options.rounds)
    for tokens in (1000, 100_000):
        time_detector(tokens)


if __name__ == "__main__":
    main()
