"""Compiles a recipe through CuPy, and launches it. Nothing here waits for the device."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from typing import Any

from dtopk.cuda_driver import on_gpu
from dtopk.gpu import driver, nvrtc, strategy
from dtopk.gpu.nvrtc import Kernel
from dtopk.gpu.params import pack, pack_pointers
from dtopk.gpu.recipe import Launch, Problem, Recipe
from dtopk.gpu.strategy import transposing
from dtopk.gpu.tuning import Device

_loaded: dict[tuple[Kernel, int], Any] = {}  # CuPy's functions, by kernel and GPU


class Program:
    """A recipe, ready to run on the GPU `ordinal`, from any number of threads."""

    def __init__(self, recipe: Recipe, ordinal: int) -> None:
        if missing := {s.kernel for s in recipe.launches if (s.kernel, ordinal) not in _loaded}:
            _load_all(missing, ordinal)
        self.workspace_bytes, self.is_interleaved = recipe.workspace_bytes, recipe.is_interleaved
        self._launchers = [_launcher(launch, ordinal) for launch in recipe.launches]

    def run(
        self,
        stream: int,
        x: int,
        values: int,
        indices: int,
        workspace: int,
        starts: int = 0,
        lengths: int = 0,
        where: int = 0,
        segments: int = 0,
        labels: int = 0,
        logprobs: int = 0,
        sums: int = 0,
    ) -> None:
        """Launches on the current GPU, given a stream's handle and the buffers' addresses."""
        on = driver.pack_stream(stream)
        pointers = pack_pointers(
            x, values, indices, workspace, starts, lengths, where, segments, labels, logprobs, sums
        )
        for launch in self._launchers:
            launch(on, pointers)

    def __call__(self, x: int, values: int, indices: int, **others: int) -> None:
        """`run` on CuPy's current stream, and with a workspace from CuPy."""
        cuda = sys.modules["cupy"].cuda
        # CuPy's pool hands freed memory only to later work on the same stream.
        scratch = cuda.alloc(self.workspace_bytes) if self.workspace_bytes else None
        workspace = scratch.ptr if scratch else 0
        self.run(cuda.get_current_stream().ptr, x, values, indices, workspace, **others)


@lru_cache(maxsize=4096)
def program_for(problem: Problem, ordinal: int) -> Program:
    return Program(strategy.choose(problem, describe(ordinal)), ordinal)


@lru_cache(maxsize=4096)
def transposition_for(shape: tuple[int, int, int], itemsize: int, ordinal: int) -> Program:
    return Program(transposing.recipe_for(shape, itemsize, describe(ordinal)), ordinal)


def launch_alone(
    kernel: Kernel, blocks: int, shared_bytes: int, params: bytes, cooperative: bool = False
) -> None:
    """Launches a kernel that is no part of a recipe, on CuPy's current GPU and stream."""
    cuda = sys.modules["cupy"].cuda
    launch = _lone_launcher(kernel, cuda.runtime.getDevice(), blocks, shared_bytes, cooperative)
    launch(driver.pack_stream(cuda.get_current_stream().ptr), params)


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

    device = cupy.cuda.Device(ordinal)
    attributes = device.attributes
    return Device(
        attributes["MultiProcessorCount"],
        attributes["MaxThreadsPerMultiProcessor"],
        attributes["MaxSharedMemoryPerBlockOptin"],
        int(device.compute_capability),
    )


def _launcher(launch: Launch, ordinal: int) -> Callable[[bytes, bytes], None]:
    kernel, blocks, threads, shared_bytes, cooperative, starts_early, params = launch
    function = _loaded[kernel, ordinal].ptr
    return driver.launcher(
        function, ordinal, blocks, threads, shared_bytes, pack(params), cooperative, starts_early
    )


@lru_cache(maxsize=4096)
def _lone_launcher(
    kernel: Kernel, ordinal: int, blocks: int, shared_bytes: int, cooperative: bool
) -> Callable[[bytes, bytes], None]:
    """It has no parameters of its own, and takes them all in the place of the pointers."""
    if (kernel, ordinal) not in _loaded:
        _load(kernel, ordinal)
    function, threads = _loaded[kernel, ordinal].ptr, int(dict(kernel.macros)["THREADS"])
    return driver.launcher(function, ordinal, blocks, threads, shared_bytes, b"", cooperative)


def _load_all(kernels: set[Kernel], ordinal: int) -> None:
    """NVRTC releases the GIL, so a first call waits only for its slowest kernel."""
    load = partial(_load, ordinal=ordinal)
    with ThreadPoolExecutor() as pool:
        try:
            loading = pool.map(load, kernels)
        except RuntimeError:  # pools take no work once the main thread has ended
            loading = map(load, kernels)
        list(loading)


def _load(kernel: Kernel, ordinal: int) -> None:
    import cupy

    with on_gpu(ordinal):
        raw = cupy.RawKernel(nvrtc.source_of(kernel), kernel.function, nvrtc.options(kernel.target))
        raw.max_dynamic_shared_size_bytes = describe(ordinal).shared_bytes - raw.shared_size_bytes
        # A function that another thread has loaded meanwhile may be in use, and must stay alive.
        _loaded.setdefault((kernel, ordinal), raw.kernel)
