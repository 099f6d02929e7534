"""What a receipt that holds has shown, for a program or a person."""

from collections.abc import Iterator
from dataclasses import asdict

import regex

from pykls.receipts.audit import Audit
from pykls.receipts.record import Record
from pykls.receipts.schema import Receipt
from pykls.sampling.params import SamplingParams

_ENDINGS = {
    "eos": "the model ended it",
    "stop": "a stop string ended it",
    "length": "the token limit cut it off",
    "guard": "the guard ended it",
    "caller": "its caller cut it off",
}
_ORIGINS = {
    "steered": "the sender steered",
    "resampled": "the guard resampled",
    "inserted": "the guard inserted",
}
_MEANS = {
    "prompt_tokens": "an odd split of the prompt",
    "guard": "the guard",
    "logit_bias": "a logit bias",
    "grammar": "a grammar",
    "seed": "a seed that drew an unlikely token",
    "stop": "a stop string that cut a word",
}
_FIELDS_IN_JSON = (
    *("prompt", "text", "ended_by", "seed", "sampling", "grammar"),
    *("max_tokens", "min_tokens", "stop", "filter_table"),
)
_SHOWN_BIASES = 8
_SHOWN_ERASED_CHARS = 200
# The model reads these, while a terminal would hide them or take them as commands.
_UNSEEN = regex.compile(r"(?![\n\t ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}]")


def as_json(record: Record, audit: Audit) -> Record:
    actions = [
        {"remedy": action.remedy, "keep": action.keep, "erased": erased}
        for action, erased in zip(audit.receipt.guard, audit.erased, strict=True)
    ]
    facts = {name: record[name] for name in _FIELDS_IN_JSON}
    facts |= {"guard": actions, "passages": [asdict(each) for each in audit.passages]}
    return {"holds": True, "steered": audit.steered} | facts


def as_lines(audit: Audit) -> Iterator[str]:
    receipt = audit.receipt
    yield from _quoted("Prompt", receipt.prompt)
    is_forced = receipt.ended_by == "eos" and audit.steered
    ending = "it was steered to its end" if is_forced else _ENDINGS[receipt.ended_by]
    yield from _quoted(f"Answer ({ending})", audit.spelled)
    yield f"Settings: {', '.join(_settings(receipt))}"
    if biases := audit.biases:
        shown = [f"{text!a} {bias:+g}" for text, bias in biases[:_SHOWN_BIASES]]
        shown += [f"and {len(biases) - len(shown):,} more"] if len(biases) > len(shown) else []
        yield f"Logit bias: {', '.join(shown)}"
    if grammar := receipt.grammar:
        yield from _quoted(f"A grammar held it to the rule {grammar.root!a} of", grammar.text)
    for action, erased in zip(receipt.guard, audit.erased, strict=True):
        act = f"At token {action.keep:,} the guard stepped in ({action.remedy})"
        start = erased.strip()[:_SHOWN_ERASED_CHARS] or erased
        start += "..." if len(start) < len(erased.strip()) else ""
        erasure = _quoted(f"{act}, and erased {_tokens(len(action.erased))}", start)
        yield from erasure if action.erased else [f"{act}."]
    for each in audit.passages:
        if deed := _ORIGINS.get(each.origin):
            yield from _quoted(
                f"From token {each.start:,} {deed} {_tokens(each.tokens)}", each.text
            )
    checked = f"{_tokens(audit.checked_tokens)} checked"
    if means := ", ".join(_MEANS.get(name, name) for name in audit.steered):
        yield f"The receipt replays: {checked}. But the sender steered the answer with {means}."
        return
    if audit.upsets:
        yield f"The sender chose the seed, which drew {_tokens(audit.upsets)} over a likelier one."
    yield f"The receipt holds: {checked}. The model alone wrote the answer."


def _tokens(count: int) -> str:
    return f"{count:,} token{'s' * (count != 1)}"


def _quoted(title: str, text: str) -> list[str]:
    """Behind a margin, so that no line of a receipt's passes for one of ours."""
    shown = _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)
    if not shown.strip():
        return [f"{title}: {'only whitespace' if text else 'no text'}"]
    lines = shown.removesuffix("\n").split("\n")
    return [f"{title}:", *(f"  | {line}" if line else "  |" for line in lines)]


def _settings(receipt: Receipt) -> list[str]:
    usual = vars(SamplingParams()) | {
        "temperature": None,
        "logit_bias": receipt.sampling.logit_bias,
    }
    shown = [f"seed {receipt.seed}"]
    shown += [f"{name} {value!a}" for name, value in receipt.sampling if value != usual[name]]
    shown += [f"min_tokens {receipt.min_tokens}"] if receipt.min_tokens else []
    shown += [f"stop {receipt.stop!a}"] if receipt.stop else []
    return shown + (["the file's filter"] if receipt.filter_table is not None else [])
