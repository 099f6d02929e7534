"""Prepares JSON schemas for llguidance, which enforces them.

A schema allows more than its author wants, and a small model would wander off into that. So we
first try a narrower one: objects with only the properties that are named, and patterns that span
their string. All that it allows is valid under the original.
"""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pykls.backend.grammar_host import MAX_SECONDS, GrammarHost, GrammarSource, OverLimitError
from pykls.chat.probes import Json
from pykls.chat.schema_cases import (
    MAX_CASES,
    complement,
    conditions,
    is_enum_of_strings,
    lacking,
    unique_lists,
)
from pykls.chat.schema_keywords import (
    CALENDAR_PATTERNS,
    COMBINERS,
    CONSTRAINING,
    IMPLYING,
    of_type,
    plain_keywords,
    referred_to,
    refusal,
)
from pykls.chat.schema_patterns import UnenforceableError, without_lookaheads

MAX_CHARS = 2**20
MAX_PARTS = 200_000
_PER_PART = 16  # so many items of a list, or characters that we write, count as a part
_MOST_COMPARED_OPTIONS = 64
_UNSATISFIABLE = "Unsatisfiable"
_OPENING = ("additionalProperties", "patternProperties", "propertyNames")

_Reference = tuple[str, bool, bool]  # with is_narrow and is_part


def schema_grammar(host: GrammarHost, schema: Json) -> GrammarSource:
    """An empty schema stands for any object."""
    return _checked(host, schema, lambda rewrite: rewrite(schema or {"type": "object"}))


def call_grammar(host: GrammarHost, functions: Mapping[str, Json]) -> GrammarSource:
    """For one call of any of them, without the optional arguments that we cannot enforce."""

    def calls(rewrite: Callable[[Json], Any]) -> Json:
        options = []
        for name, parameters in functions.items():
            arguments = rewrite({"type": "object"} | (parameters or {"properties": {}}))
            parts = {"name": {"const": name}, "arguments": arguments}
            options.append({"type": "object", "properties": parts, "required": list(parts)})
        return {"anyOf": [each | {"additionalProperties": False} for each in options]}

    try:
        return _checked(host, functions, calls, may_omit=True)
    except OverLimitError:
        raise
    except ValueError as error:
        if len(functions) == 1:
            raise ValueError(f"in the tool {next(iter(functions))}, {error}") from None
        for name, parameters in functions.items():  # to find the one at fault
            call_grammar(host, {name: parameters})
        raise


def _checked(
    host: GrammarHost, given: Any, build: Callable[[Any], Any], may_omit: bool = False
) -> GrammarSource:
    if len(json.dumps(given)) > MAX_CHARS:
        raise ValueError("a JSON schema may have 1 MiB")
    for is_narrow in (True, False):
        rewriter = _Rewriter(host, is_narrow, may_omit)
        source = rewriter.source(build(rewriter.document))
        try:
            host.call("check", source)
            break
        except ValueError as error:
            if not (is_narrow and _UNSATISFIABLE in str(error)):
                raise
    return source


