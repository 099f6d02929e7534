"""Reads arguments that stand between tags, where only the function's schema tells 7 from "7"."""

from contextlib import suppress
from functools import partial
from typing import Any

import regex
from regex import Match

from pykls.chat.call_syntax import TaggedArguments
from pykls.chat.literals import Write, as_json, whole_literal
from pykls.chat.scanner import MalformedError, Parsing, Scanner
from pykls.chat.schema_keywords import referred_to

_LINE, _CDATA = regex.compile(r"\n"), regex.compile(r"<!\[CDATA\[")
_CDATA_END = regex.compile(r"\]\]>")
_TYPE_NAMES = {str: "string", type(None): "null"}
_MOST_SCHEMAS = 256  # that are looked at for one value's types


def read_tagged(
    scanner: Scanner, syntax: TaggedArguments, head: Match[str], schema: Any, write: Write
) -> Parsing[None]:
    found, separator = head, ""
    write("{")
    while (key := found.groupdict().get("key")) is not None:
        write(f'{separator}"{as_json(key)}": ')
        kinds, separator = _types(schema, key), ", "
        if syntax.string_hint:
            kinds = {"string" if found["hint"] == syntax.string_hint else "other"}
        value = partial(_value, scanner, syntax, key, schema)
        if kinds == {"string"}:
            write('"')
            found = yield from value(lambda text: write(as_json(text)))
            write('"')
        else:
            parts: list[str] = []
            found = yield from value(parts.append)
            write(_typed("".join(parts), kinds))
    write("}")


def _value(
    scanner: Scanner, syntax: TaggedArguments, key: str, schema: Any, passed: Write
) -> Parsing[Match[str]]:
    """Gives what ends it."""
    if syntax.starts_on_a_line:
        yield from scanner.take(_LINE)
    if syntax.has_cdata and (yield from scanner.take(_CDATA)):
        yield from scanner.take_through([_CDATA_END], passed)
    ends = [syntax.last, syntax.following, syntax.unclosed]
    while found := (yield from scanner.take_through(ends, passed)):
        if found.re is syntax.unclosed:
            if found["key"] != key and _property(schema, found["key"]) is not None:
                return found
        elif found.groupdict().get("closed") in (None, key):
            return found
        passed(found[0][:1])  # it is a tag within the value
        scanner.at = found.start() + 1
    raise MalformedError


def _typed(text: str, kinds: set[str]) -> str:
    literal = whole_literal(text)
    if literal is not None and "string" in kinds:  # then it takes a good reason to be no string
        word = {"n": "null", "t": "boolean", "f": "boolean", "[": "array", "{": "object"}
        wanted = {word[literal[0]]} if literal[0] in word else {"integer", "number"}
        literal = literal if literal[0] != '"' and wanted & kinds else None
    return f'"{as_json(text)}"' if literal is None else literal


def _types(root: Any, key: str) -> set[str]:
    kinds: set[str] = set()
    waiting = [_property(root, key)]
    for _, schema in zip(range(_MOST_SCHEMAS), waiting, strict=False):  # it grows meanwhile
        if not isinstance(schema, dict):
            continue
        given, values = schema.get("type", []), schema.get("enum", [])
        kinds.update(map(str, given if isinstance(given, list) else [given]))
        values = [schema["const"]] if "const" in schema else values
        if isinstance(values, list) and not given:
            kinds.update(_TYPE_NAMES.get(type(each), "number") for each in values)
        if isinstance(reference := schema.get("$ref"), str):
            with suppress(ValueError):
                waiting.append(referred_to(root, reference))
        for options in map(schema.get, ("anyOf", "oneOf", "allOf")):
            waiting += options if isinstance(options, list) else []
    return kinds


def _property(schema: Any, key: str) -> Any:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties.get(key) if isinstance(properties, dict) else None
