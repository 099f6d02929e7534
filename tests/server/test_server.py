"""`pykls serve`, through the real OpenAI client."""

import http.client
import json
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import openai
import pytest
from pydantic import BaseModel

from pykls.server.local import worker
from pykls.server.requests import MAX_BODY_BYTES
from tests.guard.test_reasoning import ANSWER, SHAPES, THOUGHT
from tests.helpers.models import chat_model, last_read
from tests.helpers.scripts import loops, prose, says
from tests.helpers.serving import ask, joined, joined_calls, serving
from tests.helpers.tiny_models import END, START, TEMPLATE, write_model
from tests.helpers.windows import IS_WINDOWS

CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = {"name": "weather", "parameters": CITY | {"required": ["city"]}}
TOOLS = [{"type": "function", "function": WEATHER}]
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def real(smollm_path):
    with serving(chat_model(smollm_path, n_ctx=1024, n_parallel=4)) as client:
        yield client


@pytest.fixture(scope="module")
def plain(tiny_path):
    with serving(chat_model(tiny_path)) as client:
        yield client


def post(client, body, path="/v1/chat/completions", headers=None):
    with closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port)) as link:
        link.request(
            "POST", path, body if isinstance(body, bytes) else json.dumps(body), headers or {}
        )
        response = link.getresponse()
        return response.status, json.load(response)


def test_answers_equal_stocks_whole_and_streamed(real, stock):
    options = {"temperature": 0.8, "seed": 3, "max_tokens": 24}
    expected = stock.create_chat_completion(HELLO, **options)
    whole = ask(real, **options)
    assert whole.choices[0].message.content == expected["choices"][0]["message"]["content"]
    assert whole.usage.model_dump(include=set(expected["usage"])) == expected["usage"]
    *chunks, usage = ask(real, stream=True, stream_options={"include_usage": True}, **options)
    assert joined(chunks) == whole.choices[0].message.content
    assert (usage.usage.total_tokens, chunks[-1].pykls) == (whole.usage.total_tokens, whole.pykls)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_text_completion_whole_and_streamed(real, stock):
    options = {"model": "any", "prompt": "The capital of France is", "max_tokens": 5}
    text = real.completions.create(**options).choices[0].text
    chunks = list(real.completions.create(stream=True, **options))
    assert text == stock(temperature=0, **options)["choices"][0]["text"]
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert chunks[-1].pykls["stop_cause"] == "length"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("written", "options"),
    [
        ("café 😀 ok".encode(), {"logprobs": True}),
        ("one café".encode(), {"stop": ["café!"]}),
        ("café, thé. More".encode(), {"stop": [". ", "é!"]}),
        (b"a\x80b\xe2" + "thé and 😀, then more".encode(), {}),
        (b"a\x80b\xe2" + "thé. More".encode(), {"stop": [". "], "logprobs": True}),
    ],
)
def test_a_stream_loses_no_character_that_spans_tokens(scripted, tiny_path, written, options):
    scripted(says(written))
    with serving(chat_model(tiny_path)) as client:
        expected = written.decode(errors="ignore").partition(". ")[0]
        assert ask(client, **options).choices[0].message.content == expected
        assert joined(ask(client, stream=True, **options)) == expected
        chunks = client.completions.create(
            model="any", prompt="Hi", max_tokens=99, stream=True, **options
        )
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_a_stream_goes_on_after_a_byte_that_is_not_text(scripted, tiny_path):
    steps = []
    llm = scripted(
        lambda answer: steps.append(answer) or says(b"\x80" + prose(99))(answer), guard=False
    )
    next(llm("Hi", max_tokens=99, stream=True))
    assert len(steps) < 5


def test_json_mode_and_a_schema(real):
    class Capital(BaseModel):
        country: str
        city: str

    question = [{"role": "user", "content": "Give the capital of France, as JSON with one key."}]
    answer = ask(real, messages=question, response_format={"type": "json_object"}, max_tokens=200)
    assert isinstance(json.loads(answer.choices[0].message.content), dict)
    parsed = real.chat.completions.parse(model="any", messages=question, response_format=Capital)
    assert parsed.choices[0].message.parsed.city == "Paris"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": WEATHER}])
