"""What the comparisons with stock llama-cpp-python share."""

import argparse
import json
from pathlib import Path
from typing import Any

import llama_cpp
import manifest

import pykls
from pykls.files.text import decode_text


def paired_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("prompts", type=Path, help="JSON Lines, each with a list named `turns`")
    parser.add_argument("--model", default=manifest.model("smollm2"))
    parser.add_argument("--threads", type=int, default=2)
    return parser


def load_pair(options: argparse.Namespace) -> tuple[llama_cpp.Llama, pykls.Llama]:
    path = str(pykls.resolve(options.model))
    settings: dict[str, Any] = {"n_ctx": 2048, "verbose": False}
    settings["n_threads"] = settings["n_threads_batch"] = options.threads
    return llama_cpp.Llama(path, **settings), pykls.Llama(path, **settings)


def read_questions(path: Path) -> list[str]:
    """The first turns of a file in FastChat's format."""
    lines = decode_text(path.read_bytes(), str(path)).split("\n")
    return [json.loads(line)["turns"][0] for line in lines if line.strip()]


def text_of(llm: Any, question: str, way: str, settings: dict[str, Any]) -> str:
    """`way` is "whole", "streamed" or "events"."""
    messages = [{"role": "user", "content": question}]
    if way == "whole":
        response = llm.create_chat_completion(messages, **settings)
        return str(response["choices"][0]["message"]["content"])
    if way == "streamed":
        chunks = llm.create_chat_completion(messages, stream=True, **settings)
        return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    text = ""
    for event in llm.stream_events(messages, **settings):
        if isinstance(event, pykls.Text):
            text += event.text
        elif isinstance(event, pykls.Retract):
            text = text[: -event.chars]
    return text
