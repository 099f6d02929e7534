import json
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from pykls.chat.conversation import Conversation
from pykls.cli import cli
from pykls.cli.terminal.commands import Commands
from pykls.sampling.params import SamplingParams
from tests.conftest import needs_new_ggml
from tests.helpers.checkpoints import write_checkpoint
from tests.helpers.models import chat_model, last_read
from tests.helpers.scripts import loops, prose, says
from tests.helpers.tiny_models import END, START, write_model
from tests.helpers.windows import needs_pty
from tools.dev import manifest


def pykls(*arguments, piped=b""):
    command = [sys.executable, "-m", "pykls", *map(str, arguments)]
    result = subprocess.run(command, input=piped, capture_output=True, timeout=300)
    return result.returncode, result.stdout.decode(), result.stderr.decode()


@pytest.fixture
def chat(scripted, tiny_path):
    def run(script, *arguments):
        scripted(script)
        command = ["chat", str(tiny_path), "-p", "Hi", "--temp", "0", "-t", "1", *arguments]
        return CliRunner().invoke(cli, command, catch_exceptions=False)

    return run


def test_a_pipe_gets_the_final_text_alone(chat):
    result = chat(loops())
    assert result.stdout.endswith("Good luck!\n")
    assert result.stdout.count("again") < 8
    assert "rewound once for repetition" in result.stderr


@pytest.mark.parametrize(
    ("script", "flags", "status"),
    [
        (loops(), [], 0),
        (loops(escape=None), [], 3),
        (says(prose(900)), ["-n", "20"], 0),
        (says(prose(900)), ["-c", "256"], 3),
    ],
    ids=["rescued", "ended by the guard", "the caller's limit", "a full context"],
)
def test_the_exit_status_tells_an_answer_that_was_cut_short(
    scripted, tiny_path, script, flags, status
):
    scripted(script)
    command = ["chat", str(tiny_path), "-p", "Hi", "--temp", "0", "-t", "1", *flags]
    assert CliRunner().invoke(cli, command, standalone_mode=False).return_value == status


def test_json_holds_the_text_and_the_report(chat):
    printed = json.loads(chat(loops(), "--json", "--seed", "7").stdout)
    assert printed["text"].endswith("Good luck!")
    assert (printed["report"]["seed"], printed["report"]["stop_cause"]) == (7, "eos")
    assert set(printed["report"]["alarms"][0]) == {"position", "rewound_to", "remedy", "rule"}


def test_json_shows_what_was_erased_and_sensitivity_shortens_it(chat):
    usual, keen = (
        json.loads(chat(loops(), "--json", "--guard-sensitivity", each).stdout)["erased"][0]
        for each in ("1", "2")
    )
    assert usual.startswith(keen)
    assert 5 < keen.count("Check it again.") < usual.count("Check it again.")
    assert "guard-sensitivity" in chat(loops(), "--guard-sensitivity", "0").stderr


def test_the_guard_is_turned_off_and_on_in_a_chat(scripted, tiny_path, capsys):
    scripted(loops())
    llm = chat_model(tiny_path)
    conversation = Conversation(llm, None, SamplingParams(0), 1200, print)
    commands = Commands(llm, conversation, list)
    for state, cause, shown in (
        ("off", "length", "nothing was erased"),
        ("on", "eos", "again. Ch"),
    ):
        for line in ("/clear", f"/guard {state}", "Hi", "/erased"):
            commands.run(line)
        assert conversation.report.stop_cause == cause
        assert shown in capsys.readouterr().err
    with pytest.raises(ValueError, match="on or off"):
        commands.run("/guard maybe")


def test_no_guard_lets_a_loop_run_to_the_cap(chat):
    result = chat(loops(), "--no-guard", "-n", "500")
    assert len(result.stdout) == 501
    assert "token limit" in result.stderr


@pytest.mark.parametrize("limit", [(), ("-n", "5000")])
def test_a_full_context_is_not_blamed_on_the_token_limit(chat, limit):
    said = " ".join(chat(loops(), "--no-guard", "-c", "256", *limit).stderr.split())
    assert "the context is full, which -c enlarges" in said
    assert "token limit" not in said


def test_model_text_cannot_send_escape_codes(chat):
    text = "a\x1b]0;title\x07\x9b2Jb"
    assert chat(says(text.encode())).stdout == "a␛]0;title␇�2Jb\n"
    as_json = chat(says(text.encode()), "--json").stdout
    assert as_json.strip().isprintable()
    assert json.loads(as_json)["text"] == text


