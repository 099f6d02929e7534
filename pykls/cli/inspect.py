"""`pykls inspect`"""

import json
from dataclasses import asdict
from typing import Any

import click

from pykls.backend.devices import arithmetic_of
from pykls.cli import options
from pykls.cli.tables import arithmetic_lines, describe_tables, table_line
from pykls.cli.terminal.printing import counted, printable
from pykls.convert.resolve import open_named
from pykls.gguf.digest import sha256_of
from pykls.gguf.header import Value
from pykls.gguf.shards import ModelFile
from pykls.gguf.thresholds import read_thresholds
from pykls.quantize.pow2.scales import survey


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--no-hash", is_flag=True, help="Leave out the SHA-256, which reads the whole file.")
@options.as_json
def inspect(name: str, no_hash: bool, as_json: bool) -> None:
    """Show a model's tensor types, scales, filter table and hash."""
    model = open_named(name)
    facts, paths = _describe(model), [shard.path for shard in model.shards]
    if as_json:
        print(json.dumps(facts | ({} if no_hash else {"sha256": sha256_of(paths)})))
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
        **arithmetic_lines(facts["filter"]),
        **{f"  {key}": value for key, value in facts["filter"].get("diagnostics", {}).items()},
        "Guard": thresholds_line(facts["guard"]),
    }
    for label, value in lines.items():
        if value is not None:
            print(printable(" ".join(f"{label:13} {value}".splitlines())), flush=True)
    if not no_hash:  # last, so that nothing waits for it
        print(f"{'SHA-256':13} {sha256_of(paths)}")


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
        "filter": describe_tables(model, arithmetic_of(may_use_gpu=True)),  # as `chat` would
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
