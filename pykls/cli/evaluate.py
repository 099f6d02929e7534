"""`pykls eval`"""

import json
from dataclasses import asdict
from pathlib import Path

import click

from pykls.backend.limits import MAX_CONTEXT
from pykls.backend.log import quiet_log
from pykls.cli import options
from pykls.cli.references import find_reference, open_distinct
from pykls.cli.terminal.printing import printable
from pykls.evaluation.evaluate import FEWEST_WINDOWS
from pykls.evaluation.evaluate import evaluate as measure
from pykls.evaluation.markdown import to_markdown
from pykls.evaluation.plot import check_can_plot, plot
from pykls.evaluation.runner import RuntimeOptions

_MOST_CHUNKS = 100_000


@click.command("eval", context_settings={"show_default": True})
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
@options.reference
@click.option(
    "--no-reference", is_flag=True, help="Measure perplexity alone, and fetch no original."
)
@click.option(
    "--text",
    type=Path,
    metavar="FILE",
    help="Plain text or JSON Lines.  [default: text that the model writes]",
)
@click.option(
    "-c",
    "--ctx-size",
    "context",
    type=click.IntRange(16, MAX_CONTEXT),
    default=512,
    help="Tokens in a chunk.",
)
@click.option(
    "--chunks",
    type=click.IntRange(FEWEST_WINDOWS, _MOST_CHUNKS),
    default=32,
    help="The most chunks to read.",
)
@click.option("--plot", "picture", type=Path, metavar="FILE", help="Also draw a PNG, SVG or PDF.")
@options.threads
@options.gpu_layers
@options.exact
@options.as_json
def evaluate(
    names: tuple[str, ...],
    reference: str | None,
    no_reference: bool,
    text: Path | None,
    context: int,
    chunks: int,
    picture: Path | None,
    threads: int | None,
    gpu_layers: int,
    exact: bool,
    as_json: bool,
) -> None:
    """Measure perplexity, and KL to a reference.

    Prints a Markdown table, with and without the filter. The models must be files of one model.
    """
    if picture:
        check_can_plot(picture)
    models = open_distinct(names)
    closer = None if no_reference else find_reference(reference, models)
    machine = RuntimeOptions(threads, gpu_layers, exact)
    with quiet_log():
        evaluation = measure(models, closer, text, context=context, chunks=chunks, machine=machine)
    print(json.dumps(asdict(evaluation)) if as_json else printable(to_markdown(evaluation)))
    if picture:
        plot(evaluation, picture)
