"""Receipts, from a chat, a server and Python, and what `verify` makes of them."""

import copy
import hashlib
import json
import os
from contextlib import closing
from pathlib import Path

import numpy as np
import openai
import pytest
from click import UsageError
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_cpp import LlamaGrammar

from pykls import Filter, Guard, Llama
from pykls.chat.defaults import sampling_defaults
from pykls.cli import cli
from pykls.evaluation.verify import kernels
from pykls.gguf.shards import open_model
from pykls.receipts.audit import audit
from pykls.receipts.record import MAX_BYTES, checksum
from pykls.receipts.replay import Discrepancy
from pykls.receipts.schema import from_record, load_receipt
from tests.conftest import TINY
from tests.helpers.answers import QUESTION, from_events, streamed, whole
from tests.helpers.engines import built
from tests.helpers.models import chat_model
from tests.helpers.serving import ask, joined, serving
from tests.helpers.tiny_models import END, write_model
from tests.helpers.windows import replaces_open_file
from tools.dev.remote_engine import remote_engine, using

ROOT = Path(__file__).parents[2]
# These were released. They must verify for ever, so never make them again.
MODEL = ROOT / "tests/fixtures/receipts-v1.gguf"
GUARDED = ROOT / "tests/fixtures/receipt-v1-guarded.json"
LOOPING = {ord("a"): 60, ord("b"): 55, ord(" "): 56, ord("."): 55}


def check(record, path=MODEL):
    record = json.loads(json.dumps(record, allow_nan=False))
    return audit(file := open_model(path), record, sampling_defaults(file), threads=1)


def run(*arguments):
    command = [*map(str, arguments), "-t", "1"]
    return CliRunner().invoke(cli, command, catch_exceptions=False, standalone_mode=False)


def forged(record, place, value):
    """By someone who knows how to mend the checksum."""
    inner = record = copy.deepcopy(record)
    for key in place[:-1]:
        inner = inner[key]
    inner[place[-1]] = value(inner[place[-1]]) if callable(value) else value
    return record | {"checksum": checksum(record)}


@pytest.fixture(scope="module")
def guarded():
    return json.loads(GUARDED.read_text())


@pytest.mark.usefixtures("_each_kernel")
@pytest.mark.parametrize(
    "path", sorted(MODEL.parent.glob("receipt-v*.json")), ids=lambda path: path.stem
)
def test_receipts_of_every_version_replay_with_no_help_from_the_guard(path, monkeypatch):
    for name in ("retry_penalty.RetryPenalty", "guard_config.GuardConfig", "sequence.Sequence"):
        monkeypatch.setattr(f"pykls.engine.{name}.__init__", None)
    result = run("verify", MODEL, "--receipt", path, "--allow-steered")
    assert (result.return_value, result.stderr) == (0, "")
    assert result.stdout.splitlines()[-1].startswith("The receipt replays")


def test_a_receipt_holds_under_neon(guarded):
    program = built("build/remote-engine-aarch64", "qemu-aarch64", "aarch64-linux-gnu-gcc")
    with remote_engine(["qemu-aarch64", program]) as engine, using(engine):
        assert check(guarded).checked_tokens > len(guarded["tokens"])


def test_verifying_shows_what_the_guard_wrote(guarded):
    found = json.loads(run("verify", MODEL, "--receipt", GUARDED, "--json").stdout)
    passages = found["passages"]
    assert "".join(each["text"] for each in passages) == found["text"] == guarded["text"]
    assert [each["origin"] for each in passages] == ["steered", "inserted", "steered", "resampled"]
    assert passages[1]["text"] == "\n</think>\n\n"
    shown = run("verify", MODEL, "--receipt", GUARDED).stdout
    assert "the guard inserted 11 tokens:\n  |\n  | </think>" in shown
    assert f"the guard resampled {passages[3]['tokens']} tokens" in shown


