"""safetensors: a header in JSON, and then raw numbers.

Its library maps only whole local files, and gives NumPy no bfloat16.
"""

import json

import numpy as np

from dtopk.io.formats.catalog import ArrayInfo, Lookup, Shard, choose
from dtopk.io.sources.raw import RawSource
from dtopk.io.storage.errors import as_damage, check_length
from dtopk.io.storage.paths import Place

_DTYPES = {"BOOL": "?", "BF16": "V2"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}"
    for kind in "FIU"
    for size in (1, 2, 4, 8)
    if (kind, size) != ("F", 1)
}


def open_shard(place: Place, lookup: Lookup) -> Shard:
    start = 8 + int.from_bytes(place.read(0, 8), "little")
    check_length(lookup.size, start)
    with as_damage("its header", ValueError, KeyError, TypeError):
        header = json.loads(place.read(8, start))
        header.pop("__metadata__", None)
        shapes = {name: tuple(map(int, about["shape"])) for name, about in header.items()}
        spans = {name: tuple(map(int, about["data_offsets"])) for name, about in header.items()}
        kinds = {name: str(about["dtype"]) for name, about in header.items()}
    check_length(lookup.size, start + max((span[-1] for span in spans.values()), default=0))
    entries = {name: ArrayInfo(shape, np.dtype(float)) for name, shape in shapes.items()}
    key = choose(lookup.key, entries, lookup.ndim)
    if kinds[key] not in _DTYPES:
        raise ValueError(f"it holds values of dtype {kinds[key]}, which cannot be ranked")
    first, last = spans[key][0], spans[key][-1]
    dtype, shape = np.dtype(_DTYPES[kinds[key]]), shapes[key]
    source = RawSource(place=place, key=key, stored_shape=shape, stored=dtype, offset=start + first)
    if min(first, *shape, 0) < 0 or source.end != start + last:
        raise ValueError(f"its header is damaged: the shape of {key!r} does not fit its bytes")
    return Shard(source)
