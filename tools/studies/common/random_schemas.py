"""JSON schemas of many kinds, drawn from a seed."""

import random
from typing import Any

from jsonschema import Draft202012Validator

Json = dict[str, Any]

FORMATS = Draft202012Validator.FORMAT_CHECKER  # the default has an old draft's idea of a time
_NAMES = ["name", "id", "city", "tags", "ok", "size", "when", "a b", 'q"x', "😀", "größe", "a/b"]
_PATTERNS = [r"^\d{3}-\d{2}$", r"^[a-c]+$", r"[A-Z]{2}\d", r"^(red|green)\w{0,3}$", r"^\S{1,5}@.$"]
_PATTERNS += [r"^[^\s\"]{2,6}$", r"^\"\\\d\n$", r"^[\w-]{1,8}\.(?:x|y)$", r"z$"]
_FORMATS = ["date", "date-time", "time", "uuid", "ipv4", "binary"]


class RandomSchemas:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._definitions: Json = {}

    def draw(self) -> Json:
        self._definitions = {}
        schema = self._any(depth=self._random.randint(0, 3))
        return schema | ({"$defs": self._definitions} if self._definitions else {})

    def _any(self, depth: int) -> Json:
        kinds = [self._string, self._number, self._choice]
        deeper = [self._object] * 3 + [self._array, self._combined, self._reference]
        return self._random.choice(deeper if depth else kinds)(depth - 1)

    def _string(self, _: int) -> Json:
        pick, least = self._random.choice, self._random.randint(0, 6)
        options: list[Json] = [
            {"maxLength": self._random.randint(0, 12)},
            {"minLength": least, "maxLength": least + 4},
            {"pattern": pick(_PATTERNS), "maxLength": 14},
            {"pattern": "^[a-c]+$", "minLength": least, "maxLength": 20},
            {"format": pick(_FORMATS), "maxLength": 40},
        ]
        return {"type": "string"} | pick(options)

    def _number(self, _: int) -> Json:
        pick, low = self._random.choice, self._random.randint(-1000, 1000)
        schema: Json = {
            "type": pick(["integer", "number"]),
            pick(["minimum", "exclusiveMinimum"]): low + pick([0, 0, 0.25]),
            pick(["maximum", "exclusiveMaximum"]): low + pick([12, 50, 5000]),
        }
        return schema | pick([{}, {}, {"multipleOf": pick([2, 5, 0.5])}])

    def _choice(self, _: int) -> Json:
        values = [1, -2.5, "a\nb", '"', "😀", None, True, [1, "x"], {"k": False}, ""]
        options: list[Json] = [
            {"enum": self._random.sample(values, 3)},
            {"const": self._random.choice(values)},
            {"type": "boolean"},
            {"type": ["string", "null"], "maxLength": 5},
        ]
        return self._random.choice(options)

    def _object(self, depth: int) -> Json:
        names = self._random.sample(_NAMES, self._random.randint(1, 4))
        schema: Json = {
            "type": "object",
            "properties": {name: self._any(self._random.randint(0, depth)) for name in names},
            "required": [name for name in names if self._random.random() < 0.7],
        }
        extras: list[Json] = [{}, {}, {"additionalProperties": False}]
        extras += [{"additionalProperties": {"type": "boolean"}}]
        return schema | self._random.choice(extras)

    def _array(self, depth: int) -> Json:
        if self._random.random() < 0.3:
            return {"type": "array", "prefixItems": [self._any(0), self._any(depth)]}
        least = self._random.randint(0, 2)
        return {"type": "array", "items": self._any(depth), "minItems": least, "maxItems": 3}

    def _combined(self, depth: int) -> Json:
        def holding(name: str, inner: Json) -> Json:
            return {"type": "object", "properties": {name: inner}, "required": [name]}

        inner = [self._any(depth), self._any(0)]
        options: list[Json] = [
            {"anyOf": inner},
            {"oneOf": [holding("one", inner[0]), holding("two", inner[1])]},
            {"allOf": [holding("one", inner[0]), holding("two", inner[1])]},
            holding("one", inner[0]) | {"allOf": [holding("two", inner[1])]},
            {"allOf": [{"type": "string"}, {"maxLength": 3}]},
        ]
        return self._random.choice(options)

    def _reference(self, depth: int) -> Json:
        inner = self._any(depth)
        reference = {"$ref": f"#/$defs/d{len(self._definitions)}"}
        link = {"anyOf": [{"type": "null"}, reference]}
        chain = {"type": "object", "properties": {"it": inner, "next": link}, "required": ["it"]}
        self._definitions[f"d{len(self._definitions)}"] = self._random.choice([inner, chain])
        return reference
