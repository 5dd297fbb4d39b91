"""Fetches entries by their position in the row, from a whole array or from one chunk of it.

`x` has the row's axes last. `indices` has the same batch axes, which broadcast, and one more that
holds positions, counted through the row's axes in C order.
"""

import math
from collections.abc import Sequence

import numpy as np

from dtopk.arrays import Array, Pair, is_cupy, is_masked, namespace, with_fill_value


def take(x: Array, indices: Array) -> Array:
    batch = x.shape[: indices.ndim - 1]
    coordinates = _coordinates(x, indices, x.shape[len(batch) :])
    rows = namespace(x).ix_(*(namespace(x).arange(size) for size in (*batch, 1)))[:-1]
    return with_fill_value(_as_dtype(_movable(x)[(*rows, *coordinates)], x.dtype))


def take_piece(chunk: Array, indices: Array, origin: Sequence[int], row: Sequence[int]) -> Pair:
    """The entries that lie in `chunk`, at `origin` in a row of shape `row`, and their flat places
    in the result."""
    xp, batch, box = namespace(chunk), chunk.shape[: -len(row)], chunk.shape[-len(row) :]
    shape = np.broadcast_shapes((*batch, 1), indices.shape)
    coordinates = [c - at for c, at in zip(_coordinates(chunk, indices, row), origin, strict=True)]
    inside = xp.ones(shape, bool)
    for coordinate, size in zip(coordinates, box, strict=True):
        inside &= (coordinate >= 0) & (coordinate < size)
    places = xp.flatnonzero(inside)
    where = unravel(places, shape)
    rows = [at % size for at, size in zip(where, batch, strict=False)]  # a size of 1 broadcasts
    within = [xp.broadcast_to(coordinate, shape)[tuple(where)] for coordinate in coordinates]
    return with_fill_value(_movable(chunk)[(*rows, *within)]), places


def assemble(pieces: Sequence[Pair], shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    """The result that the pieces from all the chunks of a row make up."""
    first = pieces[0][0]
    xp = np.ma if any(is_masked(values) for values, _ in pieces) else namespace(first)
    result = xp.empty(math.prod(shape), first.dtype if is_cupy(first) else dtype)
    for values, places in pieces:
        result[places] = values
    fill_value = getattr(first, "fill_value", None)
    return with_fill_value(_as_dtype(result.reshape(shape), dtype), fill_value)


def _coordinates(x: Array, indices: Array, row: Sequence[int]) -> list[Array]:
    """Checks `indices`, which CuPy would let wrap around, and unravels them on `x`'s device."""
    n = math.prod(row)
    if indices.size:
        for index in int(indices.min()), int(indices.max()):
            if not -n <= index < n:
                raise IndexError(f"index {index} is out of bounds for a row of length n={n}")
    if is_cupy(indices) and not is_cupy(x):
        indices = indices.get()
    indices = namespace(x).asarray(indices, np.int64)
    return unravel(namespace(x).where(indices < 0, indices + n, indices), row)


def unravel(flat: Array, shape: Sequence[int]) -> list[Array]:
    """As `unravel_index`, which refuses an empty shape, and on the GPU waits to check bounds."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(flat % size)
        flat = flat // size
    return [flat, *reversed(coordinates)]


def _movable(x: Array) -> Array:
    """CuPy's bfloat16 as bits, since it loses its dtype on the way between workers."""
    return x.view(np.uint16) if is_cupy(x) and x.dtype.kind == "V" and x.itemsize == 2 else x


def _as_dtype(x: Array, dtype: np.dtype[np.generic]) -> Array:
    return x if x.dtype == dtype else x.view(dtype)
