"""Regular expressions, in the few forms that llama-cpp-python's converter gets right.

It knows no `\\d`, never returns from a bare `]`, and lets `.` end the JSON string.
"""

import json
import re

from pykls.server.errors import ApiError

MAX_REQUIRED_REPEATS = 2000
_MAX_CHARS = 2000
_PART = re.compile(
    r"""(?P<repeat>[*+?]|\{\d+(?:,\d*)?\}|\{,\d+\})\??
    |\[(?P<negated>\^?)(?P<members>(?:\\.|[^]\\])+)\]
    |\(\?:|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.|.""",
    re.VERBOSE | re.DOTALL,
)
_MEMBER = re.compile(r"\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.|.", re.DOTALL)
_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_", r"\s": " "}
_CONTROLS = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}
# Without its anchors a pattern must match the whole string, which satisfies it as well.
_STRUCTURE = {"(": "(", "(?:": "(", ")": ")", "|": "|", "^": "", "$": ""}
NEEDS_ESCAPE = r'"\\\x00-\x1F'


def simplified(pattern: str) -> tuple[str, int]:
    """A pattern for the JSON spelling of strings that match, and its size, repeats included."""
    if len(pattern) > _MAX_CHARS:
        raise ApiError(400, f"a pattern may have {_MAX_CHARS:,} characters")
    parts = list(_PART.finditer(pattern))
    counts = (re.findall(r"\d+", part["repeat"] or "") for part in parts)
    repeats = sum(max(map(int, each), default=0) for each in counts)
    if repeats > MAX_REQUIRED_REPEATS:
        raise ApiError(400, f"a pattern may count up to {MAX_REQUIRED_REPEATS:,} repeats")
    return f"^({''.join(map(_part, parts))})$", len(parts) + repeats


def _part(part: re.Match[str]) -> str:
    text = part[0]
    if part["repeat"]:
        return part["repeat"]
    if part["members"]:
        return _class(_MEMBER.findall(part["members"]), is_negated=bool(part["negated"]))
    if text in _STRUCTURE:
        return _STRUCTURE[text]
    if text == "[":
        raise ApiError(400, "a [ in a pattern is never closed")
    if text == ".":
        return _class([], is_negated=True)
    if text.lower() in _CLASSES:
        return _class([text.lower()], is_negated=text.isupper())
    spelled = json.dumps(_character(text), ensure_ascii=False)[1:-1]
    return f"({''.join(f'[{_code(each)}]' for each in spelled)})"


def _class(members: list[str], is_negated: bool) -> str:
    inside = ""
    for at, member in enumerate(members):
        is_range = member == "-" and 0 < at < len(members) - 1
        if is_range and not _CLASSES.keys() & {members[at - 1], members[at + 1]}:
            inside += "-"
        else:
            inside += _CLASSES.get(member) or _code(_character(member))
    return f"[^{inside}{NEEDS_ESCAPE}]" if is_negated else f"[{inside}]"


def _character(text: str) -> str:
    if len(text) > 2:
        return chr(int(text[2:], 16))
    if len(text) == 2 and text[1].isalnum() and text not in _CONTROLS:
        raise ApiError(400, f"{text} in a pattern is not supported")
    return _CONTROLS.get(text, text[-1])


def _code(character: str) -> str:
    return f"\\U{ord(character):08X}"
