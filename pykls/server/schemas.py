"""Grammars for JSON schemas, within what llama.cpp can compile."""

import json
import math
import re
from typing import Any

from llama_cpp.llama_grammar import JSON_GBNF, LlamaGrammar

from pykls.server.errors import Refusal

# A grammar nests once for each optional repeat, and llama.cpp stops at 256 levels.
MAX_ENFORCED_BOUND = 200
MAX_REQUIRED_REPEATS = 2000
MAX_PROPERTIES = 5000
_MAX_PATTERN_CHARS = 2000
_MAX_CHARS = 2**20
_BOUNDS = {"minLength": "maxLength", "minItems": "maxItems"}
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_LITERALS = ("const", "enum", "default", "examples")
_QUANTIFIER = re.compile(r"\{\s*(\d*)\s*(?:,\s*(\d*)\s*)?\}")


def json_grammar(schema: dict[str, Any]) -> LlamaGrammar:
    """An empty schema stands for any object."""
    if not schema:
        return LlamaGrammar.from_string(JSON_GBNF)
    bounded = _Bounding()
    text = json.dumps(bounded.schema(schema))
    if len(text) > _MAX_CHARS or bounded.properties > MAX_PROPERTIES:
        raise Refusal(400, f"a JSON schema may have 1 MiB and {MAX_PROPERTIES:,} properties")
    try:
        return LlamaGrammar.from_json_schema(text)
    except Exception as error:  # the converter checks by assertion, or not at all
        cause = "too many optional parts" if isinstance(error, RecursionError) else error
        raise Refusal(400, f"this JSON schema is not supported: {cause}") from None


class _Bounding:
    def __init__(self) -> None:
        self.properties = 0

    def schema(self, given: Any) -> Any:
        if isinstance(given, list):
            return [self.schema(each) for each in given]
        if not isinstance(given, dict):
            return given
        schema = {key: self._keyword(key, value) for key, value in given.items()}
        for least, most in _BOUNDS.items():
            if not 0 <= _count(schema, least) <= MAX_REQUIRED_REPEATS:
                raise Refusal(400, f"{least} must be from 0 to {MAX_REQUIRED_REPEATS:,}")
            if most in schema and _count(schema, most) < _count(schema, least):
                raise Refusal(400, f"{most} is less than {least}")
            if _count(schema, most) - _count(schema, least) > MAX_ENFORCED_BOUND:
                del schema[most]
        if isinstance(pattern := schema.get("pattern"), str):
            _check_pattern(pattern)
        return schema

    def _keyword(self, key: str, value: Any) -> Any:
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            self.properties += len(value)
            return {name: self.schema(inner) for name, inner in value.items()}
        return value if key in _LITERALS else self.schema(value)


def _count(schema: dict[str, Any], key: str) -> int:
    value = schema.get(key, 0)
    if not isinstance(value, int):
        raise Refusal(400, f"{key} must be an integer")
    return value


def _check_pattern(pattern: str) -> None:
    """The converter writes out every repeat."""
    if len(pattern) > _MAX_PATTERN_CHARS:
        raise Refusal(400, f"a pattern may have {_MAX_PATTERN_CHARS:,} characters")
    repeats = (max(int(n or 0) for n in found) for found in _QUANTIFIER.findall(pattern))
    if math.fsum(min(count, 2**30) for count in repeats) > MAX_REQUIRED_REPEATS:
        raise Refusal(400, f"a pattern may count up to {MAX_REQUIRED_REPEATS:,} repeats")