class _Rewriter:
    """What it writes allows only valid values. Without a host it is loose: it ignores what
    llguidance lacks, so that schemas which are disjoint as it writes them are truly so."""

    def __init__(self, host: GrammarHost | None, is_narrow: bool, may_omit: bool = False) -> None:
        self._host, self._is_narrow, self._may_omit = host, is_narrow, may_omit
        self._definitions: Json = {}
        self._refused: dict[_Reference, UnenforceableError] = {}
        self._parts, self._seconds = 0, 0.0

    def source(self, top: Any) -> GrammarSource:
        return GrammarSource(json.dumps({"allOf": [top], "$defs": self._definitions}), None)

    def document(self, root: Json) -> Any:
        """Its definitions get names of ours, so that several documents can become one."""
        self._refused.clear()
        self._loose = _Rewriter(None, self._is_narrow)
        self._loose._begin(root)
        while True:  # again after a definition is refused, so that its users learn of it
            self._begin(root)
            top, n_refused = self._schema(root, self._is_narrow), len(self._refused)
            self._define_waiting()
            if len(self._refused) == n_refused:
                return top

    def _begin(self, root: Json) -> None:
        self._root, self._names, self._waiting = root, dict[_Reference, str](), list[_Reference]()

    def _define_waiting(self) -> None:
        while self._waiting:
            reference, *how = key = self._waiting.pop()
            try:
                self._definitions[self._names[key]] = self._schema(
                    referred_to(self._root, reference), *how
                )
            except UnenforceableError as error:
                if not self._may_omit:
                    raise
                self._refused[key] = error

    def _schema(self, given: Any, is_narrow: bool, is_part: bool = False) -> Any:
        """One that `is_part` holds beside others, and is narrowed along with them."""
        if isinstance(given := self._counted(given), bool):
            return given
        if given.get("not") in (True, {}):
            return False
        if isinstance(names := given.get("propertyNames"), dict) and names.keys() == {"$ref"}:
            given = given | {"propertyNames": referred_to(self._root, of_type(names, "$ref", str))}
        parts: list[Any] = []
        before = self._parts
        try:
            schema = plain_keywords(given, is_narrow)
            if isinstance(pattern := schema.get("pattern"), str):
                schema["pattern"], *ahead = without_lookaheads(pattern, is_narrow)
                parts += [{"pattern": each} for each in ahead]
                self._spend(sum(map(len, ahead)) // _PER_PART)
        except UnenforceableError:
            if self._host:
                raise
            return True
        if parts and not self._host:
            return True
        for key in ("properties", "patternProperties"):
            if key in schema:
                inner = of_type(schema, key, dict).items()
                schema[key] = {
                    name: self._member(given, name, each, is_narrow) for name, each in inner
                }
        for key in ("items", "additionalItems", "prefixItems", "additionalProperties"):
            if isinstance(schema.get(key), list):
                schema[key] = [self._schema(each, is_narrow) for each in schema[key]]
            elif key in schema:
                schema[key] = self._schema(schema[key], is_narrow)

        has_own = bool(schema.keys() - {"type"}) or any(conditions(given))
        n_parts = has_own + sum(key in given for key in ("$ref", "anyOf", "oneOf"))
        are_parts = is_part or n_parts + len(of_type(given, "allOf", list)) > 1
        if is_narrow and schema.get("format") in CALENDAR_PATTERNS:
            parts.append({"pattern": CALENDAR_PATTERNS[schema["format"]]})
        if "$ref" in given:
            parts.append(self._reference(of_type(given, "$ref", str), is_narrow, are_parts))
        for key in COMBINERS:
            options = [self._schema(o, is_narrow, are_parts) for o in of_type(given, key, list)]
            if key == "oneOf" and len(options) > 1:
                if is_narrow and (tags := self._tags(given[key])):
                    schema["required"] = [*of_type(schema, "required", list), *tags]
                options = [{"allOf": [each]} for each in options]
                for one, other in self._overlaps(schema, given[key], is_narrow, are_parts):
                    outside = self._outside(schema, given[key][one], given[key][other])
                    options[one]["allOf"].append(outside)
            if key in given:
                parts += options if key == "allOf" else [{"anyOf": options}]
        if self._host:
            parts += (unions := self._conditions(given, is_narrow))
            self._spend((self._parts - before) * (2 ** len(unions) - 1))  # each case is a copy
        if self._host and given.get("uniqueItems"):
            parts.append(self._unique(given, schema))
        if is_narrow and not is_part and (has_own or are_parts):
            self._narrow(schema, list(self._group(given)))
        return schema | ({"allOf": parts} if parts else {})

    def _member(self, owner: Json, name: str, given: Any, is_narrow: bool) -> Any:
        try:
            return self._schema(given, is_narrow)
        except UnenforceableError:
            if not self._may_omit or name in _names(self._group(owner), "required"):
                raise
            return False

    def _conditions(self, given: Json, is_narrow: bool) -> list[Any]:
        unions: list[Any] = []
        for keyword, test, then, otherwise in conditions(given):
            sides = ((test, then), (complement(test, self._followed, keyword), otherwise))
            cases = [
                {"allOf": [self._schema(side, False), self._schema(demand, is_narrow, True)]}
                for side, demand in sides
                if demand is not False
            ]
            unions.append({"anyOf": cases} if cases else False)
            if len(unions) > math.log2(MAX_CASES):  # each doubles them
                raise refusal(keyword, f"with over {len(unions) - 1} conditions on one object")
        return unions

    def _unique(self, given: Json, schema: Json) -> Any:
        items: Any = self._followed(given["items"]) if type(given.get("items")) is dict else True
        lists = unique_lists(given, list(self._group(items)))
        self._spend(len(json.dumps(lists)) // _PER_PART)
        if lists is not True and is_enum_of_strings(items):
            del schema["items"]  # the lists imply it, and llguidance would compare each with it
        return lists

    def _overlaps(
        self, schema: Json, options: list[Any], is_narrow: bool, are_parts: bool
    ) -> list[tuple[int, ...]]:
        """The pairs of options where what we allow of the one may fit the other."""
        if not (host := self._host):
            return []
        loose = self._loose
        ours = [loose._schema(each, is_narrow, are_parts) for each in options]
        whole = [loose._schema(each, False) for each in options]
        loose._define_waiting()
        shared = {name: schema[name] for name in ("type", "required") if name in schema}

        def faults(schemas: list[Json]) -> list[str]:
            found, seconds = host.call("faults", loose.source(True), schemas)
            self._seconds += seconds
            if self._seconds > MAX_SECONDS:
                raise OverLimitError(f"oneOf may take {MAX_SECONDS:g} seconds to check; use anyOf")
            return list(found)

        if faults([{"oneOf": [{"allOf": [shared, each]} for each in whole]}]) == [""]:
            return []
        if len(options) > _MOST_COMPARED_OPTIONS:
            raise refusal("oneOf", f"with over {_MOST_COMPARED_OPTIONS} options that may overlap")
        pairs = list(itertools.permutations(range(len(options)), 2))
        found = faults([{"allOf": [shared, ours[one], whole[other]]} for one, other in pairs])
        # A fault "while processing" a definition may concern only an optional property.
        are_apart = [_UNSATISFIABLE in each and "while processing" not in each for each in found]
        return [pair for pair, is_apart in zip(pairs, are_apart, strict=True) if not is_apart]

    def _outside(self, schema: Json, option: Any, other: Any) -> Any:
        """What keeps a value of the option from fitting the other one."""
        wanted = _names(self._group(option), "properties", "required")
        wanted += _names([schema], "required")
        theirs = self._followed(other)
        required = of_type(theirs, "required", list) if isinstance(theirs, dict) else []
        # One case in place of many, and an answer does not mix the options.
        if foreign := [name for name in required if str(name) not in wanted]:
            return lacking(foreign)
        return self._schema(complement(other, self._followed, "oneOf"), False)

    def _narrow(self, schema: Json, group: list[Json]) -> None:
        keywords = {key for each in group for key in each}
        if not keywords & {"type", "enum", "const"}:
            implied = [kind for kind, implying in IMPLYING.items() if keywords & implying]
            schema |= {"type": implied[0]} if implied else {}
        if "properties" in keywords and not keywords.intersection(_OPENING):
            names = _names(group, "properties", "required")
            known = schema.get("properties", {})
            schema["properties"] = {name: known.get(name, True) for name in names}
            schema["additionalProperties"] = False
        listed = schema.get("prefixItems", schema.get("items"))
        has_more = "prefixItems" in schema and schema.get("items", False)
        is_bounded = keywords & {"minItems", "maxItems", "additionalItems"}
        if isinstance(listed, list) and not (has_more or is_bounded):
            schema |= {"minItems": len(listed), "maxItems": len(listed)}

    def _tags(self, options: list[Any]) -> list[str]:
        """Properties that are fixed in every option. Written out, they tell the options apart."""

        def fixed(option: Any) -> set[str]:
            return {
                name
                for each in self._group(option)
                for name, inner in of_type(each, "properties", dict).items()
                if isinstance(inner, dict) and inner.keys() & {"const", "enum"}
            }

        return sorted(set.intersection(*map(fixed, options)))

    def _group(self, given: Json) -> Iterator[Json]:
        """All schemas that speak of the same value."""
        waiting, seen = [given], set[int]()
        for each in waiting:  # it grows meanwhile
            if isinstance(self._counted(each), dict) and id(each) not in seen:
                seen.add(id(each))
                yield each
                waiting += (
                    [referred_to(self._root, of_type(each, "$ref", str))] if "$ref" in each else []
                )
                waiting += [option for key in COMBINERS for option in of_type(each, key, list)]
                waiting += [demand for rule in conditions(each) for demand in rule[2:]]

    def _followed(self, given: Any) -> Any:
        while isinstance(self._counted(given), dict) and given.keys() & CONSTRAINING == {"$ref"}:
            given = referred_to(self._root, of_type(given, "$ref", str))
        return given

    def _counted(self, given: Any) -> Any:
        if not isinstance(given, dict | bool):
            raise ValueError(f"{json.dumps(given):.80} is not a JSON schema")
        values = given.values() if isinstance(given, dict) else ()
        self._spend(1 + sum(len(each) for each in values if isinstance(each, list)) // _PER_PART)
        return given

    def _spend(self, parts: int) -> None:
        self._parts += parts
        if self._parts > MAX_PARTS:
            raise ValueError(f"a JSON schema may have {MAX_PARTS:,} parts, over all of its cases")

    def _reference(self, reference: str, is_narrow: bool, is_part: bool) -> Json:
        if (key := (reference, is_narrow, is_narrow and is_part)) in self._refused:
            raise self._refused[key]
        if key not in self._names:
            name = self._names[key] = f"d{len(self._definitions)}"
            self._definitions[name] = True  # for now, since it may refer to itself
            self._waiting.append(key)
        return {"$ref": f"#/$defs/{self._names[key]}"}


def _names(group: Iterable[Json], *keywords: str) -> list[str]:
    """Of the properties that these keywords mention."""
    group, kinds = list(group), {"properties": dict, "required": list}
    return [
        str(name) for key in keywords for each in group for name in of_type(each, key, kinds[key])
    ]
