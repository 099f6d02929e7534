"""Responses, Messages and ollama's API, through their makers' clients."""

from contextlib import closing

import anthropic
import ollama
import openai
import pytest
from pydantic import BaseModel

from pykls.engine.sequence import Sequence
from tests.guard.test_reasoning import SHAPES
from tests.helpers import proxy_clients
from tests.helpers.models import chat_model, last_read
from tests.helpers.proxy_clients import ROUTES, body_for, http
from tests.helpers.scripts import ESCAPE, following, loops, says
from tests.helpers.serving import root_of, serving
from tests.server.test_server import HELLO, WEATHER
from tools.dev.clients import CLIENTS, Errand, ModelTurn

CHAT, TEXT, OLLAMA, GENERATE, MESSAGES, RESPONSES = ROUTES
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Verdict(BaseModel):
    is_so: bool


@pytest.fixture(scope="module")
def real(smollm_path):
    with serving(chat_model(smollm_path, n_ctx=512, exact=True, embeddings=True)) as client:
        yield root_of(client)


@pytest.fixture
def thinker(tmp_path):
    return SHAPES["think"].write(tmp_path / "m.gguf")


def claude(url, key="key"):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)


def weather_call(city):
    return f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>'


@both_ways
def test_each_client_runs_the_same_tool_task(serve, thinker, monkeypatch, stream):
    client, llm = serve(says(b""), thinker)
    steps = {
        b"hail": "<think>\nDone.</think>\n\nIt is bad in both. 😀",
        b"snow": f"<think>\nAnd Tromsø.</think>\n\nOne more.{weather_call('Tromsø')}",
        b"": f"<think>\nTwo.</think>\n\n{weather_call('Oslo')}{weather_call('Bern')}",
    }
    weather = {"Oslo": "snow", "Bern": "fog", "Tromsø": "hail"}

    def advance(sequence, logits):
        prompt = llm.vocab.detokenize(sequence.tokens[: sequence.n_prompt].tolist())
        said = next(text for result, text in steps.items() if result in prompt)
        following(says(said.encode()))(sequence, logits)

    monkeypatch.setattr(Sequence, "advance", advance)
    tool = {"name": "weather", "description": "By city."}
    tool["parameters"] = {"type": "object", "required": ["city"]}
    tool["parameters"]["properties"] = {"city": {"type": "string"}}
    errand = Errand("Where to?", [tool], lambda _, given: weather[given["city"]], stream)
    oslo, bern, tromso = (("weather", {"city": each}) for each in weather)
    prompts = set()
    for name, talk in CLIENTS.items():
        assert list(talk(root_of(client), errand)) == [
            ModelTurn("Two.", "", [oslo, bern]),
            ModelTurn("And Tromsø.", "One more.", [tromso]),
            ModelTurn("Done.", "It is bad in both. 😀", []),
        ], name
        prompts.add(tuple(last_read(llm)))
    assert len(prompts) == 1


@both_ways
def test_each_api_gives_a_real_models_answer_and_usage(real, stream):
    replies = [proxy_clients.ask(real, each, stream, cap=12) for each in ROUTES if each != TEXT]
    chat, _, _, messages, _ = replies
    assert len(chat.text) > 20
    assert {each.reason for each in replies} == {"length"}
    assert {each.text for each in replies if each is not replies[2]} == {chat.text}
    read = messages.counts[0] + messages.usage.get("cache_read_input_tokens", 0)
    assert (read, messages.counts[1]) == replies[1].counts == replies[4].counts == chat.counts
    with claude(real) as client:
        asked = body_for(MESSAGES, False)["messages"]
        assert client.messages.count_tokens(model="m", messages=asked).input_tokens == read


@both_ways
@pytest.mark.parametrize("route", ROUTES)
def test_each_api_is_guarded(serve, route, stream):
    client, _ = serve(loops())
    reply = proxy_clients.ask(root_of(client), route, stream, cap=1500)
    assert (reply.reason, reply.remedies) == ("stop", ["resample"])
    assert reply.text.endswith(ESCAPE.decode())


def test_each_api_keeps_to_a_schema(real):
    schema, asked = Verdict.model_json_schema(), {"model": "m", "messages": HELLO}
    with openai.OpenAI(base_url=f"{real}/v1", api_key="-") as client, claude(real) as other:
        parsed = client.responses.parse(model="m", input="Hi", text_format=Verdict).output_parsed
        message = other.messages.parse(**asked, max_tokens=99, output_format=Verdict)
    reply = ollama.Client(real).chat(**asked, format=schema)
    assert parsed == message.parsed_output == Verdict.model_validate_json(reply.message.content)
    reply = ollama.Client(real).generate("m", "Hi", format="json", options={"num_predict": 3})
    assert reply.response.startswith("{")


def test_a_tool_can_be_forced(real):
    fields = {"model": "m", "messages": HELLO, "max_tokens": 99}
    tool = {"name": "judge", "input_schema": Verdict.model_json_schema()}
    with claude(real) as client:
        for choice in ({"type": "any"}, {"type": "tool", "name": "judge"}):
            choice["disable_parallel_tool_use"] = True
            reply = client.messages.create(**fields, tools=[tool], tool_choice=choice)
            assert (reply.stop_reason, list(reply.content[-1].input)) == ("tool_use", ["is_so"])


def test_anthropics_stop_sequence_and_thinking(serve, thinker):
    client, _ = serve(says(b"<think>\nHm.</think>\n\nOne. Two"), thinker)
    with claude(root_of(client)) as other:
        reply = other.messages.create(
            model="m", messages=HELLO, max_tokens=999, stop_sequences=["Tw"]
        )
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "Tw")
    assert (reply.content[0].thinking, reply.content[1].text) == ("Hm.", "One. ")


