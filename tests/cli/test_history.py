"""What lasts from one chat to the next."""

import json
from contextlib import closing

import pytest
from click.testing import CliRunner
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import DummyOutput

from pykls.chat.saved import Chat
from pykls.cli import cli
from pykls.cli.terminal import keyboard
from pykls.cli.terminal.history import History, last_chat
from tests.helpers.scripts import says
from tests.helpers.tiny_models import write_model
from tests.helpers.windows import needs_pty, not_on_windows


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state" / "pykls"


@pytest.fixture
def chat(scripted, tiny_path, monkeypatch):
    def run(*lines, flags=(), script=None, path=tiny_path):
        scripted(script or says(b"Yes."))
        monkeypatch.setattr("pykls.cli.chat.single_question", lambda prompt: prompt)
        monkeypatch.setattr("pykls.cli.terminal.keyboard.typed_lines", lambda _: lines)
        command = ["chat", str(path), "--temp", "0", "-t", "1", *flags]
        return CliRunner().invoke(cli, command, catch_exceptions=False)

    return run


def questions():
    return [question for question, _ in last_chat().turns]


def test_continue_goes_on_with_the_turns_and_the_system_prompt(chat):
    chat("One", "Two", "/undo", flags=["-sys", "Be brief."])
    assert "loaded 1 turn from the last chat]\n> One" in chat("Three", flags=["--continue"]).stderr
    assert last_chat() == Chat("Be brief.", [("One", "Yes."), ("Three", "Yes.")])
    assert chat(flags=["--continue", "-sys", "Rhyme.", "-p", "Four"]).stdout == "Yes.\n"
    assert (last_chat().system, questions()) == ("Rhyme.", ["One", "Three", "Four"])


def test_an_emoji_that_a_console_gives_in_halves_is_whole():
    with (
        create_pipe_input() as keys,
        create_app_session(keys),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(keyboard, "create_output", lambda _: DummyOutput())
        store_typeahead(keys, [KeyPress(each) for each in [*"a\ud83d", "\ude00", Keys.Enter]])
        assert next(keyboard.typed_lines([])) == "a\N{GRINNING FACE}"


def test_only_a_chat_with_a_turn_replaces_the_last_one(chat):
    chat("One")
    chat("/help", "/system Rhyme.")
    chat(flags=["-p", "From a script"])
    assert questions() == ["One"]
    chat("Two", "/undo")
    assert questions() == []


def test_continue_says_when_there_is_no_chat(chat):
    with pytest.raises(ValueError, match="there is no chat to continue"):
        chat(flags=["--continue"])


def test_no_history_stores_nothing(chat, state):
    chat("One", flags=["--no-history"])
    assert not state.parent.exists()
    chat("Two")
    chat("Three", flags=["--continue", "--no-history"])
    assert questions() == History(True).typed() == ["Two"]


@not_on_windows("has no file modes")
def test_the_files_are_for_their_owner_alone(chat, state):
    chat("One")
    modes = {path.name: path.stat().st_mode & 0o777 for path in (state, *state.iterdir())}
    assert modes == {"pykls": 0o700, "history.json": 0o600, "last-chat.json": 0o600}


def test_two_windows_share_the_latest_thousand_lines(state):
    state.mkdir(parents=True)
    lines = [str(number) for number in range(1000)]
    (state / "history.json").write_text(json.dumps({"pykls_history": 1, "lines": lines}))
    one, other = History(True), History(True)
    for history, line in [(one, "你好\n!"), (other, "5"), (one, "x" * 20_000)]:
        history.add_typed(line)
    assert one.typed() == [*lines[1:5], *lines[6:], "你好\n!", "5"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("history.json", '{"pykls_history": 2}', "newer pykls"),
        ("history.json", '{"pykls_history": 1, "lines": [7]}', "not a history"),
        ("last-chat.json", '{"pykls_chat": 2, "messages": []}', "newer pykls"),
        ("last-chat.json", "{", "not a saved chat"),
    ],
)
def test_a_file_that_we_cannot_read_stays_and_the_chat_goes_on(chat, state, name, content, cause):
    state.mkdir(parents=True)
    (state / name).write_text(content)
    result = chat("One", "Two")
    assert (result.stdout, result.stderr.count(cause)) == ("Yes.\nYes.\n", 1)
    assert (state / name).read_text() == content


def test_a_folder_that_cannot_be_made_does_not_end_the_chat(chat, state):
    state.parent.write_text("")
    result = chat("One")
    assert (result.stdout, result.stderr.count("will not be stored")) == ("Yes.\n", 2)


@pytest.mark.parametrize("line", ["Two", "/regen"])
def test_ctrl_c_while_the_model_thinks_leaves_the_chat_as_it_was(chat, tmp_path, line):
    def thinks_until_stopped(answer):
        if len(answer) > 15:
            raise KeyboardInterrupt
        return says(b"<think>Let me see about that.")(answer)

    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    path = write_model(tmp_path / "m.gguf", template=template)
    chat("One")
    result = chat(line, flags=["--continue"], script=thinks_until_stopped, path=path)
    assert "it thought, but gave no answer" in result.stderr
    assert "the chat is as it was" in result.stderr
    assert last_chat().turns == [("One", "Yes.")]


@needs_pty
def test_the_up_arrow_recalls_a_line_of_an_earlier_chat(tiny_path):
    from tests.helpers.terminal import Terminal

    History(True).add_typed("/set seed 7")
    with closing(Terminal("chat", tiny_path, "-t", "1")) as terminal:
        terminal.wait_for_prompt(1)
        terminal.type("\x1b[A\r")
        terminal.wait_for_prompt(2)
        assert "[seed is 7]" in terminal.text


@needs_pty
def test_continue_lays_the_last_answer_out(tiny_path):
    from tests.helpers.terminal import Terminal

    History(True).store(Chat("", [("One", "## Title\n**bold**")]))
    with closing(Terminal("chat", tiny_path, "-t", "1", "--continue")) as terminal:
        terminal.wait_for_prompt(2)
        assert terminal.text.endswith("> One\nTitle\nbold\n>")
