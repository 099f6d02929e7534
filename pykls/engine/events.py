"""What a caller learns about an answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Text:
    """Append this to the answer."""

    text: str


@dataclass(frozen=True)
class Retract:
    """Remove this many characters (code points) from the end of the answer."""

    chars: int


@dataclass(frozen=True)
class Alarm:
    """We stepped in when the answer was `position` tokens long, and kept `rewound_to` of them.

    `remedy` is "resample", "marker", "close_reasoning", "conclude", "close", "drop_calls",
    "wrap_up", "give_up", or "none" if the guard let it pass. `rule` says why. More may come.
    """

    position: int
    rewound_to: int
    remedy: str
    rule: str = field(default="", compare=False)


@dataclass(frozen=True)
class Report:
    """Everything that pykls did to one answer.

    `decoded_tokens` less `discarded_tokens` is the length of the answer; both count what the model
    read on the side. `stop_cause` is "eos", "stop", "calls_dropped", "wrapped_up", "length",
    "gave_up" or "cancelled"; more may come.
    """

    alarms: list[Alarm]
    decoded_tokens: int
    discarded_tokens: int
    seed: int
    stop_cause: str


@dataclass(frozen=True)
class Done:
    """The last event of an answer."""

    report: Report


@dataclass(frozen=True)
class Delta:
    """A stream's text, which is never taken back, and the places of the tokens that spell it."""

    text: str
    tokens: slice


Event = Text | Retract | Alarm | Done

_CUT_BY_US = ("wrapped_up", "gave_up")


def finish_reason(report: Report) -> str:
    return "length" if report.stop_cause in (*_CUT_BY_US, "length") else "stop"


def combine(reports: Sequence[Report]) -> Report:
    """One report for a request that took several answers."""
    telling = next((each for each in reports if each.stop_cause in _CUT_BY_US), reports[-1])
    return Report(
        alarms=[alarm for report in reports for alarm in report.alarms],
        decoded_tokens=sum(report.decoded_tokens for report in reports),
        discarded_tokens=sum(report.discarded_tokens for report in reports),
        seed=reports[0].seed,
        stop_cause=telling.stop_cause,
    )
