"""A chat request, which a chat handler turns into one or more completions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pykls.decoding.events import Report


@dataclass
class Request:
    reports: list[Report] = field(default_factory=list)
    pause_at_stream: bool = False


class Paused(BaseException):
    """Leaves llama-cpp-python's code at the point where it has prepared what we need.

    No chat handler's `except Exception` can swallow it.
    """

    def __init__(self, prepared: Any) -> None:
        self.prepared = prepared


def until_paused(run: Callable[[], object]) -> Any:
    """What `run` had prepared when it was paused, or None if it ran to its end."""
    try:
        run()
    except Paused as pause:
        return pause.prepared
    return None
