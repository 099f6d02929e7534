"""`pykls inspect`"""

import json
from dataclasses import asdict
from typing import Any

import click

from pykls.cli import options
from pykls.cli.terminal.printing import counted, printable
from pykls.convert.resolve import open_named
from pykls.gguf.header import Value
from pykls.gguf.shards import ModelFile
from pykls.gguf.tables import UnusableTableError, read_table, table_bytes
from pykls.gguf.thresholds import read_thresholds
from pykls.quantize.scales import survey


@click.command()
@click.argument("name", metavar="MODEL")
@options.as_json
def inspect(name: str, as_json: bool) -> None:
    """Show a model, its tensor types, its scales and its filter table."""
    facts = _describe(open_named(name))
    if as_json:
        print(json.dumps(facts))
        return
    kinds = [f"{kind} x {each['tensors']}" for kind, each in facts["tensor_types"].items()]
    shards = f" in {facts['shards']} shards" if facts["shards"] > 1 else ""
    lines = {
        "File": f"{facts['path']}, {facts['bytes'] / 1e6:,.1f} MB{shards}",
        "Name": facts["name"],
        "Architecture": facts["architecture"],
        "Parameters": f"{facts['parameters']:,}",
        "Context": facts["context"],
        "Vocabulary": facts["vocabulary"],
        "Tensors": ", ".join(kinds),
        "Scales": _scales_line(facts["scales"]),
        "Filter": table_line(facts["filter"]),
        **{f"  {key}": value for key, value in facts["filter"].get("diagnostics", {}).items()},
        "Guard": thresholds_line(facts["guard"]),
    }
    for label, value in lines.items():
        if value is not None:
            print(printable(" ".join(f"{label:13} {value}".splitlines())))


def _describe(model: ModelFile) -> dict[str, Any]:
    types: dict[str, dict[str, int]] = {}
    for ref in model.tensors.values():
        totals = types.setdefault(ref.tensor.type_name, {"tensors": 0, "parameters": 0})
        totals["tensors"] += 1
        totals["parameters"] += ref.tensor.elements
    scales = survey(model)
    return {
        "path": str(model.path),
        "bytes": model.size_bytes,
        "shards": len(model.shards),
        "name": _plain(model.metadata.get("general.name")),
        "architecture": _plain(model.metadata.get("general.architecture")),
        "parameters": sum(totals["parameters"] for totals in types.values()),
        "context": _plain(model.setting("context_length")),
        "vocabulary": model.vocabulary and model.vocabulary.length,
        "tensor_types": dict(sorted(types.items(), key=lambda item: -item[1]["parameters"])),
        "power_of_two_scales": scales.powers_of_two > 0 == scales.ordinary + scales.unread,
        "scales": asdict(scales),
        "filter": describe_table(model),
        "guard": describe_thresholds(model),
    }


def _scales_line(scales: dict[str, int]) -> str:
    kinds = {"powers_of_two": "powers of two", "ordinary": "ordinary", "unread": "of other types"}
    counts = [
        f"{label} in {counted(scales[key], 'tensor')}"
        for key, label in kinds.items()
        if scales[key]
    ]
    return (", ".join(counts) or "none") + (" (from a sample)" if scales["sampled"] else "")


def _plain(value: Value | None) -> int | str | None:
    return value if isinstance(value, int | str) else None


def describe_table(model: ModelFile) -> dict[str, Any]:
    try:
        table = read_table(model)
    except UnusableTableError as error:
        return {"state": "ignored", "problem": str(error)}
    if table is None:
        return {"state": "none"}
    return {
        "state": "on" if table.helped else "off",
        "method": table.gain.METHOD,
        "exact": table.exact,
        "bytes": table_bytes(model),
        "verdict": table.verdict,
        "diagnostics": table.diagnostics,
    }


def table_line(facts: dict[str, Any]) -> str:
    if facts["state"] in ("none", "ignored"):
        return f"ignored: {facts['problem']}" if "problem" in facts else "none"
    state = "is ON" if facts["state"] == "on" else "did not help, so it is kept but OFF"
    size = f"{facts['bytes'] / 1e3:,.0f} kB{', for exact mode' if facts['exact'] else ''}"
    return f"the {facts['method']} filter ({size}) {state}; {facts['verdict'].get('summary')}"


def describe_thresholds(model: ModelFile) -> dict[str, Any]:
    try:
        thresholds = read_thresholds(model)
    except ValueError as error:
        return {"state": "ignored", "problem": str(error)}
    return {"state": "calibrated", **asdict(thresholds)} if thresholds else {"state": "default"}


def thresholds_line(facts: dict[str, Any]) -> str:
    if facts["state"] != "calibrated":
        return f"ignored: {facts['problem']}" if "problem" in facts else "default thresholds"
    kinds = [
        f"{kind} text: mu0 {', '.join(f'{mu:.2f}' for mu, _ in limits)}"
        f" and tau {', '.join(f'{tau:.1f}' for _, tau in limits)}"
        for kind in ("plain", "reasoning")
        if (limits := facts[kind])
    ]
    origin = facts["diagnostics"]
    return (
        f"thresholds from {origin.get('traces')} traces, for a false-alarm rate of "
        f"{origin.get('false_alarm_rate')}; {'; '.join(kinds)}"
    )
