"""A real server on a loopback port, in this process, so that its model can be scripted."""

from contextlib import closing, contextmanager
from functools import partial

import openai

from pykls.server.app import bind, serve_on, url_of
from pykls.server.local.access import Access
from pykls.server.local.routes import LocalServer
from pykls.server.local.served import Served
from tools.dev.proxies import in_thread


@contextmanager
def serving(llm, log=print, max_tokens=None, **access):
    """It closes the model too."""
    server = LocalServer(
        Served(llm, "model", {"temperature": 0}, max_tokens, log), Access(**access)
    )
    with closing(llm), bind("127.0.0.1", 0) as listener:
        options = {"api_key": "key", "max_retries": 0, "timeout": 120}
        client = openai.OpenAI(base_url=f"{url_of(listener)}/v1", **options)
        with in_thread(partial(serve_on, listener, server)), client:
            yield client


def ask(client, question="Hi", **options):
    messages = options.pop("messages", [{"role": "user", "content": question}])
    return client.chat.completions.create(model="any", messages=messages, **options)


def joined(chunks, field="content"):
    deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
    return "".join(getattr(delta, field, None) or "" for delta in deltas)


def joined_calls(chunks):
    """Each call's name and arguments, as a client puts them together."""
    calls = {}
    for chunk in chunks:
        for call in chunk.choices[0].delta.tool_calls or ():
            name, arguments = calls.get(call.index, (call.function.name, ""))
            calls[call.index] = name, arguments + call.function.arguments
    return list(calls.values())


def root_of(client):
    return str(client.base_url).removesuffix("/v1/")
