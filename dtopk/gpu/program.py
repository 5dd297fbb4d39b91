"""Compiles a recipe through CuPy, and launches it. Nothing here waits for the device."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any

import numpy as np

from dtopk.gpu import nvrtc, strategy
from dtopk.gpu.params import PARAMS_BYTES, pack_pointers
from dtopk.gpu.recipe import Kernel, Launch, Problem, Recipe
from dtopk.gpu.tuning import Device

# CuPy passes a NumPy array of one record by value.
_PARAMS = np.dtype([("words", np.uint64, PARAMS_BYTES // 8)])


class Program:
    """A recipe, ready to run on the GPU `ordinal`."""

    def __init__(self, recipe: Recipe, ordinal: int) -> None:
        def load(launch: Launch) -> Any:
            return _load(launch.kernel, launch.cooperative, ordinal)

        # NVRTC releases the GIL, so a first call waits only for its slowest kernel.
        with ThreadPoolExecutor() as pool:
            distinct = {launch.kernel: launch for launch in recipe.launches}
            loaded = dict(zip(distinct, pool.map(load, distinct.values()), strict=True))
        self.workspace_bytes = recipe.workspace_bytes
        self._steps = [
            (
                loaded[step.kernel],
                (step.blocks,),
                (step.threads,),
                step.shared_bytes,
                step.params.pack(),
            )
            for step in recipe.launches
        ]

    def __call__(self, x: int, values: int, indices: int, workspace: int | None = None) -> None:
        """Launches on the current stream, given the addresses of the buffers."""
        if workspace is None and self.workspace_bytes:
            # CuPy's pool hands freed memory only to later work on the same stream.
            scratch = sys.modules["cupy"].cuda.alloc(self.workspace_bytes)
            workspace = scratch.ptr
        pointers = pack_pointers(x, values, indices, workspace or 0)
        for kernel, grid, block, shared_bytes, params in self._steps:
            kernel(
                grid, block, (np.frombuffer(pointers + params, _PARAMS),), shared_mem=shared_bytes
            )


@lru_cache(maxsize=1024)
def program_for(problem: Problem, ordinal: int) -> Program:
    return Program(strategy.choose(problem, describe(ordinal)), ordinal)


def current_device() -> int | None:
    """The ordinal of the current GPU, or None without CuPy, a driver or a GPU."""
    try:
        import cupy

        return int(cupy.cuda.runtime.getDevice())
    except (ImportError, RuntimeError):
        return None


@cache
def describe(ordinal: int) -> Device:
    import cupy

    attributes = cupy.cuda.Device(ordinal).attributes
    return Device(
        attributes["MultiProcessorCount"],
        attributes["MaxThreadsPerMultiProcessor"],
        attributes["MaxSharedMemoryPerBlockOptin"],
    )


@cache
def _load(kernel: Kernel, cooperative: bool, ordinal: int) -> Any:
    import cupy

    with cupy.cuda.Device(ordinal):
        loaded = cupy.RawKernel(
            nvrtc.source_of(kernel),
            kernel.name,
            nvrtc.options(),
            enable_cooperative_groups=cooperative,
        )
        available = describe(ordinal).shared_bytes - loaded.shared_size_bytes
        loaded.max_dynamic_shared_size_bytes = available
    return loaded
