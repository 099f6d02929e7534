"""The proxy as a carrier of HTTP, and as a command."""

import asyncio
import gzip
import json
import socket
import subprocess
import sys
from itertools import pairwise

import aiohttp
import httpx
import ollama
import openai
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from pykls.server.app import bind, url_of
from pykls.server.dialects.framing import EVENT_STREAM, FrameSplitter, event_in
from pykls.server.proxy.upstream import Upstream, parse_root
from tests.helpers.mock_servers import (
    BREAK,
    ESCAPE,
    FAIL,
    HANG,
    INTRO,
    SILENCE,
    MockServer,
    looping,
    proxy_before,
    tokens,
)
from tests.helpers.proxy_clients import ROUTES, ask, body_for, events_in, http, soon
from tests.helpers.windows import IS_WINDOWS
from tools.dev import bootstrap
from tools.dev.proxies import stand_in

CHAT, OLLAMA = "/v1/chat/completions", "/api/chat"
KEY = {"Authorization": "Bearer sk-secret"}


async def mirror(request):
    seen = {"method": request.method, "target": request.raw_path, "headers": dict(request.headers)}
    return web.json_response(seen | {"body": (await request.read()).decode("latin-1")})


def raw(url, request):
    address = httpx.URL(url)
    with socket.create_connection((address.host, address.port)) as connection:
        connection.sendall(request + b"\r\nConnection: close\r\n\r\n")
        return connection.makefile("rb").read().decode()


def test_any_request_arrives_as_it_was_sent(behind_proxy):
    url, _ = behind_proxy(mirror, "/v1/")
    headers = KEY | {"Host": "rebound.test", "Origin": "http://page.test", "Cookie": "a=b"}
    headers["Connection"] = "origin, host"
    target, body = "/a%2Fb//c?x=%20+1&x=2", bytes(range(256)) * 4000
    seen = http.put(url + target, content=body, headers=headers).json()
    assert (seen["method"], seen["target"], seen["body"]) == ("PUT", target, body.decode("latin-1"))
    del headers["Connection"]
    assert headers.items() <= seen["headers"].items()
    guarded = http.post(url + CHAT, json=body_for(CHAT, True), headers=headers).json()
    assert headers.items() <= guarded["headers"].items()


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"[" * 5000, b'{"stream": 1}', b"\xff" * 2000])
def test_the_server_judges_a_body_that_we_cannot_read(behind_proxy, body, monkeypatch):
    monkeypatch.setattr(
        "pykls.server.proxy.routes.MAX_GUARDED_BYTES", 1000 if b"\xff" in body else 9999
    )
    url, _ = behind_proxy(mirror)
    assert http.post(url + CHAT, content=body).json()["body"] == body.decode("latin-1")


def test_any_answer_arrives_as_it_was_sent_and_no_redirect_is_followed(behind_proxy):
    paths = []

    async def respond(request):
        paths.append(request.path)
        assert "Cookie" not in request.headers
        headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Encoding", "gzip")]
        headers.append(("Location", "/elsewhere"))
        return web.Response(status=307, body=gzip.compress(b"<html>"), headers=headers)

    url, _ = behind_proxy(respond)
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
    for method, path, headers in (("GET", "/", {}), ("POST", CHAT, {}), ("GET", "/ws", upgrade)):
        body = body_for(CHAT, False) if method == "POST" else None
        response = http.request(method, url + path, json=body, headers=headers)
        http.cookies.clear()
        assert (response.status_code, response.text) == (307, "<html>")
        assert response.headers.get_list("Set-Cookie") == ["a=1", "b=2"]
    assert "/elsewhere" not in paths


def test_a_request_cannot_choose_another_server_or_leave_the_root(behind_proxy):
    async def other(_):
        return web.Response(text="the other server")

    url, _ = behind_proxy(mirror, "/llm")
    with stand_in(other) as elsewhere:
        host = elsewhere.removeprefix("http://")
        for target in (f"{elsewhere}/x", f"//{host}/x", f"/@{host}/x"):
            assert '"target": "/llm/' in raw(url, f"GET {target} HTTP/1.1\r\nHost: {host}".encode())
    assert " 400 " in raw(url, b"GET /%2e%2e/admin HTTP/1.1\r\nHost: localhost")


