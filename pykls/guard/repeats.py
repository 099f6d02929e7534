"""Reads the end of an answer, where it has had no new word for a while."""

from collections import Counter
from functools import cached_property
from itertools import chain

import regex

from pykls.guard.endings import Text, fence_closer, json_endings, sentence_starts

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]"
_WORD = regex.compile(rf"{_UNSPACED}|[\p{{L}}\p{{M}}]+")
# Things of which no two need be the same, for a list of them to be endless.
_VALUE = regex.compile(r"\d+(?:[.,:/-]\d+)*|[#@]\w+|\p{Extended_Pictographic}")
# Of a list's item or a heading. The last line's may be unfinished.
_MARKER = regex.compile(
    r"(?m)^ *+(?:#+ )?(?:\*\*)?(?:\(?(\d{1,7})[.)](?![\d.])|([-+•*]) |\d+\Z)?[ *]*+"
)
_LETTER = r"[\p{L}\p{M}'\u2019-]"
_PHRASE = regex.compile(
    rf"{_UNSPACED}{{4,}}|(?<!{_LETTER}){_LETTER}++ ++{_LETTER}++(?:(?: ++{_LETTER}++)+|[.!?,])"
)
_CODE = regex.compile(r"[|{}\t]|</|,[A-Za-z]")
_INTRODUCTION_CHARS = 200
_OPENING_BYTES = 48  # of a sentence, by which it is known again
_RECENT_BYTES = 16_384


def words_in(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _is_cycle(text: str) -> bool:
    return text[len(text) // 2 :] in text[:-1]


def _opening(text: Text, start: int) -> bytes:
    """Of the sentence at `start`, less its list marker."""
    end = next(sentence_starts(text, start + 1, start + _OPENING_BYTES), start + _OPENING_BYTES)
    sentence = text[start:end].decode(errors="ignore")
    return _MARKER.sub("", sentence).strip().encode()


def first_echo(text: Text, start: int, onset: int, last: int) -> int | None:
    """The first sentence, from the one at `onset` to `last`, that begins as earlier text does."""
    begun = list(sentence_starts(text, max(onset - _OPENING_BYTES, start), onset))
    for at in chain(begun[-1:], sentence_starts(text, onset + 1, last)):
        if text.find(_opening(text, at), max(at - _RECENT_BYTES, start), at) >= 0:
            return at
    return None


class Repeats:
    """The answer begins at `start`, and has had no new word since `stale_from`."""

    def __init__(self, text: Text, start: int, stale_from: int) -> None:
        self._text, self._start, self._stale_from = text, start, stale_from
        stale = text[stale_from:].decode(errors="ignore")
        self._stale, self._markers = _MARKER.sub("", stale), _MARKER.findall(stale)
        # The first may be the end of a word, and the last unfinished.
        self._words = words_in(_VALUE.sub(" ", self._stale))[1:-1]
        self.is_blank = not text[(stale_from + len(text)) // 2 :].strip()
        self.cycle = self._words[len(self._words) // 2 :]

    @cached_property
    def repetitions(self) -> int:
        """How often the rarest part of its latter half has come."""
        marks = self._words or _VALUE.sub("0", self._stale) or self._text[self._stale_from :]
        counts = Counter(marks)
        return min((counts[each] for each in set(marks[len(marks) // 2 :])), default=0)

    @cached_property
    def is_structured(self) -> bool:
        """It has values that change, or is a table, code or JSON."""
        text, values = self._text, " ".join(_VALUE.findall(self._stale)[:-1])
        is_marked = not _is_cycle(values) or _CODE.search(self._stale)
        is_fenced = is_marked or fence_closer(text[self._start :])
        return bool(is_fenced or json_endings(text, self._start, self._stale_from))

    @property
    def is_prose(self) -> bool:
        """A few words may be labels, unless they go round in a phrase or a numbered list."""
        stale, half = self._stale, self._stale[len(self._stale) // 2 :]
        is_cycle = bool(half.strip()) and _is_cycle(" ".join(self._words) or stale)
        if 2 * sum(map(len, _PHRASE.findall(stale))) > len(stale) and not stale.isupper():
            return (is_cycle or len(set(self.cycle)) > 3) and not self.is_structured
        is_numbered = any(number for number, _ in self._markers)
        is_babble = is_numbered or not any(mark in half for mark in " ,\n")
        return is_cycle and is_babble and not (_VALUE.search(half) or self.is_structured)

    @cached_property
    def open_the_answer(self) -> bool:
        """With at most a few words to introduce them, as when they are the task itself."""
        before = self._text[self._start : self._stale_from].decode(errors="ignore")
        lines, known = before.replace(":", "\n").strip().split("\n"), set(self._words)
        others = [line for line in lines if not known.issuperset(words_in(line))]
        is_short = sum(map(len, others)) <= _INTRODUCTION_CHARS and lines[-1] not in others
        return is_short and not any(map(any, _MARKER.findall("\n".join(others))))

    @cached_property
    def item(self) -> int | None:
        """How far a list has got, if the repeats are its items."""
        numbers = [int(number) for number, _ in self._markers if number]
        return numbers[-1] if numbers else sum(bool(bullet) for _, bullet in self._markers) or None

    @property
    def are_sentences(self) -> bool:
        return any(sentence_starts(self._text, self._stale_from, len(self._text)))
