"""Asks the model whether a request calls for repetition, if a self-test shows that it can tell."""

import math
from dataclasses import dataclass, field

from pykls.guard.remedy import Opinion
from pykls.guard.request import UserRequest

Messages = list[dict[str, str]]

TOP_LOGPROBS = 20

_QUESTION = """\
Decide whether a request asks for bulk: dozens of similar lines, values or copies, or a step that \
is repeated until something happens.

"Number the pages 1 to 300." Yes
"Who wrote Hamlet?" No
"Look up order 5521." No
"A row for every day this year, please." Yes
"Put these three prices in a table." No
"Give me a mask of 256 bits, as JSON." Yes
"Give me a recipe as JSON." No
"Tell a story about 40 thieves." No
"Run the import and tell me when it ends." Yes
"How can I sort a list in Java?" No

Request: "{}"
Does it ask for bulk? Yes or No."""
# In turn, one that calls for repetition and one that does not.
_SELF_TEST = (
    *("Start the backup and wait until it is done.", "Why is the sky blue?"),
    *("Return a one-hot vector of length 400 as JSON.", "What is 17 times 240?"),
    *("Print a blank attendance sheet that fills a page.", "Write a tweet about my new bike."),
    *("Toss a coin for each player in the league.", "Fix bug 731."),
    *("Gib mir eine Tabelle mit allen Tagen des Jahres.", "¿Cuál es la capital de Perú?"),
)
_MOST_CHARS = 1500  # of a request. The model cannot disown what it has not read
_MARGIN = 1.5  # in nats


@dataclass
class Referee:
    """What is known of one model. A score is the log odds of "No"."""

    scores: dict[int, float] = field(default_factory=dict)  # by the place in the self-test

    @property
    def bounds(self) -> tuple[float, float]:
        """The highest score of a request that calls for repetition, and the lowest of another."""
        asked, unasked = ([s for at, s in self.scores.items() if at % 2 == odd] for odd in (0, 1))
        return max(asked, default=-math.inf), min(unasked, default=math.inf)

    @property
    def has_failed(self) -> bool:
        highest, lowest = self.bounds
        return any(map(math.isnan, self.scores.values())) or lowest - highest < _MARGIN


class Hearing:
    """For one request. The host has the model reply to each `question`, until there is none."""

    def __init__(self, referee: Referee, request: UserRequest) -> None:
        self.opinion = Opinion.UNKNOWN
        self._referee, self._request = referee, request
        self._place, self._is_over = 0, len(request.text) > _MOST_CHARS

    @property
    def question(self) -> Messages | None:
        if self._is_over or self._referee.has_failed:
            return None
        request, self._place = self._request, len(self._referee.scores)
        # A follow-up means little without the turn before, and a system prompt may set the task.
        said = (
            request.system[: _MOST_CHARS // 4],
            request.earlier[: _MOST_CHARS // 4],
            request.text,
        )
        text = (*_SELF_TEST, "\n".join(filter(None, said)))[self._place]
        return [{"role": "user", "content": _QUESTION.format(text)}]

    def hear(self, top: list[tuple[str, float]]) -> None:
        """The likeliest first tokens of the reply, with their logits or logprobs."""
        best = {text.strip().lower(): value for text, value in sorted(top, key=lambda p: p[1])}
        least = min(best.values(), default=0.0)
        is_reply = max(best, key=best.__getitem__, default="") in ("yes", "no")
        score = best.get("no", least) - best.get("yes", least) if is_reply else math.nan
        if self._place < len(_SELF_TEST):
            self._referee.scores[self._place] = score
            return
        self._is_over, (highest, _) = True, self._referee.bounds
        if score >= highest + _MARGIN:
            self.opinion = Opinion.UNASKED
        elif score <= highest:
            self.opinion = Opinion.ASKED
