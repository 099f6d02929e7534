"""Draws the manual's plots from the tables in docs/results, so that each figure stands once.

python -m tools.dev.plots
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from html import escape
from itertools import groupby, takewhile
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"

_Row = dict[str, str]

_OURS, _PEER, _INK, _FAINT = "#0b6bcb", "#9aa3ad", "#1f2328", "#e3e6ea"
_WIDTH, _MARGIN, _LINE, _BAR = 740, 16, 20, 12


def read_table(page: Path, column: str) -> list[_Row]:
    """The first table with this column. An empty first cell repeats the one above."""
    lines = page.read_text("utf-8").splitlines()
    start = next((at for at, line in enumerate(lines) if f"| {column} |" in line), None)
    if start is None:
        raise ValueError(f"{page} has no table with the column {column!r}")
    header, _, *body = (
        [re.sub(r"[*`]", "", cell).strip() for cell in line.split("|")[1:-1]]
        for line in takewhile(lambda line: line.startswith("|"), lines[start:])
    )
    rows: list[_Row] = []
    for cells in body:
        row = dict(zip(header, cells, strict=True))
        rows.append(row | {header[0]: cells[0] or rows[-1][header[0]]})
    return rows


def _numbers(cell: str) -> list[float]:
    return [float(each) for each in re.findall(r"[\d.]+", cell.replace(",", ""))]


class _Chart:
    """Horizontal bars, a line each, under a heading for each model."""

    def __init__(self, title: str) -> None:
        self._title, self._shapes = title, list[str]()
        self.y = _MARGIN + _LINE // 2

    def text(self, x: float, words: str, anchor: str = "start", bold: bool = False) -> None:
        style = f' text-anchor="{anchor}"' * (anchor != "start") + ' font-weight="600"' * bold
        self._shapes.append(f'<text x="{x:.0f}" y="{self.y + 4}"{style}>{escape(words)}</text>')

    def bar(self, x: float, length: float, colour: str, height: int = _BAR) -> None:
        size = f'width="{length:.1f}" height="{height}"'
        self._shapes.append(
            f'<rect x="{x:.1f}" y="{self.y - height / 2:g}" {size} fill="{colour}"/>'
        )

    def rule(self, x: float, top: int, colour: str) -> None:
        """From `top` down to the current line, behind all else."""
        path = f"M{x:.1f} {top - _LINE // 2}V{self.y - _LINE // 2}"
        self._shapes.insert(0, f'<path d="{path}" stroke="{colour}"/>')

    def curve(self, points: list[tuple[float, int]], colour: str) -> None:
        path = "M" + "L".join(f"{x:.1f} {y}" for x, y in points)
        self._shapes.insert(0, f'<path d="{path}" stroke="{colour}" fill="none"/>')

    def lines(self, rows: list[_Row], label: str) -> Iterator[_Row]:
        """Moves to each row's line in turn, and then past the last."""
        for model, group in groupby(rows, lambda row: row["Model"]):
            self.y += _LINE + 4
            self.text(_MARGIN, model, bold=True)
            for row in group:
                self.y += _LINE
                self.text(2 * _MARGIN, row[label])
                yield row
        self.y += _LINE

    def svg(self) -> str:
        size = f'width="{_WIDTH}" height="{self.y + _MARGIN}"'
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" {size} '
                f'viewBox="0 0 {_WIDTH} {self.y + _MARGIN}" '
                f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{_INK}">',
                f"<title>{escape(self._title)}</title>",
                f'<rect {size} fill="#fff"/>',  # or the text would vanish on a dark page
                *self._shapes,
                "</svg>\n",
            ]
        )


def guard_plot() -> str:
    panels = {
        "Runaways ended": (200, "more is better"),
        "Other answers changed": (460, "fewer is better"),
    }
    length = 180
    rows = read_table(DOCS / "results/guard.md", "Runaways ended")
    chart = _Chart("Runaways ended and other answers changed, on MT-Bench")
    for column, (left, hint) in panels.items():
        chart.text(left, f"{column} ({hint})")
    for row in chart.lines([row for row in rows if row["Method"] != "stock"], "Method"):
        colour = _OURS if row["Method"].startswith("pykls") else _PEER
        for column, (left, _) in panels.items():
            count, total = _numbers(row[column])
            chart.bar(left, length, _FAINT)
            chart.bar(left, length * count / total, colour)
            chart.text(left + length + 8, row[column])
    chart.y -= _LINE // 2
    return chart.svg()


