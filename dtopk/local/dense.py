"""Selection in the bits of a NumPy or CuPy array, whose device is the current one."""

from dtopk.arrays import Array, Candidates, namespace
from dtopk.core.query import Grouping, Query, Within
from dtopk.local.backends import backend_for, ragged_backend_for
from dtopk.local.candidates import padding
from dtopk.local.rows import as_integers, as_rows, beside


def select(bits: Array, axes: tuple[int, ...], query: Query, start: int = 0) -> Candidates:
    order, k, windows = query.order, query.k, query.windows
    rows, batch = as_rows(bits, axes)
    length = query.length if windows else min(query.length, rows.shape[-1])
    if rows.size == 0 or length == 0:
        return padding(bits, (*batch, length), order)
    if windows:
        found = backend_for(bits).select_windows(rows, k, order, windows, start)
    else:
        found = backend_for(bits).select(rows, length, order, query.sorted)
    return _reshaped(found, (*batch, length))


def select_within(bits: Array, axes: tuple[int, ...], query: Query, within: Within) -> Candidates:
    starts, lengths, where = within
    if where is None:
        rows, batch = as_rows(bits, axes)
    else:
        where = beside(bits, where)
        if where.shape != bits.shape:
            where = namespace(bits).broadcast_to(where, bits.shape)
        (rows, batch), (where, _) = as_rows(bits, axes, where), as_rows(where, axes, bits)
    k = min(query.length, rows.shape[-1])
    if rows.size == 0 or k == 0:
        return padding(bits, (*batch, k), query.order)
    starts, lengths = (a if a is None else as_integers(bits, a, batch) for a in (starts, lengths))
    backend = ragged_backend_for(bits)
    found = backend.select_within(rows, k, query.order, query.sorted, starts, lengths, where)
    return _reshaped(found, (*batch, k))


def select_in_groups(
    bits: Array, axis: int, query: Query, grouping: Grouping, labels: Array | None = None
) -> Candidates:
    """Given `labels`, one for each position, the result holds those in place of the positions."""
    num_groups, groups, offsets = grouping
    rows, batch = as_rows(bits, (axis,))
    shape = (*batch, num_groups, query.length)
    if rows.size == 0 or 0 in shape:
        return padding(bits, shape, query.order)
    backend, common = ragged_backend_for(bits), (rows, query.length, query.order, query.sorted)
    if labels is not None:
        labels = as_integers(bits, labels, rows.shape[-1:])
    if groups is None:
        offsets = as_integers(bits, offsets, (num_groups + 1,))
        return _reshaped(backend.select_segments(*common, offsets, labels), shape)
    groups = as_integers(bits, groups, rows.shape[-1:])
    return _reshaped(backend.select_groups(*common, groups, num_groups, labels), shape)


def _reshaped(found: Candidates, shape: tuple[int, ...]) -> Candidates:
    bits, indices = found
    # Needless views of CuPy arrays would slow a small call.
    return found if bits.shape == shape else (bits.reshape(shape), indices.reshape(shape))
