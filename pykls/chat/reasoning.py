"""The delimiters of a model's reasoning, by its chat template."""

import functools
import re

from pykls.guard.reasoning import Delimiters


def _tags(opening: str, closing: str) -> Delimiters:
    return Delimiters(opening.encode(), closing.encode(), f"\n{closing}\n\n".encode())


_THINK = _tags("<think>", "</think>")
# By a mark in the chat template.
_KNOWN = {
    "[THINK]": Delimiters(b"[THINK]", b"[/THINK]", b"[/THINK]"),
    "<|channel|>": Delimiters(
        b"<|channel|>analysis<|message|>",
        b"<|end|>",
        b"<|end|><|start|>assistant<|channel|>final<|message|>",
        handover=b"<|message|>",
    ),
    "<channel|>": Delimiters(b"<|channel>thought", b"<channel|>", b"\n<channel|>"),
    "<|END_THINKING|>": _tags("<|START_THINKING|>", "<|END_THINKING|>"),
    "◁/think▷": _tags("◁think▷", "◁/think▷"),
}
_CLOSING_TAG = re.compile(r"</((?:\w{1,20}:)?(?:think|thinking|thought|reasoning))>")


@functools.lru_cache(maxsize=8)
def delimiters_of(chat_template: str) -> tuple[Delimiters, ...]:
    """<think> always counts, since fine-tunes write it whatever their template says."""
    known = [delimiters for mark, delimiters in _KNOWN.items() if mark in chat_template]
    tags = [_tags(f"<{name}>", f"</{name}>") for name in _CLOSING_TAG.findall(chat_template)]
    return tuple(dict.fromkeys([*known, *tags, _THINK]))


def shows_reasoning(chat_template: str) -> bool:
    return any(each.closing.decode() in chat_template for each in delimiters_of(chat_template))
