"""Which API each route belongs to."""

from pykls.server.dialects.anthropic import MessagesDialect
from pykls.server.dialects.dialect import Dialect
from pykls.server.dialects.llama_server import CompletionDialect
from pykls.server.dialects.ollama import OllamaChatDialect, OllamaGenerateDialect
from pykls.server.dialects.openai import ChatDialect, TextDialect
from pykls.server.dialects.responses import ResponsesDialect

GENERATING: dict[str, type[Dialect]] = {
    "/v1/chat/completions": ChatDialect,
    "/chat/completions": ChatDialect,
    "/v1/completions": TextDialect,
    "/completion": CompletionDialect,
    "/completions": CompletionDialect,
    "/api/chat": OllamaChatDialect,
    "/api/generate": OllamaGenerateDialect,
    "/v1/responses": ResponsesDialect,
    "/responses": ResponsesDialect,
    "/v1/messages": MessagesDialect,
}


def dialect_of(path: str) -> type[Dialect]:
    """For the shape of its errors, if it generates nothing."""
    other = OllamaChatDialect if path.startswith("/api/") else ChatDialect
    return GENERATING.get(path.removesuffix("/count_tokens"), other)
