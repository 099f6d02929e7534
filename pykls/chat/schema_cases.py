"""Keywords that llguidance lacks, each as a union of cases that it can enforce."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pykls.chat.probes import Json
from pykls.chat.schema_keywords import COMBINERS, CONSTRAINING, DEPENDENCIES, of_type, refusal
from pykls.chat.schema_patterns import MAX_CHARS_AHEAD, MAX_WORD

MAX_CASES = 512
MAX_UNIQUE_VALUES = 64
_MAX_DEPTH = 16
_TYPES = ("null", "boolean", "number", "string", "array", "object")

Follow = Callable[[Any], Any]  # checks and counts a schema, and resolves it if it is only a $ref


def conditions(given: Json) -> Iterator[tuple[str, Any, Any, Any]]:
    """Each as its keyword, `if`, `then` and `else`."""
    if "not" in given:
        yield "not", given["not"], False, True
    if "if" in given and given.keys() & {"then", "else"}:
        yield "if", given["if"], given.get("then", True), given.get("else", True)
    for key in DEPENDENCIES:
        for name, demand in of_type(given, key, dict).items():
            then = {"required": demand} if isinstance(demand, list) else demand
            yield key, {"type": "object", "required": [name]}, then, True


def complement(given: Any, follow: Follow, keyword: str, depth: int = 0) -> Any:
    """A schema for the values that do not fit. A refusal blames the `keyword`."""
    if isinstance(given := follow(given), bool):
        return not given
    if depth > _MAX_DEPTH:
        raise refusal(keyword, f"where it must rule out a schema over {_MAX_DEPTH} levels deep")

    def inner(schema: Any) -> Any:
        return complement(schema, follow, keyword, depth + 1)

    cases: list[Any] = []
    for key, value in given.items():
        values = [value] if key == "const" else value
        if key == "type" and "integer" not in (kinds := _types(given)):
            cases += _other_types(kinds)
        elif key == "required":
            cases += [lacking([name]) for name in of_type(given, key, list)]
        elif key == "properties":
            for name, each in of_type(given, key, dict).items():
                cases += [{"type": "object", "required": [name], key: {name: inner(each)}}]
        elif key in ("const", "enum") and _are_words(values):
            words = "|".join(f"{re.escape(each)}$" for each in values if isinstance(each, str))
            cases += [{"type": "string"} | ({"pattern": f"^(?!{words})"} if words else {})]
            cases += [{"const": each} for each in (None, True, False) if each not in values]
            cases += _other_types(["null", "boolean", "string"])
        elif key == "not":
            cases.append(value)
        elif key == "allOf":
            cases += map(inner, of_type(given, key, list))
        elif key == "anyOf":
            cases.append({"allOf": [*map(inner, of_type(given, key, list))]})
        elif key in CONSTRAINING:
            name = "integers" if key == "type" else f"a match of {key}"
            raise refusal(keyword, f"where it must rule out {name}")
    return {"anyOf": [*map(follow, cases)]} if cases else False


def lacking(names: Iterable[Any]) -> Json:
    return {"type": "object", "properties": dict.fromkeys(map(str, names), False)}


def unique_lists(given: Json, items: list[Json]) -> Any:
    """What `uniqueItems` demands. `items` holds all schemas that speak of an item."""
    most = given.get("maxItems")
    if "array" not in _types(given) or most in (0, 1):
        return True
    listed = [value for each in items for value in of_type(each, "enum", list)]
    listed += [each["const"] for each in items if "const" in each]
    is_finite = all(each.keys() & {"enum", "const", "$ref", *COMBINERS} for each in items)
    if not (is_finite and 0 < len(listed) <= MAX_UNIQUE_VALUES) or "prefixItems" in given:
        raise refusal("uniqueItems", f"unless items is an enum of up to {MAX_UNIQUE_VALUES} values")
    values = [each for at, each in enumerate(listed) if each not in listed[:at]]
    places = range(len(values))
    longest = min(most, len(values)) if type(most) is int and most > 0 else len(values)

    # A case fixes all items but its last, and also allows their beginnings.
    in_any_order = (
        (head, [at for at in places if at not in head])
        for head in itertools.permutations(places, longest - 1)
    )
    in_order = (
        (head, list(places[max(head, default=-1) + 1 :]))
        for length in range(longest)
        for head in itertools.combinations(places[:-1], length)
    )
    for lists in (in_any_order, in_order):
        if len(found := list(itertools.islice(lists, MAX_CASES + 1))) <= MAX_CASES:
            break
    else:
        raise refusal("uniqueItems", f"over {len(values)} values without a lower maxItems")
    cases = _other_types(["array"])
    for head, last in found:
        slots = [{"const": values[at]} for at in head] + [{"enum": [values[at] for at in last]}]
        cases.append({"type": "array", "prefixItems": slots, "maxItems": len(slots)})
    return {"anyOf": cases}


def is_enum_of_strings(given: Json) -> bool:
    is_plain = given.keys() & CONSTRAINING - {"type"} == {"enum"} and "string" in _types(given)
    return is_plain and all(isinstance(each, str) for each in given["enum"])


def _types(given: Json) -> list[Any]:
    kinds = given.get("type", list(_TYPES))
    return kinds if isinstance(kinds, list) else [kinds]


def _other_types(kinds: list[Any]) -> list[Any]:
    return [{"type": kind} for kind in _TYPES if kind not in kinds]


def _are_words(values: Any) -> bool:
    """Few enough for a lookahead to rule them out."""
    return (
        isinstance(values, list)
        and all(isinstance(each, str | bool | None) for each in values)
        and all(len(str(each)) <= MAX_WORD for each in values)
        and sum(len(str(each)) + 1 for each in values) < MAX_CHARS_AHEAD // 2 - 2
    )
