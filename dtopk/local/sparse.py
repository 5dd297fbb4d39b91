"""Selection among the stored entries of a SciPy or CuPy sparse array.

Its values are one long row, in which each row of the array is a group. In the canonical CSR and CSC
formats the entries of a group stand in the order of their positions, so ties need no care.
"""

import math
import sys

import numpy as np

from dtopk import cpu
from dtopk.arrays import Array, Candidates, is_on_gpu, namespace, on_device_of
from dtopk.core.query import Grouping, Query, Within, clipped
from dtopk.cpu.loading import load
from dtopk.local import dense
from dtopk.local.candidates import pad
from dtopk.local.positions import ravel, unravel
from dtopk.local.rows import as_integers, beside


def select(x: Array, axes: tuple[int, ...], query: Query, within: Within | None) -> Candidates:
    if query.windows:
        raise TypeError("approximate top-k takes no sparse array; use topk")
    batch = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    query = query._replace(k=min(query.length, math.prod(x.shape[axis] for axis in axes)))
    with on_device_of(x):
        if within is not None:
            found = _select_within(_as_matrix(x, axes), x.shape, axes, query, within)
        elif axes == (0, 1) and x.ndim == 2:
            found = _select_in_all(_canonical(x.tocsr()), query)
        else:
            found = _try_unsorted(x, axes, query) or _select_in_rows(_as_matrix(x, axes), query)
    return found[0].reshape(*batch, query.length), found[1].reshape(*batch, query.length)


def select_in_groups(x: Array, axis: int, query: Query, grouping: Grouping) -> Candidates:
    count, groups, offsets = grouping
    shape = (*x.shape[:axis], *x.shape[axis + 1 :], count, query.length)
    with on_device_of(x):
        entries = _as_matrix(x, (axis,)).tocoo(copy=False)
        data, xp = entries.data, namespace(entries.data)
        if groups is None:
            group = xp.searchsorted(as_integers(data, offsets, (count + 1,)), entries.col, "right")
            group -= 1
        else:
            group = as_integers(data, groups, (x.shape[axis],))[entries.col]
        lists = xp.where((group >= 0) & (group < count), entries.row * np.int64(count) + group, -1)
        bits, indices = _select(data, query, Grouping(entries.shape[0] * count, lists), entries.col)
    return bits.reshape(shape), indices.reshape(shape)


def _select_in_rows(matrix: Array, query: Query) -> Candidates:
    count = matrix.shape[0]
    if matrix.format == "csr":
        return _select(matrix.data, query, Grouping(count, offsets=matrix.indptr), matrix.indices)
    bits, places = _select(matrix.data, query, Grouping(count, matrix.indices))
    return bits, _lines_of(places, matrix)


def _try_unsorted(x: Array, axes: tuple[int, ...], query: Query) -> Candidates | None:
    """Spares sorting SciPy's products, which are out of order but have no duplicates."""
    if is_on_gpu(x) or x.ndim != 2 or len(axes) != 1 or x.format not in ("csr", "csc"):
        return None
    lines, matrix = x if x.format == "csr" else x.T, x if axes == (1,) else x.T
    if x.nnz <= max(cpu.SMALL, lines.shape[1] // 8) or x.has_canonical_format:
        return None
    if lines.shape[1] > (unsorted := load("dtopk.cpu.unsorted")).MOST_COLUMNS:
        return None
    is_along_lines = matrix.format == "csr"  # across them, entries come in order anyway
    found: Candidates | None = unsorted.select(lines, query.length * is_along_lines, query.order)
    return found if is_along_lines or not found else _select_in_rows(matrix, query)


def _select_in_all(matrix: Array, query: Query) -> Candidates:
    bits, places = dense.select(query.order.bits(matrix.data), (0,), query)
    indices = _lines_of(places, matrix) * matrix.shape[1] + matrix.indices[places]
    return pad((bits, indices), query.length, query.order)


def _select_within(
    matrix: Array, shape: tuple[int, ...], axes: tuple[int, ...], query: Query, within: Within
) -> Candidates:
    entries = matrix.tocoo(copy=False)
    data, row, position, xp = entries.data, entries.row, entries.col, namespace(entries.data)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    batch, box = tuple(shape[axis] for axis in kept), [shape[axis] for axis in axes]
    starts, lengths = (a if a is None else as_integers(data, a, batch)[row] for a in within[:2])
    begins, ends = clipped(starts, lengths, matrix.shape[1])
    competes = (position >= begins) & (position < ends)
    if within.where is not None:
        where = xp.broadcast_to(beside(data, within.where), shape).transpose((*kept, *axes))
        competes &= where[(*unravel(row, batch), *unravel(position, box))]
    return _select(data, query, Grouping(matrix.shape[0], xp.where(competes, row, -1)), position)


def _select(data: Array, query: Query, grouping: Grouping, labels: Array = None) -> Candidates:
    return dense.select_in_groups(query.order.bits(data), 0, query, grouping, labels)


def _lines_of(places: Array, matrix: Array) -> Array:
    """The row of a CSR or the column of a CSC matrix that each place lies in, or -1 for -1."""
    lines = namespace(places).searchsorted(matrix.indptr, places, "right")
    return lines.astype(np.int64, copy=False) - 1


def _as_matrix(x: Array, axes: tuple[int, ...]) -> Array:
    """`x` as canonical CSR or CSC, with the batch for rows and `axes` for columns."""
    if x.ndim == 2 and len(axes) == 1:
        if x.format not in ("csr", "csc"):
            x = x.tocsr() if axes == (1,) else x.tocsc()
        return _canonical(x) if axes == (1,) else _canonical(x).T
    entries = x.tocoo()
    coordinates = (entries.row, entries.col) if x.ndim == 2 else entries.coords
    sides = [axis for axis in range(x.ndim) if axis not in axes], axes
    flat = [
        ravel([coordinates[axis].astype(np.int64) for axis in side], [x.shape[a] for a in side])
        + namespace(entries.data).zeros(len(entries.data), np.int64)  # for a side without axes
        for side in sides
    ]
    shape = tuple(math.prod(x.shape[axis] for axis in side) for side in sides)
    library = sys.modules["cupyx.scipy.sparse" if is_on_gpu(x) else "scipy.sparse"]
    return _canonical(library.coo_matrix((entries.data, tuple(flat)), shape=shape).tocsr())


def _canonical(matrix: Array) -> Array:
    """`matrix`, or a copy in which each line is in order and its duplicates are summed."""
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix
