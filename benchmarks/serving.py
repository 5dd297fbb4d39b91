"""Times the shapes of serving, full and ragged, beside FlashInfer, CUB and SGLang.

    benchmarks/peers/build-serving build/peers
    python -m benchmarks.serving --peers build/peers [--only-sglang]

Each call is a replayed CUDA graph with int32 indices, and every result is checked. Ragged rows are
from n / 8 to n long.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import cupy
import torch

import dtopk
from benchmarks.gpu_timing import microseconds, read, replayed
from benchmarks.gpu_workloads import as_cupy, check, make
from benchmarks.peers import ServingPeers, SGLang

# (batch, n, k, dtype), and the most reads that it should take: unsorted, sorted.
SHAPES = {
    (1, 8192, 2048, "float32"): None,
    (1, 32768, 2048, "float32"): None,
    (1, 131072, 2048, "float32"): None,
    (1, 2**20, 2048, "float32"): None,
    (8, 65536, 2048, "float32"): None,
    (32, 131072, 2048, "float32"): None,
    (64, 65536, 512, "float32"): None,
    (128, 131072, 2048, "float32"): None,
    (1024, 32768, 2048, "float32"): (1.8, 3),
    (4096, 16384, 2048, "float32"): (2.5, 4.5),
    (2048, 131072, 2048, "float32"): (1.25, 1.5),
    (2048, 65536, 512, "bfloat16"): None,
    (1024, 131072, 1024, "bfloat16"): None,
}


def competing(x, lengths):
    """`x` with the worst value past each row's length. No length here is below k."""
    if lengths is None:
        return x
    return x.masked_fill(torch.arange(x.shape[1], device="cuda") >= lengths[:, None], -torch.inf)


def plan_for(batch, n, k, dtype, sorted=False):
    return dtopk.SelectK(batch, n, k, dtype, sorted=sorted, index_dtype="int32")


def time_ours(x, k, sorted, lengths=None):
    array = as_cupy(x)
    plan = plan_for(*x.shape, k, array.dtype, sorted)
    values, indices = x.new_zeros((len(x), k)), x.new_zeros((len(x), k), dtype=torch.int32)
    out, workspace = (as_cupy(values), as_cupy(indices)), cupy.empty(plan.workspace_bytes, "u1")
    limits = {} if lengths is None else {"lengths": as_cupy(lengths)}
    time = microseconds(replayed(lambda: plan(array, out, workspace=workspace, **limits)), 21)
    check(competing(x, lengths), values, indices, sorted)
    return time


def time_peer(peer, x, k, lengths=None):
    run, indices = peer(x, k, lengths)
    time = microseconds(replayed(run), 21)
    check(competing(x, lengths), x.gather(1, indices.long()), indices, False)
    return time


def time_sglang(sglang, x, k):
    """SGLang takes any of a tie, so its values are compared, and its indices only must differ."""
    run, indices = sglang(x, k)
    time = microseconds(replayed(run), 21)
    assert (indices.sort().values.diff() > 0).all(), "an index repeats"
    values = x.gather(1, indices.long()).sort(descending=True).values
    assert torch.equal(values, x.topk(k).values), "a better element was left out"
    return time


def measure_beside_sglang(sglang, batch, n, k, dtype):
    x = make("normal", (batch, n), dtype)
    return {"unsorted": time_ours(x, k, False), "SGLang": time_sglang(sglang, x, k)}


def measure(peers, sglang, batch, n, k, dtype):
    x = make("normal", (batch, n), dtype)
    array, tied = as_cupy(x), (x.clamp(min=0) * 16).round().abs() / 16
    lengths = torch.randint(max(n // 8, k), n + 1, (batch,), dtype=torch.int32, device="cuda")
    times = {
        "read": microseconds(replayed(lambda: read(array)), 21),
        "unsorted": time_ours(x, k, False),
        "sorted": time_ours(x, k, True),
        "ties": time_ours(tied, k, False),
        "ties, sorted": time_ours(tied, k, True),
        "ragged": time_ours(x, k, False, lengths),
        "FlashInfer": time_peer(peers.flashinfer, x, k),
    }
    if dtype == "float32":
        times["CUB"] = time_peer(peers.cub, x, k)
        times["SGLang"] = time_sglang(sglang, x, k)
        ragged = [time_peer(peer, x, k, lengths) for peer in (peers.flashinfer, peers.cub)]
        times["best peer, ragged"] = min(ragged)
    return times


def targets(table):
    """Each as its name, its figure, whether that is to be at least its limit, and the limit."""

    def ratios(above, below, rows=None):
        return [t[above] / t[below] for t in rows or table.values() if above in t]

    leads = [
        min(t["FlashInfer"], t.get("CUB", t["FlashInfer"])) / t["unsorted"] for t in table.values()
    ]
    yield "Lead on the better of FlashInfer and CUB, at worst", min(leads), True, 1
    yield "The same, geometric mean", geometric_mean(leads), True, 2.2
    yield "The same, ragged, at worst", min(ratios("best peer, ragged", "ragged")), True, 1
    yield "Ties against normal data, unsorted", max(ratios("ties", "unsorted")), False, 1.3
    yield "The same, sorted", max(ratios("ties, sorted", "sorted")), False, 1.3
    one_row = [times for shape, times in table.items() if shape[0] == 1]
    yield "One row, sorted against unsorted", max(ratios("sorted", "unsorted", one_row)), False, 1.4
    for shape, limits in SHAPES.items():
        for name, limit in zip(("unsorted", "sorted"), limits or (), strict=False):
            reads = table[shape][name] / table[shape]["read"]
            yield f"{shape[0]} x {shape[1]}, {name}, in reads", reads, False, limit


def sglang_targets(table):
    leads = [times["SGLang"] / times["unsorted"] for times in table.values() if "SGLang" in times]
    yield "Our time against SGLang's, at worst", 1 / min(leads), False, 1.05
    yield "Lead on SGLang, geometric mean", geometric_mean(leads), True, 1.3


def report(table, figures):
    columns = list(next(iter(table.values())))
    print(f"{torch.cuda.get_device_name()}, µs")
    print(f"| Shape | k | dtype | {' | '.join(columns)} | lead on SGLang |")
    for (batch, n, k, dtype), times in table.items():
        cells = " | ".join(f"{times[name]:.1f}" if name in times else "" for name in columns)
        lead = f"{times['SGLang'] / times['unsorted']:.2f}" if "SGLang" in times else ""
        print(f"| {batch} x {n} | {k} | {dtype} | {cells} | {lead} |")
    for name, figure, at_least, limit in figures:
        verdict = "met" if (figure >= limit if at_least else figure <= limit) else "missed"
        print(f"{name}: {figure:.2f}, at {'least' if at_least else 'most'} {limit}: {verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", type=Path, required=True, help="what peers/build-serving made")
    parser.add_argument(
        "--only-sglang", action="store_true", help="only unsorted float32, beside SGLang"
    )
    options = parser.parse_args()
    torch.manual_seed(0)
    sglang = SGLang(options.peers)
    if options.only_sglang:
        shapes = [shape for shape in SHAPES if shape[3] == "float32"]
        with ThreadPoolExecutor(len(shapes)) as pool:  # compiles our kernels side by side
            list(pool.map(lambda shape: plan_for(*shape), shapes))
        table = {shape: measure_beside_sglang(sglang, *shape) for shape in shapes}
        report(table, sglang_targets(table))
    else:
        peers = ServingPeers(options.peers)
        table = {shape: measure(peers, sglang, *shape) for shape in SHAPES}
        report(table, [*targets(table), *sglang_targets(table)])


if __name__ == "__main__":
    main()
