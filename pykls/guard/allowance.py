"""How much repetition a prompt asks for."""

import re
from collections import Counter
from dataclasses import dataclass

from pykls.guard.counts import TIMES, in_digits, read_counts

_READ_BYTES = 16_384  # from each end of the prompt
_EDGE_CHARS = 400  # at a turn's ends, all is request. In between, that takes a verb
_FEWEST_ITEMS = 4
_FEWEST_NAMED = 6
_FEWEST_GIVEN = 10  # a chat template alone has a few lines
_FEWEST_LINES = 20
_SHORTEST_LINE = 6
_COPIES_IF_UNSAID = 300  # of the user's own words
_DOUBTFUL_COPIES = 30
_CHORUSES = 12

_USER_TURN = re.compile(r"[>\n]user\b[\n:<|\uff5c]|<[|\uff5c]user[|\uff5c]>|\[inst\]")
_FOLLOW_UP = re.compile(r"\b(?:more|again|same|continue|go on|another|instead|rest|now)\b")
_ASKING = re.compile(
    r"\b(?:write|list|give|generate|create|make|count|print|repeat|say|sing|produce|show|output"
    r"|need|want|return|provide|draft|fill|add|enumerate|minitems)\b(?:[^.!?\n]|\.\d){0,200}"
)
_COPIES = re.compile(
    r"\b(?:repeat\w*|repet\w*|répét\w*|répèt\w*|wiederhol\w*|ripet\w*|повтор\w*|copies|identical"
    r"|over and over|again and again|(?:write|do|me|my|punishment|detention) lines|chant|mantra)\b"
    rf"|(?:\d|(?<!how )many|several|multiple|[百千十]) ?(?:{TIMES})"
    r"|\b(?:veces|vezes|fois|volte|keer|razy|gånger)\b|[a-z\"'] [x\u00d7] ?\d+[.!<\n]"
    r"|(?:fünf|sechs|sieben|acht|neun|zehn|zwölf|zig|ßig|hundert|tausend) ?mal\b"
    r"|(?:ть|сто|сот|сят|сорок|тысячу) раз|重复|繰り返|반복"
)
_NO_COPIES = re.compile(r"(?:not|n't|never|without|avoid|no) (?:\w+ )?repe(?:at|tit)\w*")
_SONG = re.compile(r"\b(?:songs?|sing|lyrics|chorus|refrain|shanty|lullaby|nursery|hymn|carol)\b")
_DISTINCT = re.compile(
    r"\d (?:\w+ ){0,2}(?:ideas|ways|reasons|tips|suggestions|facts|things|names|examples)\b"
    r"|\b(?:different|distinct|unique)\b"
)
_TEMPLATE = re.compile(r"\b(?:each|every|start\w*|begin\w*|form|format|template|same)\b")
_EVERY = re.compile(
    r"\b(?:list|write|give|print|show|generate|enumerate|output|name|check|label|rate|grade|for|of"
    r"|with|from) (?:\w+ )?(?:all|every|each)\b|\b1 (?:line|row|rule|entry|item) per\b"
    r"|\b(?:every|each) (?:year|month|week|day|hour|minute|second)"
    r"|\b(?:alle|tous|toutes|todos|todas|tutti|все)\b|所有"
)
_NESTED = re.compile(r"\d ?(?:x|\u00d7|by) ?\d|\d \w+ (?:of|with|by|and) \d|\b(?:each|every|per)\b")
_IMPLIED = {
    200: re.compile(r"\b(?:sample|dummy|mock|fake|test|random|seed) (?:\w+ ){0,2}data"),
    400: re.compile(
        r"calend[ae]r|kalender|schedule|timetable|amorti[sz]|bottles of|\b(\w{3,9})[ -]by[ -]\1\b"
        r"|(?:times|multiplication|ascii|conversion|lookup) (?:table|chart)"
        r"|(?:days|dates|weeks) (?:of|in)\b"
    ),
    1000: _EVERY,
}
# The numbers in a sum or a question of fact count nothing in its answer.
_QUESTION = re.compile(
    r"\b(?:how (?:many|much|long|far|old)|what(?: is|'s| was| will| would| could)|why|which"
    r"|find|calculate|solve|compute|express|explain)\b"
)
_LISTING = re.compile(
    r"\b(?:list|table|count|print|output|enumerate|for each|for every|json|csv)\b"
)


