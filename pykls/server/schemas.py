"""Grammars for JSON schemas, within what llama.cpp can compile."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from pykls.backend.samplers import JSON_GBNF, json_schema_to_gbnf
from pykls.server import requests
from pykls.server.errors import ApiError
from pykls.server.patterns import MAX_REQUIRED_REPEATS, NEEDS_ESCAPE, simplified
from pykls.server.worker import Json

# A grammar nests once for each optional repeat or property, and llama.cpp stops at 256 levels.
MAX_ENFORCED_BOUND = 200
MAX_OPTIONAL_PROPERTIES = 250
MAX_PROPERTIES = 5000
_MAX_CHARS = 2**20
_MAX_PARTS = 100_000
_BOUNDS = {"minLength": "maxLength", "minItems": "maxItems"}
_TYPES = ["object", "array", "string", "number", "boolean", "null"]
_KEYWORDS = {
    "object": ("properties", "required", "additionalProperties", "allOf"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
}
_SHARED = ("type", *(key for keys in _KEYWORDS.values() for key in keys))
_STAND_IN = re.compile(r'"\\"pykls-literal-(\d+)\\""')


def json_grammar(schema: Json) -> str:
    """An empty schema stands for any object."""
    if not schema:
        return JSON_GBNF
    with _converting([schema]) as rewriter:
        return rewriter.grammar(rewriter.document(schema))


def call_grammar(functions: list[requests.Function]) -> str:
    """For one call of any of them."""
    with _converting([function.parameters for function in functions]) as rewriter:
        calls = []
        for function in functions:
            parameters = {"type": "object"} | (function.parameters or {"properties": {}})
            name, arguments = map(rewriter.document, ({"const": function.name}, parameters))
            parts = {"name": name, "arguments": arguments}
            calls.append({"properties": parts, "required": list(parts)})
        return rewriter.grammar({"anyOf": calls})


@contextmanager
def _converting(schemas: list[Json]) -> Iterator["_Rewriter"]:
    if len(json.dumps(schemas)) > _MAX_CHARS:
        raise ApiError(400, "a JSON schema may have 1 MiB")
    try:
        yield _Rewriter()
    except ApiError:
        raise
    except Exception as error:  # the converter checks by assertion, or not at all
        cause = "it nests too deeply" if isinstance(error, RecursionError) else error
        raise ApiError(400, f"this JSON schema is not supported: {cause}") from None


class _Rewriter:
    """Says what schemas say in the forms that llama-cpp-python's converter gets right."""

    def __init__(self) -> None:
        self._definitions: Json = {}
        self._literals: list[Any] = []
        self._properties = self._parts = 0
        self._root: Json = {}
        self._names: dict[str, str] = {}  # of the definitions, by their reference from the root

    def document(self, root: Json) -> Json:
        self._root, self._names = root, {}
        return self._schema(root)

    def grammar(self, schema: Json) -> str:
        # Beside a reference at the top, the converter would not see the definitions' own.
        text = json_schema_to_gbnf(json.dumps({"anyOf": [schema], "$defs": self._definitions}))
        # JSON allows no raw line feed in a string.
        text = text.replace(r'char ::= [^"\\]', f"char ::= [^{NEEDS_ESCAPE}]")
        return _STAND_IN.sub(lambda found: _quoted(_quoted(self._literals[int(found[1])])), text)

    def _schema(self, given: Any) -> Json:
        self._count_parts(1)
        given = {} if given is True else given
        if not isinstance(given, dict):
            raise TypeError(f"{json.dumps(given):.80} is not a schema")
        if "$ref" in given:
            return {"$ref": f"#/$defs/{self._definition(given['$ref'])}"}
        if "const" in given or "enum" in given:
            values = [given["const"]] if "const" in given else given["enum"]
            return {"enum": [self._stand_in(value) for value in values]}
        if options := given.get("oneOf") or given.get("anyOf"):
            return {"anyOf": [self._schema(_within(given, option)) for option in options]}
        if len(given.get("allOf", ())) == 1 and "properties" not in given:
            return self._schema(given["allOf"][0])
        implied = [kind for kind, keywords in _KEYWORDS.items() if given.keys() & keywords]
        kinds = given.get("type") or implied[:1] or _TYPES
        if isinstance(kinds, str):
            return self._typed(kinds, given)
        typed = [self._typed(kind, given) for kind in dict.fromkeys(kinds)]
        return typed[0] if len(typed) == 1 else {"anyOf": typed}

    def _typed(self, kind: str, given: Json) -> Json:
        schema = {key: given[key] for key in _KEYWORDS.get(kind, ()) if key in given}
        _bound(schema)
        self._count_parts(
            sum(_count(schema, most) or _count(schema, least) for least, most in _BOUNDS.items())
        )
        if "pattern" in schema:
            schema["pattern"], size = simplified(schema["pattern"])
            self._count_parts(size)
        if properties := schema.get("properties"):
            self._count_properties(properties, schema.get("required", []))
            schema["properties"] = {name: self._schema(each) for name, each in properties.items()}
        if kind == "array" and schema:
            schema["items"] = schema.pop("prefixItems", None) or schema.get("items", True)
        for key in ("items", "additionalProperties", "allOf"):
            if isinstance(inner := schema.get(key, False), list):
                schema[key] = [self._schema(each) for each in inner]
            elif inner is not False:
                schema[key] = self._schema(inner)
        return schema | {"type": kind}

    def _count_parts(self, count: int) -> None:
        """The converter writes out every repeat, so a short schema can make a huge grammar."""
        self._parts += count
        if self._parts > _MAX_PARTS:
            raise ApiError(400, f"a JSON schema may have {_MAX_PARTS:,} parts, repeats included")

    def _count_properties(self, properties: Json, required: list[str]) -> None:
        self._properties += len(properties)
        if self._properties > MAX_PROPERTIES:
            raise ApiError(400, f"a JSON schema may have {MAX_PROPERTIES:,} properties")
        if len(properties.keys() - required) > MAX_OPTIONAL_PROPERTIES:
            raise ApiError(400, f"an object may have {MAX_OPTIONAL_PROPERTIES} optional properties")

    def _definition(self, reference: str) -> str:
        """A name of our own, since the converter mixes up those of rules and of properties."""
        if reference not in self._names:
            name = self._names[reference] = f"pykls-definition-{len(self._definitions)}"
            self._definitions[name] = {}  # it may refer to itself
            self._definitions[name] = self._schema(_target(self._root, reference))
        return self._names[reference]

    def _stand_in(self, value: Any) -> str:
        """The converter garbles quotes, backslashes and emoji."""
        self._count_parts(1)
        self._literals.append(value)
        return f"pykls-literal-{len(self._literals) - 1}"