def quantize_plot() -> str:
    left, length = 200, 460
    rows = read_table(DOCS / "results/quantize.md", "KL ratio")
    quarters = math.ceil(4 * max(1, *(_numbers(row["KL ratio"])[2] for row in rows)))
    unit = 4 * length / quarters
    title = "KL divergence to F16, over llama-quantize's with an imatrix"
    chart = _Chart(title)
    chart.text(_MARGIN, f"{title} (lower is better; lines are 95% intervals)")
    top = chart.y + 2 * _LINE
    for row in chart.lines(rows, "Test text"):
        value, low, high = _numbers(row["KL ratio"])
        chart.bar(left, unit * value, _OURS)
        chart.bar(left + unit * low, unit * (high - low), _INK, height=2)
        chart.text(left - 8, row["KL ratio"].split()[0], "end")
    for quarter in range(quarters + 1):
        x = left + unit * quarter / 4
        chart.rule(x, top, _INK if quarter == 4 else _FAINT)
        chart.text(x, f"{quarter / 4:g}", "middle")
    chart.y += _LINE - 4
    chart.text(left + unit, "llama-quantize", "middle", bold=True)
    return chart.svg()


def sizes_plot() -> str:
    """KL is on a logarithmic axis."""
    rows = read_table(DOCS / "results/quantize.md", "Saved at equal KL")
    title = "SmolLM2-1.7B: KL to F16 on WikiText-2, against size; llama-quantize's files are grey"
    chart, left, width, top, height = _Chart(title), 64, 640, 3 * _LINE, 300
    chart.text(_MARGIN, title)

    def place(megabytes: float, kl: float) -> float:
        chart.y = round(top + height * math.log(0.2 / kl, 20))
        return left + width * (megabytes - 700) / 600

    for kl in (0.2, 0.1, 0.05, 0.02, 0.01):
        chart.bar(place(700, kl), width, _FAINT, height=1)
        chart.text(left - 6, f"{kl:g}", "end")
    peers = []
    for row in rows:
        x = place(*_numbers(row["MB"]), *_numbers(row["KL"]))
        is_ours = row["Made by"] == "pykls"
        chart.bar(x - 4, 8, _OURS if is_ours else _PEER, height=8)
        if is_ours:
            chart.y += _LINE - 4
            chart.text(x, f"pykls saves {row['Saved at equal KL']}", "middle", bold=True)
        else:
            peers.append((x, chart.y))
            chart.y -= _BAR // 2
            chart.text(x + 8, row["Type"])
    chart.curve(peers, _PEER)
    for megabytes in range(700, 1301, 100):
        x = place(megabytes, 0.01)
        chart.y += _LINE
        chart.text(x, f"{megabytes:,} MB", "middle")
    return chart.svg()


def reasoning_plot() -> str:
    """Methods that coincide share a mark."""
    rows, width, height = read_table(DOCS / "results/reasoning.md", "Tokens"), 250, 300
    title = "Right answers against decoded tokens, with 95% intervals"
    chart, top = _Chart(title), 4 * _LINE
    chart.text(_MARGIN, title)
    most = 500 * math.ceil(max(_numbers(row["Tokens"])[0] for row in rows) / 500)

    def go_to(percent: float) -> None:
        chart.y = round(top + height * (1 - percent / 100))

    for panel, (task, group) in enumerate(groupby(rows, lambda row: row["Task"])):
        left, chart.y = 56 + panel * _WIDTH // 2, top - _LINE
        chart.text(left, task, bold=True)
        for percent in range(0, 101, 25):
            go_to(percent)
            chart.bar(left, width, _FAINT, height=1)
            chart.text(left - 6, f"{percent}%", "end")
        marks = defaultdict[tuple[float, ...], list[str]](list)
        for row in group:
            marks[(_numbers(row["Tokens"])[0], *_numbers(row["Share"]))].append(row["Method"])
        for number, ((tokens, share, low, high), methods) in enumerate(marks.items(), 1):
            x = left + width * tokens / most
            colour = _OURS if any(each.startswith("pykls") for each in methods) else _PEER
            go_to((low + high) / 2)
            chart.bar(x - 0.5, 1, colour, height=round(height * (high - low) / 100))
            go_to(share)
            chart.bar(x - 4, 8, colour, height=8)
            chart.text(x + 6, str(number))
            chart.y = top + height + (number + 1) * _LINE + _LINE // 2
            chart.text(left - 30, f"{number}  {' = '.join(methods)}")
        chart.y = top + height + _LINE
        for tokens in range(0, most + 1, 500):
            chart.text(left + width * tokens / most, f"{tokens:,}", "middle")
    chart.y = top + height + (2 + max(Counter(row["Task"] for row in rows).values())) * _LINE
    return chart.svg()


PLOTS = {
    DOCS / "images/guard.svg": guard_plot,
    DOCS / "images/quantize.svg": quantize_plot,
    DOCS / "images/sizes.svg": sizes_plot,
    DOCS / "images/reasoning.svg": reasoning_plot,
}

if __name__ == "__main__":
    for path, draw in PLOTS.items():
        path.write_text(draw(), encoding="utf-8")
