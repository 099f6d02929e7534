"""Decides, on text that no fit has seen, whether a filter is switched on."""

from dataclasses import asdict
from typing import Any

from pykls.evaluation.markdown import describe_change
from pykls.evaluation.scores import Scores
from pykls.evaluation.summary import change


def judge(plain: Scores, filtered: Scores, text_is_generated: bool) -> tuple[bool, dict[str, Any]]:
    """Whether it helped, and the verdict to store. A whole interval must lie on the good side."""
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
    return objection is None, {
        "summary": f"{objection}: {measured}" if objection else measured,
        "change": asdict(found),
        "tokens": len(plain.surprise),
        "documents": len(set(plain.documents.tolist())),
        "text": "generated" if text_is_generated else "given",
    }
