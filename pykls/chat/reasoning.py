"""The delimiters of a model's reasoning, as its chat template shows them."""

import functools
import re

from pykls.chat import probes
from pykls.chat.formatter import Formatter
from pykls.chat.probes import CONTENT, NAME, REASONING, assistant, atoms, beyond
from pykls.guard.reasoning import Delimiters


def _tags(opening: str, closing: str) -> Delimiters:
    return Delimiters(opening.encode(), closing.encode(), f"\n{closing}\n\n".encode())


_THINK = _tags("<think>", "</think>")
# For templates that only drop reasoning, and never write it. By a mark in their source.
_KNOWN = {
    "[THINK]": Delimiters(b"[THINK]", b"[/THINK]", b"[/THINK]"),
    "<|channel|>": Delimiters(
        b"<|channel|>analysis<|message|>",
        b"<|end|>",
        b"<|end|><|start|>assistant<|channel|>final<|message|>",
        handover=b"<|message|>",
        header=b"<|channel|>final<|message|>",
    ),
    "<channel|>": Delimiters(b"<|channel>thought", b"<channel|>", b"\n<channel|>"),
    "<|END_THINKING|>": _tags("<|START_THINKING|>", "<|END_THINKING|>"),
    "◁/think▷": _tags("◁think▷", "◁/think▷"),
    "<|inner_suffix|>": Delimiters(b"<|inner_prefix|>", b"<|inner_suffix|>", b"<|inner_suffix|>"),
    "[BEGIN FINAL RESPONSE]": _tags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
}
_CLOSING_TAG = re.compile(r"</((?:\w{1,20}[:|])?(?:think|thinking|thought|reasoning))>")
_OPENED = re.compile(r"<([\w:|]*think\w*)>\s*\Z")


@functools.lru_cache(maxsize=8)
def delimiters_of(chat_template: str) -> tuple[Delimiters, ...]:
    try:
        return delimiters_in(Formatter(chat_template))
    except ValueError:  # whoever renders it will say so
        return (_THINK,)


def delimiters_in(formatter: Formatter) -> tuple[Delimiters, ...]:
    """<think> always counts, since fine-tunes write it whatever their template says."""
    source, learned = formatter.source, _learned(formatter)
    found = [learned] if learned else []
    found += [delimiters for mark, delimiters in _KNOWN.items() if mark in source]
    found += [_tags(f"<{name}>", f"</{name}>") for name in _CLOSING_TAG.findall(source)]
    if learned and "reasoning_effort" in source:  # each effort may have a tag of its own
        prompts = (formatter.after_question(reasoning_effort=each) for each in ("low", "medium"))
        names = (name for each in prompts for name in _OPENED.findall(each))
        found += [_tags(f"<{name}>", f"</{name}>") for name in names]
    by_opening: dict[bytes, Delimiters] = {}
    for each in (*found, _THINK):
        by_opening.setdefault(each.opening, each)
    return tuple(by_opening.values())


def own_delimiters(chat_template: str, found: tuple[Delimiters, ...]) -> Delimiters | None:
    """None for a model that is not made to reason."""
    return found[0] if found[0] is not _THINK or "<think>" in chat_template else None


def shows_reasoning(chat_template: str) -> bool:
    return own_delimiters(chat_template, delimiters_of(chat_template)) is not None


def _learned(formatter: Formatter) -> Delimiters | None:
    render = formatter.after_question
    text = render(assistant(CONTENT, REASONING))
    if REASONING not in text:  # some keep it only while a task's calls go on
        text = render(assistant("", REASONING, [{}]), tools=True)
    before, is_shown, after = text.partition(REASONING)
    way_out = after.partition(CONTENT if CONTENT in after else NAME)[0]
    ending = probes.through_first_tag(way_out)
    if not is_shown or way_out == after or not (closing := ending.strip()):
        return None

    prompt = render()
    plain = render(assistant(CONTENT), probes.user("Why?")).partition(CONTENT)[0]
    others = (prompt, plain, render(enable_thinking=False, thinking=False))
    rests = (beyond(before, each) for each in others)
    way_in = max((each for each in rests if each != before), key=len, default="")
    if not way_in.strip():  # every answer has a block
        last = atoms(before.rstrip())[-1:]
        opened = beyond(prompt, before)
        way_in = opened if opened.strip() and closing not in opened else ""
        if not way_in and last and probes.is_tag(last[0]) and closing in plain:
            way_in = before[before.rindex(last[0]) :]
    if not way_in.strip():
        return None

    header = beyond(plain, prompt)
    if prompt.rstrip().endswith(way_in.strip()) or closing in header or not probes.has_tag(header):
        header = ""
    if CONTENT not in after:
        way_out = ending + header
    parts = (way_in.strip(), closing, way_out, _handover(way_out[len(ending) :]), header, way_in)
    return Delimiters(*(each.encode() for each in parts))


def _handover(header: str) -> str:
    """The end of a header that has words in it, which would pass for the answer's."""
    parts = atoms(header.rstrip())
    if not any(part.isalnum() for part in parts):
        return ""
    endings = ("".join(parts[-size:]) for size in range(1, len(parts) + 1))
    return next(each for each in endings if header.count(each) == 1)
