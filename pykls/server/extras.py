"""Embeddings, and the tokenizer."""

import base64
from collections.abc import Generator
from typing import Any

import numpy as np

from pykls.backend.arrays import check_tokens
from pykls.server import requests
from pykls.server.errors import ApiError, too_long
from pykls.server.generation import Served
from pykls.server.worker import Json, Work


def embed(served: Served, request: requests.EmbeddingRequest) -> Work:
    llm = served.llm
    if not llm.context_params.embeddings:
        raise ApiError(400, "embeddings need a server that was started with --embeddings")
    texts = [request.input] if isinstance(request.input, str) else request.input
    served.check_length(max(map(len, texts)))
    counts = [len(llm.tokenize(text.encode())) if text else 0 for text in texts]
    if min(counts) == 0:
        raise ApiError(400, "an input is empty")
    if max(counts) > llm.n_batch:
        raise too_long(f"{max(counts):,} tokens", llm.n_batch)

    def encoded(vector: Any) -> Any:
        if request.encoding_format == "float":
            return vector
        return base64.b64encode(np.array(vector, dtype="<f4").tobytes()).decode()

    def results() -> Generator[Json, None, None]:
        data = [
            {"object": "embedding", "index": index, "embedding": encoded(llm.embedding_of(text))}
            for index, text in enumerate(texts)
        ]
        usage = {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
        yield {"object": "list", "data": data, "model": served.name, "usage": usage}

    return results


def tokenize(served: Served, request: requests.Tokenize) -> Json:
    served.check_control_tokens(request.input)
    return {"tokens": served.llm.tokenize(request.input.encode(), special=True)}


def count_tokens(served: Served, request: requests.Tokenize) -> Json:
    return {"count": len(tokenize(served, request)["tokens"])}


def detokenize(served: Served, request: requests.Detokenize) -> Work:
    check_tokens("tokens", request.tokens, served.llm.n_vocab())

    def results() -> Generator[Json, None, None]:  # it has state, so it takes its turn
        yield {"text": served.llm.detokenize(request.tokens).decode(errors="replace")}

    return results
