"""A release as a table and a picture, for its model card."""

from collections.abc import Sequence
from pathlib import Path

from pykls.evaluation.markdown import escaped, interval
from pykls.evaluation.plot import save_figure
from pykls.evaluation.runner import count_targets
from pykls.quantize.quantizer import Product
from pykls.quantize.text import Calibration

_HEADINGS = ("File", "MB", "Bits per weight", "KL", "KL, plain", "Ratio", "Top-1 agreement")


def to_markdown(products: Sequence[Product], text: Calibration, dataset: str, pow2: bool) -> str:
    rows = [_HEADINGS, ("---",) * len(_HEADINGS), *map(_cells, _by_size(products))]
    then = ", followed by `pykls requantize`" if pow2 else ""
    method = (
        f"KL is the mean KL divergence from the unquantized model, in nats, on "
        f"{count_targets(text.judge):,} held-out tokens of {escaped(dataset)}. "
        f"The files were fitted on {text.tokens:,} other tokens of it. "
        f'"Plain" is llama-quantize with an importance matrix from the same tokens{then}, '
        "which gives a file of the same size. Intervals are 95%."
    )
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", method, ""])


def _by_size(products: Sequence[Product]) -> list[Product]:
    return sorted(products, key=lambda product: product.size_bytes)


def _cells(product: Product) -> tuple[str, ...]:
    found = product.held_out
    return (
        escaped(product.path.name),
        f"{product.size_bytes / 1e6:,.1f}",
        f"{product.bits_per_weight:.2f}",
        interval(found.kl, ".4f"),
        interval(found.plain_kl, ".4f"),
        interval(found.kl_ratio, ".2f"),
        interval(found.top1_agreement, ".1%"),
    )


def plot(products: Sequence[Product], path: Path) -> None:
    from matplotlib.figure import Figure  # an extra

    products = _by_size(products)
    sizes = [product.size_bytes / 1e6 for product in products]
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    panel = figure.subplots()
    for label, marker, estimates in (
        ("plain rounding, with an importance matrix", "s", [p.held_out.plain_kl for p in products]),
        ("these files", "o", [p.held_out.kl for p in products]),
    ):
        values = [each.value for each in estimates]
        below = [max(0, each.value - each.low) for each in estimates]
        above = [max(0, each.high - each.value) for each in estimates]
        panel.errorbar(sizes, values, yerr=[below, above], fmt=marker, label=label)
    for size, product in zip(sizes, products, strict=True):
        place = (size, product.held_out.kl.value)
        panel.annotate(product.type, place, xytext=(6, -3), textcoords="offset points")
    if all(product.held_out.kl.value > 0 for product in products):
        panel.set_yscale("log")
    panel.margins(x=0.12)
    panel.set_xlabel("Size (MB)")
    panel.set_ylabel("Mean KL to the source (nats), with 95% intervals")
    panel.grid(alpha=0.3, which="both")
    panel.legend()
    save_figure(figure, path)
