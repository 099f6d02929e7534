"""Decides, on text that no fit has seen, whether a filter is switched on."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pykls.evaluation.markdown import describe_change
from pykls.evaluation.scores import Scores
from pykls.evaluation.summary import change
from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.tables import Table

_WORTH_A_TABLE = 0.02  # of the unfiltered KL


def judge(plain: Scores, filtered: Scores, text_is_generated: bool) -> dict[str, Any]:
    """The verdict to store. To have helped, a whole interval must lie on the good side."""
    found = change(plain, filtered)
    if found.kl is None and text_is_generated:
        objection = "with no reference, a model's own text cannot show that it helps"
    elif found.kl is not None and found.kl.high >= 0:
        objection = "KL does not clearly fall"
    elif found.perplexity.high > 0:
        objection = "perplexity rises" if found.perplexity.low > 0 else "perplexity may rise"
    else:
        objection = None
    measured = f"on {len(plain.surprise):,} held-out tokens it changes {describe_change(found)}"
    return {
        "helped": objection is None,
        "summary": f"{objection}: {measured}" if objection else measured,
        "change": asdict(found),
        "tokens": len(plain.surprise),
        "documents": len(set(plain.documents.tolist())),
        "text": "generated" if text_is_generated else "given",
    }


def worth_storing(tables: Sequence[Table]) -> list[Table]:
    """The first table that does nearly as well as any under each arithmetic, or else all."""
    for table in tables:
        if all(_stands_in(table, other, kind) for other in tables for kind in other.verdicts):
            return [table]
    return list(tables)


def _stands_in(table: Table, other: Table, kind: Arithmetic) -> bool:
    if not other.helps(kind):
        return True
    return table.helps(kind) and _change(table, kind) <= _change(other, kind) + _WORTH_A_TABLE


def _change(table: Table, kind: Arithmetic) -> float:
    found = table.verdicts[kind]["change"]
    return float((found["kl"] or found["perplexity"])["value"])
