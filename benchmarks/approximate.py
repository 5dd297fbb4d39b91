"""Recall and time of `approx_topk` against its recall target, beside exact top-k.

    python -m benchmarks.approximate measure --device cpu -o cpu.json
    python -m benchmarks.approximate measure --device gpu -o gpu.json
    python -m benchmarks.approximate draw cpu.json gpu.json -o docs/approximate.png

Times are multiples of one read of the input. The CPU uses one core.
"""

import argparse
import json
import platform
import statistics
import time
from functools import partial
from pathlib import Path

import dask
import numpy as np

import dtopk

FORMAT_VERSION = 1
TARGETS = (0.5, 0.8, 0.9, 0.95, 0.99)
SEEDS = range(5)
MOST_TIMES_EXACT = 2  # for the aggregated result
# (batch, n, k), and the limits on the time at target 0.95: unaggregated, aggregated.
WORKLOADS = {
    "cpu": {(64, 131072, 50): (2.5, 2.5), (64, 131072, 2048): None, (1, 1 << 24, 1 << 15): None},
    "gpu": {
        (1024, 131072, 50): (1.25, 1.4),
        (1024, 131072, 2048): None,
        (1, 1 << 28, 1 << 11): (1.25, 1.4),
    },
}


class Cpu:
    xp = np
    name = f"One {platform.machine()} core"

    def read(self, x):
        return x.max()

    def seconds(self, call):
        call()
        times = []
        for _ in range(11):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times)


class Gpu:
    def __init__(self):
        import cupy

        from benchmarks import gpu_timing

        self.xp, self.read, self.microseconds = cupy, gpu_timing.read, gpu_timing.microseconds
        self.name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()

    def seconds(self, call):
        return self.microseconds(call) / 1e6


def measure_workload(device, batch, n, k):
    xp = device.xp
    x = xp.random.default_rng(0).standard_normal((batch, n), dtype=np.float32)
    read = device.seconds(partial(device.read, x))

    def checked(result):
        """The values of `result`, once its indices are seen to point at them."""
        values, indices = result
        assert ((xp.take_along_axis(x, indices, 1) == values) | (indices < 0)).all()
        return values

    def reads(call):
        checked(call())
        return device.seconds(call) / read

    kth_best = checked(dtopk.topk(x, k))[:, -1:]
    assert ((x > kth_best).sum(axis=1) < k).all()
    points = []
    for target in TARGETS:
        approximate = partial(dtopk.approx_topk, x, k, recall_target=target)
        found = [float((checked(approximate(seed=seed)) >= kth_best).mean()) for seed in SEEDS]
        points.append(
            {
                "target": target,
                "windows": dtopk.xla.approx_top_k_reduction_output_size(n, 2, k, target, False)[0],
                "recall": statistics.mean(found),
                "unaggregated": reads(partial(approximate, aggregate_to_topk=False)),
                "aggregated": reads(approximate),
            }
        )
    exact = reads(partial(dtopk.topk, x, k))
    return {"batch": batch, "n": n, "k": k, "read_seconds": read, "exact": exact, "points": points}


def title(workload):
    return "({batch}, {n}), k = {k}".format(**workload)


def measure(arguments):
    device, limits = Gpu() if arguments.device == "gpu" else Cpu(), WORKLOADS[arguments.device]
    with dask.config.set({"dtopk.threads": 1}):
        workloads = [measure_workload(device, *problem) for problem in limits]
    run = {"version": FORMAT_VERSION, "device": device.name, "workloads": workloads}
    arguments.output.write_text(json.dumps(run, indent=1) + "\n")

    print(f"{device.name}, normal float32; times in reads of the input\n")
    print(
        "| Shape | Target | Windows | Recall | Unaggregated | Aggregated | Exact | Limits | Met |"
    )
    print("|---" * 9 + "|")
    figures = "{target} | {windows} | {recall:.3f} | {unaggregated:.2f} | {aggregated:.2f}"
    for workload, limit in zip(workloads, limits.values(), strict=True):
        for point in workload["points"]:
            allowed = "{}, {}".format(*limit) if limit and point["target"] == 0.95 else ""
            cells = title(workload), figures.format(**point), f"{workload['exact']:.2f}", allowed
            met = point["aggregated"] <= MOST_TIMES_EXACT * workload["exact"]
            print(
                "|", " | ".join(cells), f"| {MOST_TIMES_EXACT} x exact: {'yes' if met else 'no'} |"
            )


def draw(arguments):
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    runs = [json.loads(path.read_text()) for path in arguments.runs]
    if any(run["version"] != FORMAT_VERSION for run in runs):
        raise SystemExit(f"can draw only measurements of format version {FORMAT_VERSION}")
    figure = Figure((10, 3.4 * len(runs)), layout="constrained")
    panels = figure.subplots(len(runs), 2, squeeze=False)
    styles = {"aggregated": "o-", "unaggregated": "x--"}
    for run, (recall, cost) in zip(runs, panels, strict=True):
        recall.plot(TARGETS, color="gray", linestyle=":", label="the target")
        for number, workload in enumerate(run["workloads"]):
            color, points = f"C{number}", workload["points"]
            recall.plot([p["recall"] for p in points], "o-", color=color, label=title(workload))
            for kind, style in styles.items():
                cost.plot([p[kind] for p in points], style, color=color)
            cost.plot(len(TARGETS), workload["exact"], "s", color=color)
        recall.set_xticks(range(len(TARGETS)), map(str, TARGETS))
        recall.set(title=f"{run['device']}: recall", xlabel="recall target")
        recall.legend(frameon=False)
        cost.set_xticks(range(len(TARGETS) + 1), [*map(str, TARGETS), "exact"])
        cost.set(title=f"{run['device']}: time", xlabel="recall target", yscale="log")
        cost.set(ylabel="reads of the input", ylim=(0.9, None))
        cost.yaxis.set_major_formatter("{x:g}")
        cost.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" * (f"{y:g}"[0] in "235"))
        keys = [Line2D([], [], color="gray", marker=s[0], linestyle=s[1:]) for s in styles.values()]
        cost.legend(keys, list(styles), frameon=False)
    figure.savefig(arguments.output, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    measuring, drawing = commands.add_parser("measure"), commands.add_parser("draw")
    measuring.add_argument("--device", choices=WORKLOADS, required=True)
    drawing.add_argument("runs", nargs="+", type=Path)
    for command, function in (measuring, measure), (drawing, draw):
        command.add_argument("-o", "--output", type=Path, required=True)
        command.set_defaults(function=function)
    arguments = parser.parse_args()
    arguments.function(arguments)


if __name__ == "__main__":
    main()
