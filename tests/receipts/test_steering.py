"""Receipts that replay, and whether the model alone wrote their answers."""

import json
import subprocess
import sys
from contextlib import closing
from dataclasses import fields

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pykls import Guard, Llama
from pykls.backend.grammar_host import GrammarSource
from pykls.sampling.params import SamplingParams
from tests.conftest import REAL, TINY
from tests.helpers import tiny_models
from tests.helpers.answers import ask
from tests.helpers.models import chat_model
from tests.helpers.tiny_models import write_model
from tests.receipts.test_receipts import LOOPING, MODEL, check, forged, run

PROMPT = list(b"Is it flat? ")
PAIRS = [byte for each in range(32, 127) for byte in (each, 89)]  # so DRY can favour "Y"


@pytest.fixture(scope="module")
def model():
    with closing(chat_model(MODEL, exact=True, guard=False, n_ctx=256)) as loaded:
        yield loaded


def issued(model, prompt=PROMPT, request=(), **sampling):
    options = {"max_tokens": 24, "receipt": True} | dict(request)
    sequence = model.engine.add(model.request(prompt, SamplingParams(**sampling), **options))
    list(model.engine.run(sequence))
    return model.receipts.issue(sequence, model.n_ctx)


def verified(record, tmp_path, *flags):
    (path := tmp_path / "r.json").write_text(json.dumps(record))
    return run("verify", MODEL, "--receipt", path, *flags)


@settings(max_examples=12)
@given(st.integers(0, 2**32 - 2), st.sampled_from([0, 0.6, 3]), st.sampled_from([0, 2, 40]))
def test_an_ordinary_answer_is_the_models_alone(model, seed, temperature, top_k):
    found = check(issued(model, seed=seed, temperature=temperature, top_k=top_k, top_p=1))
    assert (found.steered, [each.origin for each in found.passages]) == ([], ["drawn"])
    assert temperature or not found.upsets


