"""Gives shards a wider dtype where their usual one would not hold their values.

A lazy array states its dtype before it is read, so this looks at a bounded share of the data.
"""

import math
import warnings
from dataclasses import replace

import numpy as np

from dtopk.core import config
from dtopk.io.formats.catalog import Shard
from dtopk.io.sources.chunking import box_shape
from dtopk.io.sources.source import Source
from dtopk.io.storage.errors import InputWarning, blaming

_LOOKS = 16  # into a variable that is too large to be read whole for its dtype


def widened(shards: list[Shard]) -> list[Shard]:
    doubtful = [shard.source for shard in shards if shard.source.may_need_width]
    if not doubtful:
        return shards
    from dask.utils import parse_bytes

    size = parse_bytes(config.get("lookahead")) // len(doubtful)
    if not any(_needs_width(source, size) for source in doubtful):
        return shards
    _check_decimals([shard.source for shard in shards])
    return [replace(s, source=s.source.widened()) if s.source.may_need_width else s for s in shards]


def _check_decimals(sources: list[Source]) -> None:
    """Wide decimals count in units of their last digit, which must be the same in all shards."""
    (digits, path), *others = {s.decoding.decimals: s.path for s in sources}.items()
    if others:
        raise ValueError(
            f"shards must have one dtype, but {path} has {digits} digits after the point "
            f"and {others[0][1]} has {others[0][0]}"
        )
    if digits:
        message = f"float64 would round the decimals of {path}, so they are read as integers"
        warnings.warn(f"{message}, in units of 1e-{digits}", InputWarning, stacklevel=2)


def _needs_width(source: Source, size: int) -> bool:
    """Whether boxes of `size` bytes in all, spread evenly from its start to its end, say so."""
    shape = source.stored_shape
    box = box_shape(shape, source.stored_grain, size // _LOOKS // source.stored.itemsize)
    grid = [-(-length // step) for length, step in zip(shape, box, strict=True)]
    total = math.prod(grid)
    looks = (
        total
        if source.nbytes <= size
        else min(total, max(2, size // (math.prod(box) * source.stored.itemsize)))
    )
    with blaming(source.path):
        for look in range(looks):
            corner = np.unravel_index(look * (total - 1) // max(1, looks - 1), grid)
            edges = zip(map(int, corner), box, shape, strict=True)
            part = tuple(slice(at * step, min((at + 1) * step, end)) for at, step, end in edges)
            if source.needs_width(part):
                return True
    return False
