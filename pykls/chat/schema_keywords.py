"""JSON Schema's keywords: those that llguidance enforces, in its dialect, and those we refuse."""

import json
import re
from typing import Any

from pykls.chat.probes import Json
from pykls.chat.schema_patterns import UnenforceableError, in_dialect

COMBINERS = ("allOf", "anyOf", "oneOf")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_UPPER, _LOWER = {"maximum", "exclusiveMaximum"}, {"minimum", "exclusiveMinimum"}
# The keywords of each type.
IMPLYING = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"multipleOf"} | _UPPER | _LOWER,
}
_ENFORCED = {"type", "enum", "const"}.union(*IMPLYING.values())
_ANYTHING: tuple[Any, ...] = (True, {})
# Each with the values that demand nothing. All other keywords only annotate.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "propertyNames": (True, {}, {"type": "string"}),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), _ANYTHING),
    **dict.fromkeys(("contains", "$dynamicRef", "$recursiveRef"), ()),
}
CONSTRAINING = {*_ENFORCED, *_REFUSED, *COMBINERS, *DEPENDENCIES}
CONSTRAINING |= {"$ref", "not", "then", "else", "uniqueItems"}
_FORMATS = {
    *("date-time", "date", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
}
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    "(?:(?:[1-9]...|.[1-9]..|..[1-9].|...[1-9])-(?:(?:1.|0[^2])-..|02-(?:[01].|2[0-8]))"
    f"|(?:..{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
)
_CLOCK = "..:..:[0-5]"
# llguidance allows year 0, 29 February of any year and second 60, which parsers refuse.
CALENDAR_PATTERNS = {"date": f"^{_DAY}$", "time": f"^{_CLOCK}", "date-time": f"^{_DAY}.{_CLOCK}"}
_LARGEST = 2**53 - 1  # llguidance holds numbers as doubles


def refusal(keyword: str, where: str = "") -> UnenforceableError:
    subject = f"the JSON Schema keyword {keyword}"
    return UnenforceableError(f"{subject} cannot be enforced{where and ' '}{where}; leave it out")


def of_type(schema: Json, keyword: str, kind: type) -> Any:
    value = schema.get(keyword, kind())
    if not isinstance(value, kind):
        raise ValueError(f"{keyword} cannot be {json.dumps(value):.80}")
    return value


def referred_to(root: Any, reference: str) -> Any:
    """Nothing outside the root is ever fetched."""
    from referencing import Registry, Resource, exceptions  # slow to load

    try:
        return Registry().resolver_with_root(Resource.opaque(root)).lookup(reference).contents
    except (exceptions.Unresolvable, TypeError, ValueError):  # the last two, for a step into a leaf
        raise ValueError(f"$ref {reference} is not within its schema") from None


def plain_keywords(given: Json, is_narrow: bool) -> Json:
    """Those that are enforced, but for the ones that combine schemas."""
    schema = {key: value for key, value in given.items() if key in _ENFORCED}
    refused = [key for key, idle in _REFUSED.items() if key in given and given[key] not in idle]
    for key in refused:
        if not (key == "propertyNames" and _names_as_patterns(schema, given[key], is_narrow)):
            raise refusal(key)

    name = str(schema.pop("format", ""))
    name = "uuid" if re.fullmatch(r"uuid\d", name) else name
    schema |= {"format": name} if name in _FORMATS else {}  # others only annotate
    for key in schema.keys() & (_UPPER | _LOWER):
        if type(schema[key]) in (int, float):
            schema[key] = (
                min(schema[key], _LARGEST) if key in _UPPER else max(schema[key], -_LARGEST)
            )
    for key in schema.keys() & {"const", "enum", *_UPPER, *_LOWER}:
        if _has_huge_number(schema[key]):
            raise refusal(key, f"with a number beyond ±{_LARGEST:,}")
    return schema


def _has_huge_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_huge_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _LARGEST


def _names_as_patterns(schema: Json, names: Any, is_narrow: bool) -> bool:
    """Says `propertyNames` in other keywords, for a mapping whose keys are listed or match."""
    if not isinstance(names, dict) or schema.keys() & {"properties", "patternProperties"}:
        return False
    values, demands = schema.get("additionalProperties", True), names.keys() & _ENFORCED - {"type"}
    if demands == {"enum"} and isinstance(names["enum"], list):
        schema["properties"] = dict.fromkeys(map(str, names["enum"]), values)
    elif demands == {"pattern"} and isinstance(names["pattern"], str):
        schema["patternProperties"] = {in_dialect(names["pattern"], is_narrow): values}
    else:
        return False
    schema["additionalProperties"] = False
    return not names.keys() & CONSTRAINING - _ENFORCED
