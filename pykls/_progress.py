"""Progress of long work, on standard error."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm

_LOG_INTERVAL_SECONDS = 30


def progress_bar(label: str, total: int, unit: str = "tokens", delay: float = 0) -> "tqdm[Any]":
    """Shows the time left. A log file gets an update now and then, and none for short work."""
    from tqdm import tqdm  # which is slow to load, and a chat never needs

    interval = 0.2 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS
    return tqdm(
        desc=label,
        total=total,
        unit=f" {unit}",
        unit_scale=total >= 1e6,
        mininterval=interval,
        delay=max(delay, interval),
    )