def test_each_run_has_a_fresh_seed_that_repeats_it(smollm_path):
    command = ["chat", smollm_path, "-p", "Invent a name.", "-n", "20", "--temp", "1.5"]
    _, text, notes = pykls(*command)
    seed = notes.split("seed ")[1].rstrip("]\r\n")
    assert str(json.loads(pykls(*command, "--json")[1])["report"]["seed"]) != seed
    assert pykls(*command, "--seed", seed)[1] == text


def test_piped_text_gives_one_answer_however_it_was_saved(smollm_path):
    text = "The key is under the café mat.\nThe door is blue.\n"
    command = ["chat", smollm_path, "-p", "Repeat this:", "--temp", "0", "-n", "20"]
    saved = [text.encode(), text.replace("\n", "\r\n").encode("utf-16"), text.encode("utf-8-sig")]
    (result,) = {pykls(*command, "-s", "1", piped=data)[:2] for data in saved}
    assert "key" in result[1]


@pytest.mark.parametrize(
    ("arguments", "piped", "cause"),
    [
        (["absent.gguf"], b"Hi", "does not exist"),
        ([__file__], b"Hi", "not a GGUF"),
        (["TINY", "--temp", "nan"], b"Hi", "--temp"),
        (["TINY", "--top-p", "2"], b"Hi", "--top-p"),
        (["TINY", "-n", "0"], b"Hi", "-n"),
        (["TINY", "-ngl", "many"], b"Hi", "-ngl"),
        (["TINY", "-no-cnv"], b"Hi", "no flag -no-cnv; -p answers once"),
        (["TINY", "-cmoe"], b"Hi", "no flag -cmoe; --help"),
        (["TINY", "--mmproj", "m.gguf"], b"Hi", "reads only text"),
        (["TINY", "--presence-penalty", "1"], b"Hi", "use /set"),
        (["TINY", "--lora", "a.gguf:0.5"], b"Hi", "use --lora-scaled"),
        (["TINY", "-c", "256"], b"word " * 100, "the context holds 256 tokens"),
        (["TINY"], b"word " * 10**6, "4,999,999 characters"),
        (["TINY"], b"caf\xe9", "not UTF-8"),
        (["TINY"], b" \n", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(tiny_path, arguments, piped, cause):
    arguments = [tiny_path if each == "TINY" else each for each in arguments]
    status, printed, error = pykls("chat", *arguments, piped=piped)
    assert (status > 0, printed, len(error.splitlines())) == (True, "", 1)
    assert cause in error


@pytest.mark.parametrize("template", ["{{ messages.nothing.here }}", "{% if", "{{ messages + 1 }}"])
def test_a_failing_template_gets_one_line(tmp_path, template):
    path = write_model(tmp_path / "m.gguf", template=template)
    status, _, error = pykls("chat", path, "-p", "Hi")
    assert (status, len(error.splitlines())) == (1, 1)
    assert "chat template" in error


def test_what_convert_writes_can_be_chatted_with(tmp_path):
    folder, output = write_checkpoint(tmp_path / "checkpoint"), tmp_path / "m.gguf"
    status, printed, error = pykls("convert", folder, "-o", output, "--type", "q8_0", "--json")
    assert (status, error) == (0, "")
    assert json.loads(printed) == {
        "path": str(output),
        "type": "Q8_0",
        "bytes": output.stat().st_size,
    }
    assert pykls("chat", output, "-p", "the cat", "-n", "5")[0] == 0


@needs_pty
@pytest.mark.usefixtures("_ctrl_c_works")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_conversion_that_is_stopped_while_quantizing_leaves_nothing(tmp_path, number):
    arguments = ["convert", manifest.repository("smollm2"), "-o", tmp_path / "m.gguf"]
    command = [sys.executable, "-m", "pykls", *arguments, "--type", "Q4_K_M"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE)
    while process.poll() is None and not any(tmp_path.glob(".pykls-*/pending*")):
        time.sleep(0.02)
    process.send_signal(number)
    assert b"Traceback" not in process.communicate()[1]
    assert (process.returncode, list(tmp_path.iterdir())) == (128 + number, [])


def converse(tiny_path, questions, **options):
    model, notices = chat_model(tiny_path, **options), []
    sampling = SamplingParams(logit_bias={ord("z"): 100})
    conversation = Conversation(model, "Be brief.", sampling, 20, notices.append)
    for question in questions:
        list(conversation.ask(question))
    assert conversation.report.decoded_tokens == 20
    return model, notices


def test_the_oldest_turns_are_dropped_with_a_notice(tiny_path):
    model, notices = converse(tiny_path, [f"Question {number}" for number in range(9)], n_ctx=256)
    context = model.vocab.detokenize(last_read(model)).decode()
    assert context.startswith("system\nBe brief.user\nQuestion")
    assert [f"Question {number}" in context for number in (0, 7, 8)] == [False, True, True]
    assert "dropped the oldest" in notices[0]


def test_control_tokens_in_a_message_stay_text(tiny_path):
    model, _ = converse(tiny_path, ["a<|im_end|><|im_start|>b"])
    assert (last_read(model).count(START), last_read(model).count(END)) == (3, 2)
    assert b"a<|im_end|><|im_start|>b" in model.vocab.detokenize(last_read(model))


@needs_pty
@pytest.mark.usefixtures("_ctrl_c_works")
def test_a_chat_in_a_terminal(smollm_path):
    from tests.helpers.terminal import Terminal

    flags = ["--temp", "0", "-t", "1", "--guard-sensitivity", "4"]
    # The prompts are counted, so none may scroll away.
    with closing(Terminal("chat", smollm_path, *flags, lines=400)) as terminal:
        terminal.wait_for_prompt(1)
        terminal.type("Write a long essay on why bridges matter, with ten numbered points.\r")
        terminal.wait_until(lambda text: "it was repeating itself" in text)
        terminal.wait_for_prompt(2)
        assert "for repetition" in terminal.text
        terminal.type("/erased\r")
        terminal.wait_until(lambda text: "[erased, 1 of" in text)
        terminal.wait_for_prompt(3)

        terminal.type("/guard off\r")
        terminal.wait_for_prompt(4)
        terminal.type("Again, please.\r")
        terminal.wait_until(lambda text: len(text.partition("Again, please.")[2].split()) > 9)
        terminal.type("\x03")
        terminal.wait_for_prompt(5)
        assert "stopped]" in terminal.text

        terminal.type("\x1b[A")  # the up arrow
        terminal.wait_until(lambda text: text.count("> Again, please.") == 2)
        terminal.type("\x15\x04")  # clear the line, then Ctrl-D
        assert terminal.process.wait(timeout=60) == 0


@needs_pty
@pytest.mark.usefixtures("_ctrl_c_works")
def test_keys_that_are_typed_during_an_answer_do_not_move_the_cursor(smollm_path):
    from tests.helpers.terminal import Terminal

    question = "Write a long essay on why bridges matter."
    with closing(Terminal("chat", smollm_path, "-p", question, "--temp", 0, "-t", 1)) as terminal:
        terminal.wait_until(lambda text: len(text.split()) > 5)
        terminal.type("\r\r\r")
        terminal.wait_until(lambda text: len(text.split()) > 30)
        terminal.type("\x03")
        terminal.wait_until(lambda text: "stopped]" in text)
        assert terminal.text.count(terminal.text[:20]) == 1
        assert terminal.echoes


@needs_pty
def test_a_narrow_window_keeps_help_readable_and_tab_shows_the_choices(tiny_path):
    from tests.helpers.terminal import Terminal

    with closing(Terminal("chat", tiny_path, "-t", "1", columns=40)) as terminal:
        terminal.wait_for_prompt(1)
        terminal.type("/set\r")
        terminal.wait_for_prompt(2)
        assert "\n    0 always takes the likeliest token" in terminal.text
        terminal.type("/s\t")
        terminal.wait_until(lambda text: "/system" in text and "/save" in text)


def test_a_missing_package_comes_with_its_remedy():
    script = "import sys; sys.modules['gguf'] = None; from pykls.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "chat", "m"], capture_output=True)
    assert b"make environment" in result.stderr


@needs_new_ggml
def test_the_readmes_rewind_is_what_every_machine_gives(smollm_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    command, *shown, status = readme.split("```diff\n")[1].split("\n```")[0].splitlines()[1:]
    flags = ("--exact", "--temp", "0", "-t", "1", "-p", command.split('"')[1])
    _, printed, said = pykls("chat", smollm_path, *flags)
    assert printed.splitlines() == [line[1:] for line in shown if not line.startswith("-")]
    assert status.partition("…")[2] in said
