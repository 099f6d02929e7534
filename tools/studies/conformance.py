"""The power-of-two paper's conformance suite, on a llama's Q8_0 layers and their real activations.

python -m tools.studies.conformance Q8_0.gguf POW2-Q8_0.gguf --text wiki.test.raw
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from pykls._native import lib
from pykls._text import read_text
from pykls.backend.capture import capturing
from pykls.backend.log import quiet_log
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.exact.engines import current_cpu_engine, trusted_engine
from pykls.gguf.shards import ModelFile, open_model
from tools.studies.common import arithmetic
from tools.studies.common.arithmetic import Array
from tools.studies.common.conformance import Operands, trials

_READERS = {
    "attn_norm": ("attn_q", "attn_k", "attn_v"),
    "kqv_out": ("attn_output",),
    "ffn_norm": ("ffn_gate", "ffn_up"),
    "ffn_swiglu": ("ffn_down",),
}
_TOKENS, _KEPT_TOKENS, _KEPT_ROWS = 512, 4, 64


def run(model: ModelFile, text: str, exact: bool) -> tuple[Array, dict[str, Array]]:
    """The logits, and some of the activations before each linear layer."""
    captured: dict[str, Array] = {}

    def keep(name: str, values: Array) -> None:
        captured[name] = values.reshape(_TOKENS, -1)[:: _TOKENS // _KEPT_TOKENS].copy()

    observer = capturing(rf"({'|'.join(_READERS)})-\d+", keep)
    with closing(Runner(model, RuntimeOptions(1, exact=exact))) as runner:
        tokens = runner.vocab.tokenize(text[: 16 * _TOKENS].encode())[:_TOKENS]
        with runner.context(_TOKENS, 1, _TOKENS, cb_eval=observer) as context:
            logits = context.decode([(token, at, 0, True) for at, token in enumerate(tokens)])
            return logits.copy(), captured


def layers(model: ModelFile, captured: dict[str, Array]) -> Iterator[tuple[Operands, Array]]:
    engine = trusted_engine(current_cpu_engine())
    for name, activations in captured.items():
        kind, _, index = name.partition("-")
        for reader in _READERS[kind]:
            placed = model.tensors[f"blk.{index}.{reader}.weight"]
            if placed.tensor.ggml_type != lib.PYKLS_Q8_0:
                raise SystemExit(f"{placed.name} is not Q8_0")
            data = np.frombuffer(placed.read(range(_KEPT_ROWS * placed.tensor.shape[0])), np.uint8)
            outputs = arithmetic.engine_product(
                engine, lib.PYKLS_Q8_0, data, _KEPT_ROWS, activations
            )
            yield Operands(*arithmetic.q8_0_parts(data, _KEPT_ROWS), activations), outputs


def print_faults(cases: list[tuple[Operands, Array]], narrow: bool) -> None:
    failures, random = defaultdict(list), np.random.default_rng(0)
    for case in cases:
        for fault, failed in trials(*case, narrow, random):
            failures[fault].append(failed)
    print(f"{'bfloat16' if narrow else 'float32'} outputs: trials; failed by checks 1 to 6")
    for fault, outcomes in failures.items():
        counts = [sum(check in failed for failed in outcomes) for check in range(1, 7)]
        print(f"  {fault:40}{len(outcomes):5}; {counts}")


def print_flip_risk(exact: Array, stock: Array) -> None:
    """Check 7."""
    best = np.sort(np.partition(exact, -2, axis=1)[:, -2:], axis=1)
    gaps, flipped = best[:, 1] - best[:, 0], exact.argmax(axis=1) != stock.argmax(axis=1)
    area = (gaps[flipped][:, None] < gaps[~flipped]).mean() if flipped.any() else np.nan
    print(f"stock flips {flipped.sum()} of {len(gaps)} tokens; the gap's AUC is {area:.3f}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    options = parser.parse_args()
    text = read_text(options.text)
    for model in map(open_model, options.models):
        with quiet_log():
            (exact, captured), (stock, _) = run(model, text, True), run(model, text, False)
        cases = list(layers(model, captured))
        print(f"{model.path.name}: {len(cases)} layers")
        for narrow in (False, True):
            print_faults(cases, narrow)
        print_flip_risk(exact, stock)


if __name__ == "__main__":
    main()
