"""`pykls quantize`"""

import json
from dataclasses import asdict
from pathlib import Path

import click

from pykls._native.cpu import usable_cores
from pykls.cli import options
from pykls.cli.terminal.printing import counted, note, printable
from pykls.evaluation.markdown import interval
from pykls.quantize.card import KL_STYLE
from pykls.quantize.goals import TYPES, TensorTypes
from pykls.quantize.job import Job, goals_of
from pykls.quantize.needs import MOST_TOKENS
from pykls.quantize.quantizer import Forecast, QuantizedFile, Recipe
from pykls.quantize.text import FEWEST_TOKENS


def _refuse_imatrix(_: click.Context, __: click.Parameter, given: str | None) -> None:
    if given:
        raise click.UsageError("an imatrix says too little to compensate with; give its --text.")


@click.command(epilog=f"Types: {', '.join(TYPES)}.")
@click.argument("source")
@click.option("--type", "types", multiple=True, metavar="TYPE", help="As in llama-quantize.")
@click.option(
    "--size", "sizes", multiple=True, help="The best file within so many bytes, or 950MB or 1GiB."
)
@click.option("--bpw", "bits", multiple=True, type=float, help="The same, in bits per weight.")
@click.option(
    "-o",
    "--output",
    "out",
    type=Path,
    metavar="OUT",
    help="The .gguf file to write, or a folder for a release with a card and a plot.",
)
@click.option(
    "--text",
    type=Path,
    metavar="FILE",
    help="Plain text, or JSON Lines of documents or chats.  [default: text that the model writes]",
)
@click.option(
    "--tokens",
    type=click.IntRange(FEWEST_TOKENS, MOST_TOKENS),
    help="How many to fit on.  [default: 3 for each column of the widest matrix, 16384 at least]",
)
@click.option(
    "--tensor-type",
    multiple=True,
    metavar="PATTERN=TYPE",
    help="For the matrices whose names match, as in attn_v=Q6_K.",
)
@click.option("--output-tensor-type", metavar="TYPE", help="For the output matrix.")
@click.option("--token-embedding-type", metavar="TYPE", help="For the embedding.")
@click.option("--keep-split", is_flag=True, help="Write as many shards as the source has.")
@click.option("--pow2", is_flag=True, help="Choose scales that are powers of two.")
@click.option(
    "--save-imatrix", type=Path, metavar="FILE", help="Also write the importance matrix, as GGUF."
)
@click.option("--imatrix", hidden=True, expose_value=False, callback=_refuse_imatrix)
@click.option("--dry-run", is_flag=True, help="Show the sizes, memory and time, and write nothing.")
@options.threads
@options.as_json
def quantize(
    source: str,
    types: tuple[str, ...],
    sizes: tuple[str, ...],
    bits: tuple[float, ...],
    out: Path | None,
    text: Path | None,
    tokens: int | None,
    tensor_type: tuple[str, ...],
    output_tensor_type: str | None,
    token_embedding_type: str | None,
    keep_split: bool,
    pow2: bool,
    save_imatrix: Path | None,
    dry_run: bool,
    threads: int | None,
    as_json: bool,
) -> None:
    """Quantize a model, and compensate its rounding errors.

    SOURCE is an F32, F16, BF16 or Q8_0 GGUF, a folder of safetensors, or a hub repository as
    org/repo. Repeat --type, --size or --bpw for several files. Any llama.cpp runs them.
    After an interruption, the same command goes on from where it was.
    """
    if not (goals := goals_of(types, sizes, bits, pow2=pow2)):
        raise click.UsageError("Give a --size, a --bpw or a --type.")
    if out is None and not dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.")
    pinned = TensorTypes(tensor_type, output_tensor_type, token_embedding_type)
    recipe = Recipe(tokens=tokens, pow2=pow2, tensor_types=pinned, keep_split=keep_split, say=note)
    job = Job(source, goals, out, recipe, text, threads, save_imatrix)
    if dry_run:
        forecast = job.forecast()
        print(json.dumps(asdict(forecast)) if as_json else _foretell(forecast, threads))
    elif as_json:
        count, files = job.run()
        print(json.dumps({"tokens": count, "files": [*map(asdict, files)]}, default=str))
    else:
        job.run(lambda file: print(printable(_describe(file)), flush=True))


def _foretell(forecast: Forecast, threads: int | None) -> str:
    lines = [f"{name}: {size / 1e6:,.1f} MB" for name, size in forecast.size_bytes.items()]
    cores = min(threads or usable_cores(), usable_cores())
    minutes = counted(max(round(forecast.cpu_seconds / 60 / cores), 1), "minute")
    needs = f"about {forecast.memory_bytes / 1e9:.1f} GB of memory, and roughly {minutes}"
    where = f"On {forecast.tokens:,} tokens and {counted(cores, 'current core')}"
    return "\n".join([*lines, f"{where}, this needs {needs}."])


def _describe(file: QuantizedFile) -> str:
    found, plain = file.held_out, f"llama-quantize's {file.plain_type}"
    opening = f"{file.path}: {file.size_bytes / 1e6:,.1f} MB"
    opening += f", {file.bits_per_weight:.2f} bits per weight"
    kl = f"KL to the source on held-out text: {interval(found.kl, KL_STYLE)}"
    if found.kl_ratio.value == 1:
        cause = "we did no better" if file.matrices else "these types are not compensated"
        return f"{opening}\n  {kl}. It is {plain} with an importance matrix, since {cause}."
    return (
        f"{opening}\n  {kl}, which is {interval(found.kl_ratio, '.2f')} times that of {plain} "
        f"with an importance matrix.\n  {file.compensated:,} of {file.matrices:,} "
        "matrices are compensated."
    )
