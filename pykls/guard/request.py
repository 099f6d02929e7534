"""What the user asks for, as far as that can be told with no list of words."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

import regex

from pykls.guard.calls import CallKey, call_key
from pykls.guard.repeats import words_in

PROMPT = "prompt"  # the role of a completion's, all of which counts as the request

_NUMBER = regex.compile(r"(?<!\d)(?:\d{1,3}[,. ]\d{3}|\d{1,6})(?!\d)")
# In a JSON schema, or in GBNF.
_BOUND = regex.compile(r'(?:"m(?:in|ax)(?:Items|Length|Properties)": *|\{(?:\d*,)?)(\d{1,9})')
# An id, a timing or a counter. A percentage tells of progress.
_NOISE = regex.compile(r"(?<!\w)[^\W\d]*+\d[\w.:-]*+(?!%)")


def text_in(content: Any) -> str:
    """A message's content is a string or a list of blocks."""
    if isinstance(content, list):
        blocks = (each for each in content if isinstance(each, Mapping))
        return "\n".join(text_in(each.get("text") or each.get("content")) for each in blocks)
    return content if isinstance(content, str) else ""


class UserRequest:
    """From messages in OpenAI's format. Little is read before the guard has a suspicion."""

    def __init__(self, messages: Iterable[Any], grammar: str = "", parallel_calls: bool = True):
        said = [each for each in messages if isinstance(each, Mapping)]
        turns = [at for at, each in enumerate(said) if each.get("role") in ("user", PROMPT)]
        self._since = said[turns[-1] :] if turns else []
        self.is_completion = any(said[at]["role"] == PROMPT for at in turns[-1:])
        self._grammar, self.parallel_calls = grammar, parallel_calls
        self.system = "\n".join(
            text_in(each.get("content"))
            for each in said
            if each.get("role") in ("system", "developer")
        )
        texts = (text_in(said[at].get("content")) for at in turns[-2:])
        *_, self.earlier, self.text = "", "", *texts

    @cached_property
    def numbers(self) -> list[int]:
        """From the largest down. Any of them may be a count."""
        found = _NUMBER.findall(f"{self.system}\n{self.text}")
        return sorted((int("".join(filter(str.isdecimal, each))) for each in found), reverse=True)

    @property
    def count(self) -> int:
        return max(self.numbers, default=0)

    @property
    def most_items(self) -> int:
        """That the numbers may call for, as with rows of columns."""
        return self.count * max([2, *self.numbers[1:2]])

    @cached_property
    def given_items(self) -> int:
        """A schema's bound, or the lines that were handed in, each of which may need an item."""
        lines = sum(text_in(each.get("content")).count("\n") for each in self._since)
        return max([lines, *map(int, _BOUND.findall(self._grammar))])

    def holds(self, cycle: list[str]) -> bool:
        """Whether these words go round a passage of the user's own."""
        pairs = set(pairwise(cycle)) - self._pairs
        return len(pairs) <= 1 and set() < set(cycle) <= {word for word, _ in self._pairs}

    @cached_property
    def _pairs(self) -> set[tuple[str, str]]:
        return set(pairwise([*words_in(f"{self.system}\n{self.earlier}\n{self.text}"), ""]))

    def fruitless_calls(self, key: CallKey) -> tuple[int, int]:
        """Since the agent last got anywhere: those with this very result, and numbers apart."""
        results = self._since_progress.get(_plain(key), [])
        own = [result for each, result in results if each == key]
        return own.count(own[-1]) if own else 0, len(results)

    @cached_property
    def _since_progress(self) -> dict[CallKey, list[tuple[CallKey, str]]]:
        seen, found = set[object](), dict[CallKey, list[tuple[CallKey, str]]]()
        for key, result in self._results():
            # Where the call and its result both change, each number may well be data.
            views = {(key, _NOISE.sub("#", result)), (_plain(key), result)}
            if seen.isdisjoint(views):
                found.clear()
            seen |= views
            found.setdefault(_plain(key), []).append((key, result))
        return found

    def _results(self) -> Iterator[tuple[CallKey, str]]:
        waiting: list[tuple[object, CallKey]] = []
        for message in self._since:
            if message.get("role") == "assistant":
                calls = message.get("tool_calls") or [{"function": message.get("function_call")}]
                waiting = [
                    (call.get("id"), call_key(function.get("name"), function.get("arguments")))
                    for call in (calls if isinstance(calls, list) else ())
                    if isinstance(call, Mapping)
                    and isinstance(function := call.get("function"), Mapping)
                ]
            elif waiting:
                identifiers, wanted = [each for each, _ in waiting], message.get("tool_call_id")
                _, key = waiting.pop(identifiers.index(wanted) if wanted in identifiers else 0)
                yield key, text_in(message.get("content"))


def _plain(key: CallKey) -> CallKey:
    return key[0], _NOISE.sub("#", key[1])
