"""A conversion that runs out of room, or is killed."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from select import select

import pytest

from pykls.backend.llama_quantize import quantize
from pykls.convert.conversion import convert
from tests.helpers.checkpoints import write_checkpoint

resource = pytest.importorskip("resource")
ROOT = Path(__file__).parents[2]


@contextmanager
def room_for(size):
    """Past this size a write comes up short and then fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("stage", ["tokenizer", "weights", "quantizer"])
def test_a_full_disk_is_named_with_its_path(tmp_path, monkeypatch, stage):
    def cramped(*arguments, **options):
        with room_for(30_000):
            quantize(*arguments, **options)

    folder, output = write_checkpoint(tmp_path / "checkpoint"), tmp_path / "m.gguf"
    output.write_bytes(b"GGUF, an earlier one")
    monkeypatch.setattr(sys.modules["pykls.convert.conversion"], "quantize", cramped)
    size = {"tokenizer": 3000, "weights": 30_000, "quantizer": 10**7}[stage]
    place = tempfile.gettempdir() if stage == "tokenizer" else output
    with pytest.raises(OSError, match=f"write to {place}: File too large$"), room_for(size):
        convert(folder, output, "Q8_0", "tiny")
    assert sorted(tmp_path.iterdir()) == [folder, output]
    assert output.read_bytes() == b"GGUF, an earlier one"


# Stands for a long call into ggml, and holds a pipe open for as long as its process lives.
SLOW_BINDING = """
import ctypes, os
from pykls.backend.quantize_worker import llama_cpp
def slow():
    pipe = os.open(os.path.join(os.path.dirname(__file__), "alive"), os.O_WRONLY)
    os.write(pipe, str(os.getpid()).encode())
    ctypes.CDLL(None).sleep(60)
llama_cpp.llama_model_quantize_default_params = slow
"""
PARENT = """
import importlib, pathlib, sys
from pykls.backend import children
module, folder = importlib.import_module("pykls.backend.llama_quantize"), pathlib.Path(sys.argv[1])
sys.path.insert(0, str(folder))
children._PROGRAM = children._PROGRAM.replace("main()", "import slow_binding; main()")
module.quantize(folder / "source", folder / "target", "Q8_0")
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_the_quantizer_dies_with_its_parent(tmp_path, how):
    (tmp_path / "slow_binding.py").write_text(SLOW_BINDING)
    os.mkfifo(tmp_path / "alive")
    with (
        os.fdopen(os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as pipe,
        subprocess.Popen([sys.executable, "-c", PARENT, tmp_path], cwd=ROOT) as parent,
    ):
        assert select([pipe], [], [], 60)[0]
        child = int(pipe.read(20))
        parent.send_signal(how)
        if not (is_gone := select([pipe], [], [], 10)[0]):
            os.kill(child, signal.SIGKILL)
        assert is_gone
        assert pipe.read(1) == b""
