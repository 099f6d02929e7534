"""Continuations by greedy, top-k, nucleus and beam decoding, and how long each step takes."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from pykls import Filter
from pykls.backend.context import Context
from pykls.evaluation.runner import Runner, Window
from pykls.evaluation.scores import log_probabilities, score
from pykls.sampling.chain import Chain
from pykls.sampling.filter import fresh_state
from pykls.sampling.params import SamplingParams
from tools.studies.kalman.tasks import Filters

SAMPLINGS = {
    "greedy": SamplingParams(0, 0, 1, 0),
    "top-k": SamplingParams(1, 40, 1, 0),
    "nucleus": SamplingParams(1, 0, 0.9, 0),
}
MODES = (*SAMPLINGS, "beam")
BEAMS, STEPS = 3, 24


@dataclass
class Run:
    texts: list[list[int]] = field(default_factory=list)  # prompts with their continuations
    seconds: list[list[float]] = field(default_factory=list)  # of each step


@dataclass(frozen=True)
class _Beam:
    tokens: list[int]
    likelihood: float
    kls: Filter | None
    sequence: int


def generate(
    runner: Runner, prompts: list[list[int]], filters: Filters
) -> dict[tuple[str, str], Run]:
    """By mode and condition. The conditions take turns, so that they meet the same machine."""
    runs = {(mode, name): Run() for mode in MODES for name in filters}
    length = max(map(len, prompts)) + STEPS
    with runner.context(length, 2 * BEAMS, kv_unified=True) as context:
        for seed, prompt in enumerate(prompts):
            for (mode, name), run in runs.items():
                context.clear()
                context.decode([(token, at, 0, False) for at, token in enumerate(prompt[:-1])])
                steps = (
                    _search(context, prompt, filters[name])
                    if mode == "beam"
                    else _sample(context, prompt, _chain(runner, mode, seed, filters[name]))
                )
                times, text = [time.perf_counter()], prompt
                for _ in range(STEPS):
                    text = next(steps)
                    times.append(time.perf_counter())
                run.texts.append(text)
                run.seconds.append(np.diff(times).tolist())
    return runs


def _chain(runner: Runner, mode: str, seed: int, kls: Filter | None) -> Chain:
    n_vocab = runner.n_vocab
    state = fresh_state(kls, n_vocab) if kls else None
    return Chain(n_vocab, replace(SAMPLINGS[mode], seed=seed), kls=state)


def _sample(context: Context, tokens: list[int], chain: Chain) -> Iterator[list[int]]:
    while True:
        (logits,) = context.decode([(tokens[-1], len(tokens) - 1, 0, True)])
        tokens = [*tokens, chain.sample(logits, np.array(tokens, dtype=np.intc))]
        yield tokens


def _search(context: Context, prompt: list[int], kls: Filter | None) -> Iterator[list[int]]:
    """Each beam has a filter and a sequence of its own, which its children copy."""
    if kls:
        kls.reset()
    beams = [_Beam(prompt, 0.0, kls, 0)]
    while True:
        rows = context.decode([(b.tokens[-1], len(b.tokens) - 1, b.sequence, True) for b in beams])
        candidates = []
        for beam, row in zip(beams, rows, strict=True):
            found = log_probabilities(beam.kls.step(row) if beam.kls else row)
            best = np.argpartition(found, -BEAMS)[-BEAMS:].tolist()
            candidates += [(beam.likelihood + float(found[token]), token, beam) for token in best]
        candidates.sort(key=lambda each: -each[0])
        free = sorted(set(range(2 * BEAMS)) - {beam.sequence for beam in beams})
        children = []
        for (likelihood, token, parent), sequence in zip(candidates[:BEAMS], free, strict=False):
            context.copy(parent.sequence, sequence)
            own = parent.kls.clone() if parent.kls else None
            children.append(_Beam([*parent.tokens, token], likelihood, own, sequence))
        for beam in beams:
            context.truncate(beam.sequence, 0)
        beams = children
        yield beams[0].tokens


def surprises(reference: Runner, run: Run) -> list[float]:
    """The reference's mean surprise at each continuation."""
    windows = [Window(np.array(text, dtype=np.intc), len(text) - STEPS, 0) for text in run.texts]
    found: list[float] = (
        score(reference, windows, [], None)[0].surprise.reshape(-1, STEPS).mean(1).tolist()
    )
    return found
