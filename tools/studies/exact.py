"""Whether exact mode's logits and sampled text are the same across kernels, builds and settings.

    python -m tools.studies.exact MODEL.gguf [--builds LIBRARIES... | --remote "qemu ENGINE"]

LIBRARIES is a folder with another build of libllama and ggml. `make build/remote-engine-aarch64`
makes ENGINE. The text is filtered by the file's table, or else smoothed.
Equal lines mean equal bits.
"""

import argparse
import hashlib
import os
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import llama_cpp

import pykls
from pykls._native import ffi
from pykls.backend.log import quiet_log
from pykls.evaluation.readings import RunConfig, fixed_tokens, read
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.evaluation.verify import cuda_lack, fingerprint, kernels
from pykls.exact.engines import cpu_engines, current_cpu_engine
from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.shards import open_model
from pykls.sampling.filter import stored_filter
from tools.dev.remote_engine import remote_engine, using

# It invites a loop, so that the guard's retries are compared too.
_PROMPT = "The valve is open. " * 2 + "The valve is"


def sampled(options: argparse.Namespace, warm: bool = False, **changes: Any) -> str:
    settings: dict[str, Any] = {"n_threads": 1, "n_threads_batch": 1}
    settings |= {"guard": pykls.Guard(sensitivity=10), **changes}
    stored = stored_filter(open_model(options.model), Arithmetic.FLOAT)
    settings["kls"] = stored or pykls.Filter.from_gains(0.98)
    with closing(pykls.Llama(options.model, exact=True, verbose=False, **settings)) as llm:
        if warm:
            llm.create_completion(_PROMPT[:40] + " shut", max_tokens=8)
        response: Any = llm.create_completion(
            _PROMPT,
            max_tokens=options.sampled,
            temperature=0.3,
            seed=7,
            frequency_penalty=0.01,
            logit_bias={llm.token_eos(): -100},
        )
        report = llm.last_report
        assert report is not None
        digest = hashlib.sha256(response["choices"][0]["text"].encode()).hexdigest()[:12]
        return f"text {digest}, {len(report.alarms)} alarms, {report.decoded_tokens} decoded"


def describe(options: argparse.Namespace, gpu_layers: int = 0) -> str:
    machine = RuntimeOptions(1, gpu_layers, exact=True)
    with quiet_log(), closing(Runner(open_model(options.model), machine)) as runner:
        logits = fingerprint(
            read(runner, fixed_tokens(options.tokens, runner.n_vocab), RunConfig(1))
        )
    return f"{sampled(options, n_gpu_layers=gpu_layers)}; logits {logits}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=600)
    parser.add_argument("--sampled", type=int, default=128)
    parser.add_argument("--builds", nargs="*", default=[])
    parser.add_argument("--remote", type=shlex.split)
    parser.add_argument("--this-build-only", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.this_build_only:
        print(describe(options), llama_cpp.llama_print_system_info().decode(), flush=True)
        return

    if options.remote:
        print(describe(options), current_cpu_engine(), flush=True)
        with remote_engine(options.remote) as engine, using(engine):
            print(describe(options), ffi.string(engine.name).decode())
        return

    for name in cpu_engines():
        with kernels(name):
            print(describe(options), name, flush=True)
    changes: list[dict[str, Any]] = [{"n_batch": 1}, {"n_batch": 7}, {"warm": True}]
    for change in [*changes, *({"n_threads": n, "n_threads_batch": n} for n in (2, 4))]:
        print(sampled(options, **change), change, flush=True)
    print(
        f"no GPU: {lack}" if (lack := cuda_lack()) else f"{describe(options, -1)} cuda", flush=True
    )
    for folder in options.builds:
        variables = os.environ | {"LLAMA_CPP_LIB_PATH": folder, "LD_LIBRARY_PATH": folder}
        subprocess.run([sys.executable, *sys.argv, "--this-build-only"], env=variables, check=True)


if __name__ == "__main__":
    main()
