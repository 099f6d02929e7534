"""Says whether an ending of ours leaves JSON that fits the client's schema."""

import json
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from pykls._text import parse_json
from pykls.server.dialects.framing import Json

# For all checks of one answer together, since every other stream waits meanwhile.
_MOST_STEPS = 10_000
_PATTERNS = ('"pattern":', '"patternProperties":')  # a regular expression can take for ever


class SchemaCheck:
    def __init__(self, schema: Json) -> None:
        self._schema = schema
        self._validator: Any = None
        self._steps = 0

    def fits(self, text: bytes) -> bool:
        """False too where that cannot be told quickly."""
        try:
            value = parse_json(text)
            self._validator = self._validator or self._bounded_validator()
            return bool(self._validator.is_valid(value))
        except Exception:  # a schema that is itself wrong fails in many ways
            return False

    def _bounded_validator(self) -> Any:
        text = json.dumps(self._schema)
        if any(keyword in text for keyword in _PATTERNS):
            self._steps = _MOST_STEPS
            raise TimeoutError
        usual = validators.validator_for(self._schema, Draft202012Validator)
        checks = {name: self._counted(check) for name, check in usual.VALIDATORS.items()}
        bounded = validators.extend(usual, checks)  # type: ignore[no-untyped-call]
        # A named draft would bring the uncounted checks back. The empty registry fetches nothing.
        return bounded(json.loads(text.replace('"$schema":', '"$comment":')), registry=Registry())

    def _counted(self, check: Any) -> Any:
        def step(*arguments: Any) -> Iterator[ValidationError]:
            self._steps += 1
            if self._steps > _MOST_STEPS:
                raise TimeoutError
            yield from check(*arguments) or ()

        return step
