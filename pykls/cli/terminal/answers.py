"""Prints one answer: live in a terminal, as final text in a pipe, or as JSON."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from itertools import groupby

from pykls.backend.aborts import on_abort
from pykls.chat.conversation import Conversation
from pykls.cli.terminal.printing import can_erase, counted, printable, terminal_size, wrapped_note
from pykls.engine.events import Alarm, Event, Report
from pykls.engine.trace import DecodeTrace

_RETRIES = ("resample", "marker")
_LAST_REMEDIES = {
    "close_reasoning": "its reasoning was closed for it",
    "close": "a value kept repeating itself, so it was closed, and may be incomplete",
    "drop_calls": "its repeated calls were dropped",
    "wrap_up": "it kept repeating itself, so it was ended there, and may be incomplete",
}
_EXITS = {
    "settled": "it stopped thinking once its answer had settled",
    "reasoning_budget": "it was made to stop thinking",
    "stray_tag": "",
    "cut_off": "its last sentences were replaced by their result",
}
_ENDINGS = {
    "length": "cut off by the token limit",
    "gave_up": "it kept repeating itself, so the answer was cut there",
    "cancelled": "stopped",
}


def show_live(events: Iterable[Event], conversation: Conversation) -> None:
    from pykls.cli.terminal.screen import Screen  # rich is slow to load

    is_json = conversation.sampling.grammar is not None
    shows_thought = conversation.shows_thought and can_erase(sys.stderr)
    screen = Screen(sys.stdout, lambda: terminal_size(sys.stdout), is_json)
    status, activity = "", "reading"

    def pause() -> str:
        return "checking whether you asked for repetition" if conversation.is_asking else activity

    with _without_echo(), screen.live(pause):
        for event in _with_answer_key(events, conversation):
            activity = "working"
            if isinstance(event, Alarm) and event.remedy in _RETRIES:
                erased = event.position - event.rewound_to
                status = f"[it was repeating itself: erased {erased} tokens, trying again]"
            thought, reply = conversation.thought if shows_thought else "", conversation.reply
            hint = f"[thinking{'; Tab to answer now' * sys.stdin.isatty()}]"
            screen.become(reply, thought, status or hint * conversation.is_thinking)


@contextmanager
def _without_echo() -> Iterator[None]:
    """An echoed key would move the cursor, and spoil the next redraw. Windows has no such echo."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import termios
            import tty

            def restore(_cause: str = "") -> None:
                with suppress(termios.error):  # the window may have closed
                    termios.tcsetattr(terminal, termios.TCSANOW, modes)

            with suppress(OSError, termios.error):
                # A job in the background would be stopped for it.
                if os.tcgetpgrp(terminal := sys.stdout.fileno()) == os.getpgrp():
                    modes = termios.tcgetattr(terminal)
                    stack.callback(restore)
                    stack.enter_context(on_abort(restore))
                    tty.setcbreak(terminal, termios.TCSANOW)
        yield


def _with_answer_key(events: Iterable[Event], conversation: Conversation) -> Iterator[Event]:
    for is_thinking, run in groupby(events, lambda _: conversation.is_thinking):
        if is_thinking and sys.stdin.isatty():
            from pykls.cli.terminal.keyboard import watching_for_tab

            yield from watching_for_tab(run, conversation.answer_now)
        else:
            yield from run


def print_text(text: str) -> None:
    print(printable(text).removesuffix("\n"), flush=True)


def erased_passages(trace: DecodeTrace | None) -> list[str]:
    return [each.decode(errors="replace") for each in trace.erased if each] if trace else []


def erased_tokens(report: Report) -> int:
    """For repetition."""
    return sum(each.position - each.rewound_to for each in report.alarms if each.rule not in _EXITS)


def print_json(conversation: Conversation, report: Report) -> None:
    reply, thought = conversation.reply, conversation.thought
    parts = {"reasoning": thought, "answer": reply} if reply != conversation.answer else {}
    record = {"text": reply, **parts, "report": asdict(report)}
    erased = erased_passages(conversation.trace)
    print(json.dumps(record | ({"erased": erased} if erased else {})), flush=True)


def summarise(conversation: Conversation, report: Report, is_chatting: bool) -> None:
    """Say how fast it went, what the guard did, and why it ended if the model did not end it."""
    length, seconds = report.decoded_tokens - report.discarded_tokens, conversation.seconds
    remarks = [counted(length, "token")]
    written = length + sum(each.position - each.rewound_to for each in report.alarms)
    if seconds > 0 and written > 1:  # the clock starts after the first
        remarks[0] += f", {(written - 1) / seconds:,.1f} a second"
    rewinds = sum(alarm.remedy in _RETRIES for alarm in report.alarms)
    if rewinds:
        times = "once" if rewinds == 1 else f"{rewinds} times"
        remarks.append(f"rewound {times} for repetition")
    if erased := erased_tokens(report):
        hint = " (/erased shows them)" if is_chatting else ""
        remarks.append(f"{counted(erased, 'token')} erased{hint}")
    said = (_EXITS.get(each.rule, _LAST_REMEDIES.get(each.remedy)) for each in report.alarms)
    remarks += filter(None, said)
    if conversation.thought and not conversation.reply:
        remarks.append("it thought, but gave no answer")
    if report.stop_cause == "length" and conversation.is_cramped:
        remarks.append("cut off because the context is full, which -c enlarges")
    elif report.stop_cause in _ENDINGS:
        remarks.append(_ENDINGS[report.stop_cause])
    wrapped_note(f"[{'; '.join(remarks)}]")