def _within(outer: Json, option: Any) -> Any:
    """An option of `anyOf`, with what the keywords beside it demand of them all."""
    if not isinstance(option, dict):
        return option
    merged = {key: outer[key] for key in _SHARED if key in outer} | option
    if "properties" in outer:
        merged["properties"] = outer["properties"] | option.get("properties", {})
        merged["required"] = [*outer.get("required", ()), *option.get("required", ())]
    return merged


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _target(root: Json, reference: str) -> Any:
    start, *steps = unquote(reference).split("/")
    target: Any = root if start == "#" else None
    try:
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
    except (LookupError, TypeError, ValueError):
        target = None
    if target is None:
        raise ValueError(f"{reference} is not within it")
    return target


def _bound(schema: Json) -> None:
    for least, most in _BOUNDS.items():
        if not 0 <= _count(schema, least) <= MAX_REQUIRED_REPEATS:
            raise ApiError(400, f"{least} must be from 0 to {MAX_REQUIRED_REPEATS:,}")
        if most in schema and _count(schema, most) < _count(schema, least):
            raise ApiError(400, f"{most} is less than {least}")
        if _count(schema, most) - _count(schema, least) > MAX_ENFORCED_BOUND:
            del schema[most]


def _count(schema: Json, key: str) -> int:
    value = schema.get(key, 0)
    if not isinstance(value, int):
        raise ApiError(400, f"{key} must be an integer")
    return value
