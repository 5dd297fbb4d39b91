"""Finds the CUDA sources, reads their declarations, and says how to compile a kernel."""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

_PACKAGED = Path(__file__).with_name("kernels")
DIRECTORY = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "kernels"


class Kernel(NamedTuple):
    """The kernel in `kernels/NAME.cu`, compiled with these macros."""

    name: str  # with its folder
    macros: tuple[tuple[str, int | str], ...]
    target: str = ""  # the architecture, where the card's plain one will not do

    @property
    def function(self) -> str:
        return self.name.rpartition("/")[2]


def fields_of(header: str, struct: str) -> list[str]:
    """The names of the fields that a struct declares before its first method."""
    text = re.sub("//.*", "", (DIRECTORY / header).read_text(encoding="utf-8"))
    body = text.partition(f"struct {struct} {{")[2].partition("__device__")[0]
    return re.findall(r"(\w+)[,;]", body)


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