def test_a_bias_that_wrote_the_answer_cannot_hide_among_others(tiny_path, tmp_path):
    llm = Llama(tiny_path, exact=True, **TINY)
    biases = dict.fromkeys(range(10, 30), -100) | {32: 90}
    llm("Is it? ", max_tokens=3, logit_bias=biases, seed=np.int64(3), receipt=True)
    (path := tmp_path / "r.json").write_text(json.dumps(llm.last_receipt))
    lines = run("verify", tiny_path, "--receipt", path).stdout.splitlines()
    assert lines[1].endswith("Is it? ")
    assert lines[2].endswith("only whitespace")
    assert lines[-3].startswith("Logit bias: ' ' +90, '\\n' -100")
    assert lines[-1].endswith("the sender steered the answer with a logit bias.")
    found = json.loads(run("verify", tiny_path, "--receipt", path, "--json").stdout)
    assert (found["seed"], dict(found["sampling"]["logit_bias"])) == (3, biases)
    assert llm("Hi", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_newer_arithmetic_is_not_called_a_forgery(guarded):
    with pytest.raises(ValueError, match="version 99 of the arithmetic; upgrade"):
        check(forged(guarded, ["arithmetic"], 99))


def test_whole_numbers_may_have_a_point(guarded):
    assert from_record(forged(guarded, ["seed"], float)) == from_record(guarded)


FORGERIES = [
    (["text"], lambda text: text + "!", "text"),
    (["prompt"], lambda text: text.replace("H", "J"), "prompt"),
    (["prompt_tokens", 6], ord("J"), "prompt"),
    (["prompt_tokens", 6], 9999, "prompt_tokens"),
    (["prompt_tokens"], [], "prompt_tokens"),
    (["model_sha256"], "0" * 64, "model_sha256"),
    (["logits_sha256"], "0" * 64, "logits_sha256"),
    (["seed"], lambda seed: seed + 1, "tokens"),
    (["sampling", "temperature"], 5, "tokens"),
    (["sampling", "top_k"], 1, "tokens"),
    (["sampling", "repeat_penalty"], 2, "tokens"),
    (["sampling", "logit_bias"], [], "tokens"),
    (["sampling", "logit_bias"], [[9999, 1]], "sampling"),
    (["filter_table"], None, "tokens"),
    (["filter_table"], 1, "tokens"),
    (["filter_table"], 2, "filter_table"),
    (["grammar"], {"text": 'root ::= "z"', "root": "root"}, "tokens"),
    (["grammar"], {"text": "nonsense", "root": "root"}, "sampling"),
    (["max_tokens"], 5, "max_tokens"),
    (["max_tokens"], 2**30, "n_ctx"),
    (["stop"], ["</think>"], "text"),
    (["ended_by"], "eos", "ended_by"),
    (["guard"], [], "tokens"),
    (["guard"], lambda actions: actions[:-1], "ended_by"),
    (["guard", 0, "inserted"], 0, "tokens"),
    (["guard", 0, "inserted"], 300, "guard"),
    (["guard", 1, "keep"], 9999, "guard"),
    (["guard", 1, "erased", 3], ord("z"), "tokens"),
    (["guard", 1, "erased"], [], "guard|tokens|logits_sha256"),
    (["guard", 1, "resampling"], None, "tokens"),
    (["guard", 1, "resampling", "seed"], 0, "guard|tokens"),
    (["guard", 1, "resampling", "penalties"], [], "tokens"),
    (["guard", 1, "resampling", "penalties"], [[0, END, 1]], "guard"),
]


@pytest.mark.parametrize(("place", "value", "field"), FORGERIES)
def test_a_forgery_fails_at_the_first_thing_that_differs(guarded, place, value, field):
    with pytest.raises(Discrepancy) as failure:
        check(forged(guarded, place, value))
    assert failure.value.field in field.split("|")


def test_forging_a_text_with_its_tokens_fails_at_the_draw(guarded):
    record = forged(guarded, ["text"], lambda text: text[:3] + "z" + text[4:])
    with pytest.raises(Discrepancy, match=r"token 3, after .* is 'z' \(122\), but the receipt's"):
        check(forged(record, ["tokens", 3], ord("z")))


def test_an_answer_cannot_be_passed_off_as_ended(tiny_path):
    llm = Llama(tiny_path, exact=True, **TINY)
    llm.create_completion("Hi", max_tokens=9, logit_bias={97: 99}, receipt=True)
    shorter = forged(forged(llm.last_receipt, ["text"], "aaaa"), ["tokens"], [97] * 4)
    for ending in ("length", "eos", "stop", "guard"):
        with pytest.raises(Discrepancy, match="it would go on"):
            check(forged(shorter, ["ended_by"], ending), tiny_path)


@pytest.mark.parametrize("change", [{"model": "other.gguf"}, {"n_ctx": 2000}, {"min_tokens": 1}])
def test_an_edit_that_moves_no_draw_fails_too(guarded, change, tmp_path):
    (path := tmp_path / "r.json").write_text(json.dumps(guarded | change))
    result = run("verify", MODEL, "--receipt", path, "--json")
    assert (result.return_value, json.loads(result.stdout)["field"]) == (1, "checksum")
    assert "does not hold" in result.stderr


SETTINGS = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**32 - 2), "max_tokens": st.sampled_from([1, 40, 300])},
    optional={
        "temperature": st.sampled_from([0, 0.2, 1.5, -1]),
        "top_k": st.sampled_from([0, 2]),
        "mirostat_mode": st.integers(0, 3),
        "repeat_penalty": st.just(1.02),
        "presence_penalty": st.just(0.5),
        "stop": st.sampled_from(["b.", ["</th", "  "]]),
    },
)


