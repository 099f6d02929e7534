"""Tables, and the evidence on each of the paper's four hypotheses."""

import math
from pathlib import Path

import numpy as np

from pykls.evaluation.intervals import Bootstrap, Estimate
from pykls.evaluation.scores import Scores
from tools.studies.common.proportions import share
from tools.studies.kalman.conditions import (
    AS_WRITTEN,
    BANDINGS,
    DISTORTIONS,
    EMA,
    KLS,
    PAIRED,
    SHUFFLED,
    Fitted,
)
from tools.studies.kalman.decoding import Run
from tools.studies.kalman.tasks import Marks

Texts = dict[str, dict[str, Scores]]  # by text and condition
_MISMATCH = "share_of_bands_with_gamma1_not_negative"


def perplexity_change(before: list[Scores], after: list[Scores]) -> Estimate:
    """In percent, over several texts together."""
    documents = np.concatenate([each.documents + 10**6 * n for n, each in enumerate(before)])
    rise = np.concatenate([b.surprise - a.surprise for a, b in zip(before, after, strict=True)])
    return Bootstrap(documents).mean(rise).through(lambda nats: 100 * math.expm1(nats))


def _change(texts: Texts, name: str, base: str = "quantized") -> Estimate:
    return perplexity_change(*([text[each] for text in texts.values()] for each in (base, name)))


def _shown(found: Estimate, unit: str = "%") -> str:
    return f"{found.value:+.1f}{unit} ({found.low:+.1f} to {found.high:+.1f})"


def _table(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def print_texts(results: dict[str, Texts]) -> None:
    for model, texts in results.items():
        base = [f"{math.exp(text['quantized'].surprise.mean()):.2f}" for text in texts.values()]
        rows = [["quantized: perplexity", *base, ""]]
        for name in list(next(iter(texts.values())))[1:]:
            cells = [_change({key: text}, name) for key, text in texts.items()]
            rows.append([name, *map(_shown, [*cells, _change(texts, name)])])
        _table([model, *texts, "both"], rows)


def _gain_in_points(marks: list[bool], base: list[bool]) -> Estimate:
    return Bootstrap(np.arange(len(base))).mean(100 * (np.array(marks, dtype=float) - base))


def print_tasks(tasks: dict[str, Marks]) -> None:
    names = next(iter(tasks.values()))
    rows = [[name, *(share(marks[name]) for marks in tasks.values())] for name in names]
    for row in rows:
        pooled = [
            [mark for marks in tasks.values() for mark in marks[n]] for n in (row[0], "quantized")
        ]
        row.append(_shown(_gain_in_points(*pooled), " points"))
    _table(["Correct", *tasks, "all, against quantized"], rows)


def print_decoding(
    runs: dict[tuple[str, str], Run], surprises: dict[tuple[str, str], list[float]]
) -> None:
    rows = []
    for (mode, name), run in runs.items():
        seconds, base = np.array(run.seconds), np.array(runs[mode, "quantized"].seconds)
        prompts = Bootstrap(np.arange(len(seconds)))
        speed = prompts.ratio(base.sum(axis=1), seconds.sum(axis=1))
        rise = prompts.mean(np.array(surprises[mode, name]) - surprises[mode, "quantized"])
        level = np.mean(surprises[mode, name])
        cells = [
            f"{1 / seconds.mean():.1f}",
            f"{speed.value:.2f} ({speed.low:.2f} to {speed.high:.2f})",
            f"{1e3 * np.percentile(seconds, 95):.1f}",
            f"{level:.2f}; {rise.value:+.2f} ({rise.low:+.2f} to {rise.high:+.2f})",
        ]
        rows.append([mode, name, *cells])
    _table(
        ["Mode", "", "Tokens a second", "over quantized", "p95, ms", "F16's surprise, nats"], rows
    )


def _verdict(is_shown: bool, is_refuted: bool) -> str:
    return "supported" if is_shown else "refuted" if is_refuted else "undecided"


def print_verdicts(results: dict[str, Texts], fits: dict[str, Fitted]) -> None:
    changes = {model: _change(texts, KLS) for model, texts in results.items()}
    helps, harms = [c.high < 0 for c in changes.values()], [c.low > 0 for c in changes.values()]
    print(f"H1, KLS lowers perplexity: {_verdict(all(helps), all(harms))}")
    gaps = {model: _change(texts, "F16") for model, texts in results.items()}
    print(f"H2, it narrows the gap to F16: {_verdict(all(helps), all(harms))}")
    for model in results:
        print(f"  {model}: KLS {_shown(changes[model])}; F16 {_shown(gaps[model])}")

    wrong = {
        f"{model}, {name}": _change(texts, name, KLS)
        for model, texts in results.items()
        for name in (*DISTORTIONS, SHUFFLED)
    }
    is_shown, is_refuted = (
        all(c.low > 0 for c in wrong.values()),
        any(c.high < 0 for c in wrong.values()),
    )
    print(f"H3, wrong gains do worse than calibrated ones: {_verdict(is_shown, is_refuted)}")
    for label, found in wrong.items():
        print(f"  {label}: {_shown(found)}")
    _print_diagnostic(results, fits)


def _print_diagnostic(results: dict[str, Texts], fits: dict[str, Fitted]) -> None:
    cases = [(model, name) for model in results for name in (*BANDINGS, AS_WRITTEN)]
    fitting = np.array([1 - fits[model].kalman[name][1][_MISMATCH] for model, name in cases])
    gains = np.array([-_change(results[model], name).value for model, name in cases])
    helped = (gains[fitting == 1] > 0).tolist()
    # A diagnostic that gives harmful filters its best mark predicts nothing.
    verdict = _verdict(bool(helped) and all(helped), bool(helped) and not any(helped))
    print(f"H4, the diagnostic predicts gains: {verdict}")
    print(f"  bands with a negative gamma1: from {fitting.min():.2%} to {fitting.max():.2%}")
    print(f"  filters with the best mark that lower perplexity: {share(helped)}")


def plot(results: dict[str, Texts], path: Path) -> None:
    from matplotlib.figure import Figure

    names = ["F16", PAIRED, EMA, *reversed(DISTORTIONS), KLS]
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, (model, texts) in enumerate(results.items()):
        found = [_change(texts, name).through(lambda percent: 1 + percent / 100) for name in names]
        errors = [
            [each.value - each.low for each in found],
            [each.high - each.value for each in found],
        ]
        places = np.arange(len(names)) + 0.6 * ((index + 0.5) / len(results) - 0.5)
        axes.errorbar(
            [each.value for each in found], places, xerr=errors, fmt="o", markersize=3, label=model
        )
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xscale="log", xlabel="Perplexity, over the unfiltered file's (lower is better)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)
