"""`pykls quantize`"""

import importlib.util
import json
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click
from gguf import Keys

from pykls._native.cpu import usable_cores
from pykls._text import read_text
from pykls.backend.log import quiet_log
from pykls.cli import options
from pykls.cli.terminal.printing import counted, note, printable
from pykls.convert import convert
from pykls.convert.fetching import checkpoint_folder
from pykls.convert.quantize import POW2_TYPES, QUANTIZED_TYPES, SMALLEST_TYPES
from pykls.convert.resolve import open_named
from pykls.evaluation.documents import split_documents
from pykls.evaluation.markdown import interval
from pykls.gguf.atomic import atomic_output, check_output
from pykls.gguf.rewrite import check_not_input
from pykls.gguf.shards import ModelFile, open_model
from pykls.hub.quants import as_repository, is_model
from pykls.quantize import card
from pykls.quantize.needs import MOST_TOKENS
from pykls.quantize.quantizer import Product, Quantizer, Recipe
from pykls.quantize.text import FEWEST_TOKENS
from pykls.quantize.work import work_folder

_TYPES = (*QUANTIZED_TYPES, *SMALLEST_TYPES)
_JUDGED_FOR_A_RELEASE = 6144
_TABLE, _PLOT = "quantization.md", "quantization.png"
_LONGEST_NAME = 60


