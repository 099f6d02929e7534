"""Codex and Claude Code from the PATH read a file, with a scripted model behind `serve`."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from pykls.engine.sequence import Sequence
from tests.guard.test_reasoning import SHAPES
from tests.helpers.mock_servers import proxy_before
from tests.helpers.models import chat_model
from tests.helpers.scripts import following, says
from tests.helpers.serving import root_of, serving

SECRET = "heron-4821"
TASK = "What is in note.txt?"


def codex(url, home):
    provider = f'{{name="pykls", base_url="{url}/v1", wire_api="responses"}}'
    settings = ["model_provider=pykls", f"model_providers.pykls={provider}"]
    settings += ["analytics.enabled=false", "check_for_update_on_startup=false"]
    command = ["codex", "exec", "--skip-git-repo-check", "-s", "danger-full-access", "-m", "any"]
    call = {"name": "exec_command", "arguments": {"cmd": "cat note.txt"}}
    return [*command, *(f"-c{each}" for each in settings), TASK], {}, call


def claude(url, home):
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "unused"}
    variables["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    call = {"name": "Read", "arguments": {"file_path": str(home / "note.txt")}}
    return ["claude", "--model", "any", "-p", TASK], variables, call


@pytest.mark.parametrize("is_proxied", [False, True], ids=["served", "proxied"])
@pytest.mark.parametrize("agent", [codex, claude])
def test_a_round_of_tool_calls(tmp_path, monkeypatch, agent, is_proxied):
    assert shutil.which(agent.__name__), f"{agent.__name__} is not on the PATH"
    (tmp_path / "note.txt").write_text(SECRET)
    llm = chat_model(SHAPES["think"].write(tmp_path / "m.gguf"), n_ctx=2**17, n_parallel=2)

    def advance(sequence, logits):
        prompt = llm.vocab.detokenize(sequence.tokens[: sequence.n_prompt].tolist())
        said = f"<think>\nLook.</think>\n\n<tool_call>{json.dumps(call)}</tool_call>"
        if SECRET.encode() in prompt:
            said = f"<think>\nSeen.</think>\n\nIt says {SECRET}."
        following(says(said.encode()))(sequence, logits)

    monkeypatch.setattr(Sequence, "advance", advance)
    with ExitStack() as stack:
        url, log = root_of(stack.enter_context(serving(llm))), []
        if is_proxied:
            url, log = stack.enter_context(proxy_before(url))
        command, variables, call = agent(url, tmp_path)
        # Whatever else it might fetch goes to our server, which has no such routes.
        variables |= {"HTTPS_PROXY": url, "HTTP_PROXY": url, "NO_PROXY": "127.0.0.1"}
        variables |= {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
        options = {"cwd": tmp_path, "env": variables, "input": "", "timeout": 600}
        ran = subprocess.run(command, capture_output=True, text=True, **options)
    assert (ran.returncode, ran.stdout.strip()) == (0, f"It says {SECRET}."), ran.stderr
    assert not [line for line in log if "not guarded" in line]
