"""Draws the charts of docs/performance.md from its tables, so that each figure is typed once.

python -m benchmarks.charts
"""

import re
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = "#0b6e4f", "#b9b9b9", "#8aa1c1", "#e0a458"
# For each file, the title of each panel, by the heading of its table's first column.
CHARTS = {
    "dask.png": {
        "Four GPU workers": "16 GiB on four dask-cuda workers",
        "Lazy input": "A large k on two CPU threads",
    },
    "calls.png": {"CUDA tensor": "A call on an H100", "Shape and k": "A call on one core"},
}


def table(first_heading: str) -> list[list[str]]:
    """The headings, and then the rows."""
    page = (DOCS / "performance.md").read_text(encoding="utf-8").replace("`", "")
    (text,) = re.findall(rf"^\| {re.escape(first_heading)} \|.*\n(?:\|.*\n)+", page, re.M)
    headings, _, *rows = (line.strip("|").split("|") for line in text.splitlines())
    return [[cell.strip() for cell in cells] for cells in (headings, *rows)]


def draw(axes: Axes, headings: list[str], *rows: list[str]) -> None:
    """A bar for dtopk's column, and for each later one in the same unit."""
    names, _, units = zip(*(heading.rpartition(", ") for heading in headings), strict=True)
    ours = names.index("dtopk")
    columns = [column for column in range(ours, len(names)) if units[column] == units[ours]]
    places, height = np.arange(len(rows)), 0.84 / len(columns)
    for turn, column in enumerate(columns):
        ratios = [float(row[column]) / float(row[ours]) for row in rows]
        style = {"color": COLOURS[turn], "label": names[column]}
        bars = axes.barh(places + turn * height, ratios, height, **style)
        axes.bar_label(bars, [f"{row[column]} {units[ours]}" for row in rows], padding=2, size=7)
    labels = [row[0].replace(", k", ",\nk") for row in rows]
    axes.set_yticks(places + 0.42 - height / 2, labels, fontsize=8)
    axes.set_xlabel("time, as a multiple of dtopk's")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False, fontsize=8)


def main() -> None:
    for name, panels in CHARTS.items():
        tables = list(map(table, panels))
        figure = Figure(figsize=(11, 1.2 + 0.4 * max(map(len, tables))), layout="constrained")
        for axes, title, rows in zip(
            figure.subplots(1, len(panels)), panels.values(), tables, strict=True
        ):
            axes.set_title(title, pad=24)
            draw(axes, *rows)
        figure.savefig(DOCS / name, dpi=110)


if __name__ == "__main__":
    main()
