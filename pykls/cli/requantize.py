"""`pykls requantize`"""

import json
from dataclasses import asdict
from pathlib import Path

import click

from pykls._native.cpu import usable_cores
from pykls.cli import options
from pykls.cli.costs import cost_notes, error_table
from pykls.cli.terminal.printing import note, printable
from pykls.convert.resolve import open_named
from pykls.gguf.rewrite import output_paths
from pykls.quantize.plan import make_plan
from pykls.quantize.report import make_report, sample_errors
from pykls.quantize.writing import write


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
@options.threads
@options.as_json
def requantize(
    name: str,
    output: Path | None,
    source_name: str | None,
    imatrix: Path | None,
    promote: bool,
    dry_run: bool,
    threads: int | None,
    as_json: bool,
) -> None:
    """Give a quantized model scales that are powers of two.

    The new file has the same types and size, and any llama.cpp runs it.
    """
    if output is None and not dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.")
    model = open_named(name)
    if output:
        output_paths(model, output)  # before a source is fetched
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
            print(printable(f"{error_table(report)}\n{outcome}: {sizes}"), flush=True)
    finally:  # the reader of a pipe may have gone
        for line in cost_notes(report):
            note(line, dim=False)
    if promote and not report.promoted_tensors:
        note("No tensor was promoted: none would gain, or its scales are powers of two already.")
