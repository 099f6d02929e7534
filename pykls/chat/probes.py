"""Messages that make a template show how it writes things, and ways to compare what it wrote."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

Json = dict[str, Any]

# Words that no template has of its own.
SYSTEM, QUESTION, CONTENT, REASONING = "Qsystemq", "Qquestionq", "Qcontentq", "Qreasoningq"
NAME, OTHER_NAME, KEY, OTHER_KEY = "Qnameq", "Qothernameq", "Qkeyq", "Qnumberq"
VALUE, NUMBER = "Qvalueq", 7_407_407
ID = "Qidqidqid"  # Mistral's templates insist on nine characters
OTHER_ID = "Qidqotheq"

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_HOLE = "|".join([NAME, OTHER_NAME, KEY, OTHER_KEY, ID, OTHER_ID])
_TAG = re.compile(rf"<(?:(?!{_HOLE})[^<>\s]){{1,64}}>|\[/?[A-Z][A-Z_ ]{{2,40}}\]|◁[^◁▷]{{1,32}}▷")
_ATOM = re.compile(rf"{_TAG.pattern}|{_HOLE}|(?:(?!{_HOLE})\w)+|\s+|.", re.DOTALL)


def user(text: str = QUESTION) -> Json:
    return {"role": "user", "content": text}


def assistant(content: str = "", reasoning: str = "", calls: Sequence[Json] = ()) -> Json:
    """Each of the calls is given by its arguments."""
    written = [
        {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}
        for identifier, name, arguments in zip(
            (ID, OTHER_ID), (NAME, OTHER_NAME), calls, strict=False
        )
    ]
    parts = {"reasoning_content": reasoning, "tool_calls": written}
    return {"role": "assistant", "content": content} | {k: v for k, v in parts.items() if v}


def tools() -> list[Json]:
    arguments = {KEY: VALUE, OTHER_KEY: NUMBER}
    return tools_for({"name": name, "arguments": arguments} for name in (NAME, OTHER_NAME))


def tools_for(calls: Iterable[Json]) -> list[Json]:
    """Each of the calls has a name and arguments."""
    functions: dict[str, Json] = {}
    for call in calls:
        for key, value in [*call["arguments"].items()] or [("unused", "")]:
            schema = {"type": _KINDS.get(type(value), "object"), "description": "Any."}
            functions.setdefault(call["name"], {})[key] = schema
    return [
        {
            "type": "function",
            "function": {
                "name": name,
                "description": "Any.",
                "parameters": {"type": "object", "properties": properties, "required": []},
            },
        }
        for name, properties in functions.items()
    ]


def atoms(text: str) -> list[str]:
    """Tags, words, runs of space and single signs. Texts are compared in these."""
    return _ATOM.findall(text)


def is_tag(atom: str) -> bool:
    return bool(_TAG.fullmatch(atom))


def has_tag(text: str) -> bool:
    return bool(_TAG.search(text))


def through_first_tag(text: str) -> str:
    found = _TAG.search(text)
    return text[: found.end()] if found else text


def shared_start(one: str, other: str) -> str:
    shared = ""
    for atom, other_atom in zip(atoms(one), atoms(other), strict=False):
        if atom != other_atom:
            break
        shared += atom
    return shared


def beyond(text: str, other: str) -> str:
    """What is left of `text` after the start that it shares with the other."""
    return text[len(shared_start(text, other)) :]


def between(text: str, first: str, second: str) -> str | None:
    """None unless both are there, in this order."""
    inside, found, _ = text.partition(first)[2].partition(second)
    return inside if found else None
