"""A release as a table and a picture, for its model card."""

import importlib.util
import json
import re
from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from gguf import Keys

from pykls.convert.resolve import repository_of
from pykls.evaluation.markdown import escaped, interval
from pykls.evaluation.plot import save_figure
from pykls.evaluation.runner import count_targets
from pykls.gguf.atomic import atomic_output
from pykls.gguf.digest import sha256_of
from pykls.gguf.shards import ModelFile, model_stem, shard_names
from pykls.quantize.quantizer import QuantizedFile, Recipe, tags_for
from pykls.quantize.text import Calibration

TABLE, PLOT = "quantization.md", "quantization.png"
KL_STYLE = "#.3g"

_LONGEST_NAME = 80
_MOST_LEVEL_LABELS = 7
_HEADINGS = ("File", "MB", "Bits per weight", "KL", "KL, plain", "Ratio", "Top-1 agreement")
_EARLIER = " †"
_NEAR_KL = 0.02  # below which a file is hard to tell from its source

_Row = tuple[str, ...]


def write(
    folder: Path,
    files: Sequence[QuantizedFile],
    source: ModelFile,
    text: Calibration,
    recipe: Recipe,
) -> None:
    made = {file.path: _cells(file) for file in files}
    listed = (_earlier_rows(folder) | made).items()
    rows = dict(sorted(listed, key=lambda each: _numbers(" ".join(each[1][1:3]))))
    table = [_HEADINGS, ("---",) * len(_HEADINGS), *rows.values()]
    earlier = " A file marked † is from an earlier run, which had its own source and text."
    parts = [
        _front_matter(source),
        _advice(rows),
        "\n".join(f"| {' | '.join(row)} |" for row in table),
        _method(source, text, recipe) + earlier * (len(rows) > len(made)),
    ]
    if importlib.util.find_spec("matplotlib"):
        _plot(rows, source, folder / PLOT)
        parts.append(f"![KL against size]({PLOT})")
    else:
        recipe.say("There is no plot, since matplotlib is not installed.")
    commands = (f"llama-cli -m {quote(path.name)}" for path in rows)
    shards = (folder / name for path in rows for name in shard_names(path.name))
    hashes = (f"{sha256_of([path])}  {path.name}" for path in shards)
    for lead, lines in (("Any llama.cpp runs them:", commands), ("Their SHA-256:", hashes)):
        parts += [lead, "\n".join(f"    {line}" for line in lines)]
    with atomic_output(folder / TABLE) as pending:
        pending.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    recipe.say(f"The model card is in {folder / TABLE}.")
    if Keys.General.LICENSE not in source.metadata:
        recipe.say("The source names no licence, so these files do not either.")


def _earlier_rows(folder: Path) -> dict[Path, _Row]:
    """Of the files that are still there, at their size."""
    text = (folder / TABLE).read_text("utf-8", "replace") if (folder / TABLE).exists() else ""
    rows = (line.strip("| ").split(" | ") for line in text.splitlines())
    known = {(row[0].removesuffix(_EARLIER), *row[1:2]): row for row in rows}
    found = {}
    for path in folder.glob("*.gguf"):
        shards = filter(Path.exists, map(path.with_name, shard_names(path.name)))
        name, size = escaped(path.name), sum(each.stat().st_size for each in shards)
        row = known.get((name, f"{size / 1e6:,.1f}"), [])
        if len(row) == len(_HEADINGS) and all(len(_numbers(each)) >= 3 for each in row[3:5]):
            found[path] = (name + _EARLIER, *row[1:])
    return found


def _numbers(cell: str) -> list[float]:
    return [float(each) for each in re.findall(r"-?\d+\.\d*(?:e-\d+)?", cell.replace(",", ""))]


def _front_matter(source: ModelFile) -> str:
    """In JSON's spelling, which is YAML too, and in which any text stays text."""
    base = repository_of(source)
    fields: dict[str, object] = {"base_model": base, "base_model_relation": base and "quantized"}
    fields |= {
        "language": source.strings(Keys.General.LANGUAGES),
        "tags": ["gguf", *tags_for(source)],
    }
    fields["license"] = str(source.metadata.get(Keys.General.LICENSE, ""))
    lines = (f"{name}: {json.dumps(value)}" for name, value in fields.items() if value)
    return "\n".join(["---", *lines, "---"])


