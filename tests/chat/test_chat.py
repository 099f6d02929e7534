"""A chat's commands, saved chats, and defaults from the file."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pykls.chat.conversation import Conversation
from pykls.chat.defaults import sampling_defaults
from pykls.chat.saved import Chat, load_chat, save_chat
from pykls.cli import cli
from pykls.cli.terminal.commands import Commands
from pykls.gguf.shards import open_model
from pykls.sampling.params import SamplingParams
from tests.helpers.models import chat_model, last_read
from tests.helpers.tiny_models import write_model

FIXTURE = Path(__file__).parents[1] / "fixtures" / "chat-v1.json"


class Chatting:
    def __init__(self, path):
        self.llm = chat_model(path, n_ctx=512)
        letters = dict.fromkeys(range(ord("a"), ord("z")), 100)
        sampling = SamplingParams(temperature=5, logit_bias=letters, seed=1)
        self.conversation = Conversation(self.llm, "Be brief.", sampling, 12, print)
        self.commands = Commands(self.llm, self.conversation, list)

    def type(self, *lines):
        assert all(map(self.commands.run, lines))
        return self.conversation.chat.turns

    @property
    def read(self):
        return self.llm.vocab.detokenize(last_read(self.llm)).decode()


@pytest.fixture
def chatting(tiny_path):
    return Chatting(tiny_path)


def test_regen_replaces_the_last_answer(chatting):
    first, second = list(chatting.type("One", "Two"))
    turns = chatting.type("/regen")
    assert (len(turns), turns[0], turns[1][0]) == (2, first, "Two")
    assert second[1] not in chatting.read


def test_clear_keeps_the_system_prompt_alone(chatting):
    assert len(chatting.type("One", "/clear", "Two")) == 1
    assert ("Be brief." in chatting.read, "One" in chatting.read) == (True, False)


def test_a_saved_chat_goes_on_and_keeps_what_the_context_dropped(chatting, tiny_path, tmp_path):
    path = tmp_path / "my chat.json"
    turns = chatting.type(*(f"Question {number}" for number in range(20)), f"/save '{path}'")
    assert "Question 0" not in chatting.read
    later = Chatting(tiny_path)
    assert later.type(f"/load {path}", "More")[:20] == turns
    assert turns[-1][1] in later.read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_goes_with_the_next_message_only(chatting, tmp_path, encoding):
    (tmp_path / "notes.txt").write_bytes("café\r\nmat\r\n".encode(encoding))
    turns = chatting.type(f"/read {tmp_path / 'notes.txt'}", "Sum up.", "Thanks")
    assert [question for question, _ in turns] == ["café\nmat\n\nSum up.", "Thanks"]


@pytest.mark.parametrize("line", ["/usr/bin is what?", "/tmp is full", "/clear\nand more"])
def test_a_path_or_pasted_text_is_no_command(chatting, line):
    assert chatting.type(line)[0][0] == line


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/sav", "no command"),
        ("/save", "needs a file"),
        ("/save absent/chat.json", "does not exist"),
        ("/save long.txt", "left as it is"),
        ("/load long.txt", "not a saved chat"),
        ("/load newer.json", "newer pykls"),
        ("/load odd.json", "message 1"),
        ("/read long.txt", "the context holds"),
        ("/read .", "folder"),
    ],
)
def test_a_command_that_fails_loses_nothing(chatting, tmp_path, monkeypatch, line, cause):
    monkeypatch.chdir(tmp_path)
    Path("long.txt").write_text("word " * 999)
    Path("newer.json").write_text(json.dumps({"pykls_chat": 2, "messages": []}))
    Path("odd.json").write_text(json.dumps({"pykls_chat": 1, "messages": [7]}))
    before = list(chatting.type("One"))
    with pytest.raises(ValueError, match=cause):
        chatting.type(line)
    assert chatting.type("Two")[:-1] == before
    assert Path("long.txt").read_text() == "word " * 999


def test_a_file_waits_if_its_message_is_stopped_before_the_answer(chatting, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "a (1) & b.txt").write_text("Notes")
    chatting.type(rf"/read {tmp_path}/a\ \(1\)\ \&\ b.txt")
    with monkeypatch.context() as patch:
        patch.setattr(chatting.llm.engine.context, "decode", interrupt)
        with pytest.raises(KeyboardInterrupt):
            chatting.type("Sum pu.")
    assert [question for question, _ in chatting.type("Sum up.")] == ["Notes\n\nSum up."]


def test_a_loop_of_links_does_not_end_the_chat(chatting, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises((ValueError, OSError)):
        chatting.type(f"/save {tmp_path}/loop/chat.json")


def test_version_1_of_a_saved_chat_opens():
    assert load_chat(FIXTURE) == Chat("Be brief.", [("Where is the café?", "Next door.\n")])


@given(st.builds(Chat, st.text(), st.lists(st.tuples(st.text(), st.text()))))
def test_any_chat_survives_saving(tmp_path_factory, chat):
    path = tmp_path_factory.getbasetemp() / "chat.json"
    save_chat(chat, path)
    assert load_chat(path) == chat


def test_the_files_sampling_keys_are_the_defaults(tmp_path):
    advice = {"temp": 0.25, "top_k": 20, "top_p": 7.0, "penalty_last_n": 9}
    keys = {f"general.sampling.{name}": value for name, value in advice.items()}
    model = open_model(write_model(tmp_path / "m.gguf", keys=keys))
    with pytest.warns(UserWarning, match="top_p"):
        assert sampling_defaults(model) == {
            "temperature": 0.25,
            "top_k": 20,
            "last_n_tokens_size": 9,
        }


def test_help_loads_no_model_code():
    command = [sys.executable, "-X", "importtime", "-m", "pykls", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "numpy" not in result.stderr
    for name in cli.list_commands(None):
        assert cli.get_command(None, name).get_short_help_str(80) in result.stdout
