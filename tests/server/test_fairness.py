"""No client starves another, fills the memory, or learns another's prompt."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from pykls.engine.constraint import Constraint
from pykls.sampling.params import SamplingParams
from pykls.server.local import routes
from tests.helpers.models import chat_model
from tests.helpers.proxy_clients import ROUTES, body_for, events_in, http, soon
from tests.helpers.scripts import prose, says
from tests.helpers.serving import ask, root_of, serving
from tests.server.test_server import HELLO, slowly


def unread_stream(client):
    body = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 100}
    data, link = json.dumps(body).encode(), socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.connect((client.base_url.host, client.base_url.port))
    head = f"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n"
    link.sendall(head.encode() + data)
    return link


def has_stalled(steps):
    before = len(steps)
    time.sleep(0.3)
    return len(steps) == before > 0


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_client_that_does_not_read_is_paused_and_then_dropped(serve, monkeypatch, is_dropped):
    monkeypatch.setattr(routes, "MOST_UNREAD_SECONDS", 0.2 if is_dropped else 60)
    steps, text = [], prose(600)
    client, llm = serve(lambda answer: steps.append(answer) or says(text)(answer), slots=1)
    with unread_stream(client) as link, link.makefile() as stream:
        assert soon(lambda: has_stalled(steps), 30)
        assert len(steps) < 300
        assert ask(client, max_tokens=3).choices[0].message.content == text[:3].decode()
        if is_dropped:
            assert soon(lambda: not llm.engine._scheduler.sequences)
        else:
            deltas = (each["choices"][0]["delta"] for each in events_in(stream.read()))
            assert "".join(each.get("content") or "" for each in deltas) == text.decode()


def test_one_request_gives_up_slots_to_others(serve):
    steps = []
    client, _ = serve(slowly(prose(1900), steps))
    with ask(client, n=4, stream=True) as choices:
        next(choices)
        ask(client, "Quick", max_tokens=2)
    assert max(steps) < 200


def test_a_long_prompt_is_read_beside_a_flow_of_short_ones(tiny_path):
    with closing(chat_model(tiny_path, n_parallel=4)) as llm:
        engine = llm.engine
        engine._prefill_tokens = 16, 16
        long = engine.add(llm.request([65] * 400, SamplingParams(0), max_tokens=1))
        for step in range(2 * 400 // 16 + 2):
            engine.add(llm.request(list(prose(16, step)), SamplingParams(0), max_tokens=1))
            engine.step()
        assert long.is_finished


def test_a_slow_grammar_delays_only_its_own_request(serve, monkeypatch):
    began, release, mask = threading.Event(), threading.Event(), Constraint._mask
    monkeypatch.setattr(
        Constraint, "_mask", lambda self: began.set() or (release.wait(60) and mask(self))
    )
    client, _ = serve(says(b"Ok"))
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(ask, client, extra_body={"grammar": 'root ::= "Ok"'})
        assert began.wait(60)
        assert (ask(client).choices[0].message.content, slow.done()) == ("Ok", False)
        release.set()
    assert slow.result().choices[0].message.content == "Ok"


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_that_waits_gets_headers_and_signs_of_life(serve, monkeypatch, route):
    monkeypatch.setattr(routes, "HEARTBEAT_SECONDS", 0.05)
    release = threading.Event()
    client, _ = serve(lambda answer: release.wait(60) and says(b"Ok")(answer))
    with http.stream("POST", root_of(client) + route, json=body_for(route, True)) as response:
        pieces = response.iter_text()
        assert any(each.endswith((": waiting\n\n", " ")) for each in pieces)
        release.set()
        assert '"k"' in "".join(pieces)


@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        ({}, {}, True),
        ({"cache_salt": "a"}, {"cache_salt": "a"}, True),
        ({"cache_salt": "a"}, {"cache_salt": "b"}, False),
        ({"cache_salt": "a"}, {}, False),
        ({"user": "a"}, {"user": "b"}, False),
        ({"cache_prompt": False}, {}, False),
        ({}, {"cache_prompt": False}, False),
    ],
)
@pytest.mark.parametrize("slots", [1, 4])
def test_prefixes_are_shared_only_under_one_key_and_salt(
    tiny_path, slots, first, second, is_shared
):
    with serving(chat_model(tiny_path, n_parallel=slots)) as client:
        for fields in (first, second):
            client.api_key = fields.get("user", "key")
            reply = ask(client, prose(99).decode(), max_tokens=1, extra_body=fields)
    cached = reply.usage.prompt_tokens_details.cached_tokens
    assert cached > 99 if is_shared else cached == 0


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((each, 403) for each in ("rebind.example", "localhost.example:80", "127.0.0.1.example")),
        *((each, 200) for each in ("localhost:1", "[::1]:1", "host.docker.internal", "10.0.0.2")),
    ],
)
def test_a_foreign_host_is_refused_on_loopback(serve, host, status):
    client, _ = serve(says(b"Ok"))
    assert http.get(f"{root_of(client)}/v1/models", headers={"Host": host}).status_code == status
