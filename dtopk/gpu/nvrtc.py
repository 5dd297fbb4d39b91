"""Finds the CUDA sources, and says how to compile a kernel from them."""

import hashlib
from functools import cache
from pathlib import Path

from dtopk.gpu.recipe import Kernel

_PACKAGED = Path(__file__).with_name("kernels")
DIRECTORY = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "kernels"


def source_of(kernel: Kernel) -> str:
    # CuPy's disk cache knows the text that it is given, but not the files that this includes.
    macros = "".join(
        f"#define {name} {value if isinstance(value, str) else int(value)}\n"
        for name, value in kernel.macros
    )
    return f'// {_digest()}\n{macros}#include "{kernel.name}.cu"\n'


def options(target: str = "") -> tuple[str, ...]:
    # A neighbour's score must not depend on which products a compiler fuses with their sums.
    common = "--std=c++17", "--device-int128", "--fmad=false", f"-I{DIRECTORY}"
    return (*common, f"-arch={target}") if target else common


@cache
def _digest() -> str:
    files = sorted(DIRECTORY.rglob("*.cu*"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