def _advice(rows: dict[Path, _Row]) -> str:
    near = [escaped(path.name) for path, row in rows.items() if _numbers(row[3])[0] < _NEAR_KL]
    enough = f" Even {near[0]} is hard to tell from the source." if len(near) > 1 else ""
    return f"Take the file of the lowest KL that leaves a gigabyte of your memory free.{enough}"


def _method(source: ModelFile, text: Calibration, recipe: Recipe) -> str:
    flag, then = (" --pow2", ", followed by `pykls requantize`") if recipe.pow2 else ("", "")
    pins = escaped(" ".join(recipe.tensor_types.flags()))
    return (
        f"`pykls quantize{flag}` made these files from {escaped(_describe(source))}, "
        f"{f'with {pins}, ' if pins else ''}"
        f"on {text.tokens:,} tokens of {escaped(recipe.dataset)}. "
        "KL is the mean KL divergence from that source, in nats, on "
        f"{count_targets(text.judge):,} other tokens of the same text; lower is better. "
        f'"Plain" is llama-quantize with an importance matrix from the same tokens{then}, '
        "in the same type, or else in its best one that fits. The ratio is the first KL over the "
        "second. Top-1 agreement is how often the likeliest token is the source's. "
        "Intervals are 95%."
    )


def _describe(source: ModelFile) -> str:
    name = str(source.metadata.get(Keys.General.NAME) or source.path.stem)
    largest = max((ref.tensor for ref in source.tensors.values()), key=lambda each: each.elements)
    return f"{name.rpartition('/')[2][:_LONGEST_NAME]} in {largest.type_name}"


def _cells(file: QuantizedFile) -> tuple[str, ...]:
    found = file.held_out
    return (
        escaped(file.path.name),
        f"{file.size_bytes / 1e6:,.1f}",
        f"{file.bits_per_weight:.2f}",
        interval(found.kl, KL_STYLE),
        interval(found.plain_kl, KL_STYLE)
        + f" in {file.plain_type}" * (file.plain_type != file.type),
        interval(found.kl_ratio, ".2f"),
        interval(found.top1_agreement, ".1%"),
    )


def _plot(rows: dict[Path, _Row], source: ModelFile, path: Path) -> None:
    from matplotlib.figure import Figure  # an extra

    sizes = [_numbers(row[1])[0] for row in rows.values()]
    plain, ours = ([_numbers(row[column])[:3] for row in rows.values()] for column in (4, 3))
    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    panel = figure.subplots()
    for label, marker, estimates in (
        ("llama-quantize, with an importance matrix", "s", plain),
        ("these files", "o", ours),
    ):
        below = [max(0, value - low) for value, low, _ in estimates]
        above = [max(0, high - value) for value, _, high in estimates]
        panel.errorbar(
            sizes, [each[0] for each in estimates], [below, above], fmt=marker, label=label
        )
    # Labels are spread evenly along the bottom, since several types can have nearly one size.
    for place, (file, size, (kl, *_)) in enumerate(zip(rows, sizes, ours, strict=True)):
        panel.annotate(
            model_stem(file.name).rpartition("-")[2],
            (size, kl),
            xytext=((place + 0.5) / len(rows), 0.02),
            textcoords="axes fraction",
            ha="center",
            va="bottom",
            rotation=90 if len(rows) > _MOST_LEVEL_LABELS else 0,
            arrowprops={"arrowstyle": "-", "color": "grey", "alpha": 0.3, "relpos": (0.5, 1)},
        )
    figure.suptitle(f"Quantized from {_describe(source)}", parse_math=False)
    if all(each[0] > 0 for each in ours):
        panel.set_yscale("log")
    panel.margins(x=0.12, y=0.2)
    panel.set_xlabel("Size (MB)")
    panel.set_ylabel("Mean KL to the source (nats), with 95% intervals")
    panel.grid(alpha=0.3, which="both")
    panel.legend()
    save_figure(figure, path)
