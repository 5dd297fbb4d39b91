"""The layers of the package, and what importing it costs."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from itertools import takewhile
from operator import eq
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# A module may import from its own part and from the layers below it.
LAYERS = [
    {"__init__", "__main__"},
    {"cli", "xarray", "patch", "xla"},
    {"jobs"},
    {"io", "launch", "labelled"},
    {"tables"},
    {"neighbors", "groups", "running"},
    {"api", "plan", "statistics", "take"},
    {"frameworks"},
    {"dispatch"},
    {"graph"},
    {"reductions"},
    {"local"},
    {"cpu", "gpu"},
    {"core"},
    {"arrays"},
    {"cuda_driver"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
MODULES = sorted(path.relative_to(ROOT / "dtopk") for path in (ROOT / "dtopk").rglob("*.py"))


def imports_of(module):
    """Dotted names, wherever in the file they are imported."""
    for node in ast.walk(ast.parse((ROOT / "dtopk" / module).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_run_one_way(module):
    own = module.parts[0].removesuffix(".py")
    used = {name.split(".")[1] for name in imports_of(module) if name.startswith("dtopk.")}
    assert {part for part in used - {own} if DEPTH[part] <= DEPTH[own]} == set()


def name_of(module):
    return ".".join(["dtopk", *module.with_suffix("").parts]).removesuffix(".__init__")


def test_no_imports_run_in_a_circle():
    """Neither between modules, nor between the folders of any one folder."""
    known = set(map(name_of, MODULES))
    needs = defaultdict(set)
    for module in MODULES:
        for imported in filter(lambda name: name.startswith("dtopk."), imports_of(module)):
            used = imported if imported in known else imported.rpartition(".")[0]
            user, used = name_of(module).split("."), used.split(".")
            needs["module", *user].add(("module", *used))
            shared = len(list(takewhile(bool, map(eq, user, used))))
            if shared < min(len(user), len(used)):
                needs["folder", *user[: shared + 1]].add(("folder", *used[: shared + 1]))
    order = list(TopologicalSorter(needs).static_order())  # raises CycleError, with the circle
    assert order.index(("module", "dtopk", "arrays")) < order.index(("module", "dtopk", "api"))


def test_only_the_graph_layer_builds_graphs():
    tools = "dask.task_spec", "dask.highlevelgraph", "dask.blockwise"
    builders = {m.parts[0] for m in MODULES if any(n.startswith(tools) for n in imports_of(m))}
    assert builders == {"graph"}


def test_a_small_call_loads_nothing_heavy():
    script = "import sys, dtopk; dtopk.topk(range(1000), 3); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT).split()
    heavy = {"cupy", "numba", "dask", "distributed", "zarr", "xarray", "torch", "jax"}
    assert heavy.isdisjoint(loaded)
