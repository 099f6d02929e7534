"""An evaluation as a picture."""

import importlib.util
from pathlib import Path
from typing import Any

from pykls.evaluation.evaluate import Evaluation
from pykls.gguf.atomic import atomic_output, check_output

_FORMATS = ("png", "svg", "pdf")


def check_can_plot(path: Path) -> None:
    check_output(path)
    if path.suffix[1:].lower() not in _FORMATS:
        raise ValueError(f"cannot plot to {path}; its name must end in .{', .'.join(_FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; run `pip install matplotlib`")


def plot(evaluation: Evaluation, path: Path) -> None:
    from matplotlib.figure import Figure  # an extra

    measures = {"perplexity": "Perplexity"}
    if evaluation.reference:
        measures = {"kl": "Mean KL to the reference (nats)"} | measures
    results = evaluation.models
    figure = Figure(figsize=(3 + 4 * len(measures), 1.8 + 0.5 * len(results)), layout="constrained")
    panels = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for panel, (measure, label) in zip(panels, measures.items(), strict=True):
        for variant, offset, marker in (("unfiltered", -0.12, "o"), ("filtered", 0.12, "s")):
            found = [(row, getattr(each, variant)) for row, each in enumerate(results)]
            points = [(row + offset, getattr(each, measure)) for row, each in found if each]
            if points:
                values = [estimate.value for _, estimate in points]
                below = [max(0, estimate.value - estimate.low) for _, estimate in points]
                above = [max(0, estimate.high - estimate.value) for _, estimate in points]
                rows = [row for row, _ in points]
                panel.errorbar(values, rows, xerr=[below, above], fmt=marker, label=variant)
        panel.set_xlabel(f"{label}, with 95% intervals")
        panel.grid(axis="x", alpha=0.3)
    names = [result.name or Path(result.path).name for result in results]
    panels[0].set_yticks(range(len(results)), names, parse_math=False)
    panels[0].set_ylim(len(results) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    save_figure(figure, path)


def save_figure(figure: Any, path: Path) -> None:
    with atomic_output(path) as pending:
        figure.savefig(pending, format=path.suffix[1:].lower(), dpi=150)
