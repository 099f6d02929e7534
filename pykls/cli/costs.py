"""Words for what requantizing cost."""

from collections.abc import Iterator
from pathlib import Path

from pykls._text import shell_line
from pykls.backend.llama_quantize import POW2_TYPES
from pykls.cli.terminal.printing import counted
from pykls.quantize.pow2.report import CostReport, Row

_REMARKS = {
    "kept": "powers of two already",
    "unscaled": "copied: no scales",
    "skipped": "copied: no encoder for this type",
}
_COMPENSATED = set(POW2_TYPES) - {"Q8_0"}  # which has too little error to compensate


def error_table(report: CostReport, verbose: bool) -> str:
    """The totals by type, and if `verbose`, each quantized tensor before them."""
    tensors = [row for row in report.tensors if verbose and row.action != "unscaled"]
    width = min(max(len(row.name) for row in tensors + report.types), 64)
    kind = "Estimated weight error" if report.errors_are_estimates else "Weight error"
    lines = [f"{'Tensor' if verbose else '':{width}}  {'Type':14}  {kind}"]
    if tensors:
        lines += [*(_line(row, width) for row in tensors), ""]
    return "\n".join(lines + [_line(row, width) for row in report.types])


def _line(row: Row, width: int) -> str:
    types = row.type if row.type == row.new_type else f"{row.type} -> {row.new_type}"
    if row.error_before is None or row.error_after is None:
        outcome = _REMARKS[row.action]
    else:
        outcome = f"{row.error_before:6.2%} -> {row.error_after:6.2%}{_ratio(row)}"
    return f"{' '.join(row.name.splitlines()):{width}}  {types:14}  {outcome}"


def _ratio(row: Row) -> str:
    return f" ({(row.error_after or 0) / row.error_before:.2f}x)" if row.error_before else ""


def cost_notes(report: CostReport) -> Iterator[str]:
    megabytes = report.promotion_bytes / 1e6
    change = f"{megabytes:+,.1f} MB ({report.promotion_bytes / report.bytes_before:+.0%})"
    if report.promotable_types:
        losses = ", ".join(
            row.type + _ratio(row)
            for row in report.types
            if row.type in report.promotable_types and row.action == "requantized"
        )
        yield (
            f"Types without sub-scales lose quality, as their weight error shows: {losses}. "
            f"--promote keeps it, for {change}."
        )
    if report.promoted_tensors:
        tensors = counted(report.promoted_tensors, "tensor")
        yield f"Promoting {tensors} changes the size by {change}."
    if skipped := [row for row in report.tensors if row.action == "skipped"]:
        types = ", ".join(sorted({row.type for row in skipped}))
        yield f"There is no encoder for {types}; copied {counted(len(skipped), 'tensor')}."
    if report.dropped_filter:
        yield "The filter table was fitted to the old weights, so it is dropped; calibrate again."
    if report.errors_are_estimates:
        yield "The weights are rounded a second time. --source, with the original, loses less."


def quantize_advice(
    report: CostReport, type_name: str | None, source: str | None, output: Path | None
) -> Iterator[str]:
    """The command that would lose less, if there is one. What is unknown stays a placeholder."""
    if not any(row.action == "requantized" and row.new_type != "Q8_0" for row in report.types):
        return
    type_name = type_name if type_name in _COMPENSATED else "TYPE"
    words = [source or "SOURCE", "--type", type_name, "--pow2", "-o", str(output or "OUT")]
    given = "This" if source else "With the unquantized model as SOURCE, this"
    yield (
        f"{given} takes longer but loses less, since it compensates rounding error:\n"
        f"  pykls quantize {shell_line(words)}"
    )
