"""End tokens, sampling defaults and control tokens in a converted file."""

import json
from contextlib import closing

import gguf
import pytest

from pykls.backend.model import trial_load
from pykls.chat.defaults import sampling_defaults
from pykls.convert.conversion import convert
from pykls.gguf.shards import open_model
from tests.helpers.checkpoints import TOKENS, sentencepiece_tokenizer, write_checkpoint

ADDED = [
    *("<|done|>", "<|over|>", "<|out|>", "<|im_end|>", "<\uff5cUser\uff5c>", "<unused7>", "<pad>"),
    *("[TURN]", "<think>", "<|half"),
]
DONE, OVER, OUT, IM_END = range(len(TOKENS), len(TOKENS) + 4)
EOS = TOKENS.index("</s>")


@pytest.fixture
def converted(tmp_path):
    def make(generation, **config):
        folder = write_checkpoint(tmp_path / "checkpoint", **config)
        tokenizer = sentencepiece_tokenizer()
        unmarked = tokenizer["added_tokens"][0] | {"special": False}
        for index, text in enumerate(ADDED, len(TOKENS)):
            tokenizer["added_tokens"].append(unmarked | {"id": index, "content": text})
        marked = {str(len(TOKENS) + ADDED.index("[TURN]")): {"content": "[TURN]", "special": True}}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": marked}))
        (folder / "generation_config.json").write_text(json.dumps(generation))
        convert(folder, tmp_path / "m.gguf", "F16", "tiny")
        return tmp_path / "m.gguf"

    return make


def ends(path):
    with closing(trial_load(path)) as model:
        return model.vocab.eos, set(model.vocab.end_tokens) - {EOS, IM_END}


def sampling_keys(path):
    fields = gguf.GGUFReader(path).fields
    return {
        key.removeprefix("general.sampling."): (field.types[0].name, field.contents())
        for key, field in fields.items()
        if key.startswith("general.sampling.")
    }


@pytest.mark.parametrize(
    ("named", "in_config", "expected"),
    [
        (None, EOS, (EOS, set())),
        (DONE, EOS, (EOS, {DONE})),
        ([IM_END, EOS, DONE, DONE, OVER], EOS, (EOS, {DONE, OVER})),
        ([DONE, OVER, OUT], None, (DONE, {DONE, OVER, OUT})),
        (None, [OVER, OUT], (OVER, {OVER, OUT})),
    ],
)
def test_each_end_token_ends_text(converted, named, in_config, expected):
    assert ends(converted({"eos_token_id": named}, eos_token_id=in_config)) == expected


def test_an_end_token_that_finds_no_room_is_named(converted):
    with pytest.warns(UserWarning, match=r"<\|out\|> will not end text"):
        assert ends(converted({"eos_token_id": [DONE, OVER, OUT]})) == (EOS, {DONE, OVER})


def test_sampling_defaults_get_llama_cpps_keys_and_types(converted):
    given = {"temperature": 1, "top_k": 20.0, "top_p": 0.5, "repetition_penalty": 1.25}
    path = converted(given | {"min_p": None, "sequence": "top_k;temp", "max_length": 9})
    assert sampling_keys(path) == {
        "temp": ("FLOAT32", 1),
        "top_k": ("INT32", 20),
        "top_p": ("FLOAT32", 0.5),
        "penalty_repeat": ("FLOAT32", 1.25),
        "sequence": ("STRING", "top_k;temp"),
    }
    assert sampling_defaults(open_model(path))["repeat_penalty"] == 1.25


@pytest.mark.parametrize(
    ("generation", "cause"),
    [
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1e39}, "top_p"),
        ({"top_k": 2**31}, "top_k"),
        ({"eos_token_id": [9999]}, "eos_token_id"),
        ([], "JSON object"),
    ],
)
def test_bad_advice_is_left_out_with_a_warning(converted, generation, cause):
    with pytest.warns(UserWarning, match=f"generation_config.json.*{cause}"):
        path = converted(generation)
    assert (sampling_keys(path), ends(path)) == ({}, (EOS, set()))


def test_added_tokens_that_look_special_are_control_tokens(converted):
    types = gguf.GGUFReader(converted({})).fields["tokenizer.ggml.token_type"].contents()
    expected = [gguf.TokenType.CONTROL] * 8 + [gguf.TokenType.USER_DEFINED] * 2
    assert types[len(TOKENS) :][: len(ADDED)] == expected
