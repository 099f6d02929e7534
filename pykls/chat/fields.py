"""The fields of OpenAI's chat request that say what is asked, and in what form to answer."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, field_validator, model_validator

_Name = Annotated[str, Field(min_length=1, max_length=256)]


class Fields(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class NamedSchema(Fields):
    shape: dict[str, Any] = Field(default_factory=dict, alias="schema")


class ResponseFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (
            self.type == "json_schema"
            and "shape" not in (self.json_schema or self).model_fields_set
        ):
            raise ValueError("the type json_schema needs a schema, in json_schema.schema")
        return self

    @property
    def wanted(self) -> dict[str, Any] | None:
        """The schema, which is empty for any object."""
        return None if self.type == "text" else (self.json_schema or self).shape


class TextPart(Fields):
    type: Literal["text"]
    text: str


class CalledFunction(Fields):
    name: _Name
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: list[ToolCall] = Field(default_factory=list, fail_fast=True)
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _is_text(cls, given: Any) -> Any:
        for part in given if isinstance(given, list) else ():
            if isinstance(part, dict) and (kind := part.get("type")) != "text":
                raise ValueError(f"pykls takes text alone, and no part of the type {kind}")
        return given

    def as_json(self) -> dict[str, Any]:
        """As a template reads it."""
        fields = {"content", "name", "reasoning_content", "tool_call_id"}
        plain = {"role": "tool" if self.role == "function" else self.role}
        plain |= self.model_dump(include=fields, exclude_none=True)
        legacy = [ToolCall(function=self.function_call)] if self.function_call else []
        calls = [
            {"type": "function", "function": call.function.model_dump(), "id": call.id}
            for call in self.tool_calls or legacy
        ]
        return plain | ({"tool_calls": calls} if calls else {})


class Function(Fields):
    name: _Name
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class Named(Fields):
    name: str


class ChosenTool(Fields):
    function: Named


class ChatFields(Fields):
    messages: Annotated[list[Message], Field(min_length=1, max_length=16384, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=512)] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    functions: Annotated[list[Function], Field(max_length=512)] = Field(default_factory=list)
    function_call: Literal["none", "auto"] | Named | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=100)] = 0
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True
    reasoning_effort: Annotated[str, Field(max_length=256)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
