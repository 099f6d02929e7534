"""The guard's calibrated limits in GGUF metadata. docs/format.md defines the keys."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pykls._text import parse_json
from pykls.gguf.rewrite import rewrite
from pykls.gguf.shards import ModelFile

VERSION = 1
PREFIX = "pykls.guard."

_CHANNELS = 4

Limits = tuple[tuple[float, float], ...]  # a baseline and a threshold for each channel


@dataclass(frozen=True)
class Thresholds:
    """None leaves the defaults, where there was too little text of that kind."""

    plain: Limits | None
    reasoning: Limits | None
    diagnostics: dict[str, Any]  # for people; no run depends on these


def write_thresholds(model: ModelFile, thresholds: Thresholds, output: Path) -> Path:
    info = json.dumps(asdict(thresholds), allow_nan=False)
    return rewrite(model, output, PREFIX, {PREFIX + "version": VERSION, PREFIX + "info": info})


def read_thresholds(model: ModelFile) -> Thresholds | None:
    """Raises ValueError if they are damaged, or from a later release."""
    if not any(key.startswith(PREFIX) for key in model.metadata):
        return None
    subject = f"the guard's thresholds in {model.path}"
    version = model.metadata.get(PREFIX + "version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"{subject} have version {version}; upgrade pykls to use them")
    try:
        text = model.metadata[PREFIX + "info"]
        if version != VERSION or not isinstance(text, str):
            raise ValueError
        info = parse_json(text)
        return Thresholds(
            _limits(info["plain"]), _limits(info["reasoning"]), dict(info["diagnostics"])
        )
    except (ValueError, KeyError, TypeError, OverflowError):
        raise ValueError(f"{subject} are damaged; calibrate again") from None


def _limits(stored: Any) -> Limits | None:
    if stored is None:
        return None
    limits = tuple((float(baseline), float(threshold)) for baseline, threshold in stored)
    if len(limits) != _CHANNELS or not all(
        0 <= mu < 1 and 1e-6 <= tau < math.inf for mu, tau in limits
    ):
        raise ValueError
    return limits