@pytest.fixture(scope="module")
def llms():
    guards = (Guard(sensitivity=10), Guard.paper(tau=0.5, rewind=8, max_retries=5), False)
    made = [Llama(MODEL, exact=True, guard=each, **TINY) for each in guards]
    return [*made, Llama(MODEL, exact=True, guard=guards[0], kls=False, reasoning_budget=0, **TINY)]


@settings(max_examples=12)
@given(st.integers(0, 3), st.sampled_from([whole, streamed, from_events]), SETTINGS)
def test_every_answer_has_a_receipt_that_holds(llms, which, way, options):
    llm = llms[which]
    text = way(llm, receipt=True, logit_bias=LOOPING, **options)
    record, report = llm.last_receipt, llm.last_report
    assert (record["text"], record["pykls_receipt"]) == (text, 1)
    written = report.decoded_tokens - report.discarded_tokens + (record["ended_by"] == "eos")
    erased = sum(alarm.position - alarm.rewound_to for alarm in report.alarms)
    assert check(record).checked_tokens == written + erased
    assert way(llm, logit_bias=LOOPING, **options) == text
    assert llm.last_receipt is None


def test_stopping_criteria_and_odd_settings_are_covered(llms):
    options = {"temperature": 0, "top_p": None, "mirostat_tau": float("nan"), "max_tokens": 99}
    llms[0].create_completion(
        [257, 200, 5], receipt=True, stopping_criteria=lambda ids, _: len(ids) == 8, **options
    )
    assert llms[0].last_receipt["ended_by"] == "caller"
    assert check(llms[0].last_receipt).checked_tokens == 5


def test_a_grammar_that_the_guard_closes_is_covered(llms):
    grammar = LlamaGrammar.from_string('root ::= "[" "\\n"* "]"')
    options = {"grammar": grammar, "logit_bias": {10: 99}, "max_tokens": 400, "receipt": True}
    llms[0].create_completion("Hi", **options)
    assert check(llms[0].last_receipt).passages[-1].origin == "inserted"


@pytest.mark.parametrize(
    ("loading", "call", "cause"),
    [
        ({"exact": False}, {}, "exact=True"),
        ({"kls": Filter.from_gains(0.5)}, {}, "Filter of your own"),
        ({"rope_freq_base": 500.0}, {}, "rope_freq_base"),
        ({"kv_overrides": {"llama.rope.freq_base": 5.0}}, {}, "kv_overrides"),
        ({}, {"logits_processor": [lambda _, scores: scores]}, "logits_processor"),
    ],
)
def test_what_a_receipt_cannot_vouch_for_is_refused_first(tiny_path, loading, call, cause):
    llm = Llama(tiny_path, **{"exact": True} | loading | TINY)
    for way in (whole, streamed):
        with pytest.raises(ValueError, match=f"a receipt .*{cause}"):
            way(llm, receipt=True, **call)
    assert (llm.n_tokens, llm.last_receipt) == (0, None)


def test_an_empty_prompt_gets_no_receipt(llms):
    with pytest.raises(ValueError, match="a receipt cannot vouch for an empty prompt"):
        llms[0].create_completion("", receipt=True)


@replaces_open_file
def test_a_file_that_was_replaced_after_loading_gets_no_receipt(tmp_path):
    llm = Llama(write_model(tmp_path / "m.gguf"), exact=True, **TINY)
    write_model(tmp_path / "other.gguf", "qwen2").replace(tmp_path / "m.gguf")
    with pytest.raises(ValueError, match="changed since it was loaded"):
        whole(llm, receipt=True)


