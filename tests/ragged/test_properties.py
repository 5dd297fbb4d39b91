"""Limits, groups and sparse input give the oracle's answer, on both back ends and in any chunks."""

import dask
import dask.array as da
import numpy as np
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import dtopk
from tests import oracle, strategies
from tests.api.drawing import (
    MASKED_DTYPES,
    computed,
    draw_axes,
    draw_chunked,
    draw_mask,
    problems,
    with_unknown_sizes,
)

split_everys = st.sampled_from([2, 3, None])


def draw_problem(data, device, draw):
    """As the dense problems, but some are masked, and k may exceed the row."""
    x, k, axis = draw(data, device.dtypes)
    if device.name == "cpu" and x.dtype in MASKED_DTYPES and data.draw(st.integers(0, 3)) == 3:
        x = draw_mask(data, x)
    return x, k + data.draw(st.sampled_from([0, 1, 5])), axis


def draw_grouped(data, device, draw):
    x, k, axis = draw_problem(data, device, draw)
    axis = axis if isinstance(axis, int) else data.draw(st.integers(-x.ndim, x.ndim - 1))
    return x, k, axis, *data.draw(strategies.groupings(x.shape[axis]))


def draw_view(data, device, x):
    return (
        device.put(x)
        if np.ma.isMA(x) or not x.ndim
        else data.draw(strategies.restrided(x, device.put))
    )


def draw_placed(data, device, arguments, lazily=False):
    """Each array among `arguments` on the host, on the device with any strides, or in chunks."""

    def place(array):
        if not isinstance(array, np.ndarray):
            return array
        if lazily and data.draw(st.booleans()):
            return draw_chunked(data, device.put(array))
        return array if data.draw(st.booleans()) else draw_view(data, device, array)

    return {name: place(array) for name, array in arguments.items()}


def among(x, k, axis, limits, stored=True, **order):
    return oracle.topk_among(x, oracle.within(x.shape, axis, **limits) & stored, k, axis, **order)


def assert_same_sets(result, expected, axis):
    """For results that need not be sorted, though their padding must come last."""
    np.testing.assert_array_equal(oracle.to_host(result[1]) < 0, expected[1] < 0)
    oracle.assert_same(oracle.by_index(result, axis), oracle.by_index(expected, axis))


@given(st.data(), problems, strategies.orders)
def test_limits(device, data, draw, order):
    x, k, axis = draw_problem(data, device, draw)
    limits = data.draw(strategies.limits(x.shape, axis))
    view, placed = draw_view(data, device, x), draw_placed(data, device, limits)
    expected = among(x, k, axis, limits, **order)
    oracle.assert_same(dtopk.topk(view, k, axis, **placed, **order), expected)
    unsorted = dtopk.topk(view, k, axis, sorted=False, **placed, **order)
    assert_same_sets(unsorted, expected, axis if isinstance(axis, int) else -1)


@given(st.data(), problems, strategies.orders, split_everys)
def test_limits_in_any_chunks(device, data, draw, order, split_every):
    x, k, axis = draw_problem(data, device, draw)
    limits = data.draw(strategies.limits(x.shape, axis))
    placed, array = draw_placed(data, device, limits, lazily=True), device.put(x)
    if not any(map(dask.is_dask_collection, placed.values())) or data.draw(st.booleans()):
        array = draw_chunked(data, array)
    result = dtopk.topk(array, k, axis, split_every=split_every, **placed, **order)
    oracle.assert_same(computed(result), among(x, k, axis, limits, **order))


@given(st.data(), problems, strategies.orders)
def test_limits_with_unknown_chunk_sizes(device, data, draw, order):
    x, k, axis = draw_problem(data, device, draw)
    limits = data.draw(strategies.limits(x.shape, axis))
    lazy, hidden = draw_chunked(data, device.put(x)), draw_axes(data, x)
    along = range(x.ndim) if axis is None else np.atleast_1d(axis) % x.ndim

    def alike(name, array):
        axes = [a for a in range(x.ndim) if name == "where" or a not in along]
        full = device.put(np.broadcast_to(array, [x.shape[a] for a in axes]).copy())
        chunked = da.from_array(full, tuple(lazy.chunks[a] for a in axes), asarray=False)
        return with_unknown_sizes(chunked, {axes.index(a) for a in hidden if a in axes})

    placed = {name: alike(name, array) for name, array in limits.items()}
    result = dtopk.topk(with_unknown_sizes(lazy, hidden), k, axis, split_every=2, **placed, **order)
    oracle.assert_same(dask.compute(*result, scheduler="sync"), among(x, k, axis, limits, **order))


@given(st.data(), problems, strategies.orders)
def test_groups(device, data, draw, order):
    x, k, axis, groups, count, arguments = draw_grouped(data, device, draw)
    view, options = draw_view(data, device, x), draw_placed(data, device, arguments) | order
    expected = oracle.group_topk(x, k, groups, count, axis, **order)
    oracle.assert_same(dtopk.group_topk(view, k, axis=axis, **options), expected)
    unsorted = dtopk.group_topk(view, k, axis=axis, sorted=False, **options)
    assert_same_sets(unsorted, expected, axis % x.ndim + 1)


@given(st.data(), problems, strategies.orders, split_everys, st.sampled_from(["128 MiB", "100 B"]))
def test_groups_in_any_chunks(device, data, draw, order, split_every, result_chunk):
    x, k, axis, groups, count, arguments = draw_grouped(data, device, draw)
    options = draw_placed(data, device, arguments, lazily=True) | order | {"num_groups": count}
    array = device.put(x)
    if not any(map(dask.is_dask_collection, options.values())) or data.draw(st.booleans()):
        array = draw_chunked(data, array)
    with dask.config.set({"array.chunk-size": result_chunk}):
        result = dtopk.group_topk(array, k, axis=axis, split_every=split_every, **options)
    oracle.assert_same(computed(result), oracle.group_topk(x, k, groups, count, axis, **order))


