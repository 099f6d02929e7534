"""Prints one answer: live in a terminal, as final text in a pipe, or as JSON."""

import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict

from pykls.cli.terminal.printing import counted, printable, terminal_size, wrapped_note
from pykls.engine.events import Alarm, Event, Report, Retract, Text
from pykls.engine.trace import DecodeTrace

_RETRIES = ("resample", "marker")
_LAST_REMEDIES = {
    "close_reasoning": "its reasoning was closed for it",
    "close": "a value kept repeating itself, so it was closed, and may be incomplete",
    "drop_calls": "its repeated calls were dropped",
    "wrap_up": "it kept repeating itself, so it was ended there, and may be incomplete",
}
_ENDINGS = {
    "length": "cut off by the token limit",
    "gave_up": "it kept repeating itself, so the answer was cut there",
    "cancelled": "stopped",
}


def show_live(events: Iterable[Event], reasoning_chars: Callable[[], int], wraps: bool) -> None:
    from pykls.cli.terminal.screen import Screen  # its tables of widths are slow to load

    screen = None
    try:
        for event in events:
            screen = screen or Screen(sys.stdout, lambda: terminal_size(sys.stdout), wraps)
            if isinstance(event, Text):
                screen.append(event.text, reasoning_chars())
            elif isinstance(event, Retract):
                screen.retract(event.chars)
            elif isinstance(event, Alarm) and event.remedy in _RETRIES:
                erased = event.position - event.rewound_to
                screen.set_status(
                    f"[it was repeating itself: erased {erased} tokens, trying again]"
                )
    finally:
        if screen:
            screen.finish()


def print_text(text: str) -> None:
    print(printable(text).removesuffix("\n"), flush=True)


def erased_passages(trace: DecodeTrace | None) -> list[str]:
    return [each.decode(errors="replace") for each in trace.erased if each] if trace else []


def erased_tokens(report: Report) -> int:
    return sum(alarm.position - alarm.rewound_to for alarm in report.alarms)


def print_json(text: str, reasoning_chars: int, report: Report, erased: list[str]) -> None:
    parts = {"reasoning": text[:reasoning_chars], "answer": text[reasoning_chars:].lstrip()}
    record = {"text": text, **(parts if reasoning_chars else {}), "report": asdict(report)}
    print(json.dumps(record | ({"erased": erased} if erased else {})), flush=True)


def summarise(report: Report, seconds: float, is_chatting: bool, is_cramped: bool) -> None:
    """Say how fast it went, what the guard did, and why it ended if the model did not end it."""
    remarks = [counted(report.decoded_tokens - report.discarded_tokens, "token")]
    written = report.decoded_tokens - report.discarded_tokens + erased_tokens(report)
    if seconds > 0 and written > 1:  # the clock starts after the first
        remarks[0] += f", {(written - 1) / seconds:,.1f} a second"
    rewinds = sum(alarm.remedy in _RETRIES for alarm in report.alarms)
    if rewinds:
        times = "once" if rewinds == 1 else f"{rewinds} times"
        remarks.append(f"rewound {times} for repetition")
    if erased := erased_tokens(report):
        hint = " (/erased shows them)" if is_chatting else ""
        remarks.append(f"{counted(erased, 'token')} erased{hint}")
    remarks += [
        _LAST_REMEDIES[each.remedy] for each in report.alarms if each.remedy in _LAST_REMEDIES
    ]
    if report.stop_cause == "length" and is_cramped:
        remarks.append("cut off because the context is full, which -c enlarges")
    elif report.stop_cause in _ENDINGS:
        remarks.append(_ENDINGS[report.stop_cause])
    wrapped_note(f"[{'; '.join(remarks)}]")
