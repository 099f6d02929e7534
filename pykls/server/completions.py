"""/v1/completions"""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

from pykls.decoding.checks import check_tokens
from pykls.server import requests
from pykls.server.generation import Generation, Served
from pykls.server.worker import Json, Work

_MAX_TOKENS = 16  # OpenAI's default


def complete(served: Served, request: requests.Completion) -> Work:
    prompt: Any = request.prompt
    if isinstance(prompt, list) and all(isinstance(each, str) for each in prompt):
        prompt = "".join(prompt)
    elif isinstance(prompt, list):
        check_tokens("prompt", prompt, served.llm.n_vocab())
    served.check_length(len(prompt) + len(request.suffix or ""))
    if request.logprobs is not None:
        served.check_logprobs()
    generation = Generation(served, request, request.max_tokens)
    generation.arguments.setdefault("max_tokens", _MAX_TOKENS)
    generation.arguments |= {"prompt": prompt, "suffix": request.suffix}
    generation.arguments |= {"echo": request.echo, "logprobs": request.logprobs}
    return partial(_results, generation, request)


def _results(generation: Generation, request: requests.Completion) -> Generator[Json, None, None]:
    wrap = partial(generation.envelope, "cmpl", "text_completion")
    with generation.running() as llm:
        response: Any = llm.create_completion(**generation.arguments)
        if not request.stream:
            yield wrap(response["choices"]) | generation.usage() | generation.report()
            return
        with closing(response):
            for chunk in response:
                choice = chunk["choices"][0]
                is_last = choice["finish_reason"] is not None
                choice["text"] = generation.streamed(choice["text"], is_last)
                yield wrap([choice]) | (generation.report() if is_last else {})
        if request.stream_options.include_usage:
            yield wrap([]) | generation.usage()
