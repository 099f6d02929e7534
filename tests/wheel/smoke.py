"""Checks the arithmetic of an installed wheel's extension, to the bit. It needs cffi alone."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

VOCABULARY = 1000
WEIGHTS = 4096
# A build that fuses multiplies with adds gives another sum.
SUM_OF_SQUARES = "0x1.735d732000000p+8"

# The package's __init__ would import llama_cpp, so it is registered without being run.
sys.modules["pykls"] = module_from_spec(find_spec("pykls"))
native = import_module("pykls._native")
ffi, lib = native.ffi, native.lib


def filtered(steps):
    gains = ffi.new("float[]", [0.5] * VOCABULARY)
    settings = ffi.new("pykls_filter_settings *", {"n_vocab": VOCABULARY, "gains": gains})
    handle = native.owned(lib.pykls_filter_new(settings), lib.pykls_filter_free)
    result = ffi.new("float[]", VOCABULARY)
    for logits in steps:
        assert lib.pykls_filter_step(handle, logits, result) == lib.PYKLS_OK
    return list(result)


def sum_of_squares():
    """Of some weights, as the requantizer adds them up."""
    source = ffi.new("float[]", [(index * index % 1009 - 504) / 997 for index in range(WEIGHTS)])
    current, output = ffi.new("char[]", WEIGHTS), ffi.new("char[]", WEIGHTS)
    job = ffi.new("pykls_requantize_job *", {"count": WEIGHTS, "row_length": WEIGHTS})
    job.source, job.current = (lib.PYKLS_F32, source), (lib.PYKLS_Q4_0, current)
    job.type, job.output = lib.PYKLS_Q4_0, output
    squares = ffi.new("pykls_squares *")
    assert lib.pykls_requantize(job, squares) == lib.PYKLS_OK
    return squares.weights.hex()


first = [token % 17 - 8 for token in range(VOCABULARY)]
second = [token % 5 for token in range(VOCABULARY)]
halfway = [(a + b) / 2 for a, b in zip(first, second, strict=True)]
for kernels in ("portable", None):
    native.use_kernels(kernels)
    assert filtered([first, second]) == halfway
    assert sum_of_squares() == SUM_OF_SQUARES, f"this build rounds differently: {sum_of_squares()}"
    print(ffi.string(lib.pykls_kernels_name()).decode(), "ok:", native._core.__file__)
