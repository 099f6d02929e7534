"""Says whether an ending of ours leaves JSON that fits the client's schema."""

import json
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from pykls._text import parse_json
from pykls.server.wire.framing import Json

_MOST_STEPS = 20_000
# A regular expression can take for ever, and would stop every other stream.
_PATTERNS = ('"pattern":', '"patternProperties":')


def fits(text: bytes, schema: Json) -> bool:
    """False too where that cannot be told quickly."""
    schema_text = json.dumps(schema)
    if any(keyword in schema_text for keyword in _PATTERNS):
        return False
    steps = 0

    def counted(check: Any) -> Any:
        def step(*arguments: Any) -> Iterator[ValidationError]:
            nonlocal steps
            if (steps := steps + 1) > _MOST_STEPS:
                raise TimeoutError
            yield from check(*arguments) or ()

        return step

    try:
        usual = validators.validator_for(schema, Draft202012Validator)
        checks = {name: counted(check) for name, check in usual.VALIDATORS.items()}
        bounded = validators.extend(usual, checks)  # type: ignore[no-untyped-call]
        # A named draft would bring the uncounted checks back. The empty registry fetches nothing.
        plain = parse_json(schema_text.replace('"$schema":', '"$comment":'))
        return bool(bounded(plain, registry=Registry()).is_valid(parse_json(text)))
    except Exception:  # a schema that is itself wrong fails in many ways
        return False
