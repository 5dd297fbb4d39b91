"""Fetches entries by their position in the row, from a whole array or from one chunk of it.

`x` has the row's axes last. `indices` has the same batch axes, which broadcast, and one more that
holds positions, counted through the row's axes in C order.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from dtopk.arrays import Array, is_cupy, is_masked, namespace, with_fill_value
from dtopk.core.missing import filled
from dtopk.local.positions import unravel
from dtopk.local.rows import beside

Piece: TypeAlias = tuple[Array, Array]  # entries, and their flat places in the result


def take(x: Array, indices: Array, fill: Array | None = None) -> Array:
    """`fill` is what index -1 fetches: a NumPy array of no dimensions, in the result's dtype."""
    xp, batch, row = namespace(x), x.shape[: indices.ndim - 1], x.shape[indices.ndim - 1 :]
    indices, absent = _positions(x, indices, math.prod(row), fill is not None)
    if fill is not None and 0 in row:  # then all is padding, and nothing can be fetched for it
        shape = np.broadcast_shapes((*batch, 1), indices.shape)
        nothing = x.reshape(0), xp.empty(0, np.int64)
        return assemble([nothing], shape, fill.dtype, fill)
    rows = xp.ix_(*(xp.arange(size) for size in (*batch, 1)))[:-1]
    values = _movable(x)[(*rows, *unravel(indices, row))]
    if fill is None:
        return with_fill_value(_masked_where(absent, _as_dtype(values, x.dtype)))
    if is_cupy(values):
        return _as_dtype(xp.where(indices < 0, _filler(values, fill), values), fill.dtype)
    values = (np.ma.asanyarray(values) if is_masked(fill) else values).astype(fill.dtype)
    values[np.broadcast_to(indices < 0, values.shape)] = fill
    return with_fill_value(values)


def take_piece(
    chunk: Array, indices: Array, origin: Sequence[int], row: Sequence[int], fills: bool
) -> Piece:
    """The entries that lie in `chunk`, at `origin` in a row of shape `row`."""
    xp, batch, box = namespace(chunk), chunk.shape[: -len(row)], chunk.shape[-len(row) :]
    shape = np.broadcast_shapes((*batch, 1), indices.shape)
    positions, absent = _positions(chunk, indices, math.prod(row), fills)
    in_row = unravel(positions, [max(size, 1) for size in row])
    coordinates = [coordinate - at for coordinate, at in zip(in_row, origin, strict=True)]
    inside = xp.ones(shape, bool)
    for coordinate, size in zip(coordinates, box, strict=True):
        inside &= (coordinate >= 0) & (coordinate < size)
    places = xp.flatnonzero(inside)
    where = unravel(places, shape)
    rows = [at % size for at, size in zip(where, batch, strict=False)]  # a size of 1 broadcasts
    within = [xp.broadcast_to(coordinate, shape)[tuple(where)] for coordinate in coordinates]
    if absent is not None:
        absent = np.broadcast_to(absent, shape)[tuple(where)]
    return with_fill_value(_masked_where(absent, _movable(chunk)[(*rows, *within)])), places


def assemble(
    pieces: Sequence[Piece], shape: tuple[int, ...], dtype: np.dtype[np.generic], fill: Array | None
) -> Array:
    """The result that the pieces from all the chunks of a row make up, with `fill` between them."""
    first = _movable(pieces[0][0])
    masked = is_masked(fill) or any(is_masked(values) for values, _ in pieces)
    xp = np.ma if masked else namespace(first)
    result = xp.empty(math.prod(shape), first.dtype if is_cupy(first) else dtype)
    if fill is not None:
        result[...] = _filler(result, fill)
    for values, places in pieces:
        result[places] = _movable(values)
    fill_value = getattr(first, "fill_value", None)
    return with_fill_value(_as_dtype(result.reshape(shape), dtype), fill_value)


def _positions(x: Array, indices: Array, n: int, fills: bool) -> tuple[Array, Array | None]:
    """Checks `indices`, which CuPy would let wrap around, and counts them from the start.

    They come on the device of `x`. If -1 `fills`, it stays, and a masked index becomes -1 too.
    Otherwise a masked one fetches the first entry, and the second result says which to mask.
    """
    absent = np.ma.getmaskarray(indices) if is_masked(indices) and not fills else None
    if is_masked(indices):
        indices = filled("indices", indices) if fills else indices.filled(0)
    if indices.size:
        for index in int(indices.min()), int(indices.max()):
            if not -n <= index < n and not (fills and index == -1):
                raise IndexError(f"index {index} is out of bounds for a row of length n={n}")
    indices = namespace(x).asarray(beside(x, indices), np.int64)
    return namespace(x).where(indices < -int(fills), indices + n, indices), absent


def _masked_where(absent: Array | None, values: Array) -> Array:
    if absent is None or (is_cupy(values) and not absent.any()):
        return values
    if is_cupy(values):
        raise TypeError("indices has missing entries, but CuPy has no masks; pass a fill_value")
    return np.ma.masked_array(values, np.broadcast_to(absent, values.shape).copy())


def _filler(values: Array, fill: Array) -> Array:
    """`fill` as something to assign to `values`, which may be `_movable`."""
    return fill.view(values.dtype)[()] if is_cupy(values) else fill


def _movable(x: Array) -> Array:
    """CuPy's bfloat16 as bits, since it loses its dtype on the way between workers."""
    return x.view(np.uint16) if is_cupy(x) and x.dtype.kind == "V" and x.itemsize == 2 else x


def _as_dtype(x: Array, dtype: np.dtype[np.generic]) -> Array:
    return x if x.dtype == dtype else x.view(dtype)