@given(st.data(), problems, strategies.orders)
def test_groups_with_unknown_chunk_sizes(device, data, draw, order):
    x, k, axis, groups, count, arguments = draw_grouped(data, device, draw)
    lazy = draw_chunked(data, device.put(x))
    if "groups" in arguments:
        chunked = da.from_array(device.put(groups), (lazy.chunks[axis],), asarray=False)
        arguments = {"groups": with_unknown_sizes(chunked, {0}), "num_groups": count}
    lazy = with_unknown_sizes(lazy, draw_axes(data, x) | {axis % x.ndim})
    result = dtopk.group_topk(lazy, k, axis=axis, split_every=2, **arguments, **order)
    expected = oracle.group_topk(x, k, groups, count, axis, **order)
    oracle.assert_same(dask.compute(*result, scheduler="sync"), expected)


def draw_sparse(data, device):
    """A sparse matrix, what it would be if dense, and which of its entries are stored.

    Its entries come in any order, and small integers among them are split into duplicates.
    """
    shape = data.draw(st.tuples(*[st.integers(0, 7) | st.integers(50, 150)] * 2))
    dtypes = ["f4", "f8"] if device.name == "gpu" else ["f4", "f8", "i8", "u1", "?"]
    rng, x = (
        np.random.default_rng(data.draw(strategies.seeds)),
        data.draw(strategies.arrays(shape, dtypes)),
    )
    stored = np.broadcast_to(data.draw(strategies.masks(shape)), shape)
    rows, columns = np.nonzero(stored)
    values = x[stored]
    if x.dtype.kind != "b" and data.draw(st.booleans()):
        halves = rng.integers(0, 3, (2, *shape)).astype(x.dtype)
        x, values = halves[0] + halves[1], halves[:, stored].ravel()
        rows, columns = np.tile(rows, 2), np.tile(columns, 2)
    form = data.draw(st.sampled_from(["csr", "csc", "coo"]))
    major, minor = (columns, rows) if form == "csc" else (rows, columns)
    shuffled = (
        rng.permutation(len(values)) if data.draw(st.booleans()) else np.argsort(minor, stable=True)
    )
    ranking = shuffled if form == "coo" else shuffled[np.argsort(major[shuffled], stable=True)]
    values, major, minor = values[ranking], major[ranking].astype("i4"), minor[ranking].astype("i4")
    bounds = np.searchsorted(major, np.arange(shape[form == "csc"] + 1)).astype("i4")
    values, major, minor, bounds = map(device.put, (values, major, minor, bounds))
    parts = (values, (major, minor)) if form == "coo" else (values, minor, bounds)
    if device.name == "gpu":
        import cupyx.scipy.sparse

        return getattr(cupyx.scipy.sparse, f"{form}_matrix")(parts, shape), x, stored
    kind = data.draw(st.sampled_from(["array", "matrix"]))
    return getattr(scipy.sparse, f"{form}_{kind}")(parts, shape), x, stored


def sparse_chunks(data, matrix):
    """`matrix` in chunks, which are cut on the host: CuPy cannot make every slice."""
    on_host, kind = oracle.to_host(matrix).tocsr(copy=True), type(matrix)
    lazy = da.from_array(
        on_host, data.draw(strategies.chunkings(matrix.shape)), asarray=False, name=False
    )
    return lazy.map_blocks(kind, meta=kind((1, 1), dtype=matrix.dtype))


@given(st.data(), strategies.orders, st.sampled_from([1, 0, None]), st.integers(0, 12))
def test_sparse(device, data, order, axis, k):
    matrix, x, stored = draw_sparse(data, device)
    limits = data.draw(st.just({}) | strategies.limits(x.shape, axis))
    before = oracle.to_host(matrix.data).tobytes()
    expected = among(x, k, axis, limits, stored, **order)
    oracle.assert_same(dtopk.topk(matrix, k, axis, **limits, **order), expected)
    assert oracle.to_host(matrix.data).tobytes() == before
    # Dask declares chunks of `coo_matrix` to be dense, so there k may not exceed the row.
    if x.size and (type(matrix).__name__ != "coo_matrix" or k <= min(x.shape)):
        result = dtopk.topk(sparse_chunks(data, matrix), k, axis, split_every=2, **limits, **order)
        oracle.assert_same(computed(result), expected)


@given(st.data(), strategies.orders, st.sampled_from([1, 0]), st.integers(0, 12))
def test_sparse_groups(device, data, order, axis, k):
    matrix, x, stored = draw_sparse(data, device)
    groups, count, arguments = data.draw(strategies.groupings(x.shape[axis]))
    expected = oracle.group_topk(x, k, groups, count, axis, stored, **order)
    array = sparse_chunks(data, matrix) if x.size and data.draw(st.booleans()) else matrix
    oracle.assert_same(dtopk.group_topk(array, k, axis=axis, **arguments, **order), expected)


@given(st.data(), problems, st.booleans())
def test_padding_fetches_the_fill_value(device, data, draw, lazily):
    x, k, axis = draw_problem(data, device, draw)
    values, indices = among(x, k, axis, data.draw(strategies.limits(x.shape, axis)))
    array = draw_chunked(data, device.put(x)) if lazily else device.put(x)
    fill_value = oracle.padding_value(x.dtype)
    taken = dtopk.take_along_axis(array, device.put(indices), axis, fill_value=fill_value)
    if lazily:
        taken = taken.compute(scheduler="sync").astype(x.dtype, copy=False)
    oracle.assert_same((taken, indices), (values, indices))
