"""The proxy in front of the llama-server and the ollama on the PATH, through their clients."""

import asyncio
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import ollama
import openai
import pytest

from pykls.server.app import bind
from pykls.server.dialects.ollama import OllamaChatDialect, OllamaGenerateDialect
from pykls.server.dialects.openai import ChatDialect, TextDialect
from pykls.server.proxy.probe import Prober
from pykls.server.proxy.upstream import Caller, Upstream, parse_root
from tests.helpers.proxy_clients import ROUTES, ask, body_for, events_in, http, soon
from tests.helpers.templates import template
from tools.dev.proxies import proxy_process
from tools.studies.common.judge import is_degenerate

CHAT, TEXT, OLLAMA, GENERATE, MESSAGES, RESPONSES = ROUTES
OPEN_ENDED = """{{- range $i, $m := .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if ne (len (slice $.Messages $i)) 1 }}<|im_end|>
{{ else if ne .Role "assistant" }}<|im_end|>
<|im_start|>assistant
{{ end }}{{ end }}"""
GREEDY = {"temperature": 0, "repeat_penalty": 1, "num_predict": 400}
LOOPING = "I went to the shop. I like tea."  # greedy decoding soon loops after this
LOOPERS = [  # which of them loop depends on the server's kernels
    "Write a song about the rain.",
    "List the ingredients of a vegetable soup, separated by commas.",
    "Write a long poem about a cat.",
]
KEEN = {"sensitivity": 5}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@contextmanager
def running(name, *arguments, **variables):
    assert shutil.which(name), f"{name} is not on the PATH"
    with bind("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [name, *(str(each).replace("PORT", str(port)) for each in arguments)]
    variables = os.environ | variables | {"OLLAMA_HOST": url, "OMP_NUM_THREADS": "1"}

    def is_up():
        with suppress(httpx.TransportError):
            return http.get(f"{url}/v1/models").status_code == 200

    with subprocess.Popen(command, env=variables, stderr=subprocess.DEVNULL) as process:
        try:
            assert soon(is_up, 120), f"{name} did not start"
            yield url
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def llama_server(smollm_path):
    flags = ("-m", smollm_path, "--port", "PORT", "-t", 1, "-c", 2048, "-np", 1, "--alias", "m")
    with running("llama-server", *flags) as url, proxy_process(url) as proxy:
        yield url, proxy


@pytest.fixture(scope="module")
def ollama_server(smollm_path, tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    with running("ollama", "serve", HOME=str(home), OLLAMA_NO_CLOUD="1") as url:
        client = ollama.Client(url)
        given = {"files": {"m.gguf": client.create_blob(smollm_path)}}
        given["parameters"] = {"num_thread": 1, "num_ctx": 2048, "repeat_penalty": 1}
        client.create("m", template=OPEN_ENDED, **given)
        client.create("closed", **given)  # ollama's own ChatML template ends every message
        client.generate("m")
        with proxy_process(url) as proxy:
            yield url, proxy


@pytest.fixture(params=["llama_server", "ollama_server"])
def server(request):
    return request.getfixturevalue(request.param)


def test_the_start_up_probe_finds_that_the_server_continues(server):
    assert soon(lambda: any("can continue" in line for line in server[1].log), 60)


def without_noise(value):
    if isinstance(value, list):
        return list(map(without_noise, value))
    if not isinstance(value, dict):
        return value
    noise = ("id", "pykls", "timings", "created", "_at", "_duration")
    return {k: without_noise(v) for k, v in value.items() if not k.endswith(noise)}


@pytest.mark.parametrize("route", ROUTES)
def test_a_healthy_answer_is_the_servers_own_in_every_field(server, route):
    url, proxy = server
    body = body_for(route, False, 8, logprobs=True) if route == CHAT else body_for(route, False, 8)
    http.post(url + route, json=body)  # so that each of the others finds the prompt cached
    own, ours = (http.post(each + route, json=body) for each in (url, proxy.url))
    assert (ours.status_code, without_noise(ours.json())) == (
        own.status_code,
        without_noise(own.json()),
    )
    if own.status_code == 200:
        own, ours = (ask(each, route, True, 8) for each in (url, proxy.url))
        assert without_noise(ours.events) == without_noise(own.events)
        assert ours.remedies == []


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "1"}]},
        {"logprobs": True, "stop": ["e"]},
    ],
)
def test_a_whole_answer_keeps_what_a_stream_leaves_out(server, fields):
    url, proxy = server
    body = body_for(CHAT, False, 8, **fields)
    _, own, ours = (http.post(each + CHAT, json=body).json() for each in (url, url, proxy.url))
    assert without_noise(ours) == without_noise(own)


@both_ways
def test_llama_server_continues_a_loop(llama_server, stream):
    with openai.OpenAI(base_url=f"{llama_server[1].url}/v1", api_key="unused") as client:
        fields = {"model": "m", "prompt": LOOPING, "temperature": 0, "max_tokens": 300}
        reply = client.completions.create(**fields, stream=stream, extra_body={"guard": KEEN})
        events = list(reply) if stream else [reply]
    assert events[-1].pykls["alarms"][0]["remedy"] == "resample"
    assert not is_degenerate("".join(each.choices[0].text for each in events))


