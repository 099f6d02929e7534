"""The time to write an answer with its receipt and to verify it; and verifying with other kernels.

python -m tools.studies.receipts MODEL.gguf --prompts FILE... --saved FILE [--kernels portable neon]

Both times include loading the model, hashing its file and reading the prompt. On x86, neon runs
under qemu, after `make build/remote-engine-aarch64`.
"""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pykls.backend.log import quiet_log
from pykls.chat.defaults import sampling_defaults
from pykls.evaluation.verify import kernels
from pykls.exact.engines import cpu_engines, current_cpu_engine
from pykls.gguf.shards import open_model
from pykls.receipts.audit import audit
from tools.dev.remote_engine import remote_engine, using
from tools.studies.common import answering
from tools.studies.common.saved import Saved

_EMULATED = Path(__file__).parents[2] / "build/remote-engine-aarch64"


@contextmanager
def running_on(name: str) -> Iterator[None]:
    if name in cpu_engines():
        with kernels(name):
            yield
    elif name == "neon" and _EMULATED.exists():
        with remote_engine(["qemu-aarch64", str(_EMULATED)]) as engine, using(engine):
            yield
    else:
        raise SystemExit(f"the {name} kernels cannot run here; see this file's first lines")


def verified_tokens(record: dict[str, Any], options: Namespace) -> int:
    model = open_model(options.model)
    return audit(model, record, sampling_defaults(model), options.threads).checked_tokens


def measure(question: str, number: int, options: Namespace) -> dict[str, Any]:
    clock = answering.clock_for(options.threads)
    start = clock()
    with closing(answering.load_exact(options)) as model:
        sequence = answering.start_answer(model, question, number, options.max_tokens, receipt=True)
        list(model.engine.run(sequence))
        record = model.receipts.issue(sequence, model.n_ctx)
    middle = clock()
    tokens = verified_tokens(record, options)
    seconds = {"generating": middle - start, "verifying": clock() - middle}
    return seconds | {"tokens": tokens, "kernels": current_cpu_engine(), "receipt": record}


def main() -> None:
    parser = answering.common_parser(__doc__)
    parser.add_argument("--kernels", nargs="+", default=[], help="verify each with these too")
    options = parser.parse_args()
    asked = answering.questions(options.prompts, answering.PROSE)[: options.answers]
    saved = Saved(options.saved, options.model.name, options.max_tokens, options.threads)
    with quiet_log():
        for number, question in answering.within(options.seconds, enumerate(asked)):
            if not (row := saved.get(number, question)):
                saved.put(row := measure(question, number, options), number, question)
            for name in options.kernels:
                if name not in row:
                    with running_on(name):
                        row[name] = verified_tokens(row["receipt"], options)
                    saved.put(row, number, question)
    rows = [row for each in enumerate(asked) if (row := saved.get(*each))]
    if not rows:
        parser.error("it needs --prompts")
    generating, verifying, tokens = (
        sum(row[name] for row in rows) for name in ("generating", "verifying", "tokens")
    )
    size = sum(len(json.dumps(row["receipt"])) for row in rows) / len(rows)
    makers = " and ".join(sorted({row["kernels"] for row in rows}))
    print(f"{len(rows)} receipts from the {makers} kernels hold: {tokens:,} tokens,", end=" ")
    print(f"and {size / 1000:.1f} kB a receipt.")
    print(f"Generating took {generating:.1f} s and verifying {verifying:.1f} s,", end=" ")
    print(f"which is {verifying / generating:.2f} of it.")
    for name in options.kernels:
        print(f"{sum(name in row for row in rows)} were checked with the {name} kernels, and hold.")


if __name__ == "__main__":
    main()
