"""A chat's commands, saved chats, and defaults from the file."""

import json
import re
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
from pykls.cli.sampling import SETTINGS
from pykls.cli.terminal.commands import NAMES, Commands
from pykls.gguf.shards import open_model
from pykls.sampling.params import SamplingParams
from tests.helpers.models import chat_model, last_read
from tests.helpers.tiny_models import write_model
from tests.helpers.windows import IS_WINDOWS

FIXTURE = Path(__file__).parents[1] / "fixtures" / "chat-v1.json"


class Chatting:
    def __init__(self, path, **settings):
        self.llm = chat_model(path, n_ctx=512, **settings)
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


def test_undo_leaves_the_chat_as_if_the_turn_had_not_been(chatting, tiny_path):
    chatting.type("One", "long " * 88)
    assert "One" not in chatting.read
    assert chatting.type("/undo", "/set seed 2", "Two") == Chatting(tiny_path).type("One", "Two")
    assert "One" in chatting.read
    assert chatting.type("/undo", "/undo") == []
    with pytest.raises(ValueError, match="nothing to undo"):
        chatting.type("/undo")


def test_undo_takes_back_a_waiting_file_first(chatting):
    turns = chatting.type("One", f"/read {FIXTURE}", "/undo", "Two")
    assert [question for question, _ in turns] == ["One", "Two"]


def test_the_system_prompt_changes_under_the_same_turns(chatting, tmp_path, capsys):
    chatting.type("One", "/system Be kind.\nAnd rhyme.", "Two", "/system", f"/save {tmp_path}/c")
    assert chatting.read.startswith("system\nBe kind.\nAnd rhyme.user\nOne")
    assert "Be kind.\nAnd rhyme." in capsys.readouterr().err
    assert load_chat(tmp_path / "c").system == "Be kind.\nAnd rhyme."
    chatting.type('/system ""', "Three")
    assert chatting.read.startswith("user\nOne")


def test_only_quotes_around_a_whole_system_prompt_go(chatting):
    for typed, meant in (('"Be terse."', "Be terse."), ('"Yes" or "no"', '"Yes" or "no"')):
        chatting.type(f"/system {typed}")
        assert chatting.conversation.chat.system == meant


def test_an_empty_chat_replaces_no_saved_one_and_loading_drops_a_waiting_file(chatting, tmp_path):
    turns = list(chatting.type("One", f"/save {tmp_path}/c"))
    with pytest.raises(ValueError, match="the chat is empty"):
        chatting.type("/clear", f"/save {tmp_path}/c")
    *loaded, (question, _) = chatting.type(f"/read {FIXTURE}", f"/load {tmp_path}/c", "Two")
    assert (loaded, question) == (turns, "Two")


def test_think_switches_the_template_and_the_budget(tmp_path):
    path = write_model(
        tmp_path / "m.gguf", template="{{ enable_thinking }} {{ messages | length }}"
    )
    chatting = Chatting(path)
    for how, tokens in {"off": 0, "auto": "auto", "50": 50, "ON": None}.items():
        chatting.type(f"/think {how}", "Hi")
        assert chatting.llm.guard.budget.tokens == tokens
        assert chatting.read.startswith(str(tokens != 0))
    chatting.type("/think hide")
    assert not chatting.conversation.shows_thought
    with pytest.raises(ValueError, match="/think takes on"):
        chatting.type("/think -3")


def test_set_changes_the_next_answer(chatting):
    def answer(*lines):
        return chatting.type("/clear", *lines, "Hi")[0][1]

    assert answer("/set seed 5") == answer("/set --seed=5") != answer()
    assert answer("/set temperature 0") == answer()
    assert len(answer("/set -n 3")) == 3
    assert len(set(answer("/set n_predict 20 presence_penalty 2 repeat-penalty 9"))) == 20


def test_set_takes_back_every_value_that_it_shows(chatting, capsys):
    chatting.type("/set repeat-last-n -1 dry-multiplier 0.8 dry-penalty-last-n -1", "Hi")
    before, _ = chatting.conversation.sampling, capsys.readouterr()
    chatting.type("/set")
    assert re.search(r"repeat-last-n +-1 .*dry-multiplier +0.8 ", capsys.readouterr().err, re.S)
    chatting.type("/set all")
    rows = [line.split()[:2] for line in capsys.readouterr().err.splitlines()[:-1]]
    assert [name for name, _ in rows] == list(SETTINGS)
    chatting.type(*(f"/set {name} {value}" for name, value in rows))
    assert (chatting.conversation.sampling, chatting.conversation.max_tokens) == (before, 12)


