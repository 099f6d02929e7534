"""Tokens a second with flash attention on and off, as the context fills.

    python -m tools.bench.flash_attn MODEL...

Both contexts read the same batches in turns. With --sequences, that many share the cells, and
decode side by side.
"""

import argparse
import time
from collections import defaultdict
from contextlib import closing

import pykls
from pykls.backend.context import Entry
from pykls.backend.log import quiet_log
from pykls.backend.model import Model
from pykls.evaluation.readings import fixed_tokens

_BATCH, _STEPS = 128, 24


def measure(model: Model, depths: list[int], sequences: int, threads: int) -> None:
    n_ctx = depths[-1] + _STEPS * sequences
    contexts = {
        mode: model.new_context(n_ctx, _BATCH, threads, mode, n_seq_max=sequences, kv_unified=True)
        for mode in ("off", "on")
    }
    tokens, lengths = iter(fixed_tokens(2 * n_ctx, model.vocab.n_tokens)), [0] * sequences

    def rates(batches: list[list[int]]) -> str:
        """Each batch lists the sequence of each of its tokens."""
        seconds: dict[str, float] = defaultdict(float)
        for number, owners in enumerate(batches):
            entries: list[Entry] = []
            for at, owner in enumerate(owners):
                is_last = owners[at + 1 : at + 2] != [owner]
                entries.append((next(tokens), lengths[owner], owner, is_last))
                lengths[owner] += 1
            for mode in sorted(contexts, reverse=bool(number % 2)):
                start = time.perf_counter()
                contexts[mode].decode(entries)
                seconds[mode] += time.perf_counter() - start
        count = sum(map(len, batches))
        return ", ".join(f"{mode} {count / seconds[mode]:.1f}" for mode in contexts)

    for depth in depths:
        count = (depth - sum(lengths)) // _BATCH
        prefill = rates([[number % sequences] * _BATCH for number in range(count)])
        decode = rates([list(range(sequences))] * _STEPS)
        print(f"  up to {depth:,} cells: prefill {prefill}; decode {decode}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--depths", type=int, nargs="+", default=[256, 1024, 3584])
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--gpu-layers", type=int, default=0)
    options = parser.parse_args()
    for name in options.models:
        print(name)
        with quiet_log(), closing(Model(pykls.resolve(name), options.gpu_layers)) as model:
            measure(model, sorted(options.depths), options.sequences, options.threads)


if __name__ == "__main__":
    main()
