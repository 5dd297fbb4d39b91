"""The argument that every kernel takes. `kernels/common/params.cuh` declares and explains it."""

import struct
from collections import namedtuple
from typing import Any, TypeAlias

from dtopk.gpu import nvrtc

_DECLARED = nvrtc.fields_of("common/params.cuh", "KernelParams")
POINTERS, FIELDS = _DECLARED[: _DECLARED.index("rows")], _DECLARED[_DECLARED.index("rows") :]
_WORD = (1 << 64) - 1

Params: TypeAlias = Any  # a `KernelParams`, whose fields a type checker cannot know
KernelParams: Any = namedtuple("KernelParams", FIELDS)  # type: ignore[misc]
pack_pointers = struct.Struct(f"{len(POINTERS)}Q").pack


def pack(params: Params) -> bytes:
    """What follows the pointers."""
    return struct.pack(f"{len(params)}Q", *[field & _WORD for field in params])
