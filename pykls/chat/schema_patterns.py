"""JSON Schema's regular expressions in llguidance's dialect, which has no lookahead."""

import re

MAX_CHARS_AHEAD = 1000  # of a pattern with a lookahead
MAX_WORD = 48  # each character nests a group, and llguidance limits their depth

_PART = re.compile(r"\[\^?(?:\\.|[^]\\])+\]|\\[pPxu]\{\w+\}|\\.|\{(?:\d+,?\d*|,\d+)\}|.", re.DOTALL)
_MEMBER = re.compile(r"\\.|[\[&~]|(?<=-)-", re.DOTALL)
# llguidance's classes hold all of Unicode's digits, letters and spaces, and JSON Schema's do not.
_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_", r"\s": r" \t\n\r"}
_ALL_SPACE = r"\s\x1c-\x1f\uFEFF"
_OTHERS = {".": r"[^\n\r\u2028\u2029]", r"\S": f"[^{_ALL_SPACE}]", "{": r"\{"}
_OTHERS |= {r"\Z": "$", r"\<": "<", r"\>": ">"}
_UNSUPPORTED = re.compile(r"\(\?<?[=!]|\(\?P=|\\[1-9bBk]")
_SINGLE = re.compile(r"\[.+\]|\\[dwsDWSnrt\W_]|[^\\.^$|()*+?]", re.DOTALL)
_REST = r"[\s\S]*"


class UnenforceableError(ValueError):
    """The schema is sound, but we have no grammar for it."""


def without_lookaheads(pattern: str, is_narrow: bool) -> list[str]:
    """A string that matches all of these matches the pattern. Only a lookahead makes several."""
    parts, ahead = _PART.findall(pattern), list[str]()
    at = int(parts[:1] == ["^"])
    while parts[at : at + 3] in (["(", "?", "="], ["(", "?", "!"]):
        if len(pattern) > MAX_CHARS_AHEAD:
            raise _refusal(f"a lookahead and over {MAX_CHARS_AHEAD:,} characters")
        options, end = _alternatives(parts, at + 3)
        if parts[at + 2] == "=":
            ahead.append(in_dialect("|".join(f"^{''.join(each)}" for each in options), False))
        else:
            ahead += [_unlike(word) for each in options for word in _words(each)]
        at = end
    if ahead:
        end_of_string = "$" if is_narrow and not {"^", "$"} & set(parts) else ""
        pattern = f"^(?:{''.join(parts[at:])}){end_of_string}"
    return [in_dialect(pattern, is_narrow), *ahead]


def in_dialect(pattern: str, is_narrow: bool) -> str:
    for part in _PART.finditer(pattern):
        if found := _UNSUPPORTED.match(pattern, part.start()):
            raise _refusal(f"{found[0]} at that place")
    parts = _PART.findall(pattern)
    text = "".join(map(_part, parts))
    return f"^(?:{text})$" if is_narrow and not {"^", "$"} & set(parts) else text


def _refusal(what: str) -> UnenforceableError:
    return UnenforceableError(f"a pattern in the JSON schema cannot be enforced with {what}")


def _alternatives(parts: list[str], start: int) -> tuple[list[list[str]], int]:
    """Those of the group whose inside starts there, and the place after it."""
    options, depth = [list[str]()], 0
    for at in range(start, len(parts)):
        depth += (parts[at] == "(") - (parts[at] == ")")
        if depth < 0:
            return options, at + 1
        if parts[at] == "|" and not depth:
            options.append([])
        elif parts[at] != "^" or options[-1]:  # we are at the start anyway
            options[-1].append(parts[at])
    raise ValueError("a pattern in the JSON schema has an unclosed group")


def _words(parts: list[str]) -> list[list[str]]:
    """Spells out `(a|b)$` as `a$` and `b$`."""
    if parts[:1] != ["("]:
        return [parts]
    options, end = _alternatives(parts, 3 if parts[1:3] == ["?", ":"] else 1)
    return [each + parts[end:] for each in options] if parts[end:] in ([], ["$"]) else [parts]


def _unlike(parts: list[str]) -> str:
    """A pattern for strings that do not start with a match of `abc`, `abc$`, `a*$` or `.*abc`."""
    is_anywhere, is_whole = parts[:2] == [".", "*"], parts[-1:] == ["$"]
    is_run = parts[1:] == ["*", "$"]
    word = parts[:1] if is_run else parts[2 * is_anywhere : len(parts) - is_whole]
    is_simple = len(word) <= MAX_WORD and all(map(_SINGLE.fullmatch, word))
    if not is_simple or (is_anywhere and is_whole) or not (word or is_whole):
        raise _refusal(f"the lookahead (?!{''.join(parts):.80})")
    if is_run:  # in Python, $ also matches before a last line feed
        return rf"[{_other(word[0])}&&[^\n]]"
    if is_anywhere:  # each start of the word breaks off, before another one begins
        free, broken, cut = _other(word[0]), r"[^\s\S]", ""
        for each in reversed(word[1:]):
            same = f"[{_same(each)}&&{free}]"
            broken = f"(?:[{_other(each)}&&{free}]|{same}{broken})"
        for at, each in reversed(list(enumerate(word[:-1]))):
            cut = f"(?:[{_same(each)}&&{free}]{cut})?" if at else f"(?:{_same(each)}{cut})?"
        return f"^(?:{free}|{_same(word[0])}{broken})*{cut}$"
    text = rf"[^\n]{_REST}" if is_whole else r"[^\s\S]"
    for each in reversed(word):
        text = f"(?:|{_other(each)}{_REST}|{_same(each)}{text})"
    return f"^{text}$"


def _same(part: str) -> str:
    """As a class."""
    return _part(part if part[0] == "[" and part[1:] else f"[{part}]")


def _other(part: str) -> str:
    """The class of characters that it matches in no dialect."""
    if part in (r"\D", r"\W", r"\S"):
        return _same(part.lower())
    inside = part[1:-1] if part[0] == "[" and part[1:] else part
    members = re.sub(r"^\^", r"\\^", inside[1:])
    return _part(f"[{members}]" if inside[0] == "^" else f"[^{inside}]")


def _part(part: str) -> str:
    part = f"[{part}]" if part.startswith((r"\p{", r"\P{")) else part
    if part.startswith("[") and len(part) > 2:
        classes = {r"\s": _ALL_SPACE} if part[1] == "^" else _CLASSES

        def member(found: re.Match[str]) -> str:
            text = found[0] if len(found[0]) > 1 else "\\" + found[0]
            return classes.get(text, text[1] if text[1] in "<>" else text)

        # A hyphen beside a class is no range.
        inside = re.sub(r"(?<=\\[dws])-|(?<!\\)-(?=\\[dws])", r"\\-", part[1:-1])
        # With all control characters in a class, llguidance would also allow " and \.
        return rf"[[{_MEMBER.sub(member, inside)}]&&[^\x00]]"
    if part.startswith("{,"):
        return "{0" + part[1:]
    return f"[{_CLASSES[part]}]" if part in _CLASSES else _OTHERS.get(part, part)
