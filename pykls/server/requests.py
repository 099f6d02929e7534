"""What a request may say. Unknown fields are ignored, as other servers do, and logged."""

import json
import math
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from pykls._checks import INT32_MAX
from pykls._text import parse_json
from pykls.chat.fields import ChatFields, Fields, ResponseFormat
from pykls.guard.early_exit import ReasoningBudget
from pykls.server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 64
MAX_VALUES = 2**20
MAX_INPUTS = 2048

# Of other servers. Each limits what an answer may be, or changes the model that writes it.
_FOREIGN_CONSTRAINTS = (
    *("guided_choice", "guided_regex", "guided_grammar", "guided_whitespace_pattern", "regex"),
    *("ebnf", "structural_tag", "structured_outputs", "stop_token_ids"),
    *("allowed_token_ids", "bad_words", "use_beam_search", "lora", "samplers", "audio"),
)

_Count = Annotated[int, Field(ge=0, le=INT32_MAX)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(max_length=1024)]
_Factor = Annotated[float, Field(ge=0, le=100)]
# llama-server's signs for no limit, and for the whole context.
_Cap = Annotated[int, Field(ge=-2, le=INT32_MAX), AfterValidator(lambda cap: max(cap, -1))]
_Window = Annotated[
    int, Field(ge=-1, le=INT32_MAX), AfterValidator(lambda size: INT32_MAX if size < 0 else size)
]
_Breakers = Annotated[
    list[Annotated[str, Field(max_length=40)]],
    Field(max_length=32),
    # Some clients send the list as JSON in a string.
    BeforeValidator(lambda given: parse_json(given) if isinstance(given, str) else given),
]


def _spelled(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


def _as_biases(given: Any) -> Any:
    """llama-server also takes pairs, and false for a ban."""
    pairs = given.items() if isinstance(given, dict) else given
    if not isinstance(given, dict | list) or not all(
        isinstance(each, list | tuple) and len(each) == 2 for each in pairs
    ):
        return given
    return {str(token): -math.inf if bias is False else bias for token, bias in pairs}


def _as_batch(given: Any) -> Any:
    is_batch = isinstance(given, list) and not all(type(each) is int for each in given)
    return given if is_batch else [given]


# One or more texts, or lists of token ids.
_Inputs = Annotated[
    list[str | Annotated[list[_Count], Field(fail_fast=True)]],
    Field(max_length=MAX_INPUTS, fail_fast=True),
    BeforeValidator(_as_batch),
]


def parse_body(data: bytes) -> dict[str, Any]:
    """JSON of bounded depth, whose strings are whole text."""
    try:
        body = parse_json(data, MAX_NESTING)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "the request must be a JSON object")
    level, values = [body], 0
    for _ in range(MAX_NESTING):
        level = [inner for value in level for inner in _contents(value)]
        if (values := values + len(level)) > MAX_VALUES:
            raise ApiError(413, f"the JSON holds more than {MAX_VALUES:,} values")
    try:
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise ApiError(400, "a string holds half of a character (a lone surrogate)") from None
    except ValueError:
        raise ApiError(400, "a number is NaN or infinite") from None
    return body


def _contents(value: object) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


class Body(Fields):
    model_config = ConfigDict(extra="allow")

    model: Any = None  # there is only one

    @property
    def unknown_fields(self) -> list[str]:
        aliases = (field.validation_alias for field in type(self).model_fields.values())
        known = [
            name for each in aliases if isinstance(each, AliasChoices) for name in each.choices
        ]
        return [name for name in self.model_extra or () if name not in known]


class GuardSettings(Fields):
    model_config = ConfigDict(extra="forbid")

    sensitivity: float | None = None
    max_retries: int | None = None
    marker: str | None = None


class GuardField(Fields):
    guard: bool | GuardSettings | None = None


class BudgetFields(Fields):
    reasoning_budget: _Cap | Literal["auto"] | None = _spelled(
        "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"
    )
    reasoning_budget_message: str | None = None

    def budget(self, usual: ReasoningBudget) -> ReasoningBudget:
        tokens, message = self.reasoning_budget, self.reasoning_budget_message
        tokens = usual.tokens if tokens is None else tokens
        return ReasoningBudget.of(tokens, usual.message if message is None else message)


class StreamOptions(Fields):
    include_usage: bool = False


class Sampling(Fields):
    """Fields of `SamplingParams`."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=INT32_MAX)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    typical_p: _Share | None = None
    repeat_penalty: Annotated[float, Field(gt=0, le=100)] | None = _spelled(
        "repeat_penalty", "repetition_penalty"
    )
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    last_n_tokens_size: _Window | None = _spelled("repeat_last_n")
    mirostat_mode: Literal[0, 1, 2] | None = _spelled("mirostat_mode", "mirostat")
    mirostat_tau: Annotated[float, Field(ge=0, le=100)] | None = None
    mirostat_eta: _Share | None = None
    top_n_sigma: Annotated[float, Field(le=100)] | None = None
    xtc_probability: _Share | None = None
    xtc_threshold: _Share | None = None
    dynatemp_range: _Factor | None = None
    dynatemp_exponent: _Factor | None = None
    dry_multiplier: _Factor | None = None
    dry_base: _Factor | None = None
    dry_allowed_length: _Count | None = None
    dry_penalty_last_n: _Window | None = None
    dry_sequence_breakers: _Breakers | None = None


class GenerationRequest(Body, Sampling, GuardField, BudgetFields):
    max_tokens: _Cap | None = _spelled("max_tokens", "n_predict")
    ignore_eos: bool = False
    min_tokens: _Count = 0
    receipt: bool = False
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] = Field(default_factory=list)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = -1
    logit_bias: Annotated[dict[str, float], BeforeValidator(_as_biases)] = Field(
        default_factory=dict
    )
    logit_bias_type: Literal["input_ids", "tokens"] = "input_ids"
    grammar: Annotated[str, Field(max_length=2**20)] | None = None
    json_schema: dict[str, Any] | None = _spelled("json_schema", "guided_json")
    response_format: ResponseFormat | None = None
    n: Annotated[int, Field(ge=1, le=128)] = _spelled("n", "n_cmpl", default=1)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    cache_prompt: bool = True
    cache_salt: str | None = None

    @model_validator(mode="after")
    def _has_no_foreign_constraint(self) -> "GenerationRequest":
        if found := [name for name in _FOREIGN_CONSTRAINTS if (self.model_extra or {}).get(name)]:
            raise ValueError(f"{found[0]} is not supported, and the answer would not keep to it")
        return self


class CompletionRequest(GenerationRequest):
    prompt: _Inputs = Field(default_factory=lambda: [""])  # type: ignore[arg-type]
    suffix: str | None = None
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=100)] | None = None


class ChatRequest(GenerationRequest, ChatFields):
    max_completion_tokens: _Cap | None = None

    @model_validator(mode="after")
    def _thinks_only_with_effort(self) -> "ChatRequest":
        if self.reasoning_effort == "none":
            given = self.chat_template_kwargs or {}
            self.chat_template_kwargs = {"enable_thinking": False} | given
            self.reasoning_budget = self.reasoning_budget or 0
        return self


class EmbeddingRequest(Body):
    input: _Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None


class Tokenize(Body):
    input: Annotated[str, Field(max_length=2**22)]


class Detokenize(Body):
    tokens: Annotated[list[_Count], Field(fail_fast=True)]
