"""`--rpc`, with real servers on loopback. `make test-device` runs these."""

import re
import socket
from contextlib import ExitStack, closing

import pytest

from pykls.cli.terminal.history import last_chat
from tests.cli.test_cli import pykls
from tools.dev.device import stand_in

pytestmark = pytest.mark.skipif(not stand_in.is_on(), reason="needs llama.cpp's RPC server")


@pytest.fixture(scope="module")
def servers():
    with stand_in.served() as first, stand_in.served() as second:
        yield [first, second]


@pytest.fixture
def chat(tiny_path):
    return lambda *flags: pykls(
        "chat", tiny_path, "-p", "Hi", "-n", 8, "--temp", 0, "-t", 1, *flags
    )


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        ([], {0: "RPC0", 2: "RPC1"}),
        (["-ts", "1,2"], {0: "RPC0", 1: "RPC1", 2: "RPC1"}),
        (["-ts", "1/0", "-ngl", "2"], {0: "CPU", 1: "RPC0", 2: "RPC0"}),
        (["--device", "RPC1"], {0: "RPC1", 2: "RPC1"}),
        (["-dev", "RPC1,RPC0", "-ts", "1,2"], {0: "RPC1", 1: "RPC0"}),
        (["--device", "none"], {0: "CPU", 2: "CPU"}),
    ],
)
def test_a_model_spans_two_servers_as_the_flags_say(chat, servers, flags, layers):
    status, _, log = chat("--rpc", ",".join(servers), "-v", *flags)
    assigned = {
        int(at): name for at, name in re.findall(r"layer +(\d+) assigned to device (\w+)", log)
    }
    assert status == 0
    assert layers.items() <= assigned.items()
    notice = re.search(r"\[\d of 3 layers on .*|$", log)[0]
    assert [each in notice for each in servers] == [f"RPC{n}" in assigned.values() for n in (0, 1)]


def test_the_devices_are_listed_with_no_model(servers):
    _, listed, _ = pykls("serve", "--list-devices", "--rpc", ",".join(servers))
    assert re.findall(r"(\w+): (\S+) \(", listed) == [("RPC0", servers[0]), ("RPC1", servers[1])]


def test_a_port_where_nothing_listens_is_an_error(chat):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, _, said = chat("--rpc", address := f"127.0.0.1:{closed.getsockname()[1]}")
    assert (status, said.count("\n")) == (1, 1)
    assert f"RPC server at {address}: Failed to connect" in said


def test_a_server_that_has_another_client_is_an_error(chat, servers):
    with socket.create_connection(servers[0].split(":")):
        status, _, said = chat("--rpc", servers[0])
    assert status == 1
    assert "one client at a time" in said


def test_a_server_that_dies_in_an_answer_is_named_and_the_chat_is_kept(smollm_path):
    from tests.helpers.terminal import Terminal

    server = ExitStack()
    address = server.enter_context(stand_in.served())
    flags = ("-t", 1, "--temp", 0, "--rpc", address)
    with server, closing(Terminal("chat", smollm_path, *flags)) as terminal:
        terminal.wait_for_prompt(1)
        terminal.type("Hi\r")
        terminal.wait_for_prompt(2)
        terminal.type("Write a long essay on tides.\r")
        terminal.wait_until(lambda text: len(text.partition("tides.")[2].split()) > 5)
        server.close()
        terminal.wait_until(lambda text: text.endswith(f"server at {address} crashed or hung up"))
        assert "--continue" in terminal.text
        assert (terminal.process.wait(timeout=60), terminal.echoes) == (1, True)
    assert [question for question, _ in last_chat().turns] == ["Hi"]
