"""Which of a file's tables suits the arithmetic in use, or why none does."""

from collections.abc import Sequence

from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.tables import Table


def choose_table(tables: Sequence[Table], in_use: Arithmetic) -> Table | None:
    """Of those that helped under it, the one that was fitted to it, or else the first."""
    suited = [table for table in tables if table.helps(in_use)]
    return max(suited, key=lambda table: table.fitted_on is in_use, default=None)


def nearest_table(tables: Sequence[Table], in_use: Arithmetic) -> Table:
    """The one to measure or describe, even if it is off."""
    return choose_table(tables, in_use) or max(tables, key=lambda each: each.fitted_on is in_use)


def why_off(tables: Sequence[Table], in_use: Arithmetic) -> str:
    """For tables of which none suits. It reads on from "the table"."""
    if not any(table.helped for table in tables):
        return "did not help"
    table = nearest_table(tables, in_use)
    if failed := table.failed_under(in_use):
        return f"did not help under {failed.value} arithmetic{_needed_by(in_use)}"
    unknown = next(kind for kind in in_use.kinds if kind not in table.verdicts)
    return (
        f"was never judged under {unknown.value} arithmetic{_needed_by(in_use)}, and may do harm; "
        "calibrate again with this release"
    )


def _needed_by(in_use: Arithmetic) -> str:
    return f", which {in_use.users} {'can use' if in_use is Arithmetic.MIXED else 'uses'}"
