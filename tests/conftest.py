import copyreg
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack

import llama_cpp
import pytest
from huggingface_hub import constants
from hypothesis import settings

import pykls
from pykls._native import ffi, lib, use_kernels
from pykls.backend.binding import TESTED_VERSION, VERSION
from pykls.backend.devices import backend_api_version
from pykls.exact import device
from tests.helpers.mock_hub import MockHub
from tests.helpers.models import chat_model
from tests.helpers.scripts import following, judging
from tests.helpers.tiny_models import write_model
from tools.dev import manifest

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

collect_ignore = ["frameworks"]  # `make test-frameworks` has the packages that they need

# One thread, since ggml's threads spin, and crawl on a machine that is busy.
REAL = {"n_ctx": 1024, "verbose": False, "n_threads": 1, "n_threads_batch": 1}
TINY = REAL | {"n_ctx": 2048}

# On the tested release, or with a newer ggml, a refusal of exact mode is our failure.
_IS_OLD = VERSION != TESTED_VERSION and backend_api_version() < device.BACKEND_API_VERSION
_NO_EXACT = "needs a newer ggml" if _IS_OLD else ""
needs_new_ggml = pytest.mark.skipif(bool(_NO_EXACT), reason=_NO_EXACT)

# Wine lacks these options, which Anthropic's client sets wherever Python names them.
if os.name == "nt" and "WINEPREFIX" in os.environ:
    del socket.TCP_KEEPCNT, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Models are converted afresh by the code under test. Downloads stay in the hub's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYKLS_CACHE", str(tmp_path_factory.mktemp("cache")))
        for store in ("OLLAMA_MODELS", "LMSTUDIO_HOME", "LLAMA_CACHE"):  # not the developer's
            patch.setenv(store, str(tmp_path_factory.mktemp("store")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_state(tmp_path_factory):
    """No chat of a test may replace the user's last one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _skip_where_exact_mode_refuses():
    """On an older llama-cpp-python. A test that starts it in a child has `needs_new_ggml`."""
    with pytest.MonkeyPatch.context() as patch:
        if _NO_EXACT:
            patch.setattr(device, "check_backend_api", lambda: pytest.skip(_NO_EXACT))
        yield


@pytest.fixture(scope="session")
def smollm_path(_own_cache):
    return pykls.resolve(manifest.model("smollm2"))


@pytest.fixture(scope="session")
def gpt2_path(_own_cache):
    return pykls.resolve(manifest.model("gpt2"))


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture
def smollm(smollm_path):
    return pykls.Llama(smollm_path, **REAL)


@pytest.fixture
def stock(smollm_path):
    return llama_cpp.Llama(str(smollm_path), **REAL)


@pytest.fixture
def tiny(tiny_path):
    return pykls.Llama(tiny_path, **TINY)


@pytest.fixture
def scripted(tiny_path, monkeypatch):
    """Makes a real Llama, with real samplers, whose logits come from a script."""

    def make(script, path=tiny_path, **options):
        monkeypatch.setattr("pykls.engine.sequence.Sequence.advance", following(script))
        return pykls.Llama(path, **TINY | options)

    return make


@pytest.fixture
def trusted(monkeypatch):
    """Has every model pass the self-test, and say this of whether a request wants repetition."""

    def say(reply):
        monkeypatch.setattr(
            "pykls.engine.side_questions._reply",
            lambda context, _, tokens: judging(reply)(context.vocab.verbatim(tokens)),
        )

    return say


@pytest.fixture
def serve(monkeypatch, tiny_path):
    from tests.helpers.serving import serving  # the GPU tests run without the server's packages

    with ExitStack() as stack:

        def start(script, path=tiny_path, slots=4, exact=False, **access):
            monkeypatch.setattr("pykls.engine.sequence.Sequence.advance", following(script))
            llm = chat_model(path, n_parallel=slots, exact=exact)
            return stack.enter_context(serving(llm, **access)), llm

        yield start


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny_path):
    server = MockHub()
    server.repositories["org/repo"] = {"m-Q4_K_M.gguf": tiny_path.read_bytes(), "imatrix.gguf": b""}
    monkeypatch.setenv("PYKLS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    downloads = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries
    yield server
    server.stop()


@pytest.fixture
def _uninstall():
    """Undoes `pykls.install()`, also in packages that were first imported after it."""
    stock = llama_cpp.Llama
    yield
    copyreg.dispatch_table.pop(stock, None)
    for name, module in sys.modules.copy().items():
        if name.startswith(("llama_cpp", "llama_index")) and vars(module).get("Llama"):
            module.Llama = stock


@pytest.fixture(scope="module", params=["portable", None], ids=["portable", "fastest"])
def _each_kernel(request):
    before = ffi.string(lib.pykls_kernels_name()).decode()
    use_kernels(request.param)
    yield
    use_kernels(before)


@pytest.fixture
def _ctrl_c_works():
    """A shell's background job ignores Ctrl-C, and would pass that on to our children."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