def test_a_real_model_is_made_to_call_a_tool(real, choice):
    answer = ask(real, "What is the weather in Paris?", tools=TOOLS, tool_choice=choice).choices[0]
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)["city"]) == ("weather", "Paris")


@pytest.mark.parametrize(
    ("written", "content"),
    [
        ('<tool_call>\n{"name": "weather", "arguments": ARGS}\n</tool_call>', ""),
        ('Let me see.\n<tool_call>{"name": "weather", "arguments": ARGS}', "Let me see."),
        ('{"name": "weather", "parameters": ARGS}', ""),
        ('[{"name": "weather", "arguments": ARGS}]', ""),
        ("weatherARGS", ""),
        ('<tool_call>[{"arguments": ARGS, "name": "weather"}]</tool_call>', ""),
        ('<|tool_call_start|>[weather(city="75", days=2)]<|tool_call_end|>', ""),
        (
            "<tool_call>\n<function=weather>\n<parameter=city>\n75\n</parameter>\n"
            "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
            "",
        ),
    ],
)
def test_tool_calls_are_found_in_each_format(serve, written, content):
    arguments = '{"city": "75", "days": 2}'
    client, _ = serve(says(written.replace("ARGS", arguments).encode()))
    whole = ask(client, tools=TOOLS).choices[0].message
    chunks = list(ask(client, tools=TOOLS, stream=True))
    assert [call.function.arguments for call in whole.tool_calls] == [arguments]
    assert joined_calls(chunks) == [("weather", arguments)]
    assert (whole.content or "", joined(chunks)) == (content, content)
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize(
    "text",
    [
        "a < b \n",
        '{"name": "other", "arguments": {}}',
        "See <tool_call> tags",
        "weather is fine",
        " ",
    ],
)
def test_text_that_is_no_call_stays_whole(serve, text):
    client, _ = serve(says(text.encode()))
    assert ask(client, tools=TOOLS).choices[0].message.content == text
    assert joined(ask(client, tools=TOOLS, stream=True)) == text


KNOWS_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize("template", [TEMPLATE, KNOWS_TOOLS], ids=["plain", "knows tools"])
def test_tools_and_their_results_reach_the_model(serve, tmp_path, template):
    client, llm = serve(says(b"Ok"), write_model(tmp_path / "m.gguf", template=template))
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "snow<|im_end|>"},
    ]
    ask(client, messages=messages, tools=TOOLS)
    read = llm.vocab.detokenize(last_read(llm)).decode()
    assert all(part in read for part in ("Be brief.", '"days"', "Oslo", "snow<|im_end|>"))
    assert last_read(llm).count(END) == max(last_read(llm).count(START) - 1, 0)


def in_xml(**values):
    inside = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{inside}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"name": "f", "arguments": {"text": "<tool_call>"}}', {"text": "<tool_call>"}),
        ('<tool_call>{"name": "f"}</tool_call>' * 2, {}),
        (in_xml(text=75, flag=True, other="NaN"), {"text": "75", "flag": True, "other": "NaN"}),
        (in_xml(text=None, flag="false"), {"text": None, "flag": False}),
    ],
)
def test_a_calls_arguments_arrive_as_they_were_meant(serve, written, arguments):
    client, _ = serve(says(written.encode()))
    kinds = {"text": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "flag": {"type": "boolean"}}
    tools = [{"function": {"name": "f", "parameters": {"properties": kinds}}}]
    (call,) = ask(client, tools=tools, parallel_tool_calls=False).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == arguments


