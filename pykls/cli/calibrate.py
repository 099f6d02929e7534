"""`pykls calibrate`"""

import json
import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from pykls._text import read_text
from pykls.backend.devices import arithmetic_of
from pykls.backend.log import quiet_log
from pykls.calibration.calibrate import CalibrationPlan
from pykls.calibration.calibrate import calibrate as fit_tables
from pykls.calibration.corpus import FEWEST_TOKENS
from pykls.calibration.gate import worth_storing
from pykls.calibration.guard import fit_thresholds, generated_traces, given_traces
from pykls.calibration.moments import MomentSettings
from pykls.cli import options
from pykls.cli.inspect import describe_thresholds, thresholds_line
from pykls.cli.references import find_reference, open_distinct
from pykls.cli.tables import arithmetic_lines, describe_tables, table_line
from pykls.cli.terminal.printing import printable
from pykls.evaluation.documents import split_documents
from pykls.evaluation.reference import check_same_model
from pykls.evaluation.runner import RuntimeOptions
from pykls.gguf.atomic import check_free_space, check_not_in_use
from pykls.gguf.rewrite import output_paths
from pykls.gguf.shards import ModelFile, open_model
from pykls.gguf.tables import write_tables
from pykls.gguf.thresholds import write_thresholds

_MOST_TOKENS = 10_000_000
_MOMENTS = MomentSettings()


@click.command(context_settings={"show_default": True})
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT",
    help="The GGUF to write, or a folder for several.",
)
@options.reference
@click.option(
    "--text",
    "texts",
    type=Path,
    multiple=True,
    metavar="FILE",
    help="Plain text or JSON Lines; may be repeated.  [default: text that the model writes]",
)
@click.option(
    "--method",
    type=click.Choice(["paired", "moments"]),
    help="[default: paired if there is a reference]",
)
@click.option(
    "--tokens",
    type=click.IntRange(FEWEST_TOKENS, _MOST_TOKENS),
    default=CalibrationPlan.tokens,
    help="How much of the text to use.",
)
@click.option(
    "--bands",
    type=click.Choice(["1", "8", "16", "token"]),
    default=str(_MOMENTS.bands),
    help="For moments: how many groups of tokens get a gain each.",
)
@click.option(
    "--band-by",
    type=click.Choice(["size", "frequency"]),
    default=_MOMENTS.band_by,
    help="For moments: group tokens by the size of their logits, or by their counts.",
)
@click.option(
    "--huber",
    type=options.Number(0, 1000),
    default=_MOMENTS.huber,
    help="For moments: clip differences at this many deviations; 0 for no clipping.",
)
@click.option(
    "--shrinkage",
    type=options.Number(0, 1),
    default=_MOMENTS.shrinkage,
    help="For moments: how far each band moves towards the mean of all.",
)
@click.option(
    "--centre/--no-centre",
    default=_MOMENTS.centre,
    help="For moments: remove the level of each step's logits.",
)
@click.option(
    "--guard", is_flag=True, help="Set the guard's thresholds instead, from healthy answers."
)
@click.option(
    "--false-alarm-rate",
    type=options.Number(0.001, 0.5),
    default=0.05,
    help="For --guard: the share of healthy answers that may raise an alarm.",
)
@options.threads
@options.gpu_layers
@options.exact
@options.as_json
def calibrate(
    names: tuple[str, ...],
    output: str,
    reference: str | None,
    texts: tuple[Path, ...],
    method: str | None,
    tokens: int,
    bands: str,
    guard: bool,
    false_alarm_rate: float,
    threads: int | None,
    gpu_layers: int,
    exact: bool,
    as_json: bool,
    **moments: Any,
) -> None:
    """Fit a logit filter, and write a copy of the model that holds it.

    The filter is switched on only where it helps on held-out text: with activations rounded to 8
    bits, as on a CPU; with floats; or with both, as a GPU or BLAS build needs. Several
    quantizations of one model share one pass over the reference.
    """
    if guard and method:
        raise click.UsageError("--guard fits no filter; run calibrate once for each.")
    parts = [split_documents(path, read_text(path)) for path in texts]
    documents = list(dict.fromkeys(each for part in parts for each in part)) if texts else None
    models = open_distinct(names)
    outputs = _outputs(models, output)
    # These two do without a reference, so they fetch none unasked.
    is_optional = guard or method == "moments"
    closer = None if is_optional and not reference else find_reference(reference, models)
    files = [*models, closer] if closer else models
    for model, path in zip(models, outputs, strict=True):
        inputs = [*texts, *(each.path for file in files for each in file.shards)]
        check_not_in_use(output_paths(model, path, inputs))
    check_free_space(outputs[0], sum(model.size_bytes for model in models))

    machine = RuntimeOptions(threads, gpu_layers, exact)
    if guard:
        check_same_model(closer or models[0], models)
        with quiet_log():
            traces = (
                generated_traces(closer or models[0], tokens, machine)
                if documents is None
                else given_traces(models[0], documents)
            )
        thresholds = fit_thresholds(models[0], traces, false_alarm_rate)
        for model, path in zip(models, outputs, strict=True):
            written = open_model(write_thresholds(model, thresholds, path))
            facts = describe_thresholds(written)
            _print(written, {"guard": facts}, thresholds_line(facts), as_json)
        return

    plan = CalibrationPlan(
        [method or ("paired" if closer else "moments")],
        tokens,
        MomentSettings(bands=None if bands == "token" else int(bands), **moments),
        machine,
    )
    with quiet_log(), closing(fit_tables(models, closer, documents, plan)) as fitted:
        for model, path, (tables,) in zip(models, outputs, fitted, strict=True):
            written = open_model(write_tables(model, worth_storing(tables), path))
            facts = describe_tables(written, arithmetic_of(gpu_layers != 0, exact))
            _print(written, {"filter": facts}, table_line(facts), as_json)
            for label, line in () if as_json else arithmetic_lines(facts).items():
                print(printable(f"{label:8} {line}"), flush=True)


def _print(written: ModelFile, facts: dict[str, Any], line: str, as_json: bool) -> None:
    record = json.dumps({"path": str(written.path), **facts})
    print(record if as_json else printable(f"{written.path}: {line}"), flush=True)


def _outputs(models: Sequence[ModelFile], spelled: str) -> list[Path]:
    output = Path(spelled)
    if not output.is_dir():
        if spelled.endswith(("/", os.sep)):
            raise ValueError(f"the folder {output} does not exist")
        if len(models) > 1:
            raise ValueError(f"with several models, -o must be a folder that exists, not {output}")
        return [output]
    paths = [output / model.path.name for model in models]
    if len(set(paths)) < len(paths):
        raise ValueError(f"two of the models have the same name, and {output} can hold only one")
    return paths
