"""The ways to get an answer, each reduced to its text."""

from pykls import Retract, Text

QUESTION = [{"role": "user", "content": "Why does it leak?"}]


def whole(llm, messages=QUESTION, **options):
    response = llm.create_chat_completion(messages, **options)
    return response["choices"][0]["message"]["content"]


def streamed(llm, messages=QUESTION, **options):
    chunks = llm.create_chat_completion(messages, stream=True, **options)
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def from_events(llm, messages=QUESTION, **options):
    return replay(llm.stream_events(messages, **options))


def replay(events):
    text = ""
    for event in events:
        if isinstance(event, Text):
            text += event.text
        elif isinstance(event, Retract):
            assert 0 < event.chars <= len(text)
            text = text[: -event.chars]
    return text


def ask(question):
    return [{"role": "user", "content": question}]
