"""Several answers at once, and what the engine tells of them."""

import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import llama_cpp
import openai
import pytest

from tests.conftest import REAL
from tests.helpers.models import chat_model
from tests.helpers.scripts import prose, says
from tests.helpers.serving import ask, joined, serving
from tests.helpers.windows import needs_sigterm
from tests.server.test_server import post, slowly

FRANCE = "The capital of France is Paris"


@pytest.fixture(scope="module")
def log():
    return []


@pytest.fixture(scope="module")
def real(smollm_path, log):
    with serving(chat_model(smollm_path, n_parallel=4, exact=True), log.append) as client:
        yield client


def complete(client, prompt, **options):
    return client.completions.create(model="any", prompt=prompt, **options)


def test_a_short_request_is_answered_during_a_long_one(serve):
    steps, text = [], prose(1900)
    client, _ = serve(slowly(text, steps))
    with ask(client, stream=True) as essay:
        next(essay)
        assert ask(client, "Quick", max_tokens=5).choices[0].message.content == text[:5].decode()
    assert max(steps) < 1000


def test_many_choices_let_another_client_in(serve):
    steps = []
    client, _ = serve(slowly(b"abc", steps))
    with ask(client, n=128, stream=True) as choices:
        next(choices)
        ask(client)
    assert steps.count(0) < 64


def test_alternating_conversations_reuse_their_prefixes(real, log):
    chats = [[], []]
    for turn in range(2):
        for topic, messages in zip(("rivers", "owls"), chats, strict=True):
            messages.append({"role": "user", "content": f"Say more of {topic}."})
            reply = ask(real, messages=messages, max_tokens=12)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            cached, timings = reply.usage.prompt_tokens_details.cached_tokens, reply.timings
            assert turn == 0 or reply.usage.prompt_tokens - cached < 20
            assert timings["cache_n"] + timings["prompt_n"] == reply.usage.prompt_tokens
            assert min(timings["predicted_per_second"], timings["prompt_ms"]) > 0
            (line,) = [line for line in log if line.startswith(reply.id)]
            assert f"{cached} cached" in line


def test_each_choice_is_the_answer_of_its_own_seed(real):
    options = {"temperature": 1.5, "max_tokens": 8}
    alone = [ask(real, seed=5 + n, **options) for n in range(5)]
    texts = [each.choices[0].message.content for each in alone]
    together, chunks = (
        ask(real, n=5, seed=5, **options),
        list(ask(real, n=5, seed=5, stream=True, **options)),
    )
    assert [each.message.content for each in together.choices] == texts
    assert [joined(c for c in chunks if c.choices[0].index == n) for n in range(5)] == texts
    assert [each.pykls for each in together.choices] == [each.pykls for each in alone]
    assert len(set(texts)) > 1
    assert together.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert together.usage.completion_tokens == sum(each.usage.completion_tokens for each in alone)


def test_lists_of_prompts_as_text_or_token_ids(real, stock):
    prompts = ["One, two,", FRANCE, "A", "Once upon", "def main"]
    alone = [complete(real, each, max_tokens=4).choices[0].text for each in prompts]
    for given in (prompts, [stock.tokenize(each.encode()) for each in prompts]):
        choices = complete(real, given, max_tokens=4, n=2, echo=True).choices
        assert [each.index for each in choices] == list(range(10))
        assert [each.text for each in choices[1::2]] == list(map(str.__add__, prompts, alone))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echoed_logprobs_are_the_models_own(real, smollm_path, stream, as_ids):
    stock = llama_cpp.Llama(str(smollm_path), logits_all=True, **REAL)
    stock.eval(tokens := stock.tokenize(FRANCE.encode()))
    expected = llama_cpp.Llama.logits_to_logprobs(stock.scores[:5])[range(5), tokens[1:]]
    reply = complete(
        real, tokens if as_ids else FRANCE, echo=True, logprobs=2, max_tokens=0, stream=stream
    )
    (choice,) = (next(iter(reply)) if stream else reply).choices
    found = choice.logprobs
    assert (choice.text, "".join(found.tokens), choice.finish_reason) == (FRANCE, FRANCE, "length")
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    assert found.token_logprobs[1:] == pytest.approx(expected, abs=0.15)
    assert found.text_offset == [0, 3, 11, 14, 21, 24]


