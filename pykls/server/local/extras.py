"""Embeddings, and the tokenizer."""

import base64
from typing import Any

import numpy as np

from pykls.exact.embeddings import normalized
from pykls.server import requests
from pykls.server.dialects.framing import Json
from pykls.server.errors import ApiError, too_long
from pykls.server.local.served import Served
from pykls.server.local.worker import Work


def embed(served: Served, request: requests.EmbeddingRequest) -> Work:
    context = served.llm.embedder
    if context is None:
        raise ApiError(400, "embeddings need a server that was started with --embeddings")
    if not all(request.input):
        raise ApiError(400, "an input is empty")
    inputs = [served.tokens_of("input", each, special=False) for each in request.input]
    if (longest := max(map(len, inputs))) > context.n_batch:
        raise too_long(f"{longest:,} tokens", context.n_batch)

    def encoded(vector: Any) -> Any:
        vector = np.array(normalized(vector), dtype="<f4")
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


def tokenize(served: Served, request: requests.Tokenize) -> Json:
    served.check_control_tokens(request.input)
    return {"tokens": served.llm.vocab.tokenize(request.input.encode(), special=True)}


def count_tokens(served: Served, request: requests.Tokenize) -> Json:
    return {"count": len(tokenize(served, request)["tokens"])}


def detokenize(served: Served, request: requests.Detokenize) -> Json:
    return {"text": served.llm.vocab.detokenize(request.tokens).decode(errors="replace")}