@click.command(epilog=f"Types: {', '.join(_TYPES)}.")
@click.argument("source_name", metavar="SOURCE")
@click.option(
    "--type",
    "type_names",
    required=True,
    multiple=True,
    metavar="TYPE",
    help="As in llama-quantize. Repeat it for several files.",
)
@click.option(
    "-o",
    "--output",
    "out",
    type=Path,
    required=True,
    metavar="OUT",
    help="The .gguf file to write, or a folder for a release with a table and a plot.",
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
@click.option("--pow2", is_flag=True, help="Choose scales that are powers of two.")
@click.option(
    "--save-imatrix", type=Path, metavar="FILE", help="Also write the importance matrix, as GGUF."
)
@options.threads
@options.as_json
def quantize(
    source_name: str,
    type_names: tuple[str, ...],
    out: Path,
    text: Path | None,
    tokens: int | None,
    pow2: bool,
    save_imatrix: Path | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Quantize a model, and compensate its rounding errors.

    SOURCE is an F32, F16, BF16 or Q8_0 GGUF, a folder of safetensors, or a hub repository as
    org/repo. The files have llama-quantize's types and sizes, and any llama.cpp runs them.
    After an interruption, the same command goes on from where it was.
    """
    types = list(dict.fromkeys(_checked_type(name, pow2) for name in type_names))
    is_release = _check_destination(out, len(types))
    if save_imatrix and (
        out.exists() or not is_release or save_imatrix.parent.resolve() != out.resolve()
    ):
        check_output(save_imatrix)
    documents = split_documents(text, read_text(text)) if text else None
    recipe = Recipe(
        documents=documents,
        dataset=_as_text(text.name) if text else Recipe.dataset,
        tokens=tokens,
        judged_tokens=_JUDGED_FOR_A_RELEASE if is_release else Recipe.judged_tokens,
        pow2=pow2,
        threads=threads or usable_cores(),
        say=note,
    )
    found = _find(source_name)
    inputs = [s.path for s in found.shards] if isinstance(found, ModelFile) else _files_in(found)
    identity = (sorted(types), documents, tokens, is_release, pow2)
    with quiet_log(), work_folder(inputs, identity, note) as work:
        source = found if isinstance(found, ModelFile) else _converted(found, work)
        paths = {n: out / _file_name(source, n, pow2) if is_release else out for n in types}
        extras = [out / _TABLE, out / _PLOT] * is_release
        _check_distinct([*paths.values(), *extras, save_imatrix], [*inputs, text])
        with closing(Quantizer(source, recipe, work)) as quantizer:
            quantizer.prepare(types, out / _TABLE if out.is_dir() else out)
            if is_release:
                out.mkdir(exist_ok=True)
            for path in [*paths.values(), *extras]:
                check_output(path)
            products = []
            for name, path in paths.items():
                products.append(quantizer.make(name, path))
                if not as_json:
                    print(printable(_describe(products[-1])), flush=True)
            if save_imatrix:
                quantizer.write_importance(save_imatrix)
            if is_release:
                _write_card(out, products, quantizer, source, recipe)
    if as_json:
        files = [asdict(each) | {"path": str(each.path)} for each in products]
        print(json.dumps({"tokens": quantizer.text.tokens, "files": files}))


def _checked_type(name: str, pow2: bool) -> str:
    types, how = (POW2_TYPES, " with --pow2") if pow2 else (_TYPES, "")
    # llama-quantize's short names.
    full = re.sub(r"^Q[345]_K$", r"\g<0>_M", name.upper())
    if full not in types:
        raise ValueError(f"cannot quantize to {name}{how}; the types are {', '.join(types)}")
    return full


def _check_destination(out: Path, count: int) -> bool:
    """Whether it is a folder."""
    if out.is_dir():
        return True
    check_output(out)
    is_file = out.exists() or out.suffix.lower() == ".gguf"
    if is_file and count > 1:
        raise ValueError(f"{out} names a file, and a release needs a folder")
    return not is_file


def _check_distinct(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    named = [path for path in outputs if path]
    if len({path.resolve() for path in named}) < len(named):
        raise ValueError("--save-imatrix names a file that is written anyway; choose another")
    for path in named:
        check_not_input(path, [each for each in inputs if each])


def _find(name: str) -> ModelFile | Path:
    """A GGUF, or a folder of safetensors."""
    if remote := as_repository(name):
        return open_named(name if remote["tag"] else f"{name}:F16")
    path = Path(name).expanduser()
    return (
        checkpoint_folder(name)
        if path.is_dir() or path.suffix == ".safetensors"
        else open_named(name)
    )


def _files_in(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.json"), *folder.glob("*.safetensors")])


def _converted(folder: Path, work: Path) -> ModelFile:
    if not (path := work / "source-F16.gguf").exists():
        convert(folder, path, "F16", folder.resolve().name)
    return open_model(path)


def _as_text(name: str) -> str:
    return name.encode(errors="replace").decode()


def _file_name(source: ModelFile, type_name: str, pow2: bool) -> str:
    """As in Llama-3.2-1B-Instruct-Q4_K_M.gguf. The name comes from the file, so it is no path."""
    name = str(source.metadata.get(Keys.General.NAME) or source.path.stem).rpartition("/")[2]
    name = re.sub(r"(?i)[-. ](B?FP?16|FP?32|Q8_0)$", "", name)
    name = re.sub(r"[^\w.]+", "-", name)[:_LONGEST_NAME].strip("-.") or "model"
    return f"{name}{'-pow2' if pow2 else ''}-{type_name}.gguf"


def _describe(product: Product) -> str:
    found = product.held_out
    opening = f"{product.path}: {product.type}, {product.size_bytes / 1e6:,.1f} MB"
    kl = f"KL to the source on held-out text: {interval(found.kl, card.KL_STYLE)}"
    if not product.matrices:
        return f"{opening}\n  {kl}. It has plain rounding, since these types are not compensated."
    if not product.compensated:
        return f"{opening}\n  {kl}. It has plain rounding, since compensation gained nothing."
    return (
        f"{opening}\n  {kl}, which is {interval(found.kl_ratio, '.2f')} times that of plain "
        f"rounding with an importance matrix.\n  {product.compensated:,} of {product.matrices:,} "
        "matrices are compensated."
    )


def _write_card(
    folder: Path, products: list[Product], quantizer: Quantizer, source: ModelFile, recipe: Recipe
) -> None:
    table = card.to_markdown(products, source, quantizer.text, recipe)
    if importlib.util.find_spec("matplotlib"):
        card.plot(products, source, folder / _PLOT)
        table += f"\n![KL against size]({_PLOT})\n"
    else:
        note("There is no plot, since matplotlib is not installed.")
    with atomic_output(folder / _TABLE) as pending:
        pending.write_text(table, encoding="utf-8")
    note(f"The table for the model card is in {folder / _TABLE}.")
    made = [product.path for product in products]
    if others := [
        path for path in folder.glob("*.gguf") if is_model(path.name) and path not in made
    ]:
        note(
            f"It covers this run alone, and leaves out {counted(len(others), 'other file')} there."
        )
    if Keys.General.LICENSE not in source.metadata:
        note("The source names no licence, so these files do not either.")
