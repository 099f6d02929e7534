"""`install()` without any framework. tests/frameworks has the real ones."""

import copy
import importlib.util
import pickle
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import llama_cpp
import pytest
from llama_cpp import Llama as Stock

import pykls
from tests.conftest import TINY
from tests.helpers.answers import whole

pytestmark = [
    pytest.mark.usefixtures("_uninstall"),
    pytest.mark.filterwarnings("error:the stock Llama"),
]

SHORT = {"temperature": 0.9, "seed": 1, "max_tokens": 12}


@pytest.fixture
def imported(monkeypatch):
    def run(name, source, folder="project"):
        module = ModuleType(name)
        module.__file__ = f"{folder}/{name}.py"
        exec(source, vars(module))
        monkeypatch.setitem(sys.modules, name, module)
        return module

    return run


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("home", ["llama_cpp", "llama_cpp.llama"])
def test_later_imports_get_our_class(imported, home, times):
    assert llama_cpp.Llama is llama_cpp.llama.Llama is Stock
    for _ in range(times):
        pykls.install()
    assert imported("framework", f"from {home} import Llama").Llama is pykls.Llama


def test_llama_index_is_reached_though_it_was_imported_first(imported):
    module = imported("llama_index.llms.llama_cpp.base", "from llama_cpp import Llama")
    pykls.install()
    assert module.Llama is pykls.Llama


@pytest.mark.parametrize(
    ("folder", "name"),
    [("project", "Llama"), ("lib/site-packages", "Llama"), ("lib/site-packages", "_Engine")],
)
def test_any_other_early_import_is_left_alone_and_named(imported, folder, name):
    module = imported("early.models", f"from llama_cpp import Llama as {name}", folder)
    with pytest.warns(UserWarning, match=r"stays in early\.models; call") as caught:
        pykls.install()
    assert caught[0].filename == __file__
    assert getattr(module, name) is Stock
    assert llama_cpp.Llama is pykls.Llama


def test_a_saved_stock_class_stays_stock(tiny_path):
    before = whole(Stock(str(tiny_path), **TINY), **SHORT)
    pykls.install()
    llm = Stock(str(tiny_path), **TINY)
    assert not isinstance(llm, pykls.Llama)
    assert whole(llm, **SHORT) == before


def test_lazy_modules_stay_unloaded(tmp_path, monkeypatch):
    (tmp_path / "lazy.py").write_text("raise AssertionError('it was loaded')")
    spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
    module = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(module)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lazy", module)
        patch.setitem(sys.modules, "blocked", None)
        pykls.install()
    assert type(module) is not ModuleType


@pytest.mark.parametrize("kind", [Stock, pykls.Llama], ids=["stock", "ours"])
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda llm: pickle.loads(pickle.dumps(llm))], ids=["copy", "pickle"]
)
def test_a_copy_keeps_its_class(tiny_path, kind, clone):
    llm = kind(str(tiny_path), **TINY)
    pykls.install()
    restored = clone(llm)
    assert type(restored) is kind
    assert whole(restored, **SHORT) == whole(llm, **SHORT)


def test_pickles_load_in_a_process_that_never_installed(tiny_path):
    pykls.install()
    models = [kind(str(tiny_path), **TINY) for kind in (Stock, llama_cpp.Llama)]
    program = "import pickle, sys; print(*(m.__module__ for m in pickle.load(sys.stdin.buffer)))"
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(models))
    assert printed.split() == [b"llama_cpp.llama", b"pykls.compat.llama"]


def test_an_earlier_pickle_of_a_stock_model_loads_as_ours(tiny_path):
    stock = Stock(str(tiny_path), **TINY)
    pickled = pickle.dumps(stock)
    pykls.install()
    restored = pickle.loads(pickled)
    assert type(restored) is pykls.Llama
    assert whole(restored, **SHORT) == whole(stock, **SHORT)


def test_from_pretrained_builds_ours_with_our_arguments(tiny_path, monkeypatch):
    hub = SimpleNamespace(ls=lambda repo, recursive: [f"{repo}/tiny.gguf"])
    monkeypatch.setattr("huggingface_hub.HfFileSystem", lambda: hub)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda **_: str(tiny_path))
    pykls.install()
    llm = llama_cpp.Llama.from_pretrained("org/tiny", "*.gguf", guard=False, **TINY)
    assert type(llm) is pykls.Llama
    assert llm.__getstate__()["guard"] is False


def test_a_vocabulary_still_loads_alone(tiny_path):
    pykls.install()
    ours, stock = (
        kind(str(tiny_path), vocab_only=True, **TINY) for kind in (llama_cpp.Llama, Stock)
    )
    assert ours.tokenize(b"valve") == stock.tokenize(b"valve")


def test_arguments_as_frameworks_pass_them(tiny_path):
    unset = dict.fromkeys(["lora_path", "lora_base", "n_threads", "tensor_split", "kv_overrides"])
    retired = {"n_parts": -1, "f16_kv": True, "mul_mat_q": True, "rpc_servers": None}
    settings = TINY | unset | retired | {"seed": -1, "n_batch": 8}
    call = dict.fromkeys(
        ["suffix", "logprobs", "logits_processor", "logit_bias", "grammar", "stop"]
    )
    pykls.install()
    ours, stock = (
        kind(str(tiny_path), **settings)(prompt="The valve", **call, **SHORT | {"max_tokens": 2})[
            "choices"
        ]
        for kind in (llama_cpp.Llama, Stock)
    )
    assert ours == stock
