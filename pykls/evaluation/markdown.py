"""An evaluation as a table for a model card."""

import re
from pathlib import Path

from pykls.evaluation.evaluate import Evaluation
from pykls.evaluation.intervals import Estimate
from pykls.evaluation.summary import Change, Figures

_COLUMNS = {
    "perplexity": ("Perplexity", ".2f"),
    "kl": ("KL, mean", ".4f"),
    "kl_99": ("KL, 99%", ".3f"),
    "kl_999": ("KL, 99.9%", ".3f"),
    "top1_agreement": ("Top-1 agreement", ".1%"),
}


def to_markdown(evaluation: Evaluation) -> str:
    columns = list(_COLUMNS) if evaluation.reference else ["perplexity"]
    rows = [["Model", "MB", "Filter", *(_COLUMNS[column][0] for column in columns)]]
    rows.append(["---"] * len(rows[0]))
    remarks = []
    for result in evaluation.models:
        name, size = escaped(result.name or result.path), f"{result.size_bytes / 1e6:,.1f}"
        rows.append([name, size, "none", *_cells(result.unfiltered, columns)])
        if result.filtered and result.change:
            state = "on" if result.filter_is_on else "stored, but off"
            rows.append([name, size, state, *_cells(result.filtered, columns)])
            remarks.append(f"- The filter in {name} changes {describe_change(result.change)}.")
            remarks[-1] += f" It is off: it {result.why_off}." if result.why_off else ""
    if evaluation.reference and evaluation.reference_perplexity:
        name = f"{escaped(evaluation.reference)} (reference)"
        size = f"{(evaluation.reference_size_bytes or 0) / 1e6:,.1f}"
        cells = _cells(Figures(evaluation.reference_perplexity), ["perplexity"])
        rows.append([name, size, "none", *cells, *["-"] * (len(columns) - 1)])

    text = escaped(evaluation.text) if evaluation.text else "text that the model wrote"
    against = f" KL is to {escaped(evaluation.reference)}." if evaluation.reference else ""
    method = f"- {evaluation.tokens:,} tokens of {text}, in {evaluation.chunks} chunks.{against}"
    table = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*table, "", *remarks, f"{method} Intervals are 95%."])


def describe_change(change: Change) -> str:
    perplexity = f"perplexity by {interval(change.perplexity, '+.1%')}"
    return f"KL by {interval(change.kl, '+.1%')} and {perplexity}" if change.kl else perplexity


def interval(estimate: Estimate, style: str) -> str:
    return f"{estimate.value:{style}} ({estimate.low:{style}} to {estimate.high:{style}})"


def _cells(figures: Figures, columns: list[str]) -> list[str]:
    return [interval(getattr(figures, column), _COLUMNS[column][1]) for column in columns]


def escaped(path: str) -> str:
    """The file's name, as text. An underscore inside a word is no markup."""
    name = " ".join(Path(path).name.split())
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", name)
