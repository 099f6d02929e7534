"""Seconds to `pykls --help` and to the prompt of `pykls chat`, beside stock's load of the model.

python -m tools.bench.startup [MODEL]
"""

import argparse
import os
import pty
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import pykls
from tools.dev import manifest

_RUNS = 15
_STOCK = (
    "import sys, llama_cpp; llm = llama_cpp.Llama(sys.argv[1], n_ctx=4096, verbose=False);"
    "print('loaded', flush=True)"
)


def seconds_until(mark: bytes, *command: object) -> float:
    """On a pseudo-terminal."""
    screen, terminal = pty.openpty()
    # An installed package has its bytecode, which a clone gets on its first run.
    variables = os.environ | {"TERM": "xterm", "PYTHONDONTWRITEBYTECODE": ""}
    start, shown = time.perf_counter(), b""
    with subprocess.Popen(
        list(map(str, command)), stdin=terminal, stdout=terminal, stderr=terminal, env=variables
    ) as process:
        os.close(terminal)
        while mark not in shown:
            shown += os.read(screen, 4096)
        seconds = time.perf_counter() - start
        process.kill()
    os.close(screen)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=manifest.model("smollm2"))
    model = parser.parse_args().model
    command = Path(sys.executable).with_name("pykls")
    runs: dict[str, tuple[Any, ...]] = {
        "pykls --help": (b"Commands", command, "--help"),
        "stock's load": (b"loaded", sys.executable, "-c", _STOCK, pykls.resolve(model)),
        "pykls chat": (b"\x1b[0m>", command, "chat", model),
    }
    _first, *rounds = ([seconds_until(*run) for run in runs.values()] for _ in range(_RUNS + 1))
    for name, seconds in zip(runs, zip(*rounds, strict=True), strict=True):
        print(f"{name}: median {statistics.median(seconds):.3f} s, at most {max(seconds):.3f}")


if __name__ == "__main__":
    main()
