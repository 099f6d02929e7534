"""Tells the numbers in a request that count something from prices, years, ports and the like."""

import re

TIMES = (
    r"times\b(?! (?:as|more|less|the|table|a |per|\d))|-?mal\b|veces|vezes|fois|volte|keer|razy"
    r"|gånger|раз|[次遍回번]|[x\u00d7](?:[.!:<\n]| [\"'])"
)

_UNITS = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
_TEENS = "sixteen seventeen eighteen nineteen twenty"
_TENS = "thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: value for value, word in enumerate((_UNITS + _TEENS).split(), 1)} | {
    word: 10 * value for value, word in enumerate(_TENS.split(), 3)
}
_MULTIPLIERS = {"dozen": 12, "hundred": 100, "thousand": 1000}
_WORD = "|".join([*_NUMBER_WORDS, *_MULTIPLIERS])
_SPELLED = re.compile(rf"\b(?:{_WORD})(?:(?:[ -]| and )(?:{_WORD})){{0,5}}\b")
_GROUPED = re.compile(r"(?<![\d.,])\d{1,3}(?:(?:,\d{3}){1,2}|[. ]000)(?![\d]|[.,]\d)")

# No part of a price, a decimal, a time, a share or a name.
_INTEGER = re.compile(
    r"(?<![$€£¥\d^])(?<!\d[.,:/])(?:(?<![a-z_])|(?<=[\d\s]x))\d{1,7}(?![\d%]|[.,:/]\d)"
)
_RANGE = re.compile(
    r"(?<![$€£¥\d])(\d{1,7}) ?(?:-|\u2013|\.\.\.?|to|through|thru|until|bis) ?"
    r"(?:[a-z_-]{1,16}|(?:\d{1,3}\.){3})?(\d{1,7})(?![\d%]|[.,:/]\d)"
)
_MEASURE = re.compile(
    r"[ -]?(?:words?|characters?|chars?|tokens?|dollars?|euros?|percent|degrees?|years? old"
    r"|[kmcgt]?[mgb]|miles?|mph)\b"
)
_LEADS_TO_A_COUNT = re.compile(
    r"(?:\b(?:to|until|till|through|below|under|first|top|exactly|least|bis|hasta|até|à|до|write"
    r"|list|me|generate|create|make|print|produce|output|need|want|do|items\W{1,3})"
    r"|[到至]|range\() ?$"
)
_COUNTED = re.compile(r" (?:[\w-]+ ){0,2}\w{2,}s\b|-(?:day|week|month|step|item|row|line)| more\b")
_ENGLISH = re.compile(r"\b(?:the|a|an|of|for|and|with|is|in|on|to|my|it|what|how)\b")
_SENTENCE_END = re.compile(r"[.!?]\s|\n")
_TIMES = re.compile(rf" ?(?:{TIMES})")
_YEARS = range(1900, 2100)
_LARGEST_COUNTED = 1000  # "a town of 50,000 people" asks for none
_LARGEST_DOUBTFUL = 120
_CONTEXT_CHARS = 60


def in_digits(text: str) -> str:
    """With number words, "2k" and thousands separators as plain digits, and ranges with "to"."""
    text = _GROUPED.sub(lambda found: re.sub(r"\D", "", found[0]), _SPELLED.sub(_value, text))
    text = re.sub(r"\bbetween (\S{1,20}) and ", r"\1 to ", text)
    return re.sub(r"\b(\d{1,2})k\b", r"\g<1>000", text)


def _value(spelled: re.Match[str]) -> str:
    value = 0
    for word in re.findall(r"\w+", spelled[0]):
        value = max(value, 1) * _MULTIPLIERS[word] if word in _MULTIPLIERS else value
        value += _NUMBER_WORDS.get(word, 0)
    return str(value)


def read_counts(text: str) -> tuple[list[int], list[int]]:
    """Those that surely count something, and those that may; each from the largest down."""
    sure, doubtful, in_ranges = [], [], set()
    for found in _RANGE.finditer(text):
        in_ranges |= {found.start(1), found.start(2)}
        if not _MEASURE.match(text, found.end()):
            sure.append(abs(int(found[2]) - int(found[1])) + 1)
    for found in _INTEGER.finditer(text):
        value, (start, end) = int(found[0]), found.span()
        if value < 2 or start in in_ranges or _MEASURE.match(text, end):
            continue
        before = _SENTENCE_END.split(text[max(start - _CONTEXT_CHARS, 0) : start])[-1]
        after = _SENTENCE_END.split(text[end : end + _CONTEXT_CHARS])[0]
        is_counted = _COUNTED.match(after) or not _ENGLISH.search(f"{before} {after}")
        is_year = value in _YEARS and value % 100
        if (
            _TIMES.match(text, end)
            or (_LEADS_TO_A_COUNT.search(before) and not is_year)
            or (is_counted and value <= _LARGEST_COUNTED)
        ):
            sure.append(value)
        elif value <= _LARGEST_DOUBTFUL:
            doubtful.append(value)
    return sorted(sure, reverse=True), sorted(doubtful, reverse=True)
