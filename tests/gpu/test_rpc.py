"""`--rpc`, with real servers on loopback. `make test-device` runs these."""

import re
import socket

import pytest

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