def test_an_earlier_call_may_have_empty_arguments(serve, tmp_path):
    template = "{{ tools }}{{ messages[0].tool_calls[0].function.arguments | items | list }}"
    client, _ = serve(says(b"Ok"), write_model(tmp_path / "m.gguf", template=template))
    said = {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": ""}}]}
    assert ask(client, messages=[said]).choices[0].message.content == "Ok"


@pytest.mark.parametrize("name", SHAPES)
def test_reasoning_has_a_field_of_its_own(serve, tmp_path, name):
    shape = SHAPES[name]
    script = says(shape.opening + THOUGHT + shape.closing + ANSWER)
    client, _ = serve(script, shape.write(tmp_path / "m.gguf"))
    expected = (THOUGHT.decode().strip(), ANSWER.decode())
    message, chunks = ask(client).choices[0].message, list(ask(client, stream=True))
    assert (message.reasoning_content, message.content) == expected
    assert (joined(chunks, "reasoning_content"), joined(chunks)) == expected
    assert len(chunks) > 20


def test_template_variables_reach_the_template(serve, tmp_path):
    client, llm = serve(says(b"Ok"), write_model(tmp_path / "m.gguf", template="{{ mood }}"))
    ask(client, extra_body={"chat_template_kwargs": {"mood": "calm"}})
    assert llm.vocab.detokenize(last_read(llm)) == b"calmOk"


def test_the_guard_is_set_for_one_request(serve):
    client, _ = serve(loops())
    settings = [False, {"max_retries": 0}, None]
    reports = [ask(client, max_tokens=1200, extra_body={"guard": each}).pykls for each in settings]
    assert [report["stop_cause"] for report in reports] == ["length", "wrapped_up", "eos"]


def test_requests_without_a_seed_get_fresh_ones(plain):
    assert len({ask(plain, max_tokens=1).pykls["seed"] for _ in range(3)}) == 3


def test_eight_overlapping_streams_arrive_whole(serve):
    text = prose(300).decode()
    client, _ = serve(says(text.encode()))
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda n: joined(ask(client, f"Number {n}", stream=True)), range(8))
    assert list(answers) == [text] * 8


def slowly(text, steps):
    def script(answer):
        steps.append(len(answer))
        time.sleep(0.01)
        return says(text)(answer)

    return script


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_the_model(serve, stream):
    steps, text = [], prose(1900)
    client, _ = serve(slowly(text, steps))
    link = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
    link.request("POST", "/v1/chat/completions", json.dumps({"messages": HELLO, "stream": stream}))
    while len(steps) < 5:
        time.sleep(0.01)
    link.close()
    assert ask(client, max_tokens=4).choices[0].message.content == text[:4].decode()
    assert max(steps) < 1000


def test_embeddings_end_when_their_client_leaves(tiny_path, monkeypatch):
    llm, texts = chat_model(tiny_path, embeddings=True), []
    monkeypatch.setattr(
        llm.embedder, "embed", lambda text: texts.append(text) or time.sleep(0.01) or np.ones(2)
    )
    with serving(llm) as client:
        link = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
        link.request("POST", "/v1/embeddings", json.dumps({"input": ["a"] * 1000}))
        while not texts:
            time.sleep(0.01)
        link.close()
        ask(client, max_tokens=1)
    assert len(texts) < 1000


