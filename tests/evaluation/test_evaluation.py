import json

import llama_cpp
import numpy as np
import pytest
from click.testing import CliRunner

from pykls import Filter
from pykls.cli import cli
from pykls.convert.conversion import convert
from pykls.evaluation.documents import Document
from pykls.evaluation.intervals import Bootstrap
from pykls.evaluation.markdown import escaped
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.evaluation.windows import document_windows
from pykls.gguf.shards import open_model
from tests.conftest import TINY
from tests.helpers.checkpoints import write_checkpoint
from tests.helpers.scripts import prose
from tests.helpers.tables import with_table

TEXT = prose(3000)


def run(*arguments):
    return CliRunner().invoke(cli, [*map(str, arguments), "-t", "1"], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("evaluation"))
    for name in ("F32", "Q4_0"):
        convert(folder, folder / f"{name}.gguf", name, "tiny")
    with_table(folder / "Q4_0.gguf", folder / "tabled.gguf", helped=False)
    (folder / "text.txt").write_bytes(TEXT)
    return folder


def second_halves(path, kls=None):
    """Log-probabilities and targets for four chunks of 64, cut as llama-perplexity cuts them."""
    llm = llama_cpp.Llama(str(path), logits_all=True, **TINY)
    tokens, rows, targets = llm.tokenize(TEXT), [], []
    for start in range(0, 256, 64):
        llm.reset()
        llm.eval([llm.token_bos(), *tokens[start + 1 : start + 64]])
        rows += [kls.step(row) if kls else row.copy() for row in llm.scores[32:63]]
        targets += tokens[start + 33 : start + 64]
    return llm.logits_to_logprobs(np.array(rows)).astype(float), targets


def test_the_figures_are_those_of_a_direct_calculation(folder, tmp_path):
    options = ["--text", folder / "text.txt", "-c", 64, "--chunks", 4, "--json"]
    printed = run("eval", folder / "tabled.gguf", "--reference", folder / "F32.gguf", *options)
    (result,) = json.loads(printed)["models"]
    expected, targets = second_halves(folder / "F32.gguf")
    kls = Filter.from_gguf(with_table(folder / "Q4_0.gguf", tmp_path / "on.gguf"))
    for name, used in (("unfiltered", None), ("filtered", kls)):
        found, _ = second_halves(folder / "Q4_0.gguf", used)
        kl = (np.exp(expected) * (expected - found)).sum(axis=1)
        assert {key: figure["value"] for key, figure in result[name].items()} == pytest.approx(
            {
                "perplexity": np.exp(-found[np.arange(len(targets)), targets].mean()),
                "kl": kl.mean(),
                "kl_99": np.quantile(kl, 0.99, method="inverted_cdf"),
                "kl_999": kl.max(),
                "top1_agreement": (found.argmax(1) == expected.argmax(1)).mean(),
            },
            rel=0.02,
        )
    assert result["change"]["kl"]["low"] > 0
    assert json.loads(printed)["reference_perplexity"]["value"] == pytest.approx(
        np.exp(-expected[np.arange(len(targets)), targets].mean()), rel=1e-3
    )


def test_the_table_and_the_plot(folder, tmp_path):
    models = [folder / "Q4_0.gguf", folder / "tabled.gguf"]
    options = ["--reference", folder / "F32.gguf", "-c", 64, "--plot", tmp_path / "p.svg"]
    rows = [line.split(" | ") for line in run("eval", *models, *options).splitlines()]
    assert [row[2] for row in rows[:5]] == ["Filter", "---", "none", "none", "stored, but off"]
    assert {len(row) for row in rows[:6]} == {8}
    assert (rows[5][0], rows[5][4]) == ("| F32.gguf (reference)", "-")
    assert rows[-2][0].endswith("It is off: it did not help.")
    assert "text that the model wrote" in rows[-1][0]
    assert "tabled.gguf" in (tmp_path / "p.svg").read_text()


def test_only_the_replies_of_chats_are_scored(tiny_path, tmp_path):
    chats = [
        [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": reply}]
        for reply in ("Yes.", "Never!", "No.", "So.")
    ]
    (tmp_path / "c.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in chats))
    printed = json.loads(run("eval", tiny_path, "--text", tmp_path / "c.jsonl", "--json"))
    assert (printed["tokens"], printed["models"][0]["unfiltered"]["kl"]) == (16, None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-c", 512], "the model's context is 256"),
        (["-c", 64, "--text", "absent.txt"], "does not exist"),
        (["-c", 256, "--text", "SHORT"], "at least 1,024 tokens"),
        (["--plot", "p.bmp"], r"must end in \.png"),
        (["-c", 64, "--reference", "OTHER"], "not the same model"),
    ],
)
def test_bad_input_is_named(folder, tiny_path, tmp_path, options, cause):
    (tmp_path / "short.txt").write_text("the cat")
    files = {"SHORT": tmp_path / "short.txt", "OTHER": tiny_path}
    with pytest.raises(ValueError, match=cause):
        run("eval", folder / "Q4_0.gguf", *(files.get(each, each) for each in options))


def test_a_long_chat_keeps_its_start_token_and_fills_its_window(tiny_path):
    chat = Document("Yes.", (("user", "Well? " * 100),))
    runner = Runner(open_model(tiny_path), RuntimeOptions(1))
    (window,) = document_windows(runner, chat, 0, length=256, limit=1)
    assert (window.tokens[0], len(window.tokens)) == (runner.vocab.bos, 256)
    assert bytes(window.targets.tolist()) == b"Yes."


@pytest.mark.parametrize("count", [4, 30])
def test_intervals_cover_the_truth_although_a_documents_tokens_are_alike(count):
    random, documents, covered = np.random.default_rng(0), np.repeat(np.arange(count), 20), 0
    for _ in range(100):
        values = random.normal(0, 1, count)[documents] + random.normal(0, 0.5, len(documents))
        estimate = Bootstrap(documents).mean(values)
        covered += estimate.low < 0 < estimate.high
    assert 88 <= covered < 100


def test_a_files_name_stays_text_in_markdown():
    assert escaped("dir/_a|<b>_Q4_0.gguf") == r"\_a\|\<b\>\_Q4_0.gguf"
