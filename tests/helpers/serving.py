"""A real server on a loopback port, in this process, so that its model can be scripted."""

import threading
from contextlib import closing, contextmanager

import openai

from pykls.server.listening import bind
from pykls.server.local.access import Access
from pykls.server.local.running import Server
from pykls.server.local.served import Served


@contextmanager
def serving(llm, log=print, **access):
    """It closes the model too."""
    server = Server(Served(llm, "model", {"temperature": 0}, None, log), Access(**access))
    with closing(llm), bind("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.serve_on, args=[listener])
        thread.start()
        try:
            with openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=120) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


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
