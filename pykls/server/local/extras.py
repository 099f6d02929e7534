"""Embeddings, and the tokenizer."""

import base64
from typing import Any

import numpy as np

from pykls.chat.model import MOST_CHARS_PER_TOKEN
from pykls.exact.embeddings import normalized
from pykls.server import requests
from pykls.server.dialects.framing import Json
from pykls.server.errors import ApiError, too_long
from pykls.server.local.served import Served
from pykls.server.local.worker import Work


def embed(served: Served, body: Any, truncates: bool = False) -> Work:
    request, context = served.parsed(requests.EmbeddingRequest, body), served.llm.embedder
    if context is None:
        raise ApiError(400, "embeddings need a server that was started with --embeddings")
    if not all(request.input):
        raise ApiError(400, "an input is empty")
    most = served.llm.n_ctx * MOST_CHARS_PER_TOKEN if truncates else None
    inputs = [served.tokens_of("input", each[:most], special=False) for each in request.input]
    inputs = [each[: context.n_batch] for each in inputs] if truncates else inputs
    if (longest := max(map(len, inputs))) > context.n_batch:
        raise too_long(f"{longest} tokens", context.n_batch)

    def encoded(vector: Any) -> Any:
        if (request.dimensions or 0) > len(vector):
            raise ApiError(400, f"dimensions may be at most {len(vector)}")
        vector = np.array(normalized(vector[: request.dimensions]), dtype="<f4")
        if request.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.tobytes()).decode()

    def results() -> Work:
        data, count = [], sum(map(len, inputs))
        for index, tokens in enumerate(inputs):
            vector = encoded(context.embed(tokens))
            data.append({"object": "embedding", "index": index, "embedding": vector})
            yield None
        served.log(f"embeddings: {len(inputs)} inputs, {count} tokens")
        usage = {"prompt_tokens": count, "total_tokens": count}
        yield {"object": "list", "data": data, "model": served.name, "usage": usage}

    return results()


def embed_for_ollama(served: Served, body: Json) -> Work:
    def written(result: Json) -> Json:
        vectors = [each["embedding"] for each in result["data"]]
        count = result["usage"]["prompt_tokens"]
        listed = {"model": body.get("model"), "embeddings": vectors, "prompt_eval_count": count}
        return {"embedding": vectors[0]} if is_single else listed

    if is_single := "prompt" in body:  # as /api/embeddings has it
        body["input"] = body.pop("prompt")
    results = embed(served, body, body.pop("truncate", None) is not False)
    return (each and written(each) for each in results)


def tokenize(served: Served, body: Any) -> Json:
    served.check_control_tokens(text := served.parsed(requests.Tokenize, body).input)
    return {"tokens": served.llm.vocab.tokenize(text.encode(), special=True)}


def detokenize(served: Served, body: Any) -> Json:
    tokens = served.parsed(requests.Detokenize, body).tokens
    return {"text": served.llm.vocab.detokenize(tokens).decode(errors="replace")}
