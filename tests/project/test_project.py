"""The package's layering and public names."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pykls
from pykls._text import parse_json
from pykls.backend.binding import OLDEST_VERSION
from tests.helpers.scripts import prose
from tools.studies.common.judge import is_degenerate, repeated_sentences

ROOT = Path(__file__).parents[2]
LAYERS = [
    *("_native", "_checks", "_text", "_progress", "gguf", "hub", "backend", "guard", "exact"),
    *("sampling", "engine", "receipts", "chat", "compat", "evaluation", "convert", "calibration"),
    *("quantize", "server", "cli"),
]
MODULES = sorted(path for path in ROOT.glob("pykls/**/*.py") if not path.match("pykls/__*"))


def layer_of(module):
    return module.relative_to(ROOT).parts[1].removesuffix(".py")


def imported_names(module):
    for node in ast.walk(ast.parse(module.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for module in MODULES:
        used = {name.split(".")[1] for name in imported_names(module) if name.startswith("pykls.")}
        assert used <= set(LAYERS[: LAYERS.index(layer_of(module)) + 1]), module


def test_only_the_backend_and_the_drop_in_import_llama_cpp():
    users = {m for m in MODULES if any(n.startswith("llama_cpp") for n in imported_names(m))}
    assert {layer_of(module) for module in users} == {"backend", "compat"}


def test_nothing_knows_the_drop_in():
    users = {m for m in MODULES if any(n.startswith("pykls.compat") for n in imported_names(m))}
    assert {layer_of(module) for module in users} == {"compat"}


def test_released_names_stay_public():
    released = {"Alarm", "Done", "Filter", "Guard", "Llama", "Report", "Retract", "Text", "resolve"}
    assert released | {"install"} <= set(pykls.__all__) <= set(dir(pykls))


def test_the_oldest_version_is_the_one_that_errors_name():
    assert f'"llama-cpp-python>={OLDEST_VERSION}",' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(("name", "printed"), [("portable", "portable"), ("mmx", "this CPU runs")])
def test_the_environment_can_choose_the_kernels(name, printed):
    program = "from pykls._native import ffi, lib; print(ffi.string(lib.pykls_kernels_name()))"
    variables = os.environ | {"PYKLS_KERNELS": name}
    result = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
    assert printed in (result.stdout or result.stderr).decode().splitlines()[-1]


def test_the_judge_tells_loops_from_long_answers():
    assert is_degenerate("".join(f"Step {number}: check the valve. " for number in range(60)))
    assert is_degenerate(", ".join(str(number**3 % 9973) for number in range(400)))
    assert is_degenerate("Item twenty-one, item twenty-two, item twenty-three, " * 40)
    assert is_degenerate(prose(2000).decode() + prose(2000)[:700].decode())
    assert not is_degenerate(prose(5000).decode())
    assert repeated_sentences("1. Shut the old valve.\n2. Shut the old valve.") == [False, True]


def test_running_a_model_does_not_wait_for_the_converters_imports():
    program = "import sys, pykls.cli.chat, pykls.compat.llama; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"tqdm", "tokenizers", "huggingface_hub", "pydantic"} & {*loaded} == set()


def test_the_guard_needs_no_llama_cpp():
    modules = [f"pykls.guard.{path.stem}" for path in ROOT.glob("pykls/guard/[a-z]*.py")]
    program = f"""
import sys
sys.modules["llama_cpp"] = None
import {", ".join(modules)}
from pykls.guard import controller, remedy, request, settings
guard, host = controller.GuardController(settings.Guard(), request.UserRequest([])), remedy.Host()
print(any(guard.step(b"It is so. ") and any(guard.remedies(host, None)) for _ in range(900)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


@given(st.recursive(st.text('[]{}"\\a'), lambda inner: st.lists(inner, max_size=3)))
def test_json_is_refused_by_its_depth_alone(value):
    def depth(each):
        return 1 + max(map(depth, each), default=0) if isinstance(each, list) else 0

    assert parse_json(json.dumps(value), depth(value)) == value
    with pytest.raises(ValueError, match="nests deeper"):
        parse_json(json.dumps([value]), depth(value))