@both_ways
def test_llama_servers_own_route_is_its_own_or_is_continued(llama_server, stream):
    def events(url, **fields):
        body = {"prompt": LOOPING, "temperature": 0, "stream": stream} | fields
        closing = {"Connection": "close"}  # as llama-server does after a stream
        return events_in(http.post(f"{url}/completion", json=body, headers=closing).text)

    url, proxy = llama_server
    _, own, ours = (events(each, n_predict=8) for each in (url, url, proxy.url))
    for each in (own, ours):
        del each[-1]["generation_settings"]["stream"]
    assert without_noise(ours) == without_noise(own)
    rescued = events(proxy.url, n_predict=300, guard=KEEN)
    assert rescued[-1]["pykls"]["alarms"][0]["remedy"] == "resample"
    assert not is_degenerate("".join(each["content"] for each in rescued))


@both_ways
@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
def test_messages_and_responses_go_on_through_the_chat_route(server, route, stream):
    asked = (ask(server[1].url, route, stream, 400, question=e, guard=KEEN) for e in LOOPERS)
    reply = next(each for each in asked if each.remedies)
    assert reply.remedies[0] == "resample"
    assert not is_degenerate(reply.text)


@both_ways
def test_ollama_continues_a_loop(ollama_server, stream):
    fields = {"prompt": LOOPING, "raw": True, "options": GREEDY, "guard": KEEN}
    reply = ask(ollama_server[1].url, GENERATE, stream, **fields)
    assert reply.remedies[0] == "resample"
    assert not is_degenerate(reply.text)
    own = ollama.Client(ollama_server[0]).generate(
        "m", LOOPING, raw=True, options={"num_predict": 1}
    )
    assert reply.counts[0] == own.prompt_eval_count


def test_llama_server_goes_on_with_its_reasoning_after_trials_and_ends_it(smollm_path, tmp_path):
    source = template(think=("<think>\n", "\n</think>\n\n"), prompt_end="<think>\n")
    (tmp_path / "t.jinja").write_text(source)
    flags = ("-m", smollm_path, "--port", "PORT", "-t", 1, "-np", 1, "--alias", "m")
    flags += ("--chat-template-file", tmp_path / "t.jinja")
    fields = {"question": "Give me ten tips for my garden, in paragraphs.", "guard": False}
    with running("llama-server", *flags) as url, proxy_process(url) as proxy:
        tried = ask(proxy.url, CHAT, True, 130, reasoning_budget="auto", **fields)
        ended = ask(proxy.url, CHAT, True, 60, reasoning_budget=30, **fields)
    assert (tried.text, tried.report["discarded_tokens"] > 0) == ("", True)
    assert "\n\n\n" not in tried.reasoning
    assert tried.reasoning.startswith(ended.reasoning.strip())
    assert (ended.remedies, bool(ended.text)) == (["close_reasoning"], True)


def test_ollamas_checks_of_host_and_origin_hold(ollama_server):
    for headers, status in (
        ({}, 200),
        ({"Host": "rebound.test"}, 403),
        ({"Origin": "http://page.test"}, 403),
    ):
        for url in (ollama_server[0], ollama_server[1].url):
            assert http.get(f"{url}/api/tags", headers=headers).status_code == status
            asked = http.post(url + OLLAMA, json=body_for(OLLAMA, False, 1), headers=headers)
            assert asked.status_code == status


def test_a_template_that_ends_every_message_is_found_out(ollama_server):
    async def abilities():
        upstream = Upstream(parse_root(ollama_server[0]))
        chats = [OllamaChatDialect(OLLAMA, {"model": name}) for name in ("closed", "m")]
        chats.append(OllamaGenerateDialect(GENERATE, {"model": "m"}))
        chats += [ChatDialect(CHAT, body_for(CHAT, True)), TextDialect(TEXT, body_for(TEXT, True))]
        found = [
            (await Prober(upstream, print).abilities(each, Caller({}))).continues for each in chats
        ]
        await upstream.close()
        return found

    assert asyncio.run(abilities()) == [False, True, True, True, False]


def test_pages_and_errors_are_the_servers_own(server):
    for method, path, body in (("GET", "/", None), ("GET", "/none", None), ("POST", CHAT, {})):
        own, ours = (
            http.request(method, each + path, json=body) for each in (server[0], server[1].url)
        )
        assert (ours.status_code, ours.content) == (own.status_code, own.content)


def test_a_client_that_leaves_frees_llama_servers_slot(llama_server):
    url, proxy = llama_server
    body = body_for(TEXT, False, 2000, temperature=2, logit_bias={"0": -100, "2": -100})
    with pytest.raises(httpx.ReadTimeout):
        http.post(proxy.url + TEXT, json=body, timeout=1)
    assert soon(lambda: not http.get(f"{url}/slots").json()[0]["is_processing"], 5)
