"""Words for a file's filter tables, and for where they are on."""

from typing import Any

from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.shards import ModelFile
from pykls.gguf.tables import Table, UnusableTableError, read_tables, table_bytes
from pykls.sampling.filter_choice import nearest_table, why_off


def describe_tables(model: ModelFile, in_use: Arithmetic) -> dict[str, Any]:
    try:
        tables = read_tables(model)
    except UnusableTableError as error:
        return {"state": "ignored", "problem": str(error)}
    if not tables:
        return {"state": "none"}
    table = nearest_table(tables, in_use)
    return {
        "state": "on" if any(each.helped for each in tables) else "off",
        "method": table.gain.METHOD,
        "exact": table.exact,
        "bytes": table_bytes(model),
        "verdict": table.verdicts.get(in_use) or next(iter(table.verdicts.values()), {}),
        "diagnostics": table.diagnostics,
        "tables": len(tables),
        "arithmetic": in_use.value,
        "by_arithmetic": {kind.value: _under(tables, kind) for kind in Arithmetic},
    }


def _under(tables: list[Table], kind: Arithmetic) -> dict[str, Any]:
    table = nearest_table(tables, kind)
    is_on = table.helps(kind)
    return {
        "state": "on" if is_on else "off",
        "problem": None if is_on else f"it {why_off(tables, kind)}",
        "fitted_on": table.fitted_on.value,
        "verdict": table.verdicts.get(kind, {}),
    }


def table_line(facts: dict[str, Any]) -> str:
    if facts["state"] in ("none", "ignored"):
        return f"ignored: {facts['problem']}" if "problem" in facts else "none"
    size = f"{facts['bytes'] / 1e3:,.0f} kB{' in two tables' if facts['tables'] > 1 else ''}"
    if facts["state"] == "off":
        state = f"did not help, so it is kept but OFF; {facts['verdict'].get('summary')}"
    else:
        here = facts["arithmetic"]
        state = f"is {facts['by_arithmetic'][here]['state'].upper()} here, under {here} arithmetic"
    return f"the {facts['method']} filter ({size}) {state}"


def arithmetic_lines(facts: dict[str, Any]) -> dict[str, str]:
    """By label, a line for each arithmetic."""
    lines = {}
    for kind in Arithmetic if facts["state"] == "on" else ():
        found = facts["by_arithmetic"][kind.value]
        cause = found["verdict"].get("summary") or found["problem"] or "it helped under both"
        lines[f"  {kind.value}"] = f"{found['state']} for {kind.users}: {cause}"
    return lines
