"""The manual's examples, run on a tiny model that stands in for each one that they name."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from gguf import GGUFReader

import pykls
from pykls.convert.conversion import convert
from tests.conftest import TINY, needs_new_ggml
from tests.helpers.checkpoints import write_checkpoint
from tests.helpers.models import chat_model
from tests.helpers.scripts import prose
from tests.helpers.serving import serving
from tests.helpers.tiny_models import write_model
from tools.dev import plots, reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("models/*.md")]
BLOCK = re.compile(r"(?:<!-- not run: ([^\n]*) -->\n)?```(sh|python)\n(.*?)```", re.DOTALL)
EXCUSES = {
    *("needs a GPU", "needs a large model", "needs PyTorch", "needs public data"),
    *("installs", "make test-frameworks runs it"),
}
STAND_INS = {
    r"convert (openai-community/gpt2)": "my-finetune",
    r"(HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0)": "model.gguf",
    r"pykls \w+ (MODEL)": "model.gguf",
    r"(\.venv/bin/)": "",
    r"(git diff)": "echo a change",
    r"pykls chat \S+()": " -n 8",
    r"pykls calibrate \S+()": " --tokens 5000",
    r"pykls quantize \S+()": " --tokens 2048",
    r"pykls (?:chat|calibrate|quantize|eval|verify) \S+()": " -t 1",
    r"pykls eval \S+()": " -c 64 --chunks 8",
    r"--guard()": " --false-alarm-rate 0.4",
    r"pykls verify \S+()(?!\S|.* --receipt)": " -n 32",
}
# In what the manual shows as a command's output: JSON's keys, the rows' labels, a server's banner.
SHOWN = re.compile(r"\s*```(?:text|json)\n(.*?)```", re.DOTALL)
LABEL = re.compile(r'"\w+":|^[A-Z][a-z]+(?=  )|^Serving \S+ at', re.MULTILINE)


def examples(language):
    for page in PAGES:
        text = page.read_text("utf-8")
        if blocks := [each for each in BLOCK.finditer(text) if each[2] == language and not each[1]]:
            code = "".join(each[3] for each in blocks)
            shown = "".join(found[1] for each in blocks if (found := SHOWN.match(text, each.end())))
            marks = [needs_new_ggml] if re.search("--exact|pykls verify", code) else []
            yield pytest.param(code, shown, id=page.relative_to(ROOT).as_posix(), marks=marks)


def with_stand_ins(code):
    for pattern, stand_in in STAND_INS.items():
        for found in reversed(list(re.finditer(pattern, code))):
            code = code[: found.start(1)] + stand_in + code[found.end(1) :]
    return code


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    source = write_checkpoint(folder / "my-finetune", max_position_embeddings=2048)
    for name in ("F16", "Q4_0", "Q4_K_M"):
        convert(source, folder / f"model-{name}.gguf", name, "tiny")
    (folder / "quants").mkdir()
    for name in ("model.gguf", "quants/a.gguf"):
        shutil.copy(folder / "model-Q4_0.gguf", folder / name)
    texts = [prose(1500, seed).decode() for seed in range(40)]
    (folder / "notes.txt").write_text("The key is under the mat.")
    (folder / "wiki.test.raw").write_text("\n".join(texts))
    for name in ("mine.jsonl", "healthy.jsonl"):
        (folder / name).write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return folder


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(("code", "shown"), list(examples("sh")))
def test_shell_examples_print_and_write_what_they_show(files, tmp_path, code, shown):
    script, folder = with_stand_ins(code), shutil.copytree(files, tmp_path / "page")
    # A server has done its part once it says that it serves.
    script = re.sub(
        r"(?m)^(pykls serve [^#\n]*)",
        r"grep -m1 Serving <(exec \1 --port 0 2>&1); kill $! ",
        script,
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-exc", script],
        cwd=folder,
        env=os.environ | {"PATH": path},
        input="Hi",
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-2000:]
    assert "Traceback" not in result.stderr
    assert [label for label in LABEL.findall(shown) if label not in result.stdout] == []
    for name in re.findall(r" (?:-o|--plot|--receipt|--save-imatrix) (\S+)", script):
        written = [folder / name] if Path(name).suffix else list((folder / name).glob("*.gguf"))
        assert written, name
        for path in written:
            assert GGUFReader(path).tensors if path.suffix == ".gguf" else path.read_bytes()


@pytest.mark.parametrize(("code", "shown"), list(examples("python")))
def test_python_examples_run(code, shown, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_model(tmp_path / "model.gguf")
    with serving(chat_model(path)) as client:
        code = with_stand_ins(code).replace("http://127.0.0.1:8000/v1", str(client.base_url))
        names = {"llm": pykls.Llama(path, **TINY)}
        exec(code.replace("n_ctx=2048", "n_ctx=256, n_threads=1, n_threads_batch=1"), names)
    assert len(names) > 2


def test_an_example_that_is_not_run_says_why():
    given = {excuse for page in PAGES for excuse, *_ in BLOCK.findall(page.read_text("utf-8"))}
    assert given <= {"", *EXCUSES}


def test_the_command_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "run tools/dev/reference.py"


def test_the_plots_show_the_figures_in_the_tables():
    for path, draw in plots.PLOTS.items():
        assert path.read_text("utf-8") == draw(), "run python -m tools.dev.plots"


def test_the_readmes_figures_stand_in_the_pages_that_its_rows_link_to():
    section = PAGES[0].read_text("utf-8").split("## How well it works")[1].split("\n## ")[0]
    _header, *rows = re.findall(r"(?m)^\| (.*) \|$", section)
    figure = re.compile(r"\d+ of \d+|\d+(?:\.\d+)?")
    assert rows
    for row in rows:
        measure, _model, ours, peers, _peer = row.split(" | ")
        if link := re.search(r"\]\(([^)#]+)", measure):  # it holds for the rows below too
            known = set(figure.findall((ROOT / link[1]).read_text("utf-8")))
        assert set(figure.findall(f"{ours} {peers}")) <= known, row


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8").lower())
                anchors = {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}
                assert anchor in anchors, (page.name, target, anchor)


def test_the_kalman_study_runs_and_resumes(files, tmp_path):
    item = {"context": "the cat", "choices": ["sat", "the cat ate"], "gold": 0}
    (tmp_path / "items.jsonl").write_text(
        f"{json.dumps(item | {'question': 'cat', 'answer': '1'})}\n" * 3
    )
    items, wiki = tmp_path / "items.jsonl", files / "wiki.test.raw"
    command = [
        *(sys.executable, "-m", "tools.studies.kalman", files / "model-Q4_0.gguf"),
        *(
            "--reference",
            files / "model-F16.gguf",
            "--work",
            tmp_path,
            "--c4",
            files / "mine.jsonl",
        ),
        *("--wiki-valid", wiki, "--wiki-test", wiki, "--arc", items, "--gsm8k", items, items),
        *("--tokens", "5000", "--chunks", "3", "--prompts", "2", "--threads", "1"),
        *("--plot", tmp_path / "plot.png", "--release", tmp_path),
    ]
    first, again = (
        subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=ROOT).stdout
        for _ in range(2)
    )
    assert first == again  # timings included
    assert all(part in first for part in (b"H1", b"H4", b"GSM8K", b"| beam | KLS"))
