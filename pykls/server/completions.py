"""/v1/completions"""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

from pykls.backend.arrays import check_tokens
from pykls.server import requests
from pykls.server.errors import ApiError
from pykls.server.generation import Generation, Served
from pykls.server.worker import Json, Work

_MAX_TOKENS = 16  # OpenAI's default


def complete(served: Served, request: requests.CompletionRequest) -> Work:
    prompt = request.prompt
    if isinstance(prompt, list):
        check_tokens("prompt", prompt, served.llm.n_vocab())
    served.check_length(len(prompt))
    if request.suffix:  # llama-cpp-python would mark its parts with token 0, whatever that is
        raise ApiError(400, "suffix is not supported; put the model's infill tokens in the prompt")
    if isinstance(prompt, str):
        served.check_control_tokens(prompt)
    if request.logprobs is not None:
        served.check_logprobs()
    generation = Generation(served, request, request.max_tokens)
    generation.arguments.setdefault("max_tokens", _MAX_TOKENS)
    generation.arguments |= {"prompt": prompt, "logprobs": request.logprobs}
    if request.echo and (request.stream or isinstance(prompt, list)):
        raise ApiError(400, "echo needs a prompt of text, and an answer that is not streamed")
    generation.arguments["echo"] = request.echo
    return partial(_results, generation, request)


def _results(
    generation: Generation, request: requests.CompletionRequest
) -> Generator[Json, None, None]:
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
