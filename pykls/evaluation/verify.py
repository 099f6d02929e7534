"""Whether a model's logits keep their bits, with stock kernels and in exact mode."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from pykls._native import lib, use_kernels
from pykls._native.cpu import usable_cores
from pykls.backend.devices import gpus
from pykls.backend.limits import position_limit
from pykls.evaluation.readings import CACHES, LogitHashes, RunConfig, fixed_tokens, read
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.exact.engines import Unavailable, cpu_engines, current_cpu_engine, trusted_engine
from pykls.gguf.shards import ModelFile

TOKENS = 600  # past the 512 at which llama.cpp's batches and kernels change


@dataclass(frozen=True)
class Outcome:
    change: str
    equal_rows: int
    first_layer: int | None  # that differs; the number of layers stands for the output


@dataclass(frozen=True)
class Verdict:
    rows: int
    fingerprint: str  # of the first way's logits
    outcomes: list[Outcome]

    @property
    def is_exact(self) -> bool:
        return all(outcome.equal_rows == self.rows for outcome in self.outcomes)


@dataclass(frozen=True)
class _Setting:
    way: RunConfig
    engine: str = ""  # "gpu", the name of CPU kernels, or none for the usual ones


def cuda_lack() -> str | None:
    """Why exact mode cannot use a GPU here. One that gives wrong bits is no mere lack."""
    try:
        trusted_engine("cuda")
    except Unavailable as error:
        return str(error)
    return None


def verify(model: ModelFile, exact: bool, count: int, threads: int | None) -> Verdict:
    count = min(count, position_limit(model))
    first = _Setting(RunConfig(threads or usable_cores()))
    expected = _read(model, exact, count, first)
    expected_layers, outcomes = None, []
    for change, setting in _changes(first, exact).items():
        rows = _read(model, exact, count, setting).rows
        equal = sum(rows[at] == row for at, row in expected.rows.items())
        layer = None
        if equal < count:
            expected_layers = expected_layers or _read(model, exact, count, first, True)
            layer = _first_difference(expected_layers, _read(model, exact, count, setting, True))
        outcomes.append(Outcome(change, equal, layer))
    return Verdict(count, fingerprint(expected), outcomes)


def fingerprint(reading: LogitHashes) -> str:
    rows = b"".join(row for _, row in sorted(reading.rows.items()))
    digest = hashlib.sha256(rows).hexdigest()[:16]
    return f"{lib.PYKLS_ARITHMETIC_VERSION}-{len(reading.rows)}-{digest}"


def _changes(first: _Setting, exact: bool) -> dict[str, _Setting]:
    way = first.way
    ways = {f"batch {batch}": replace(way, batch=batch) for batch in (7, 1)}
    ways |= {f"threads {n}": replace(way, threads=n) for n in (1, 2, 4) if n != way.threads}
    ways |= {f"cache {cache}": replace(way, cache=cache) for cache in CACHES}
    changes = {name: _Setting(each) for name, each in ways.items()}
    others = [name for name in cpu_engines() if exact and name != current_cpu_engine()]
    changes |= {f"{name} kernels": _Setting(way, name) for name in others}
    if cuda_lack() is None if exact else gpus():
        changes["GPU"] = _Setting(way, "gpu")
        changes["GPU, batch 1"] = _Setting(replace(way, batch=1), "gpu")
    return changes


@contextmanager
def kernels(name: str) -> Iterator[None]:
    usual = current_cpu_engine()
    use_kernels(name if name in cpu_engines() else usual)
    try:
        yield
    finally:
        use_kernels(usual)


def _read(
    model: ModelFile, exact: bool, count: int, setting: _Setting, with_layers: bool = False
) -> LogitHashes:
    machine = RuntimeOptions(setting.way.threads, -1 if setting.engine == "gpu" else 0, exact)
    with kernels(setting.engine), closing(Runner(model, machine)) as runner:
        return read(runner, fixed_tokens(count, runner.n_vocab), setting.way, with_layers)


def _first_difference(expected: LogitHashes, found: LogitHashes) -> int:
    differing = (name for name, rows in expected.layers.items() if found.layers.get(name) != rows)
    return min((int(name.rpartition("-")[2]) for name in differing), default=len(expected.layers))
