"""Writes the receipts of one loaded model, and refuses where one could not be checked."""

import math
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pykls._native import lib
from pykls.backend.limits import trained_context
from pykls.engine.request import Request
from pykls.engine.sequence import Sequence
from pykls.engine.trace import GuardAction
from pykls.gguf.digest import sha256_of
from pykls.gguf.shards import ModelFile
from pykls.receipts.record import SETTINGS, V1_PICKING, V1_SETTINGS, VERSION, Record, checksum
from pykls.sampling.params import SamplingParams

_USUAL = SamplingParams()


class ReceiptIssuer:
    def __init__(self, file: ModelFile, filter_table: int | None, obstacle: str | None) -> None:
        """`obstacle` says why the model, as it was loaded, can have no receipts."""
        self._name, self._longest = file.path.name, trained_context(file)
        self._filter_table, self._obstacle = filter_table, obstacle
        self._paths = [shard.path.absolute() for shard in file.shards]
        self._loaded = [_identity(path) for path in self._paths]
        self._sha256: str | None = None
        self._lock = threading.Lock()

    def prepare(self) -> str:
        """The file's hash, which takes a while the first time."""
        if self._obstacle:
            raise ValueError(f"a receipt {self._obstacle}")
        with self._lock:
            if self._sha256 is None:
                self._check_unchanged()
                found = sha256_of(self._paths)
                self._check_unchanged()
                self._sha256 = found
            return self._sha256

    def _check_unchanged(self) -> None:
        if [_identity(path) for path in self._paths] != self._loaded:
            raise ValueError(
                f"a receipt needs the hash of {self._name}, which has moved or changed since it "
                "was loaded; load it again"
            )

    def check(self, request: Request, n_ctx: int) -> None:
        """Before anything is generated."""
        if not self._obstacle and (obstacle := self._obstacle_in(request, n_ctx)):
            raise ValueError(f"a receipt {obstacle}")
        self.prepare()

    def _obstacle_in(self, request: Request, n_ctx: int) -> str | None:
        sampling = request.sampling
        if sampling.logits_processor:
            return "cannot vouch for a logits_processor, which a verifier cannot run"
        if sampling.grammar and sampling.grammar.is_schema:
            return (
                "cannot vouch for a JSON schema or a forced tool call, whose allowed tokens depend "
                "on the version of llguidance; send a GBNF grammar"
            )
        if request.max_tokens == 0:
            return "needs an answer, and max_tokens is 0"
        if min(n_ctx, len(request.prompt) + (request.max_tokens or n_ctx)) > self._longest:
            return f"covers the model's own context of {self._longest:,} tokens; ask for fewer"
        return None

    def issue(self, sequence: Sequence, n_ctx: int, name: str | None = None) -> Record:
        """For one that has finished. `name` stands in for the file's."""
        request, answer = sequence.request, sequence.answer
        prompt = [int(token) for token in request.prompt]
        ending = sequence.ended_by and ("caller" if sequence.ended_by == "stop" else "guard")
        params = request.sampling.within(n_ctx)
        # The oldest version that can hold it, so that more releases can check it.
        newer = set(SETTINGS) - set(V1_SETTINGS)
        is_v1 = _settings(params, newer) == _settings(_USUAL, newer)
        names, picking = (V1_SETTINGS, V1_PICKING) if is_v1 else (SETTINGS, SETTINGS)
        biases = {int(token): _spelled(bias) for token, bias in params.logit_bias.items()}
        pairs, grammar = [list(pair) for pair in sorted(biases.items())], params.grammar
        record = {
            "pykls_receipt": 1 if is_v1 else VERSION,
            "text": answer.final_text,
            "ended_by": ending or answer.ending or "caller",
            "prompt": answer.vocab.verbatim(prompt),
            "model": " ".join((name or self._name).encode(errors="replace").decode().split())[:255],
            "model_sha256": self.prepare(),
            "arithmetic": lib.PYKLS_ARITHMETIC_VERSION,
            "n_ctx": n_ctx,
            "filter_table": self._filter_table,
            "seed": params.seed,
            "sampling": _settings(params, names) | {"logit_bias": pairs},
            "grammar": grammar and {"text": grammar.text, "root": grammar.root},
            "max_tokens": answer.max_tokens,
            "min_tokens": request.min_tokens,
            "stop": list(request.stop),
            "prompt_tokens": prompt,
            "tokens": list(answer.tokens),
            "guard": [_action(each, picking) for each in sequence.trace.actions],
            "logits_sha256": str(sequence.logits_digest),
        }
        return record | {"checksum": checksum(record)}


def _spelled(number: float) -> float | str:
    return float(number) if math.isfinite(number) else str(float(number))


def _settings(params: SamplingParams, names: Iterable[str]) -> Record:
    """Each in its default's type, since a caller may pass NumPy's."""
    writers: dict[type, Any] = {float: _spelled, int: int, tuple: list}
    tidy, usual = vars(params.tidied()), vars(_USUAL)
    return {name: writers.get(type(usual[name]), lambda same: same)(tidy[name]) for name in names}


def _action(action: GuardAction, names: Iterable[str]) -> Record:
    if (resampling := action.resampling) is None:
        return dict(vars(action))
    rows = [[draw, *pair] for draw, each in resampling.penalties.items() for pair in each.items()]
    head = {"tokens": resampling.tokens, "seed": resampling.sampling.seed}
    settings = _settings(resampling.sampling, names)
    return vars(action) | {"resampling": head | settings | {"penalties": rows}}


def _identity(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