def test_a_full_queue_and_a_bad_request_are_refused_while_the_model_is_busy(serve, monkeypatch):
    monkeypatch.setattr(worker, "MAX_WAITING", 0)
    began, release = threading.Event(), threading.Event()
    client, _ = serve(lambda _: began.set() or (release.wait(60) and {END: 0}), slots=1)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ask, client)
        began.wait(60)
        statuses = [post(client, {"messages": HELLO})[0], post(client, {"messages": 1})[0]]
        release.set()
    assert (statuses, first.result().choices[0].finish_reason) == ([429, 400], "stop")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[]", "the request"),
        (b"[" * 100_000, "nests deeper"),
        (b"[" * 70 + b"]" * 70, "nests deeper"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text alone"),
        ({"messages": [{"role": "user", "content": "a" * 3000}]}, "context"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, "characters"),
        ({"temperature": float("nan")}, "NaN"),
        ({"top_p": 2}, "top_p"),
        ({"n": 129}, "n:"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"guard": {"sensitivity": 99}}, "sensitivity"),
        ({"guard": {"sensitive": 1}}, "sensitive"),
        ({"chat_template_kwargs": {"messages": 1}}, "cannot set"),
        ({"tool_choice": {"function": {"name": "absent"}}}, "absent"),
        ({"logit_bias": [[1]]}, "logit_bias"),
        ({"dry_sequence_breakers": ["a"] * 99}, "dry_sequence_breakers"),
        ({"continue_final_message": True}, "from the assistant"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "not both"),
        ({"grammar": 'root ::= "a"', "response_format": {"type": "json_object"}}, "not both"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "a schema"),
        *(({name: [1]}, name) for name in ("guided_choice", "stop_token_ids", "lora", "samplers")),
        ({"structured_outputs": {"regex": "a"}}, "structured_outputs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_400_and_its_cause(plain, body, cause, stream):
    body = body if isinstance(body, bytes) else {"messages": HELLO, "stream": stream} | body
    status, reply = post(plain, body)
    assert (status, cause in reply["error"]["message"]) == (400, True), reply


def test_an_oversized_request_is_refused_before_it_is_sent(plain):
    assert post(plain, b"", headers={"content-length": str(MAX_BODY_BYTES + 1)})[0] == 413


def test_the_forms_of_a_text_prompt(plain):
    def complete(**fields):
        status, reply = post(plain, {"max_tokens": 3, "prompt": "ab"} | fields, "/v1/completions")
        return reply["choices"] if status == 200 else reply["error"]["message"]

    assert (
        complete() == complete(prompt=["ab"]) == complete(prompt=[[97, 98]]) == complete(suffix="")
    )
    assert "suffix" in complete(suffix="c")
    assert complete(prompt=[97, 98], echo=True)[0]["text"] == "ab" + complete()[0]["text"]


def test_the_model_can_be_looked_up(plain):
    assert plain.models.retrieve("org/any").id == "model"


def test_the_tokenizer_routes(plain):
    assert post(plain, {"input": "ab"}, "/extras/tokenize")[1] == {"tokens": [97, 98]}
    assert post(plain, {"input": "ab"}, "/extras/tokenize/count")[1] == {"count": 2}
    assert post(plain, {"tokens": [97, 98]}, "/extras/detokenize")[1] == {"text": "ab"}
    assert post(plain, {"tokens": [9999]}, "/extras/detokenize")[0] == 400
    assert post(plain, {"prompt": [9999]}, "/v1/completions")[0] == 400
    assert post(plain, {"input": "<|im_end|>" * 40_000}, "/extras/tokenize")[0] == 400
    assert post(plain, {}, "/absent")[0] == 404


def test_only_pages_that_are_let_in_may_post(serve):
    client, _ = serve(says(b"Ok"), origins=["https://app.example"])
    origins = ["http://localhost:3000", "https://app.example", "http://localhost.example", "null"]
    statuses = [post(client, {"messages": HELLO}, headers={"origin": each})[0] for each in origins]
    assert statuses == [200, 200, 403, 403]


@pytest.mark.usefixtures("_ctrl_c_works")
def test_the_command_with_a_key_embeddings_and_logprobs(tiny_path):
    flags = ["--port", "0", "--api-key", "open", "-a", "tiny", "--embeddings"]
    command = [sys.executable, "-m", "pykls", "serve", tiny_path, "-t", "1", "-c", "512", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stderr.readline())[0]
            client = openai.OpenAI(base_url=url, api_key="open")
            with pytest.raises(openai.AuthenticationError):
                ask(client.with_options(api_key="shut"))
            assert [model.id for model in client.models.list()] == ["tiny"]
            before = ask(client, temperature=0, max_tokens=3, logprobs=True, top_logprobs=2)
            assert before.choices[0].logprobs.content[0].top_logprobs
            vectors = client.embeddings.create(model="tiny", input=["one", "two", "one"]).data
            assert vectors[0].embedding == vectors[2].embedding != vectors[1].embedding
            after = ask(client, temperature=0, max_tokens=3)
            assert after.choices[0].message == before.choices[0].message
            taken = subprocess.run(
                [*command, "--port", url.split(":")[2][:-3]], capture_output=True
            )
            assert b"cannot listen" in taken.stderr
        finally:
            process.send_signal(signal.SIGTERM if IS_WINDOWS else signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