@pytest.mark.parametrize(
    ("route", "off"),
    [
        (MESSAGES, {"thinking": {"type": "disabled"}}),
        (RESPONSES, {"reasoning": {"effort": "none"}}),
        (OLLAMA, {"think": False}),
        (CHAT, {"reasoning_effort": "none"}),
    ],
)
def test_each_api_can_turn_thinking_off(serve, thinker, route, off):
    def script(answer):
        _, tag, rest = answer.partition(b"</think>")
        return says(b"\n\nFour.")(rest) if tag else says(b"<think>\nA long thought.")(answer)

    client, _ = serve(script, thinker)
    reply = proxy_clients.ask(root_of(client), route, False, cap=999, **off)
    assert (reply.reasoning, bool(reply.text), reply.reason) == ("", True, "stop")


def test_ollamas_other_routes(real):
    client = ollama.Client(real)
    (listed,) = client.list().models
    assert (listed.model, listed.details.parameter_size) == ("model", "135M")
    shown = client.show("model")
    assert shown.capabilities == ["completion", "tools"]
    assert shown.modelinfo["llama.context_length"] == client.ps().models[0].context_length == 512
    with openai.OpenAI(base_url=f"{real}/v1", api_key="-") as other:
        expected = other.embeddings.create(model="m", input=["a", "b"]).data
    assert client.embed("m", ["a", "b"]).embeddings == [each.embedding for each in expected]
    assert client.embeddings("m", "a").embedding == expected[0].embedding
    assert client.embed("m", "word " * 99_999).prompt_eval_count == 512
    with pytest.raises(ollama.ResponseError, match="context length"):
        client.embed("m", "word " * 999, truncate=False)
    assert client.generate("m").done_reason == client.chat("m").done_reason == "load"
    raw = client.generate("m", "One, two, three,", raw=True, options={"num_predict": 1})
    assert raw.response == " four"
    assert f"{real}/v1" in http.get(real).text


def test_each_client_reads_its_errors(serve):
    client, _ = serve(says(b"Ok"), api_key="key")
    url, long = root_of(client), [{"role": "user", "content": "a" * 3000}]
    with claude(url, "wrong") as other, pytest.raises(anthropic.AuthenticationError) as raised:
        other.messages.create(model="m", messages=HELLO, max_tokens=9)
    assert raised.value.body["error"]["type"] == "authentication_error"
    with claude(url) as other, pytest.raises(anthropic.BadRequestError, match="context length"):
        other.messages.create(model="m", messages=long, max_tokens=9, stream=True)
    with pytest.raises(openai.BadRequestError, match="needs stored responses"):
        client.responses.create(model="m", input="Hi", previous_response_id="resp_1")
    with pytest.raises(ollama.ResponseError, match=r"^This model's maximum context length is 2048"):
        ollama.Client(url, headers={"Authorization": "Bearer key"}).chat("m", long)


@pytest.mark.parametrize("route", [OLLAMA, GENERATE, MESSAGES, RESPONSES])
def test_each_api_keeps_the_servers_limit_and_takes_a_chats_fields(scripted, tiny_path, route):
    scripted(says(b"One. Two. Three."))
    with serving(chat_model(tiny_path), max_tokens=8) as client:
        texts = [
            proxy_clients.ask(root_of(client), route, False, **fields).text
            for fields in ({}, {"max_tokens": 2}, {"stop": ["."]})
        ]
    assert texts == ["One. Two", "On", "One"]


@both_ways
def test_a_response_passes_strict_validation_and_names_a_calls_namespace(serve, thinker, stream):
    log, tools = [], [{"type": "function", "strict": False} | WEATHER | {"description": "-"}]
    tools = [{"type": "namespace", "name": "maps", "description": "-", "tools": tools}]
    said = f"<think>\nHm.</think>\n\nSo.{weather_call('Oslo')}"
    client, _ = serve(says(said.encode()), thinker, log=log.append)
    client._strict_response_validation = True
    tools.append({"type": "web_search"})
    reply = client.responses.create(model="m", input="Hi", tools=tools, stream=stream)
    call = (list(reply)[-1].response if stream else reply).output[-1]
    assert (call.namespace, call.name) == ("maps", "weather")
    assert "web_search' is ignored" in log[0]


PICTURE = [{"role": "user", "content": [{"type": "image", "source": {}}]}]


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (MESSAGES, {"messages": PICTURE}, "text alone"),
        (MESSAGES, {"messages": [{"role": "user"}]}, "'content' is missing"),
        (MESSAGES, {"messages": 3}, "wrong shape"),
        (MESSAGES, {"n": 2}, "n needs"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        (RESPONSES, {"tools": [WEATHER]}, "'type' is missing"),
        (OLLAMA, {"messages": [{"role": "user", "content": "a", "images": ["AA"]}]}, "text alone"),
        (OLLAMA, {"options": {"top_p": 7}}, "top_p"),
        (OLLAMA, {"format": "yaml"}, "json_schema"),
        (MESSAGES, {"output_config": {"format": {"type": "regex"}}}, "response_format.type"),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}, "needs a schema"),
        (MESSAGES, {"tools": [WEATHER]}, "'input_schema' is missing"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs needs"),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools"}}, "allowed_tools"),
        (GENERATE, {"suffix": "b"}, "suffix"),
    ],
)
def test_what_cannot_be_honoured_is_refused(real, route, fields, cause):
    with closing(http.post(real + route, json=body_for(route, False, **fields))) as response:
        assert (response.status_code, cause in response.text) == (400, True), response.text
