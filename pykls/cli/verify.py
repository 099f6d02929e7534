"""`pykls verify`"""

import json
from dataclasses import asdict
from pathlib import Path

import click
from click.core import ParameterSource

from pykls.backend.log import quiet_log
from pykls.chat.defaults import sampling_defaults
from pykls.cli import options
from pykls.cli.terminal.printing import note
from pykls.convert.resolve import open_named
from pykls.evaluation.verify import TOKENS, Outcome, Verdict, cuda_lack
from pykls.evaluation.verify import verify as compare
from pykls.receipts import report
from pykls.receipts.audit import audit
from pykls.receipts.replay import Discrepancy
from pykls.receipts.schema import load_receipt

FALSE, STEERED, UNCHECKED = 1, 3, 4  # exit statuses


@click.command()
@click.argument("model")
@click.option("--receipt", type=Path, metavar="FILE", help="Check this answer's receipt instead.")
@click.option("--allow-steered", is_flag=True, help="Accept a receipt whose answer was steered.")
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
def verify(
    model: str,
    receipt: Path | None,
    allow_steered: bool,
    tokens: int,
    no_stock: bool,
    threads: int | None,
    as_json: bool,
) -> int:
    """Check an answer's receipt, or that exact mode is exact here.

    It reads the same tokens with other batches, threads, caches, kernels and devices, and fails if
    one bit differs. Machines that print the same fingerprint computed the same logits.

    With --receipt it draws each token of that answer again. The exit status is 0 if the model alone
    wrote it, 1 if the receipt is false, 3 if its sender steered the answer, and 4 if it could not
    be checked.
    """
    if receipt:
        source = click.get_current_context().get_parameter_source("tokens")
        if no_stock or source is not ParameterSource.DEFAULT:
            raise click.UsageError("--receipt cannot go with -n or --no-stock.")
        if receipt.suffix.lower() == ".gguf":
            raise click.UsageError("--receipt takes the JSON file; the model comes first.")
        return _check_receipt(model, receipt, allow_steered, threads, as_json)
    if allow_steered:
        raise click.UsageError("--allow-steered needs --receipt.")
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


def _check_receipt(
    model: str, path: Path, allow_steered: bool, threads: int | None, as_json: bool
) -> int:
    try:
        record, file = load_receipt(path), open_named(model)
        with quiet_log():
            found = audit(file, record, sampling_defaults(file), threads)
    except Discrepancy as error:
        if as_json:
            print(json.dumps({"holds": False, "field": error.field, "difference": str(error)}))
        note(f"pykls: the receipt does not hold. {error.field}: {error}", dim=False)
        return FALSE
    except (ValueError, OSError, RuntimeError, MemoryError, ImportError) as error:
        cause = " ".join(str(error).splitlines()) or type(error).__name__
        if as_json:
            print(json.dumps({"holds": None, "error": cause}))
        note(f"pykls: {cause}", dim=False)
        return UNCHECKED
    if as_json:
        print(json.dumps(report.as_json(record, found)))
    else:
        print(*report.as_lines(found), sep="\n")
    return STEERED if found.steered and not allow_steered else 0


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