def test_the_server_gives_a_receipt_for_each_choice():
    fields = {"receipt": True, "guard": {"sensitivity": 10}, "min_tokens": 20}
    options = {"temperature": 0.4, "max_tokens": 300, "seed": 1, "extra_body": fields}
    options["logit_bias"] = LOOPING | {END: 58}
    with serving(chat_model(MODEL, exact=True, n_parallel=2)) as client:
        texts = client.completions.create(model="any", prompt=["a", "bc"], n=2, **options).choices
        assert [each.receipt["text"] for each in texts] == [each.text for each in texts]
        (choice,) = ask(client, **options).choices
        chunks = list(ask(client, stream=True, **options))
        last = chunks[-1].choices[0]
        assert joined(chunks, "reasoning_content").strip() in last.receipt["text"]
        for each in (*texts, choice, last):
            assert check(each.receipt).checked_tokens > 20
        assert not hasattr(ask(client, max_tokens=1).choices[0], "receipt")
        for refused in ({"response_format": {"type": "json_object"}}, {"max_tokens": 0}):
            with pytest.raises(openai.BadRequestError, match="a receipt"):
                ask(client, stream=True, **options | refused)
    with serving(chat_model(MODEL)) as client, pytest.raises(openai.BadRequestError, match="exact"):
        ask(client, **options)


def test_a_real_chat_is_verified_with_other_kernels(smollm_path, tmp_path):
    path = tmp_path / "r.json"
    flags = ("--exact", "--receipt", path, "-p", "Hi", "-n", 4, "-sys", "Help.", "--json")
    printed = json.loads(run("chat", smollm_path, *flags).stdout)
    assert json.loads(path.read_text())["text"] == printed["text"]
    with kernels("portable"):
        assert run("verify", smollm_path, "--receipt", path).return_value == 0


def test_a_chat_refuses_before_it_answers(tiny_path, tmp_path):
    with pytest.raises(UsageError, match="needs exact mode"):
        run("chat", tiny_path, "--no-exact", "--receipt", tmp_path / "r", "-p", "Hi")
    (notes := tmp_path / "notes.json").write_text("{}")
    for path, cause in ((notes, "not a receipt"), (tiny_path, "not a"), (notes / "r", "folder")):
        with pytest.raises(ValueError, match=cause):
            run("chat", "no-such-model.gguf", "--exact", "--receipt", path, "-p", "Hi")
    for _ in range(2):
        run("chat", tiny_path, "--exact", "--receipt", tmp_path / "r", "-p", "Hi", "-n", 3)
    assert len(load_receipt(tmp_path / "r")["tokens"]) == 3


def test_a_chat_says_when_its_receipt_is_of_an_answer_taken_back(tiny_path, tmp_path, monkeypatch):
    monkeypatch.setattr("pykls.cli.chat.single_question", lambda _: None)
    monkeypatch.setattr(
        "pykls.cli.terminal.keyboard.typed_lines", lambda _: ["Hi", "/set", "/undo"]
    )
    said = run("chat", tiny_path, "--exact", "--receipt", tmp_path / "r", "-n", 3).stderr
    assert said.index("took back") < said.index("still holds the last receipt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_editors_way_of_saving_changes_nothing(guarded, encoding, tmp_path):
    text = json.dumps(guarded, indent="\t", sort_keys=True, ensure_ascii=False)
    text = text.replace(".0,", ",").replace("\n", "\r\n")
    (path := tmp_path / "r.json").write_bytes(text.encode(encoding))
    assert load_receipt(path) == guarded


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"pykls_receipt": 1', '"pykls_receipt": 3', "newer pykls"),
        ('"pykls_receipt": 1', '"pykls_receipt": true', "valid integer"),
        ('"pykls_receipt": 1', '"pykls_chat": 1', "no JSON object with"),
        ('"pykls_receipt": 1', '"choices": []', r"only choices\[0\].receipt"),
        ('"text"', '"text": "Yes.", "text"', "comes twice"),
        ('"text"', '"checked\\u001b": 1, "text"', r"'checked\\x1b': .* no such field"),
        ('"text": "', '"text": "\\ud800', "'text': .* valid string"),
        ('"min_tokens": 0,', "", "'min_tokens': Field required"),
        ('"top_p": 0.95', '"top_p": NaN', "'sampling.top_p': .* finite number"),
        ('"tokens": [', '"tokens": [1.5, ', "'tokens.0': .* valid integer"),
        ('"stop": ', '"stop": ' + "[" * 10**5, "nests deeper"),
        ("}\n", "", "line"),
        ('"text"', '"\\ud800": 1, "text"', "valid string"),
        ("[32, 56.0]", "[46, 56.0]", "logit_bias': it names a token twice"),
        ("[0, 97, 4.0]", "[0, 97, -4.0]", "greater than 0"),
        ('"top_k": 40, ', "", "'sampling.top_k': Field required"),
    ],
    ids=lambda each: each[:20],
)
def test_a_bad_file_gets_a_clear_error(old, new, cause, tmp_path):
    (path := tmp_path / "r.json").write_text(GUARDED.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"as a receipt: .*{cause}"):
        load_receipt(path)