@dataclass(frozen=True)
class Allowance:
    items: int = 0  # how many alike items are asked for
    copies: int = 0  # how often the very same item is
    own_copies: int = 0  # the same, for words that the prompt holds
    wants_distinct: bool = False
    is_short_question: bool = False  # whose answer has no call to repeat anything
    # What may also be meant. The model gets this long to end by itself.
    most_items: int = 0
    differing_items: int = 0  # as in "all of them": so many, if no two are the same
    given_items: int = 0  # numbers or lines, for each of which an answer may have a value
    text: str = ""  # the part of the prompt that was read, in lower case

    @property
    def most_differing(self) -> int:
        """How many items may be meant, if no two are the same."""
        return max(self.most_items, self.differing_items, self.given_items)


def read_allowance(prompt: bytes) -> Allowance:
    ends = prompt[:_READ_BYTES], prompt[_READ_BYTES:][-_READ_BYTES:]
    text = b"\n".join(ends).decode(errors="ignore").lower()
    turns = _request(text)
    request, asks = "\n".join(turns), "\n".join(map(_asks, turns))
    asks = in_digits(_NO_COPIES.sub("different", asks))
    sure, doubtful = read_counts(asks)
    implied = max((count for count, words in _IMPLIED.items() if words.search(asks)), default=0)
    wants_copies = bool(_COPIES.search(asks))
    has_lines = request.count("\n") > _FEWEST_LINES
    is_question = bool(_QUESTION.search(asks)) and not (wants_copies or _LISTING.search(asks))
    if is_question:
        sure, doubtful, implied = [], sure, 0

    # A text that repeats itself may be copied or translated.
    lines = Counter(line for line in re.split(r"[\n.!?]\s*", request) if len(line) > _SHORTEST_LINE)
    copies = max(lines.values(), default=0)
    copies = copies if copies >= _FEWEST_ITEMS else 0
    copies = max(copies, sure[0] if sure and wants_copies else 0)
    if _EVERY.search(asks) and has_lines:  # a verdict on each line
        copies = max(copies, request.count("\n"))
    copies = max(copies, _CHORUSES if _SONG.search(asks) and not is_question else 0)
    items = sum(sure[:2]) if sure[:1] >= [_FEWEST_ITEMS] else 0
    # Rows of columns, days of weeks; or one item for each thing that is named.
    first, second, *_ = [*sorted(sure + doubtful, reverse=True), 0, 0]
    named = max(sentence.count(",") + 2 for sentence in re.split(r"[.!?\n]\s", asks))
    doubts = (
        first * (max(second, 1) if _NESTED.search(asks) else 1),
        named * (named >= _FEWEST_NAMED),
    )
    given = max(len(re.findall(rb"\d+", prompt)), prompt.count(b"\n"), prompt.count(b","))
    return Allowance(
        items=max(items, copies),
        copies=copies,
        own_copies=(copies if sure else _COPIES_IF_UNSAID) * wants_copies,
        wants_distinct=not (copies or wants_copies)
        and bool(_DISTINCT.search(asks))
        and not _TEMPLATE.search(asks),
        is_short_question=is_question and not has_lines,
        most_items=max(items, copies, *doubts, _DOUBTFUL_COPIES * wants_copies),
        differing_items=implied,
        given_items=given if given >= _FEWEST_GIVEN else 0,
        text=" ".join(text.split()),
    )


def _asks(turn: str) -> str:
    """Less any document that was pasted into it."""
    head, rest = turn[:_EDGE_CHARS], turn[_EDGE_CHARS:]
    if len(rest) <= _EDGE_CHARS:
        return turn
    return "\n".join([head, *_ASKING.findall(rest[:-_EDGE_CHARS]), rest[-_EDGE_CHARS:]])


def _request(text: str) -> list[str]:
    """The system prompt and the user's last turn, with the turn before if it follows on."""
    system, *turns = _USER_TURN.split(text)
    follows_on = turns and len(turns[-1]) < _EDGE_CHARS and _FOLLOW_UP.search(turns[-1])
    earlier = [turn[:_EDGE_CHARS].partition("<")[0] for turn in turns[-2:-1] if follows_on]
    return [system, *earlier, *turns[-1:]]
