"""`pykls verify`"""

import json
from dataclasses import asdict

import click

from pykls.backend.log import quiet_log
from pykls.cli import options
from pykls.cli.terminal.printing import note
from pykls.convert.resolve import open_named
from pykls.evaluation.verify import TOKENS, Outcome, Verdict, cuda_lack
from pykls.evaluation.verify import verify as compare


@click.command()
@click.argument("model")
@click.option(
    "-n",
    "--tokens",
    type=click.IntRange(8, 32768),
    default=TOKENS,
    show_default=True,
    help="Tokens to read in each way.",
)
@click.option("--no-stock", is_flag=True, help="Leave out llama.cpp's own kernels.")
@options.threads
@options.as_json
def verify(model: str, tokens: int, no_stock: bool, threads: int | None, as_json: bool) -> int:
    """Check that exact mode gives the same bits every way.

    It reads the same tokens with other batches, threads, caches, kernels and devices, and fails if
    one bit differs. Machines that print the same fingerprint computed the same logits.
    """
    file, verdicts = open_named(model), {}
    with quiet_log():
        for mode in ("exact",) if no_stock else ("exact", "stock"):
            note(f"[reading {tokens} tokens in each way: {mode}]")
            verdicts[mode] = compare(file, mode == "exact", tokens, threads)
    if lack := cuda_lack():
        note(f"[no GPU was compared in exact mode: {lack}]")
    if as_json:
        print(json.dumps({mode: asdict(verdict) for mode, verdict in verdicts.items()}))
    else:
        _print_table(verdicts)
    if not verdicts["exact"].is_exact:
        note("pykls: exact mode gave different bits; please report it, with this table", dim=False)
    return 0 if verdicts["exact"].is_exact else 1


def _print_table(verdicts: dict[str, Verdict]) -> None:
    rows: dict[str, dict[str, str]] = {}
    for mode, verdict in verdicts.items():
        for outcome in verdict.outcomes:
            rows.setdefault(outcome.change, {})[mode] = _cell(outcome, verdict.rows)
    lines = {"Equal rows of logits": {mode: mode for mode in verdicts}} | rows
    for change, cells in lines.items():
        columns = [change, *(cells.get(mode, "-") for mode in verdicts)]
        print("".join(column.ljust(28) for column in columns).rstrip())
    print(f"\nfingerprint {verdicts['exact'].fingerprint}")


def _cell(outcome: Outcome, rows: int) -> str:
    place = "" if outcome.first_layer is None else f", from layer {outcome.first_layer}"
    return f"{outcome.equal_rows}/{rows}{place}"
