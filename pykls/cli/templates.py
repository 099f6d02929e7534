"""The flags that shape a chat template."""

from pathlib import Path
from typing import Any

import click

from pykls._text import parse_json, read_text
from pykls.chat.template import thinking_switch

_MOST_TEMPLATE_BYTES = 2**20


def read_template(path: Path) -> str:
    if path.is_file() and path.stat().st_size > _MOST_TEMPLATE_BYTES:
        raise ValueError(f"{path} is over the limit of 1 MiB for a chat template")
    template = read_text(path)
    if not template.strip():
        raise ValueError(f"the chat template {path} is empty")
    return template


def given_variables(reasoning: str, variables_json: str | None) -> dict[str, Any]:
    try:
        variables = {} if variables_json is None else parse_json(variables_json)
    except ValueError:
        variables = None
    if not isinstance(variables, dict):
        example = '{"reasoning_effort": "low"}'
        raise click.BadParameter(
            f"it must be a JSON object, such as {example}.", param_hint="'--chat-template-kwargs'"
        )
    return variables if reasoning == "auto" else thinking_switch(reasoning == "on") | variables
