"""`/set`, which shows and changes how a chat's answers are sampled."""

import secrets
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import click

from pykls._checks import INT32_MAX
from pykls.chat.conversation import Conversation
from pykls.cli.sampling import COMMON, SETTINGS
from pykls.cli.terminal.printing import note_row, wrapped_note
from pykls.sampling.params import SamplingParams

# The server's spellings work too.
_NAMES = {
    spelling.replace("_", "-"): name
    for name, setting in SETTINGS.items()
    for spelling in (name, setting.field, *setting.aliases)
}
_WINDOWS = ("last_n_tokens_size", "dry_penalty_last_n")


def run_set(conversation: Conversation, argument: str) -> None:
    """With a fault in any of its pairs, nothing changes."""
    words = argument.replace("=", " ").split()
    if words in ([], ["all"]):
        _list(conversation, everything=bool(words))
        return
    names = [_name(word) for word in words[::2]]
    if len(words) > 1:
        if len(words) % 2:
            raise ValueError(f"{names[-1]} needs a value, as in /set temp 0.2 top-k 20")
        pairs = zip(names, words[1::2], strict=True)
        changes = {SETTINGS[name].field: _parsed(name, word) for name, word in pairs}
        conversation.max_tokens = changes.pop("max_tokens", conversation.max_tokens)
        conversation.sampling = replace(conversation.sampling, **changes)
    wrapped_note(f"[{', '.join(f'{name} is {_shown(conversation, name)}' for name in names)}]")


def _list(conversation: Conversation, everything: bool) -> None:
    usual = SamplingParams()
    for name, (field, _, meaning, *_) in SETTINGS.items():
        is_usual = getattr(conversation.sampling, field, None) == getattr(usual, field, None)
        if everything or name in COMMON or not is_usual:
            note_row(f"{name:20}{_shown(conversation, name):12}", meaning)
    more = "" if everything else " /set all also lists mirostat, DRY, XTC and others."
    wrapped_note(f"Change one as in /set temp 0.2.{more}")


def _name(word: str) -> str:
    spelling = word.lstrip("-").replace("_", "-").lower()
    if spelling in _NAMES:
        return _NAMES[spelling]
    close = get_close_matches(spelling, _NAMES, n=1, cutoff=0.75)
    hint = f"did you mean {_NAMES[close[0]]}?" if close else "/set all lists them"
    raise ValueError(f"there is no setting {word:.40}; {hint}")


def _parsed(name: str, word: str) -> Any:
    setting = SETTINGS[name]
    try:
        value = setting.kind.convert(word, None, None)
    except click.BadParameter:
        noun = "an integer" if isinstance(setting.kind, click.IntRange) else "a number"
        limits: Any = setting.kind
        start = f"above {limits.min}, up" if limits.min_open else f"from {limits.min}"
        raise ValueError(
            f"{name} must be {noun} {start} to {limits.max:,}, got {word:.40}"
        ) from None
    if name == "n-predict" and value == 0:
        raise ValueError("0 tokens is no answer; -1 means no limit")
    if value == -1 and name == "n-predict":
        return None
    if value == -1 and name == "seed":
        return secrets.randbits(31)
    return INT32_MAX if value == -1 and setting.field in _WINDOWS else value


def _shown(conversation: Conversation, name: str) -> str:
    field = SETTINGS[name].field
    value = getattr(conversation if field == "max_tokens" else conversation.sampling, field)
    if value is None or (field in _WINDOWS and value == INT32_MAX):
        return "-1"
    return f"{value:g}" if isinstance(value, float) else str(value)
