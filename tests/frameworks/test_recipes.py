"""Runs the code in docs/frameworks.md against the real packages: `make test-frameworks`."""

import json
import re
from importlib.metadata import version
from pathlib import Path

import guidance
import pytest
from fastapi.testclient import TestClient
from instructor.core import InstructorRetryException
from llama_cpp import Llama as Stock
from llama_cpp.server import app as server
from llama_cpp.server.settings import Settings

import pykls
from tools.studies.common.judge import is_degenerate

pytestmark = [
    pytest.mark.usefixtures("_uninstall", "_one_thread"),
    pytest.mark.filterwarnings("error:the stock Llama", "ignore:llama_token_get_attr"),
]

HERE = Path(__file__).parent
PAGE = (HERE.parent.parent / "docs/frameworks.md").read_text("utf-8")
RECIPES = {
    section.partition("\n")[0]: blocks
    for section in PAGE.split("\n## ")
    if (blocks := re.findall(r"```python\n(.*?)```", section, re.DOTALL))
}
(OPENING,) = RECIPES.pop("Before each recipe")
# Where the page says that each report is.
REPORTS = {
    "LangChain": "chat.client.last_report",
    "LlamaIndex": "llm._model.last_report",
    "outlines": "llm.last_report",
}


@pytest.fixture
def _one_thread(monkeypatch):
    """The recipes leave the number of threads to llama-cpp-python, which asks this."""
    monkeypatch.setattr("multiprocessing.cpu_count", lambda: 1)


@pytest.fixture
def _without_pykls(monkeypatch):
    monkeypatch.setattr(pykls, "install", lambda: None)
    monkeypatch.setattr(pykls, "Llama", Stock)


def run(*blocks):
    names = {"__name__": "recipe"}
    exec("\n".join([OPENING, *blocks]), names)
    return names


def test_every_recipe_is_run_with_the_versions_that_the_page_names():
    counts = {name: len(blocks) for name, blocks in RECIPES.items()}
    assert counts == {"LangChain": 1, "LlamaIndex": 1, "instructor": 1, "outlines": 2}
    for package in re.findall(r"^(.+)==", (HERE / "requirements.txt").read_text(), re.MULTILINE):
        assert f"{package} {version(package)}" in PAGE


@pytest.mark.usefixtures("_without_pykls")
@pytest.mark.parametrize("framework", REPORTS)
def test_the_stock_class_loops(framework):
    assert is_degenerate(run(RECIPES[framework][0])["answer"])


@pytest.mark.parametrize("framework", REPORTS)
def test_ours_finishes(framework):
    names = run(RECIPES[framework][0])
    report = eval(REPORTS[framework], names)
    assert report.discarded_tokens > 0
    assert report.stop_cause in ("eos", "wrapped_up")
    assert len(names["answer"]) > 200
    assert not is_degenerate(names["answer"])


def test_an_unbounded_list_is_not_passed_off_as_whole():
    with pytest.raises(InstructorRetryException) as caught:
        run(RECIPES["instructor"][0].replace(" = Field(max_length=10)", ""))
    (call,) = caught.value.last_completion.choices[0].message.tool_calls
    assert is_degenerate(call.function.arguments)


def test_a_bounded_schema_ends_instructors_list():
    names = run(*RECIPES["instructor"])
    assert names["llm"].last_report.stop_cause == "eos"
    assert 0 < len(names["answer"].ingredients) <= 10


def test_an_output_type_of_outlines_is_only_watched():
    names = run(*RECIPES["outlines"])
    report = names["llm"].last_report
    assert names["looped"]
    assert {alarm.remedy for alarm in report.alarms} == {"none"}
    assert (report.discarded_tokens, report.stop_cause) == (0, "length")
    assert is_degenerate(names["answer"])


def test_guidance_goes_around_us(smollm_path):
    pykls.install()
    model = guidance.models.LlamaCpp(str(smollm_path), echo=False, n_ctx=256)
    model += "The capital of France is" + guidance.gen("city", max_tokens=4, temperature=0)
    llm = model.engine.model_obj
    assert model["city"]
    assert isinstance(llm, pykls.Llama)
    assert llm.last_report is None


@pytest.mark.parametrize("stream", [False, True])
def test_the_stock_server_is_guarded_though_it_was_imported_first(tiny_path, stream):
    pykls.install()
    settings = Settings(model=str(tiny_path), n_threads=1, n_threads_batch=1, verbose=False)
    request = {"prompt": "The valve", "temperature": 0, "repeat_penalty": 1, "max_tokens": 900}
    with TestClient(server.create_app(settings)) as client:
        response = client.post("/v1/completions", json=request | {"stream": stream})
    last = json.loads(re.findall(r"\{.*\}", response.text)[-1])
    report = server._llama_proxy().last_report
    assert last["choices"][0]["finish_reason"] in ("stop", "length")
    assert report.discarded_tokens > 0