@pytest.mark.parametrize("top", [0, 3])
def test_chat_logprobs_have_openais_shape_whole_and_streamed(real, top):
    options = {"logprobs": True, "top_logprobs": top, "max_tokens": 9, "logit_bias": {"10813": 30}}
    whole = ask(real, **options).choices[0]
    chunks = [chunk.choices[0].logprobs for chunk in ask(real, stream=True, **options)]
    content = whole.logprobs.content
    assert content == [entry for each in chunks if each for entry in each.content]
    data = b"".join(bytes(entry.bytes) for entry in content)
    assert (len(content), data.decode(errors="ignore")) == (9, whole.message.content)
    for entry in content:
        values = [each.logprob for each in entry.top_logprobs]
        assert (len(values), values) == (top, sorted(values, reverse=True))


def test_the_cap_holds_at_zero_and_within_a_character(serve):
    client, _ = serve(says(b"a" + b"\xf0" * 999))
    for cap in (0, 1, 5):
        for reply in (ask(client, max_tokens=cap), complete(client, "Hi", max_tokens=cap)):
            assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (
                cap,
                "length",
            )
        assert joined(ask(client, max_completion_tokens=cap, stream=True)) == "a"[:cap]


@pytest.mark.parametrize("stop", [["ris", "Paris"], ["Paris", "ris"]])
def test_a_stop_string_cuts_at_its_earliest_place(real, stop):
    options = {"prompt": "The capital of Italy is Rome. The capital of France is", "stop": stop}
    assert complete(real, **options).choices[0].text == " "
    assert "".join(each.choices[0].text for each in complete(real, stream=True, **options)) == " "


def test_min_tokens_holds_for_each_choice(serve):
    client, _ = serve(lambda answer: {256: 0, ord("a"): -1})
    choices = complete(client, ["a", "longer"], extra_body={"min_tokens": 3}).choices
    assert [each.text for each in choices] == ["aaa"] * 2


def test_one_prompt_that_is_too_long_refuses_all_before_any_is_read(serve):
    steps = []
    client, _ = serve(slowly(b"a", steps))
    status, reply = post(client, {"prompt": ["a", "b" * 3000]}, "/v1/completions")
    assert (status, reply["error"]["code"], steps) == (400, "context_length_exceeded", [])
    assert "maximum context length is 2048" in reply["error"]["message"]
    assert post(client, {"prompt": ["a"] * 99, "n": 99}, "/v1/completions")[0] == 400


def test_embeddings_of_token_ids_leave_an_answer_alone(tiny_path):
    with serving(chat_model(tiny_path, embeddings=True, n_parallel=2)) as client:
        options = {"max_tokens": 400, "logit_bias": {"97": 3, "98": 3}}
        with ThreadPoolExecutor(1) as pool:
            during = pool.submit(ask, client, **options)
            text, ids, batch = (
                client.embeddings.create(model="any", input=each).data[-1].embedding
                for each in ("ab", [97, 98], [[1], [97, 98]])
            )
        assert text == ids == batch
        assert during.result().choices[0].message == ask(client, **options).choices[0].message


@needs_sigterm
def test_sigterm_during_a_long_prompt_gives_a_503(smollm_path):
    command = [sys.executable, "-m", "pykls", "serve", smollm_path, "-t", "1", "--port", "0"]
    with subprocess.Popen(
        [*command, "-np", "2", "-fa", "off"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stderr.readline())[0]
            client = openai.OpenAI(base_url=url, api_key="any", max_retries=0)
            ask(client, max_tokens=1)
            assert "answer: 1 tokens" in process.stderr.readline()
            threading.Timer(1, process.send_signal, [signal.SIGTERM]).start()
            with pytest.raises(openai.InternalServerError, match="503"):
                complete(client, list(range(100, 4000)))
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
