"""Text that is parsed as it arrives. A parser is a generator, which yields to wait for more."""

from bisect import bisect_right
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from regex import Match, Pattern

_Result = TypeVar("_Result")
Parsing = Generator[None, None, _Result]


class MalformedError(Exception):
    """What began as a call is none."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.is_final = False
        self._hidden: list[tuple[int, int]] = []  # control tokens, which no reader gets to see

    def add(self, text: str, is_hidden: bool) -> None:
        if is_hidden:
            self._hidden.append((len(self.text), len(self.text) + len(text)))
        self.text += text

    def visible(self, start: int, end: int) -> str:
        parts = []
        for index in range(self._first_hidden(start), len(self._hidden)):
            hidden_start, hidden_end = self._hidden[index]
            if hidden_start >= end:
                break
            parts.append(self.text[start:hidden_start])
            start = hidden_end
        return "".join(parts) + self.text[start:end]

    def _first_hidden(self, start: int) -> int:
        return bisect_right(self._hidden, start, key=lambda span: span[1])

    def skip_hidden(self) -> bool:
        """Moves past a control token, if only space stands before it."""
        index = self._first_hidden(self.at)
        for start, end in self._hidden[index : index + 1]:
            if not self.text[self.at : start].strip():
                self.at = end
                return True
        return False

    def take(self, pattern: Pattern[str]) -> Parsing[Match[str] | None]:
        """The pattern must not end in something that more text could lengthen."""
        while found := pattern.match(self.text, self.at, partial=not self.is_final):
            if not self._is_unsure(found):
                self.at = found.end()
                return found
            yield
        return None

    def expect(self, pattern: Pattern[str]) -> Parsing[Match[str]]:
        if found := (yield from self.take(pattern)):
            return found
        raise MalformedError

    def take_through(
        self, patterns: Sequence[Pattern[str]], passed: Callable[[str], object]
    ) -> Parsing[Match[str] | None]:
        """The earliest match of any, or None at the end. The text before it is `passed` on."""
        while True:
            text, partial = self.text, not self.is_final
            matches = (pattern.search(text, self.at, partial=partial) for pattern in patterns)
            found = min(filter(None, matches), key=lambda each: each.start(), default=None)
            start = found.start() if found else len(text)
            if visible := self.visible(self.at, start):
                passed(visible)
            self.at = start
            if found and not self._is_unsure(found):
                self.at = found.end()
                return found
            if self.is_final:
                return None
            yield

    def _is_unsure(self, found: Match[str]) -> bool:
        needs_end = found.re.pattern.endswith(r"\Z")
        return not self.is_final and (found.partial or needs_end)
