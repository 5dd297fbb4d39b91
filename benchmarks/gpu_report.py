"""Turns the GPU benchmark's measurements into tables and a chart. It needs no GPU.

python -m benchmarks.gpu_report build/gpu/gpu.json
"""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure

LARGE = 512 * 2**20
COLOURS = {"dtopk": "#0b6e4f", "CUB": "#8aa1c1", "RAFT": "#e0a458", "torch": "#b9b9b9"}


def where(cells, **wanted):
    return [cell for cell in cells if all(cell[name] == value for name, value in wanted.items())]


def label(cell):
    def size(number):
        is_power = number >= 2**15 and number.bit_count() == 1
        return f"2^{number.bit_length() - 1}" if is_power else str(number)

    return f"({size(cell['batch'])}, {size(cell['n'])}), k = {size(cell['k'])}"


def reads(cell):
    return cell["dtopk"] / cell["read"]


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def targets(results):
    """Rows of (workload, target, measured, verdict)."""

    def verdict(met):
        return "met" if met else "**missed**"

    def each(name, cells, ratio, unit, at_most=None, at_least=None):
        sign, limit = (1, at_most) if at_most else (-1, at_least)
        worst = max(cells, key=lambda cell: sign * ratio(cell))
        misses = sum(sign * ratio(cell) > sign * limit for cell in cells)
        return (
            name,
            f"{'≤' if at_most else '≥'} {limit} {unit}",
            f"{ratio(worst):.2f} at worst: {worst['dtype']} {label(worst)}, {worst['data']}",
            verdict(not misses) + (f" in {misses} of {len(cells)}" if misses else ""),
        )

    def mean(name, cells, rival, at_least):
        ratio = geometric_mean(map(speed_over(rival), cells))
        return name, f"≥ {at_least} x {rival}", f"{ratio:.2f}", verdict(ratio >= at_least)

    def speed_over(rival):
        return lambda cell: cell[rival] / cell["dtopk"]

    def over_normal(cell):
        (normal,) = where(plain, batch=cell["batch"], n=cell["n"], k=cell["k"])
        return cell["dtopk"] / normal["dtopk"]

    def share_of_allowance(cell):
        return cell["workspace"] / (0.05 * cell["bytes"] + 4 * cell["output"])

    cells = results["cells"]
    a, b = where(cells, grid="A"), where(cells, grid="B")
    longest, plain = where(a, dtype="float32", n=2**28), where(b, dtype="float32", data="normal")
    large = [cell for cell in cells if cell["bytes"] >= LARGE]
    long_rows = [c for c in where(large, grid="B", data="normal") if c["n"] >= 32768]
    small_k, large_k = (
        [c for c in longest if c["k"] <= 2**11],
        [c for c in longest if c["k"] > 2**11],
    )
    not_near_read = [cell for cell in large_k if reads(cell) > 1.4] or large_k

    yield each("A, float32, n = 2^28, k ≤ 2^11", small_k, reads, "reads", at_most=1.15)
    yield each(
        "The same, larger k, if over 1.4 reads",
        not_near_read,
        speed_over("CUB"),
        "x CUB",
        at_least=2,
    )
    yield mean(
        "A without entropy 0, geometric mean", [c for c in a if c["data"] != "0.000"], "CUB", 1.5
    )
    yield each("A, each cell", a, speed_over("CUB"), "x CUB", at_least=0.8)
    yield each("B, each shape", plain, speed_over("RAFT"), "x RAFT", at_least=2)
    yield mean("B, geometric mean", plain, "RAFT", 3.5)
    yield each(
        "B, from 512 MiB and n = 32768, k ≤ 256",
        [c for c in long_rows if c["k"] <= 256],
        reads,
        "reads",
        at_most=1.35,
    )
    yield each("float32, from 512 MiB", where(large, dtype="float32"), reads, "reads", at_most=3.5)
    yield each(
        "B, ascending, all-equal, half-NaN",
        [c for c in b if c["data"] != "normal"],
        over_normal,
        "x normal",
        at_most=1.5,
    )
    yield each(
        "Workspace, from 512 MiB",
        large,
        share_of_allowance,
        "x (5% of input + 4 x output)",
        at_most=1,
    )
    columns = reads(results["axis 0"])
    yield "(3650, 65536), axis 0, k = 10", "≤ 3 reads", f"{columns:.2f}", verdict(columns <= 3)
    for name, limit in [("SelectK", 1), ("topk", 2)]:
        worst = max(results["host"], key=lambda times: times[name] / times["torch"])
        ratio = worst[name] / worst["torch"]
        measured = f"{ratio:.2f} at worst: {worst[name]:.0f} µs against {worst['torch']:.0f} µs"
        yield f"Host time of `{name}`", f"≤ {limit} x torch.topk", measured, verdict(ratio <= limit)
    seconds = results["first call"]
    yield "First call, empty kernel cache", "< 3 s", f"{seconds:.1f} s", verdict(seconds < 3)


def times(cells):
    columns = ["read", "dtopk", "dtopk32", "CUB", "RAFT", "torch"]
    columns = [name for name in columns if any(name in cell for cell in cells)]
    rows = [
        [
            label(c),
            c["dtype"],
            c["data"],
            *(f"{c[name]:.0f}" if name in c else "" for name in columns),
        ]
        for c in cells
    ]
    return table(["shape", "dtype", "data", *columns], rows)


def chart(results, path):
    cells = [cell for cell in where(results["cells"], dtype="float32") if cell["bytes"] >= LARGE]
    panels = {
        "One row, unsorted": (where(cells, data="1.000"), ["dtopk", "CUB", "RAFT", "torch"]),
        "Many rows, sorted": (where(cells, data="normal"), ["dtopk", "RAFT", "torch"]),
    }
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    for axes, (title, (shown, names)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        places, height = np.arange(len(shown)), 0.84 / len(names)
        for turn, name in enumerate(names):
            ratios = [cell[name] / cell["read"] for cell in shown]
            bars = axes.barh(
                places + turn * height, ratios, height, color=COLOURS[name], label=name
            )
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set_yticks(places + 0.42 - height / 2, [label(cell) for cell in shown], fontsize=8)
        axes.set(title=title, xlabel="time, in reads of the input")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.suptitle(f"float32 top-k on an {results['card']}; shorter is faster")
    figure.savefig(path, dpi=110)


def write(results, directory):
    summary = table(["Workload", "Target", "Measured", ""], targets(results))
    grids = [f"## Grid {g}, in µs\n\n{times(where(results['cells'], grid=g))}" for g in "BA"]
    text = "\n\n".join([f"# {results['card']}", summary, *grids])
    (directory / "gpu.md").write_text(text + "\n", encoding="utf-8")
    chart(results, directory / "gpu.png")
    print(summary)


if __name__ == "__main__":
    measurements = Path(sys.argv[1])
    write(json.loads(measurements.read_text()), measurements.parent)