@pytest.mark.parametrize(
    ("options", "means"),
    [
        ({"logit_bias": {89: 99}}, "logit_bias"),
        ({"grammar": GrammarSource('root ::= "Yes"')}, "grammar"),
        ({"presence_penalty": -50}, "presence_penalty"),
        ({"repeat_penalty": 0.01}, "repeat_penalty"),
        ({"typical_p": 0.01}, "typical_p"),
        ({"xtc_probability": 1, "xtc_threshold": 0.01}, "xtc_probability"),
        ({"prompt": PAIRS, "dry_multiplier": -50, "dry_allowed_length": 1}, "dry_multiplier"),
        ({"temperature": 99, "top_k": 0, "top_p": 1, "min_p": 0}, "seed"),
        ({"temperature": -1}, "seed"),
        ({"mirostat_mode": 2, "mirostat_tau": 99}, "seed"),
        ({"prompt": [*PROMPT, 1, 2, 65]}, "prompt_tokens"),  # two of which the vocabulary merges
        ({"prompt": [*b"<|im_end|>", *PROMPT]}, "prompt_tokens"),  # it looks like a turn's end
        ({"prompt": [*PROMPT, 200]}, "prompt_tokens"),  # half a character
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_steered_answer_has_its_own_status(model, options, means, tmp_path):
    record = issued(model, **options)
    result = verified(record, tmp_path, "--json")
    found = json.loads(result.stdout)
    assert (result.return_value, found["holds"], found["steered"][0]) == (3, True, means)
    assert found["passages"][-1]["origin"] == "steered"
    allowed = verified(record, tmp_path, "--json", "--allow-steered")
    assert (allowed.return_value, allowed.stdout) == (0, result.stdout)


def test_a_setting_counts_from_the_first_token_that_it_changed(model, tmp_path):
    tokens = issued(model, temperature=0)["tokens"]
    unused = next(token for token in range(256) if token not in tokens)
    idle = verified(issued(model, temperature=0, logit_bias={unused: -9}), tmp_path)
    assert idle.return_value == 0
    assert idle.stdout.endswith("The model alone wrote the answer.\n")
    at = next(index for index, token in enumerate(tokens) if token != tokens[0])
    found = check(issued(model, temperature=0, logit_bias={tokens[at]: -99}))
    assert [(each.origin, each.start) for each in found.passages] == [("drawn", 0), ("steered", at)]


def test_any_action_of_the_guard_counts(model):
    action = {"remedy": "resample", "keep": 24, "erased": [], "inserted": 0, "resampling": None}
    assert check(forged(issued(model), ["guard"], [action])).steered == ["guard"]


def test_an_answer_that_an_action_inserted_whole_is_steered(model, tmp_path):
    # A grammar leaves the logits alone, so its receipt gives a forger their digest.
    record = issued(model, grammar=GrammarSource('root ::= "Yes"'))
    action = {"remedy": "conclude", "keep": 0, "erased": [], "inserted": 4, "resampling": None}
    result = verified(forged(record | {"grammar": None}, ["guard"], [action]), tmp_path)
    assert (record["text"], record["ended_by"], result.return_value) == ("Yes", "eos", 3)
    assert "the model ended it" not in result.stdout
    assert result.stdout.endswith("the sender steered the answer with the guard.\n")


def test_a_stop_string_may_cut_an_answer_but_not_a_word(smollm_path):
    llm = Llama(smollm_path, exact=True, **REAL)
    for stop, text, steered in (("ur", " fo", ["stop"]), ("four", " ", []), (",", " four", [])):
        llm("one, two, three,", temperature=0, max_tokens=3, stop=[stop], receipt=True)
        assert llm.last_receipt["text"] == text
        assert check(llm.last_receipt, smollm_path).steered == steered
    llm("98, 99, ", temperature=0, max_tokens=3, stop=["00"], receipt=True)  # a token a digit
    assert (llm.last_receipt["text"], check(llm.last_receipt, smollm_path).steered) == (
        "1",
        ["stop"],
    )


def test_control_tokens_in_an_answer_are_shown(smollm_path):
    llm = Llama(smollm_path, exact=True, **REAL)
    llm("Hi", logit_bias={1: 99}, temperature=0, max_tokens=2, receipt=True)
    assert llm.last_receipt["text"] == ""
    assert check(llm.last_receipt, smollm_path).spelled == "<|im_start|>" * 2
    with pytest.raises(ValueError, match="nothing to check"):
        check(llm.last_receipt | {"tokens": [], "ended_by": "caller"}, smollm_path)


def test_a_real_answer_is_told_from_those_that_its_sender_chose(smollm_path):
    with closing(chat_model(smollm_path, exact=True, n_ctx=256)) as model:
        prompt = model.chat_prompt(ask("Is the Earth flat? Answer yes or no.")).tokens
        vocab = model.vocab

        def steered(tokens, **request):
            record = issued(model, tokens, {"max_tokens": 4} | request, temperature=0)
            return check(record, smollm_path).steered

        assert steered(prompt) == []
        at = prompt.index(*vocab.tokenize(b" flat"))
        split = [*prompt[:at], *vocab.tokenize(b" fl"), *vocab.tokenize(b"at"), *prompt[at + 1 :]]
        assert vocab.verbatim(split) == vocab.verbatim(prompt)
        assert steered(split) == ["prompt_tokens"]
        ended = model.chat_prompt(ask("Hi")).tokens + vocab.tokenize(b"Hello! How can I help you?")
        assert steered(ended, min_tokens=4) == ["min_tokens"]


def test_what_the_publisher_advises_is_the_models_own(tmp_path):
    advice = {"min_p": 0.0, "top_k": 0, "temp": 2.0, "penalty_repeat": 9.0}
    keys = {f"general.sampling.{name}": value for name, value in advice.items()}
    path = write_model(tmp_path / "m.gguf", keys=keys)
    run("chat", path, "--receipt", tmp_path / "r.json", "-p", "Hi", "-n", 40, "-s", 1)
    record = json.loads((tmp_path / "r.json").read_text())
    assert (record["sampling"]["repeat_penalty"], check(record, path).steered) == (9, [])
    with closing(chat_model(path, exact=True, guard=False)) as model:
        hotter = issued(model, temperature=99, min_p=0, top_k=0, repeat_penalty=9)
    assert check(hotter, path).steered == ["seed"]


def test_a_prompt_cannot_hide_text_from_its_reader(model, tmp_path):
    hidden = "Is it?\U000e0059\u200b\u202e\ufe00\r\xa0"
    shown = verified(issued(model, list(hidden.encode())), tmp_path).stdout
    assert f"  | {ascii(hidden)[1:-1]}\n" in shown


def test_the_spaces_that_sentencepiece_adds_are_ordinary(tmp_path, monkeypatch):
    def add_vocabulary(writer, *_):
        names = ["<unk>", "<s>", "</s>", "▁", "▁a", "a", "<tag>"]
        kinds = ["UNKNOWN", *["CONTROL"] * 2, *["NORMAL"] * 3, "USER_DEFINED", *["BYTE"] * 256]
        writer.add_tokenizer_model("llama")
        writer.add_token_list([*names, *(f"<0x{byte:02X}>" for byte in range(256))])
        writer.add_token_types([gguf.TokenType[each] for each in kinds])

    monkeypatch.setattr(tiny_models, "add_vocabulary", add_vocabulary)
    path = write_model(tmp_path / "m.gguf", n_vocab=263)
    llm = Llama(path, exact=True, **TINY)
    for prompt in ("a", " a\n", "a</s>a<tag> a", "</s></s>é", [1, 3, 5]):
        llm(prompt, max_tokens=2, receipt=True)
        odd = [] if isinstance(prompt, str) else ["prompt_tokens"]
        assert check(llm.last_receipt, path).steered == odd


def test_every_sampling_setting_is_recorded(model):
    record = issued(model, dry_multiplier=2, dry_sequence_breakers=["é"], xtc_probability=0.5)
    recorded = {*record["sampling"], "seed", "grammar", "logits_processor"}
    assert (record["pykls_receipt"], recorded) == (
        2,
        {each.name for each in fields(SamplingParams)},
    )
    assert check(record).receipt.params.dry_sequence_breakers == ("é",)


def test_issuing_loads_no_validator():
    program = "import sys, pykls.compat.llama; print('pydantic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_the_guards_retry_replays_with_the_newer_settings():
    newer = {"dry_multiplier": 0.01, "dry_base": 1.0, "dynatemp_range": 0.1, "temperature": 0.3}
    with closing(chat_model(MODEL, exact=True, guard=Guard(sensitivity=10))) as model:
        prompt = model.chat_prompt(ask("Hi")).tokens
        record = issued(model, prompt, {"max_tokens": 400}, logit_bias=LOOPING, **newer)
    assert any("dynatemp_range" in (each["resampling"] or ()) for each in record["guard"])
    assert "guard" in check(record).steered
