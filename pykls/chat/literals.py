"""Reads values as JSON, Python or Gemma spells them, and writes them as JSON as they arrive."""

import json
from collections.abc import Callable

import regex

from pykls.chat.scanner import MalformedError, Parsing, Scanner

MAX_DEPTH = 64
SPACE = r"\s{0,1024}+"  # bounded, since a match that is still open is tried again at each token

_WORDS = {"true": "true", "false": "false", "null": "null"}
_WORDS |= {"True": "true", "False": "false", "None": "null"}
_NUMBER = r"-?(?:0|[1-9][0-9]{0,400}+)(?:\.[0-9]{1,400}+)?(?:[eE][-+]?[0-9]{1,3}+)?"
_SCALAR = regex.compile(rf"{SPACE}({_NUMBER}|{'|'.join(_WORDS)})(?=[\s,\])}}<])")
_BRACKET = regex.compile(rf"{SPACE}([\[{{(])")
_BARE_KEY = regex.compile(rf"{SPACE}([^\s:=,'\"(){{}}\[\]][^\n:=,(){{}}\[\]]{{0,255}}+)(?=[:=])")
_COLON, _COMMA = regex.compile(rf"{SPACE}[:=]"), regex.compile(rf"{SPACE},")
_CLOSERS = {pair[0]: regex.compile(rf"{SPACE}\{pair[1]}") for pair in ("[]", "{}", "()")}
_TAG_AHEAD = regex.compile(rf"(?={SPACE}<[/|\w])")
_BARE_STRING = regex.compile(rf"{SPACE}(\w[^,:<\]}}]{{0,255}}+)(?=[,\]}}])")
_ESCAPE = regex.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|[^uxU])")
_SINGLE, _DOUBLE = regex.compile("'"), regex.compile('"')
# Templates that write Python may leave quotes unescaped, so there a string ends only where it can.
_LOOSE = {
    quote: regex.compile(rf"{quote}(?={SPACE}(?:[:)\]}}]|,{SPACE}(?:[-\d'\"\[{{)]|\w++[=,\]])))")
    for quote in "'\""
}

Write = Callable[[str], object]


def as_json(text: str) -> str:
    """A string's inside."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def whole_literal(text: str) -> str | None:
    """As JSON, if all of the text is one value."""
    scanner, parts = Scanner(), list[str]()
    scanner.text, scanner.is_final = text + "\n", True
    try:
        next(LiteralReader(scanner, parts.append).value(), None)
    except MalformedError:
        return None
    return None if scanner.text[scanner.at :].strip() else "".join(parts)


class LiteralReader:
    def __init__(self, scanner: Scanner, write: Write, quote: str = "") -> None:
        """`quote` is a template's own, within which nothing is escaped."""
        self._scanner, self._write = scanner, write
        quotes = "|".join(map(regex.escape, filter(None, (quote, '"', "'"))))
        self._quote = regex.compile(f"{SPACE}({quotes})")
        self._has_own_quote, self._is_python = bool(quote), False

    def value(self, depth: int = 0) -> Parsing[None]:
        scanner = self._scanner
        if depth > MAX_DEPTH:
            raise MalformedError
        if quote := (yield from scanner.take(self._quote)):
            yield from self._string(quote[1])
        elif bracket := (yield from scanner.take(_BRACKET)):
            is_arguments = bracket[1] == "(" and not depth
            self._is_python |= is_arguments
            yield from self._items(bracket[1], is_arguments or bracket[1] == "{", depth)
        elif word := (yield from scanner.take(_SCALAR)):
            self._write(_WORDS.get(word[1], word[1]))
        elif self._has_own_quote:  # which models forget around a word
            self._write(f'"{as_json((yield from scanner.expect(_BARE_STRING))[1].strip())}"')
        else:
            raise MalformedError

    def _items(self, bracket: str, has_keys: bool, depth: int) -> Parsing[None]:
        scanner, closer, separator = self._scanner, _CLOSERS[bracket], ""
        self._write("{" if has_keys else "[")
        while not (yield from scanner.take(closer)):
            self._write(separator)
            if has_keys:
                yield from self._key()
            yield from self.value(depth + 1)
            separator = ", "
            if not (yield from scanner.take(_COMMA)):
                if not (yield from scanner.take(closer)):
                    yield from scanner.expect(_TAG_AHEAD)  # which ends the call, and so the value
                break
        self._write("}" if has_keys else "]")

    def _key(self) -> Parsing[None]:
        if quote := (yield from self._scanner.take(self._quote)):
            yield from self._string(quote[1])
        else:
            key = (yield from self._scanner.expect(_BARE_KEY))[1]
            self._write(f'"{as_json(key.strip())}"')
        yield from self._scanner.expect(_COLON)
        self._write(": ")

    def _string(self, quote: str) -> Parsing[None]:
        strict = {"'": _SINGLE, '"': _DOUBLE}
        end = (_LOOSE if self._is_python else strict).get(quote)
        ends = (_ESCAPE, end) if end else (regex.compile(regex.escape(quote)),)
        self._write('"')
        while True:
            found = yield from self._scanner.take_through(ends, self._text)
            if found is None:
                raise MalformedError
            if found.re is not _ESCAPE:
                break
            self._escaped(found[0])
        self._write('"')

    def _text(self, text: str) -> None:
        self._write(as_json(text))

    def _escaped(self, escape: str) -> None:
        if escape[1] in '"\\/bfnrtu':
            self._write(escape)
        elif escape[1] in "xU":
            code = int(escape[2:], 16)
            self._write(f"\\u{code:04x}" if 0xD800 <= code < 0xE000 else as_json(chr(code)))
        else:  # an unknown one, as in a regular expression, was meant as it stands
            self._text("'" if escape == "\\'" else escape)