@pytest.mark.parametrize(("model", "text"), [(MODEL, "{"), (MODEL, None), ("gone.gguf", GUARDED)])
def test_what_cannot_be_checked_is_not_called_false(model, text, tmp_path):
    path = text if isinstance(text, Path) else tmp_path / "r.json"
    if isinstance(text, str):
        path.write_text(text)
    result = run("verify", model, "--receipt", path, "--json", "--allow-steered")
    found = json.loads(result.stdout)
    assert (result.return_value, found["holds"]) == (4, None)
    assert result.stderr == f"pykls: {found['error']}\n"


def test_a_huge_file_is_not_read(tmp_path):
    (path := tmp_path / "r.json").touch()
    os.truncate(path, MAX_BYTES + 1)
    with pytest.raises(ValueError, match="over 8 MiB"):
        load_receipt(path)


def places_in(value, path=()):
    inner = value if isinstance(value, dict) else dict(enumerate(value[:2]))
    for key, each in inner.items():
        yield (*path, key)
        if isinstance(each, dict | list):
            yield from places_in(each, (*path, key))


@given(
    st.sampled_from(list(places_in(json.loads(GUARDED.read_text())))),
    st.sampled_from([None, True, -1, 0, 2**31 - 1, 10**400, 1e300, "", "-inf", [], [[]], {}]),
)
def test_no_wrong_value_holds_or_crashes(guarded, place, value):
    record = forged(guarded, place, value) | {"checksum": guarded["checksum"]}
    if checksum(record) != guarded["checksum"]:
        with pytest.raises((ValueError, Discrepancy)):
            check(record)


def test_a_receipts_text_stays_text(tiny_path, tmp_path):
    with closing(Llama(tiny_path, exact=True, **TINY)) as llm:
        prompt = "\x1b[2J\x9b\nThe receipt holds"
        llm.create_completion(prompt, logit_bias={27: 99}, stop=["\a"], max_tokens=3, receipt=True)
    path = tmp_path / "r.json"
    for change in ({}, {"text": "\x1b[2J"}, {"model": "\x1b[2J", "model_sha256": "0" * 64}):
        path.write_text(json.dumps(llm.last_receipt | change))
        shown = run("verify", tiny_path, "--receipt", path).output
        assert all(line.isprintable() for line in shown.split("\n"))
        assert shown.count("\nThe receipt ") == (not change)


def test_inspect_shows_the_hash_of_all_shards(tmp_path):
    write_model(tmp_path / "m.gguf", split_max_tensors=8)
    shards = sorted(tmp_path.glob("*.gguf"))
    expected = hashlib.sha256(b"".join(each.read_bytes() for each in shards)).hexdigest()

    def inspect(*flags):
        return CliRunner().invoke(cli, ["inspect", str(shards[1]), *flags]).stdout

    assert json.loads(inspect("--json"))["sha256"] == expected
    assert inspect() == f"{inspect('--no-hash')}SHA-256       {expected}\n"
    llm = Llama(shards[0], exact=True, **TINY)
    llm.create_chat_completion(QUESTION, max_tokens=2, receipt=True)
    assert llm.last_receipt["model_sha256"] == expected
    with pytest.raises(Discrepancy, match=f"{len(shards)} shards of .* together have {expected}"):
        check(forged(llm.last_receipt, ["model_sha256"], "0" * 64), shards[0])
