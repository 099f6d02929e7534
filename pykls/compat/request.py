"""A chat request, which a chat handler turns into one or more completions."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import llama_cpp

from pykls.engine.events import Report
from pykls.guard.calls import CallKey

_RESERVED = {
    *inspect.signature(llama_cpp.Llama.create_chat_completion).parameters,
    *(
        "llama",
        "bos_token",
        "eos_token",
        "add_generation_prompt",
        "raise_exception",
        "strftime_now",
    ),
}


@dataclass
class Request:
    reports: list[Report] = field(default_factory=list)
    pause_at_stream: bool = False
    stuck_calls: frozenset[CallKey] = frozenset()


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


def template_variables(given: object) -> dict[str, Any]:
    """They reach the template through the chat handler, beside its own arguments."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"chat_template_kwargs must map names to values, got {given!r:.80}")
    if taken := sorted(_RESERVED.intersection(given)):
        raise ValueError(f"chat_template_kwargs cannot set {', '.join(taken)}")
    return dict(given)
