"""The cost of sorted top-k on a GPU over a map of row lengths and k, with 1 GiB in each cell.

    python -m benchmarks.shapes docs/shapes.png

The unit is a *floor*: the time to read the input and to write the result, which is 1 + 3k / n
reads. Each cell is checked against `torch.topk`, and timed beside it.
"""

import math
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import cupy
import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.colors import LogNorm

import dtopk
from benchmarks.gpu_timing import microseconds, read
from benchmarks.rows import HEADER, Row
from dtopk.core.order import order_for
from dtopk.gpu.program import program_for
from dtopk.gpu.recipe import Problem

ENTRIES = 1 << 28
LENGTHS = [9, 35, 130, 500, 2100, 8000, 33_000, 130_000, 520_000]
LENGTHS += [2_100_000, 8_300_000, 33_000_000, 250_000_000]
KS = [1, 5, 20, 70, 300, 1200, 5000, 20_000, 80_000, 300_000]
KS += [1_200_000, 5_000_000, 20_000_000, 60_000_000]


class Cell(NamedTuple):
    axis: int
    n: int
    k: int
    floors: float
    against_torch: float


def compile_for(axis: int, n: int, k: int) -> None:
    rows = ENTRIES // n
    strides = (0, 4, 4 * rows) if axis == 0 else (0, 4 * n, 4)
    order, interleaved = order_for(np.dtype(np.float32)), rows if axis == 0 else 1
    program_for(Problem((1, rows, n), strides, order, k, interleaved=interleaved), 0)


def measure(data: torch.Tensor, read_time: float, axis: int, n: int, k: int) -> Cell:
    rows = ENTRIES // n
    x = data[: rows * n].view((n, rows) if axis == 0 else (rows, n))
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    expected = torch.topk(x, k, axis).values  # this first call also fills PyTorch's allocator
    start.record()
    torch.topk(x, k, axis)
    end.record()
    values, indices = dtopk.topk(x, k, axis)
    assert torch.equal(values, expected)
    assert torch.equal(x.gather(axis, indices), expected)
    del values, indices, expected
    ours = microseconds(partial(dtopk.topk, x, k, axis), 3)
    floor = read_time * x.numel() / ENTRIES * (1 + 3 * k / n)
    return Cell(axis, n, k, ours / floor, ours / (1000 * start.elapsed_time(end)))


def draw(cells: list[Cell], path: str) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(14, 6), layout="constrained", sharey=True)
    for panel, axis, title in zip(panels, (-1, 0), ("Last axis", "First axis"), strict=True):
        table = np.full((len(KS) + 1, len(LENGTHS)), np.nan)
        for cell in (cell for cell in cells if cell.axis == axis):
            row, column = KS.index(cell.k) if cell.k < cell.n else len(KS), LENGTHS.index(cell.n)
            table[row, column] = cell.floors
            panel.text(column, row, f"{cell.floors:.1f}", ha="center", va="center", fontsize=8)
        image = panel.imshow(table, "YlOrRd", LogNorm(1, 16), origin="lower", aspect="auto")
        panel.set_xticks(range(len(LENGTHS)), [f"{n:,}" for n in LENGTHS], rotation=60, ha="right")
        panel.set_yticks(range(len(KS) + 1), [*(f"{k:,}" for k in KS), "n"])
        panel.set(title=title, xlabel="Row length n")
    panels[0].set_ylabel("k")
    figure.colorbar(image, label="Time, in floors")
    figure.savefig(path, dpi=80)


def main(path: str) -> None:
    data = torch.randn(ENTRIES, device="cuda")
    read_time = microseconds(partial(read, cupy.asarray(data)))
    cases = [(axis, n, k) for axis in (-1, 0) for n in LENGTHS for k in [*KS, n] if k <= n]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda case: compile_for(*case), cases))
    cells = [measure(data, read_time, *case) for case in cases]
    draw(cells, path)
    mean = math.exp(statistics.fmean(math.log(cell.floors) for cell in cells))
    selective = [cell for cell in cells if 4 * cell.k <= cell.n]
    across = [cell for cell in cells if cell.axis == 0 and cell.k <= 32]
    print(HEADER)
    print(Row("Geometric mean, in floors", f"{len(cells)} cells", mean, at_most=1.8))
    for name, some, field, target in (
        ("k up to n / 4, in floors", selective, "floors", 3.5),
        ("First axis with k up to 32, in floors", across, "floors", 2),
        ("Against `torch.topk`", cells, "against_torch", 1),
    ):
        ratios = [getattr(cell, field) for cell in some]
        worst, over = some[int(np.argmax(ratios))], sum(ratio > target for ratio in ratios)
        figures = (
            f"{over} of {len(some)} over; worst: axis {worst.axis}, n = {worst.n}, k = {worst.k}"
        )
        print(Row(name, figures, max(ratios), at_most=target))


if __name__ == "__main__":
    main(*sys.argv[1:])
