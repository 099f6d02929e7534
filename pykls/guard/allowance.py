"""How much repetition a prompt asks for."""

import re
from dataclasses import dataclass

_READ_BYTES = 16_384  # from each end of the prompt
# A number this near the end is taken for a count, in any language. Others need a verb.
_LAST_CHARS = 400
_COPIES_IF_UNSAID = 100
_CHORUSES = 12

_UNITS = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
_TEENS = "sixteen seventeen eighteen nineteen twenty"
_TENS = "thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: value for value, word in enumerate((_UNITS + _TEENS).split(), 1)} | {
    word: 10 * value for value, word in enumerate(_TENS.split(), 3)
}
_MULTIPLIERS = {"dozen": 12, "hundred": 100, "thousand": 1000}
_WORD = "|".join([*_NUMBER_WORDS, *_MULTIPLIERS])
_SPELLED = re.compile(rf"\b(?:{_WORD})(?:(?:[ -]| and )(?:{_WORD})){{0,5}}\b")

# No part of a price, a decimal, a time, a share or a name.
_INTEGER = r"(?<![$€£¥\d^])(?<!\d[.,:/])(\d{1,3}(?:,\d{3}){1,2}|\d{1,7})(?![\d%]|[.,:/]\d)"
_COUNT = re.compile(rf"(?:(?<![a-z_])|(?<=[\d\s]x)){_INTEGER}")
_RANGE = re.compile(
    rf"{_INTEGER} ?(?:-|\u2013|\.\.\.?|to|through|thru|until|and) ?[a-z_.-]{{0,16}}{_INTEGER}"
)
_MEASURE = re.compile(
    r"[ -]?(?:words?|characters?|chars?|tokens?|dollars?|euros?|percent|degrees?|years? old"
    r"|[kmcgt]?[mgb]|miles?|mph)\b"
)
_YEARS = range(1900, 2100)
_ASKING = re.compile(
    r"\b(?:write|list|give|generate|create|make|count|print|repeat|say|sing|produce|show|output"
    r"|need|want|return|provide|draft|fill|add|enumerate|minitems)\b[^.!?\n]{0,200}"
)
_COPIES = re.compile(
    r"\b(?:repeat\w*|repet\w*|répét\w*|répèt\w*|wiederhol\w*|ripet\w*|повтор\w*|copies|identical"
    r"|over and over|again and again|(?:write|do|me|my|punishment|detention) lines|chant|mantra"
    r"|mal|veces|vezes|fois|volte|keer|razy|gånger|раза?)\b"
    r"|(?:\d|(?<!how )many|several|multiple) ?times\b(?! (?:as|more|less|the|table|a |per|\d))"
    r"|\d ?[x\u00d7](?:[.!:<\n]| [\"'])|[a-z\"'] [x\u00d7] ?\d+[.!<\n]"
    r"|重复|繰り返|반복|\d ?[次遍回번]"
)
_NO_COPIES = re.compile(r"(?:not|n't|never|without|avoid|no) (?:\w+ )?repe(?:at|tit)\w*")
_SONG = re.compile(r"\b(?:songs?|sing|lyrics|chorus|refrain|shanty|lullaby|rhyme|hymn|carol)\b")
_DISTINCT = re.compile(
    r"\d (?:\w+ ){0,2}(?:ideas|ways|reasons|tips|suggestions|facts|things|names|examples)\b"
    r"|\b(?:different|distinct|unique)\b"
)
_IMPLIED = {
    200: re.compile(r"\b(?:sample|dummy|mock|fake|test|random|seed) (?:\w+ ){0,2}data"),
    366: re.compile(
        r"calend[ae]r|kalender|schedule|timetable|amorti[sz]|\bdaily\b|(?:each|every|all the) "
        r"\w*(?:day|date|week|hour|minute)|(?:days|dates|weeks) (?:of|in)\b"
    ),
    400: re.compile(r"(?:times|multiplication|truth|ascii|conversion) (?:table|chart)|bottles of"),
}
# The numbers in a sum or a question of fact count nothing in its answer.
_QUESTION = re.compile(
    r"\b(?:how (?:many|much|long|far|old)|what(?: is|'s| was| will| would| could)|why|which"
    r"|find|calculate|solve|compute|express|explain)\b"
)
_LISTING = re.compile(r"\b(?:list|table|count|print|enumerate|for each|for every|json|csv)\b")
_FEWEST_ITEMS = 4
_FEWEST_NAMED = 6


@dataclass(frozen=True)
class Allowance:
    items: int = 0  # how many alike items are asked for
    copies: int = 0  # how often the very same item is
    wants_distinct: bool = False
    # What may also be meant. The model gets this long to end by itself.
    most_items: int = 0
    given_items: int = 0  # numbers or lines, for each of which an answer may have a value
    text: str = ""  # the part of the prompt that was read, in lower case


def read_allowance(prompt: bytes) -> Allowance:
    ends = prompt[:_READ_BYTES], prompt[_READ_BYTES:][-_READ_BYTES:]
    text = b"\n".join(ends).decode(errors="ignore").lower()
    asks = "\n".join([*_ASKING.findall(text), text[-_LAST_CHARS:]])
    asks = _SPELLED.sub(_in_digits, _NO_COPIES.sub("different", asks))
    counts = sorted(_counts(asks), reverse=True)
    implied = [count for count, pattern in _IMPLIED.items() if pattern.search(asks)]
    items = max(counts[:1] + implied, default=0)
    is_meant = items >= _FEWEST_ITEMS and (_LISTING.search(asks) or not _QUESTION.search(asks))
    copies = (counts[0] if counts else _COPIES_IF_UNSAID) if _COPIES.search(asks) else 0
    if _SONG.search(asks):
        copies = max(copies, _CHORUSES)
    # Rows of columns, days of weeks; or one item for each thing that is named.
    nested = counts[0] * counts[1] if len(counts) > 1 else 0
    named = max(sentence.count(",") + 2 for sentence in re.split(r"[.!?\n]\s", asks))
    return Allowance(
        items=max(items if is_meant else 0, copies),
        copies=copies,
        wants_distinct=not copies and bool(_DISTINCT.search(asks)),
        most_items=max(items, copies, nested, named if named >= _FEWEST_NAMED else 0),
        given_items=max(len(re.findall(rb"\d+", prompt)), prompt.count(b"\n"), prompt.count(b",")),
        text=" ".join(text.split()),
    )


def _in_digits(spelled: re.Match[str]) -> str:
    value = 0
    for word in re.findall(r"\w+", spelled[0]):
        value = max(value, 1) * _MULTIPLIERS[word] if word in _MULTIPLIERS else value
        value += _NUMBER_WORDS.get(word, 0)
    return str(value)


def _counts(text: str) -> set[int]:
    counts = set()
    for found in _RANGE.finditer(text):
        first, last = (int(each.replace(",", "")) for each in found.groups())
        if not _MEASURE.match(text, found.end()):
            counts.add(abs(last - first) + 1)
    for found in _COUNT.finditer(text):
        value = int(found[1].replace(",", ""))
        is_year = value in _YEARS and not (value % 100 == 0 and text[found.end() :][:1] == " ")
        if not is_year and not _MEASURE.match(text, found.end()):
            counts.add(value)
    return counts - {0, 1}