def test_set_has_every_sampler_in_exact_mode(tiny_path):
    settings = ("temp 0.6", "xtc-probability 1 xtc-threshold 0.05", "top-nsigma 0.1")
    answers = [Chatting(tiny_path, exact=True).type(f"/set {each}", "Hi") for each in settings]
    assert len(set(map(str, answers))) == len(settings)


def test_a_space_lets_a_message_begin_with_a_slash(chatting):
    assert chatting.type(" /tmp is full")[0][0] == "/tmp is full"


def test_help_and_the_manual_name_every_command_and_setting(chatting, capsys):
    assert chatting.type("/help") == []
    shown, manual = (
        capsys.readouterr().err,
        (FIXTURE.parents[2] / "docs/chat.md").read_text("utf-8"),
    )
    assert all(name in shown and f"`{name}" in manual for name in NAMES)
    assert [name for name in SETTINGS if f"`{name}`" not in manual] == []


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


@pytest.mark.parametrize("line", ["/usr/bin is?", "/clear\nand more", "// why", "/* so */", "a /b"])
def test_a_path_or_pasted_text_is_no_command(chatting, line):
    assert chatting.type(line)[0][0] == line


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/sav", "no command /sav; did you mean /save"),
        ("/tmp is full", "no command /tmp.*type a space first"),
        ("/Help", "did you mean /help"),
        ("/set_temp 0", "no command"),
        ("/", "no command"),
        ("/clear it all", "nothing may follow /clear"),
        ("/undo/", "must follow /undo"),
        ("/save/tmp/chat.json", "a space or nothing must follow /save"),
        ("/set temp 0\n/set top-k 1", "one command at a time"),
        ("/exit now", "nothing may follow /exit"),
        ("/set tmp 1", "did you mean temp"),
        ("/set temp 0 top-p 2", "top-p must be a number from 0 to 1, got 2"),
        ("/set temp nan", "temp must be a number"),
        ("/set top-k 1.5", "must be an integer"),
        ("/set temp 0 top-k", "top-k needs a value"),
        ("/set n 0", "no answer"),
        pytest.param("/system " + "word " * 200, "the context holds", id="long system prompt"),
        ("/save", "needs a file"),
        ("/save absent/chat.json", "does not exist"),
        ("/save long.txt", "left as it is"),
        ("/load long.txt", "not a saved chat"),
        ("/load newer.json", "newer pykls"),
        ("/load odd.json", "messages.0"),
        ("/read long.txt", "the context holds"),
        ("/read .", "folder"),
        ("/read red.png", "red.png is not a text file, and pykls reads only text"),
    ],
)
def test_a_command_that_fails_loses_nothing(chatting, tmp_path, monkeypatch, line, cause):
    monkeypatch.chdir(tmp_path)
    Path("long.txt").write_text("word " * 999)
    Path("red.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    Path("newer.json").write_text(json.dumps({"pykls_chat": 2, "messages": []}))
    Path("odd.json").write_text(json.dumps({"pykls_chat": 1, "messages": [7]}))
    before = list(chatting.type("One"))
    sampling = chatting.conversation.sampling
    with pytest.raises(ValueError, match=cause):
        chatting.type(line)
    assert (chatting.conversation.sampling, chatting.conversation.chat.system) == (
        sampling,
        "Be brief.",
    )
    assert chatting.type("Two")[:-1] == before
    assert Path("long.txt").read_text() == "word " * 999


def test_a_file_waits_if_its_message_is_stopped_before_the_answer(chatting, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "a (1) & b.txt").write_text("Notes")
    dropped = f'"{tmp_path}/a (1) & b.txt"' if IS_WINDOWS else rf"{tmp_path}/a\ \(1\)\ \&\ b.txt"
    chatting.type(f"/read {dropped}")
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


def test_a_saved_chat_that_was_edited_opens(tmp_path):
    said = [("system", "Be brief."), ("user", "Half \ud83d"), ("assistant", "Hm")]
    messages = [{"role": role, "content": text, "note": 1} for role, text in said]
    (path := tmp_path / "c").write_text(json.dumps({"messages": messages, "pykls_chat": 1}))
    assert load_chat(path) == Chat("Be brief.", [("Half ?", "Hm")])