def test_a_server_with_a_name_gets_that_in_place_of_a_loopback_host():
    async def hosts():
        upstream = Upstream(parse_root("https://models.test"))
        await upstream.close()
        names = ("localhost:8081", "[::1]:8081", "rebound.test:8081")
        return [upstream.headers_for({"Host": name}).get("Host") for name in names]

    assert asyncio.run(hosts()) == [None, None, "rebound.test:8081"]


def test_a_web_socket_is_carried_both_ways(behind_proxy):
    async def shout(request):
        client = web.WebSocketResponse(protocols=["realtime"])
        if not client.can_prepare(request):
            return web.Response(status=404)
        await client.prepare(request)
        await client.send_bytes((await client.receive_str()).upper().encode())
        await client.close(code=4000)
        return client

    async def talk(url):
        async with aiohttp.ClientSession() as session:
            server = await session.ws_connect(f"{url}/v1/realtime", protocols=["realtime"])
            await server.send_str("hello")
            return server.protocol, await server.receive_bytes(), (await server.receive()).data

    assert asyncio.run(talk(behind_proxy(shout)[0])) == ("realtime", b"HELLO", 4000)


@pytest.mark.parametrize("stream", [False, True])
def test_the_key_reaches_retries_and_probes_but_never_the_log(behind_proxy, stream, capfd):
    server = MockServer("vllm", looping)
    server.key = "sk-secret"
    url, log = behind_proxy(server.respond)
    refused = http.post(url + CHAT, json=body_for(CHAT, stream))
    assert (refused.status_code, refused.json()["error"]["message"]) == (401, "Invalid API Key")
    assert ask(url, CHAT, stream, headers=KEY).text.endswith(ESCAPE)
    assert "repair" in http.post(f"{url}{CHAT}?key=sk-secret", json=body_for(CHAT, stream)).text
    assert " 400 " in raw(url, b"GET / HTTP/1.1\r\nAuthorization : Bearer sk-secret")
    assert "status 401" in log[0]
    assert "sk-secret" not in f"{log} {capfd.readouterr()}"


def test_a_whole_answer_that_the_server_will_not_stream_is_asked_for_as_it_came(behind_proxy):
    async def respond(request):
        is_streamed = b'"stream": true' in await request.read()
        return web.Response(status=400) if is_streamed else await mirror(request)

    sent = json.dumps(body_for(CHAT, False))
    assert http.post(behind_proxy(respond)[0] + CHAT, content=sent).json()["body"] == sent


def test_a_dead_server_is_a_502_that_says_why():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with proxy_before(url_of(unheard)) as (url, log):
            response = http.get(f"{url}/health?key=sk-secret")
            with pytest.raises(ollama.ResponseError, match="Connection refused") as raised:
                ollama.Client(url).chat("m")
    assert response.status_code == raised.value.status_code == 502
    assert "Connection refused" in response.json()["error"]["message"]
    assert "sk-secret" not in f"{log} {response.text}"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("fault", [BREAK, SILENCE, FAIL], ids=lambda fault: fault[0])
