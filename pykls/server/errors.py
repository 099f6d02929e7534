"""Failures, in the shape that OpenAI's clients read."""

from typing import Any

from pydantic import ValidationError

_MOST_CHARS = 500


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        # A message may quote the request, which can be long or hold half a character.
        text = message[:_MOST_CHARS].encode(errors="replace").decode()
        self.body: dict[str, Any] = {
            "error": {"message": text, "type": kind, "param": param, "code": code}
        }


def too_long(size: str, context: int) -> ApiError:
    return ApiError(
        400,
        # LiteLLM knows the error by its first words.
        f"This model's maximum context length is {context} tokens, but the prompt has {size}; "
        "shorten it, or start the server with a larger -c",
        "context_length_exceeded",
    )


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        # Of a union's branches, the one that got furthest is the one that was meant.
        found = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        place = ".".join(str(each) for each in found["loc"] if "[" not in str(each))
        cause = found["msg"].removeprefix("Value error, ")
        return ApiError(400, f"{place or 'the request'}: {cause}", param=place or None)
    if isinstance(error, ValueError | TypeError):
        return ApiError(400, str(error))
    return ApiError(500, str(error) or type(error).__name__)
