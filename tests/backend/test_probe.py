"""Which builds of llama-cpp-python are accepted. Most here are the real one, with one change."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import llama_cpp
import pytest

import pykls
from pykls.backend import binding, interface, probe
from pykls.exact import device
from pykls.exact.device import check_backend_api  # as it is before conftest replaces it
from tests.conftest import TINY


def changed(**names):
    return SimpleNamespace(**vars(llama_cpp) | names)


def with_fields(name, edit):
    fields = edit(list(getattr(llama_cpp, name)._fields_))
    return changed(**{name: type(name, (ctypes.Structure,), {"_fields_": fields})})


def test_the_number_is_not_asked():
    assert probe.differences(changed(__version__="0.1.0")) == []


def test_every_name_that_we_use_is_probed():
    code = "".join(path.read_text("utf-8") for path in Path(pykls.__file__).parent.rglob("*.py"))
    used = set(re.findall(r"\bllama_cpp\.(?!__|_lib\b|llama\b)(\w+)", code))
    listed = {f"llama_{name}" for names in interface.FUNCTIONS.values() for name in names.split()}
    listed |= {*interface.STRUCTS, *(name.split(".")[0] for name in interface.OTHER_NAMES.split())}
    assert used <= listed, "add them to pykls/backend/interface.py"


@pytest.mark.parametrize(
    "arguments",
    [
        [ctypes.c_int32, ctypes.c_float, ctypes.c_float, ctypes.c_float],
        [ctypes.c_int32, ctypes.c_float, ctypes.c_float, ctypes.c_float, ctypes.c_int32],
    ],
    ids=["fewer", "reordered"],
)
def test_a_function_with_other_arguments_is_named(arguments):
    other = SimpleNamespace(restype=ctypes.c_void_p, argtypes=arguments)
    name = "llama_sampler_init_penalties"
    assert probe.differences(changed(**{name: other})) == [name]


def test_a_missing_constant_or_field_is_named():
    assert probe.differences(changed(LLAMA_LOAD_MODE_NONE=None)) == ["LLAMA_LOAD_MODE_NONE"]
    other = with_fields("llama_context_params", lambda old: [f for f in old if f[0] != "swa_full"])
    assert probe.differences(other) == ["llama_context_params.swa_full"]


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("kind", ["model", "context", "model_quantize"])
def test_a_library_of_another_release_is_noticed(kind, machine, monkeypatch):
    if machine == "x86_64" and probe.platform.machine() != machine:
        pytest.skip("needs its calling convention")
    monkeypatch.setattr(probe.platform, "machine", lambda: machine)
    name = f"llama_{kind}_params"
    assert probe.differences(llama_cpp) == []
    shifted = with_fields(name, lambda old: [*old[:2], ("new", ctypes.c_int64), *old[2:]])
    assert probe.differences(shifted) == [f"its library's {name}"]
    if machine == "x86_64":
        shorter = with_fields(name, lambda old: old[:-6])
        assert not probe._reads_its_defaults(shorter, kind, {})


def test_a_class_with_other_arguments_is_named():
    class Forked(llama_cpp.Llama):
        def sample(self, temp):
            pass

    assert "Llama.sample(idx)" in probe.class_differences(Forked)
    with pytest.raises(ImportError, match=r"differs in Llama.sample.* and \d+ more; run `pip"):
        binding.refuse(probe.class_differences(Forked))


def test_a_library_that_does_not_load_is_one_line(tmp_path):
    (tmp_path / "llama_cpp.py").write_text("raise AttributeError('undefined symbol: llama_new')")
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "pykls", "chat", "model.gguf"]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert re.fullmatch(r"pykls: .*cannot load its library \(undefined symbol.*\n", result.stderr)


def test_exact_mode_refuses_an_older_backend_api_alone(tiny_path, monkeypatch):
    monkeypatch.setattr(device, "check_backend_api", check_backend_api)
    monkeypatch.setattr(device, "backend_api_version", lambda: 2)
    with pytest.raises(ValueError, match="version 2 of the backend API, not 3; leave exact"):
        pykls.Llama(tiny_path, exact=True, n_gpu_layers=-1, **TINY)
    assert pykls.Llama(tiny_path, **TINY)("a", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_the_cells_that_pad_a_context_can_be_used(tiny_path):
    llm = pykls.Llama(tiny_path, logits_all=True, **TINY | {"n_ctx": 20})
    assert llm([5] * 40, max_tokens=1)["usage"]["total_tokens"] == 41
