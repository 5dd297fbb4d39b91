"""Runs the real kernels, as the real strategy launches them, on NumPy arrays."""

import ctypes
import hashlib
import os
import re
import subprocess
import threading
from pathlib import Path

import numpy as np

from dtopk.gpu import nvrtc
from dtopk.gpu.params import POINTERS, pack, pack_pointers

CUDA, TENSOR_CORES = (
    Path(__file__).with_name(name).read_text() for name in ("cuda.hpp", "tensor_cores.hpp")
)
# Parsing these takes a third of each compilation, so they are precompiled.
SYSTEM_HEADERS = "".join(re.findall("#include <.*\n", CUDA + TENSOR_CORES))
ENTRY_POINT = """
#ifndef CLUSTER
#define CLUSTER 1
#endif
template <class Params> void call(void (*kernel)(Params), const void* params) {
  kernel(*static_cast<const Params*>(params));
}
extern "C" __attribute__((visibility("default")))
void launch(const void* params, unsigned blocks, unsigned shared_bytes, int cooperative) {
  const auto kernel = [](const void* params) { call(%s, params); };
  emulator::launch(kernel, params, blocks, shared_bytes, cooperative, CLUSTER);
}
"""
FLAGS = "-std=c++17 -O1 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -U_FORTIFY_SOURCE"
UNFUSED = "-ffp-contract=off"
# A misaligned load or an overlong shift works on a CPU, and would not on a GPU.
TRAPS = "-fsanitize=alignment,shift-exponent -fsanitize-undefined-trap-on-error"
GUARD = 256
FURTHER_INPUTS = POINTERS[POINTERS.index("workspace") + 1 :]


class Guarded:
    """Memory full of garbage, between margins that must stay as they are."""

    def __init__(self, shape, dtype):
        self._bytes = np.full(np.prod(shape) * np.dtype(dtype).itemsize + 2 * GUARD, 0xA5, np.uint8)
        self.array = self._bytes[GUARD:-GUARD].view(dtype).reshape(shape)

    def is_intact(self):
        return (self._bytes[:GUARD] == 0xA5).all() and (self._bytes[-GUARD:] == 0xA5).all()


class Emulator:
    def __init__(self, build_directory):
        self.build_directory = build_directory

    def run(self, recipe, rows, **others):
        """Returns the bits, the indices and the workspace. `others` are the further inputs."""
        params = recipe.launches[0].params
        shape = (1, params.rows, params.k)
        buffers = [
            Guarded(shape, rows.dtype),
            Guarded(shape, f"i{params.index_bytes}"),
            Guarded((recipe.workspace_bytes,), np.uint8),
        ]
        arrays = rows, *(buffer.array for buffer in buffers), *map(others.get, FURTHER_INPUTS)
        pointers = pack_pointers(*(0 if x is None else x.ctypes.data for x in arrays))
        for launch in recipe.launches:
            params = pointers + pack(launch.params)
            self.launch(
                launch.kernel, params, launch.blocks, launch.shared_bytes, launch.cooperative
            )
        assert all(buffer.is_intact() for buffer in buffers)
        return [buffer.array for buffer in buffers]

    def launch(self, kernel, params, blocks, shared_bytes, cooperative=False):
        library = self.compiled(nvrtc.source_of(kernel), kernel.function)
        library.launch(params, blocks, shared_bytes, cooperative)

    def compiled(self, source, function):
        is_search, threads = '"neighbors/' in source, re.search("#define THREADS .*", source)[0]
        text = f"{threads}\n{CUDA}{TENSOR_CORES * is_search}{source}"
        text += ENTRY_POINT % function
        header = self._built(SYSTEM_HEADERS, "gch", "-c", "-xc++-header").with_suffix("")
        return ctypes.CDLL(str(self._built(text, "so", "-include", header)))

    def _built(self, text, ending, *options):
        path = self.build_directory / f"{hashlib.sha256(text.encode()).hexdigest()}.{ending}"
        if not path.exists():
            unfinished = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            command = ["g++", *FLAGS.split(), UNFUSED, *TRAPS.split(), f"-I{nvrtc.DIRECTORY}", "-w"]
            source = Path(f"{unfinished}.cpp")
            source.write_text(text)
            subprocess.run([*command, *options, source, "-o", unfinished], check=True)
            unfinished.replace(path)
        return path