def test_an_answer_that_breaks_never_looks_finished(guarded, route, fault):
    url, _ = guarded(lambda _: [*tokens(INTRO), fault], route)
    whole = http.post(url + route, json=body_for(route, False))
    status = 502 if fault is not FAIL else 500 if "/api/" in route else 503
    assert (whole.status_code, "error" in whole.json()) == (status, True)
    received = []
    with (
        http.stream("POST", url + route, json=body_for(route, True)) as response,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        received.extend(response.iter_text())
    *before, last = events_in("".join(received))
    assert ("out of memory" if fault is FAIL else "broke off") in str(last["error"])
    assert "have" in str(before)
    assert not any(mark in "".join(received) for mark in ("[DONE]", "pykls"))


def test_the_real_clients_raise_on_a_broken_stream(guarded):
    url, _ = guarded(lambda _: [*tokens(INTRO), BREAK])
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        stream = client.chat.completions.create(**body_for(CHAT, True))
        with pytest.raises(openai.APIError, match="broke off"):
            list(stream)
    with pytest.raises(ollama.ResponseError, match="broke off"):
        list(ollama.Client(url).generate("m", "Why?", stream=True))
    with pytest.raises(httpx.RemoteProtocolError):
        http.post(url + CHAT, json=body_for(CHAT, True, guard=False))


@pytest.mark.parametrize("fields", [{"stream": False}, {"stream": True}, {"guard": False}])
def test_a_client_that_leaves_cancels_its_request(guarded, fields):
    url, server = guarded(lambda _: [*tokens(INTRO), HANG])
    with pytest.raises(httpx.ReadTimeout):
        http.post(url + CHAT, json=body_for(CHAT, True) | fields, timeout=0.3)
    assert soon(lambda: len(server.bodies) == 1 and server.open_streams == 0)


@pytest.mark.parametrize("guard", [True, False])
def test_a_stream_is_not_buffered(guarded, guard):
    url, _ = guarded(lambda _: ["Hello", HANG], OLLAMA)
    with http.stream("POST", url + OLLAMA, json=body_for(OLLAMA, True, guard=guard)) as response:
        assert "Hello" in next(response.iter_lines())
        assert response.headers["X-Mock"] == "ollama"


@given(st.lists(st.integers(0, 90)), st.sampled_from(["\n", "\r\n"]))
def test_events_are_found_however_the_bytes_arrive(cuts, ending):
    text = 'data: {"a": "é"}\n\n: ping\n\nevent: b\ndata:{"b":\ndata: 1}\n\ndata: [DONE]'
    data, splitter = text.replace("\n", ending).encode(), FrameSplitter(EVENT_STREAM)
    places = [0, *sorted(cuts), len(data)]
    frames = [f for a, b in pairwise(places) for f in splitter.feed(data[a:b])]
    frames += splitter.finish()
    assert b"".join(frames) == data
    assert list(map(event_in, frames)) == [{"a": "é"}, None, {"b": 1}, None]


@pytest.mark.parametrize(
    "text", ["", "ftp://host", "http://", "http://host:99999", "a b", "http://me:sk-secret@host"]
)
def test_a_bad_url_is_refused_without_being_quoted(text):
    with pytest.raises(ValueError, match=r"^URL ") as raised:
        parse_root(text)
    assert "sk-secret" not in str(raised.value)


@pytest.mark.parametrize("route", ["", "/v1/", "/v1/chat/completions", "/v1/messages", "/api/chat"])
def test_a_route_in_the_url_is_no_part_of_the_root(route):
    assert str(parse_root(f"localhost:1/llm{route}")) == "http://localhost:1/llm"


def test_the_command_needs_no_llama_cpp_and_says_what_the_server_can_do():
    heavy = ["llama_cpp", "numpy", "gguf", "huggingface_hub"]
    program = f"import sys; sys.modules.update(dict.fromkeys({heavy})); import pykls.__main__"
    with stand_in(MockServer("llama", looping).respond) as server:
        command = [sys.executable, "-c", program, "proxy", f"{server}/v1", "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                banner, probed = process.stderr.readline(), process.stderr.readline()
                assert banner.startswith(f"Guarding {server} at http://127.0.0.1:")
                assert "can continue an answer" in probed
                assert ask(banner.split()[-1], CHAT, True).text.endswith(ESCAPE)
            finally:
                process.terminate()
            assert "Traceback" not in process.stderr.read()
        assert IS_WINDOWS or process.returncode == 0  # where to terminate is to kill


def test_the_quick_set_up_installs_the_proxys_packages_alone():
    found = bootstrap.proxy_requirements((bootstrap.ROOT / "pyproject.toml").read_text())
    names = [each.partition(">=")[0] for each in found]
    assert names == ["aiohttp", "cffi", "click", "jsonschema", "pydantic", "regex"]


def test_the_command_refuses_to_stand_in_front_of_itself():
    with bind("127.0.0.1", 0) as listener:
        port = str(listener.getsockname()[1])
    command = [sys.executable, "-m", "pykls", "proxy", f"localhost:{port}", "--port", port]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "the proxy's own address" in result.stderr) == (1, True)
