"""A release as a table and a picture, for its model card."""

from collections.abc import Sequence
from pathlib import Path

from gguf import Keys

from pykls.evaluation.markdown import escaped, interval
from pykls.evaluation.plot import save_figure
from pykls.evaluation.runner import count_targets
from pykls.gguf.shards import ModelFile
from pykls.quantize.quantizer import Product, Recipe
from pykls.quantize.text import Calibration

KL_STYLE = "#.3g"

_LONGEST_NAME = 80
_MOST_LEVEL_LABELS = 7
_HEADINGS = ("File", "MB", "Bits per weight", "KL", "KL, plain", "Ratio", "Top-1 agreement")


def to_markdown(
    products: Sequence[Product], source: ModelFile, text: Calibration, recipe: Recipe
) -> str:
    rows = [_HEADINGS, ("---",) * len(_HEADINGS), *map(_cells, _by_size(products))]
    flag, then = (" --pow2", ", followed by `pykls requantize`") if recipe.pow2 else ("", "")
    method = (
        f"`pykls quantize{flag}` made these files from {escaped(_describe(source))}, "
        f"on {text.tokens:,} tokens of {escaped(recipe.dataset)}. "
        "KL is the mean KL divergence from that source, in nats, on "
        f"{count_targets(text.judge):,} other tokens of the same text; lower is better. "
        f'"Plain" is llama-quantize with an importance matrix from the same tokens{then}, '
        "which gives a file of the same size. The ratio is the first KL over the second. Top-1 "
        "agreement is how often the likeliest token is the source's. Intervals are 95%."
    )
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", method, ""])


def _describe(source: ModelFile) -> str:
    name = str(source.metadata.get(Keys.General.NAME) or source.path.stem)
    largest = max((ref.tensor for ref in source.tensors.values()), key=lambda each: each.elements)
    return f"{name.rpartition('/')[2][:_LONGEST_NAME]} in {largest.type_name}"


def _by_size(products: Sequence[Product]) -> list[Product]:
    return sorted(products, key=lambda product: product.size_bytes)


def _cells(product: Product) -> tuple[str, ...]:
    found = product.held_out
    return (
        escaped(product.path.name),
        f"{product.size_bytes / 1e6:,.1f}",
        f"{product.bits_per_weight:.2f}",
        interval(found.kl, KL_STYLE),
        interval(found.plain_kl, KL_STYLE),
        interval(found.kl_ratio, ".2f"),
        interval(found.top1_agreement, ".1%"),
    )


def plot(products: Sequence[Product], source: ModelFile, path: Path) -> None:
    from matplotlib.figure import Figure  # an extra

    products = _by_size(products)
    sizes = [product.size_bytes / 1e6 for product in products]
    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    panel = figure.subplots()
    for label, marker, estimates in (
        ("plain rounding, with an importance matrix", "s", [p.held_out.plain_kl for p in products]),
        ("these files", "o", [p.held_out.kl for p in products]),
    ):
        values = [each.value for each in estimates]
        below = [max(0, each.value - each.low) for each in estimates]
        above = [max(0, each.high - each.value) for each in estimates]
        panel.errorbar(sizes, values, yerr=[below, above], fmt=marker, label=label)
    # Labels are spread evenly along the top, since several types can have nearly one size.
    for place, (size, product) in enumerate(zip(sizes, products, strict=True)):
        ours, plain = product.held_out.kl.value, product.held_out.plain_kl.value
        panel.vlines(size, ours, plain, color="grey", linewidth=0.8)
        panel.annotate(
            product.type,
            (size, plain),
            xytext=((place + 0.5) / len(products), 1.03),
            textcoords="axes fraction",
            ha="center",
            va="bottom",
            rotation=90 if len(products) > _MOST_LEVEL_LABELS else 0,
            arrowprops={"arrowstyle": "-", "color": "grey", "alpha": 0.3, "relpos": (0.5, 0)},
        )
    figure.suptitle(f"Quantized from {_describe(source)}", parse_math=False)
    if all(product.held_out.kl.value > 0 for product in products):
        panel.set_yscale("log")
    panel.margins(x=0.12)
    panel.set_xlabel("Size (MB)")
    panel.set_ylabel("Mean KL to the source (nats), with 95% intervals")
    panel.grid(alpha=0.3, which="both")
    panel.legend()
    save_figure(figure, path)
