"""`pykls requantize`"""

import json
from dataclasses import asdict
from pathlib import Path

import click
from gguf import LlamaFileType

from pykls._native.cpu import usable_cores
from pykls.cli import options
from pykls.cli.costs import cost_notes, error_table, quantize_advice
from pykls.cli.terminal.printing import note, printable
from pykls.convert.resolve import open_named, original_of, repository_name
from pykls.gguf.atomic import check_not_in_use
from pykls.gguf.rewrite import output_paths
from pykls.gguf.shards import ModelFile
from pykls.quantize.pow2.plan import Plan, make_plan
from pykls.quantize.pow2.report import make_report, sample_errors
from pykls.quantize.pow2.writing import write

_ORIGINAL_TYPES = {"F32", "F16", "BF16", "Q8_0"}


def _refuse_a_type(_context: click.Context, _option: click.Parameter, given: str | None) -> None:
    if given:
        raise click.UsageError("This keeps a file's types; `pykls quantize` takes --type.")


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("-o", "--output", type=Path, metavar="FILE", help="The GGUF to write.")
@click.option(
    "--source",
    "source_name",
    metavar="MODEL",
    help="The F16, BF16 or Q8_0 file that MODEL was made from. It gives a better result.",
)
@click.option("--imatrix", type=Path, metavar="FILE", help="A file from llama-imatrix.")
@options.promote
@click.option("--dry-run", is_flag=True, help="Show the plan and its cost, and write nothing.")
@click.option("-v", "--verbose", is_flag=True, help="Show the error of each tensor.")
@click.option("--type", hidden=True, expose_value=False, callback=_refuse_a_type)
@options.threads
@options.as_json
def requantize(
    name: str,
    output: Path | None,
    source_name: str | None,
    imatrix: Path | None,
    promote: bool,
    dry_run: bool,
    verbose: bool,
    threads: int | None,
    as_json: bool,
) -> None:
    """Give a quantized model scales that are powers of two.

    The new file has the same types and size, and any llama.cpp runs it. If you have the
    unquantized model, `pykls quantize --pow2` takes longer but loses less.
    """
    if output is None and not dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.")
    model = open_named(name)
    if output:
        check_not_in_use(output_paths(model, output))  # before a source is fetched
    source = None if source_name is None else open_named(source_name)
    plan, threads = make_plan(model, source, imatrix, promote), threads or usable_cores()
    if source and not imatrix and "quantize.imatrix.file" in model.metadata:
        note(f"[{model.path} was made with an importance matrix; --imatrix keeps that benefit]")

    if output and not dry_run:
        paths, errors = write(plan, output, threads)
        path, size = str(paths[0]), sum(each.stat().st_size for each in paths)
    else:
        errors = sample_errors(plan, threads)
        path, size = None, plan.size_bytes
    report = make_report(plan, errors)
    try:
        if as_json:
            print(json.dumps({"path": path, "bytes": size, "dry_run": dry_run, **asdict(report)}))
        else:
            outcome = path or "A dry run, on a sample of each tensor"
            sizes = f"{size / 1e6:,.1f} MB, from {model.size_bytes / 1e6:,.1f} MB"
            print(printable(f"{error_table(report, verbose)}\n{outcome}: {sizes}"), flush=True)
    finally:  # the reader of a pipe may have gone
        for line in cost_notes(report):
            note(line, dim=False)
    if promote and not report.promoted_tensors:
        note("No tensor was promoted: none would gain, or its scales are powers of two already.")
    if not as_json:
        original = source_name if source and _is_original(source) else _repository(model)
        for line in quantize_advice(report, _mix_name(plan), original, output):
            note(line, dim=False)


def _is_original(source: ModelFile) -> bool:
    """Whether `pykls quantize` would take it."""
    return {ref.tensor.type_name for ref in source.tensors.values()} <= _ORIGINAL_TYPES


def _mix_name(plan: Plan) -> str | None:
    """Of the output, as --type spells it."""
    promoted = plan.new_file_type if plan.work else None
    label = promoted or plan.model.metadata.get("general.file_type")
    return next(
        (each.name.removeprefix("MOSTLY_") for each in LlamaFileType if each == label), None
    )


def _repository(model: ModelFile) -> str | None:
    original = original_of(model)
    return repository_name(original) if original else None
