"""NumPy's `.npy`."""

import io
import tokenize
from functools import lru_cache
from typing import IO, Any

from numpy.lib import format as npy

from dtopk.io.formats.catalog import Lookup, Shard, refuse_key
from dtopk.io.sources.raw import RawSource
from dtopk.io.storage.errors import as_damage, check_length
from dtopk.io.storage.paths import Place

_LONGEST_HEADER = 1 << 16


def open_shard(place: Place, lookup: Lookup) -> Shard:
    refuse_key(lookup.key)
    with place.open() as stream:
        fields = layout(stream)
        source = RawSource(place=place, offset=stream.tell(), **fields)
    check_length(lookup.size, source.end)
    return Shard(source)


def layout(stream: IO[bytes]) -> dict[str, Any]:
    """The fields of a source that a header gives. `stream` is left where the numbers begin."""
    magic = stream.read(npy.MAGIC_LEN)
    length = stream.read(2 if magic[-2:] == b"\1\0" else 4)
    rest = stream.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER))
    return _parse(magic + length + rest)


@lru_cache(64)  # shards mostly have one header, and parsing it takes longer than reading them
def _parse(header: bytes) -> dict[str, Any]:
    stream = io.BytesIO(header)
    with as_damage("its header", ValueError, SyntaxError, tokenize.TokenError):
        is_first_version = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, fortran, dtype = read(stream)
        if any(length < 0 for length in shape):
            raise ValueError(f"the shape is {shape}")
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded")
    order = tuple(reversed(range(len(shape)))) if fortran and len(shape) > 1 else None
    return {"stored_shape": shape[::-1] if order else shape, "stored": dtype, "order": order}
