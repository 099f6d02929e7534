import gc
from contextlib import ExitStack
from pathlib import Path

import pytest

import pykls
from pykls._native import ffi
from pykls.backend.devices import gpus
from pykls.backend.rpc import add_server
from pykls.chat import loading
from pykls.exact.engines import trusted_engine
from tools.dev import manifest
from tools.dev.device import stand_in

_passed_list = None


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail where a test would skip")
    parser.addoption("--smollm", help="a file of the manifest's SmolLM2, to use with no network")
    parser.addoption("--passed", type=Path, help="a file of the tests that need not run again")


def pytest_configure(config):
    global _passed_list
    _passed_list = config.getoption("passed", None)
    if stand_in.is_on():
        config.add_cleanup((stack := ExitStack()).close)
        add_server(stack.enter_context(stand_in.served()))


def pytest_collection_modifyitems(config, items):
    if _passed_list and _passed_list.is_file():
        passed = set(_passed_list.read_text().splitlines())
        config.hook.pytest_deselected(items=[each for each in items if each.nodeid in passed])
        items[:] = [each for each in items if each.nodeid not in passed]


def pytest_sessionfinish(session, exitstatus):
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and _passed_list and _passed_list.is_file():
        session.exitstatus = pytest.ExitCode.OK


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("require_gpu", False):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    if _passed_list and report.when == "call" and report.passed:
        with _passed_list.open("a") as file:
            print(item.nodeid, file=file)
    return report


@pytest.fixture(autouse=True)
def _free_earlier_models():
    """They would take the device's memory, and an RPC server's graphs when they went."""
    gc.collect()


@pytest.fixture(scope="session")
def smollm_path(_own_cache, pytestconfig):
    return pykls.resolve(pytestconfig.getoption("smollm", None) or manifest.model("smollm2"))


@pytest.fixture
def device_flags():
    """With which a child process finds a device."""
    with ExitStack() as stack:
        yield ["--rpc", stack.enter_context(stand_in.served())] if stand_in.is_on() else []


@pytest.fixture
def leave_free(monkeypatch):
    """Fills the card, as another program might. The stand-in is only said to be full."""
    held = []

    def fill(size):
        if stand_in.is_on():
            monkeypatch.setattr(loading, "gpus", lambda: [gpus()[0]._replace(free_bytes=size)])
            return
        engine = trusted_engine("cuda")
        held.append(engine.allocate(engine.free_bytes() - size))
        assert held[-1] != ffi.NULL

    yield fill
    for address in held:
        trusted_engine("cuda").release(address)
