"""What the comparisons with stock llama-cpp-python share."""

import argparse
import json
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

import pykls
from pykls._text import decode_text
from tools.dev import manifest


def paired_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("prompts", type=Path, help="JSON Lines, each with a list named `turns`")
    parser.add_argument("--model", default=manifest.model("smollm2"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--gpu-layers", type=int, default=0)
    return parser


def load_pair(options: argparse.Namespace) -> tuple[llama_cpp.Llama, pykls.Llama]:
    path = str(pykls.resolve(options.model))
    settings: dict[str, Any] = {"n_ctx": 2048, "verbose": False, "n_gpu_layers": options.gpu_layers}
    settings["n_threads"] = settings["n_threads_batch"] = options.threads
    return llama_cpp.Llama(path, **settings), pykls.Llama(path, **settings)


def speed_ratio(rows: list[tuple[int, float, float]]) -> str:
    """Each row has an answer's tokens, stock's seconds and ours."""
    table = np.array(rows)
    count, stock_seconds, our_seconds = table.sum(axis=0)
    resampled = np.random.default_rng(0).choice(table, (2000, len(table))).sum(axis=1)
    low, high = np.percentile(resampled[:, 1] / resampled[:, 2], [2.5, 97.5])
    extra = 1e6 * (our_seconds - stock_seconds) / count
    return (
        f"stock {count / stock_seconds:.1f}, pykls {count / our_seconds:.1f} tokens/s;"
        f" {stock_seconds / our_seconds:.3f}x ({low:.3f} to {high:.3f});"
        f" {extra:+.0f} us a token; {len(rows)} answers"
    )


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
