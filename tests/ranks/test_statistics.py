"""`kth`, `topk_mask` and `quantile` against the oracle and NumPy, in memory and on Dask."""

from collections import Counter

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client, wait
from hypothesis import given
from hypothesis import strategies as st

import dtopk
from dtopk.core.quantiles import METHODS
from dtopk.local import listing, narrowing
from dtopk.reductions import tails
from tests import oracle, strategies
from tests.ranks import reference

orders = st.builds(
    lambda order, by_magnitude: order | {"by_magnitude": by_magnitude},
    strategies.orders,
    st.booleans(),
)
shares = st.sampled_from([0.0, 0.25, 0.5, 1.0]) | st.floats(0, 1)
qs = shares | st.lists(shares, max_size=4) | st.just([[0.9, 0.1], [0.5, 0.5]])
methods = st.fixed_dictionaries({"method": st.sampled_from(list(METHODS)), "skipna": st.booleans()})


@pytest.fixture(params=["32 bits", pytest.param("any dtype", marks=pytest.mark.slow)])
def typed(request, device):
    """The device. Each further width of dtype makes the CPU compile for several seconds."""
    dtypes = [d for d in device.dtypes if d.itemsize == 4 or request.param == "any dtype"]
    return device._replace(dtypes=dtypes)


@st.composite
def cases(draw, device, longest=6000):
    """An array, an axis and a `where`, all in NumPy."""
    if draw(st.booleans()):
        shape, axis = draw(strategies.long_shapes(longest))
    else:
        shape = draw(strategies.small_shapes)
        axis = draw(strategies.axes(len(shape)))
    x = draw(strategies.arrays(shape, device.dtypes))
    rng = np.random.default_rng(draw(strategies.seeds))
    if device.name == "cpu" and x.dtype.kind != "V" and draw(st.integers(0, 3)) == 0:
        x = np.ma.masked_array(x, rng.random(shape) < draw(st.sampled_from([0.1, 0.8])))
    where = None
    if draw(st.booleans()):
        where = rng.random(draw(strategies.broadcasting(shape))) < 0.7
    return x, axis, where if where is None else np.asarray(where)


def placed(data, device, x, lazy):
    """`x` on the device, with any strides or any chunks."""
    if x is None:
        return None
    if not x.ndim:  # CuPy uploads a single number by filling, which drops the sign of -0.0
        device = device._replace(put=lambda a, put=device.put: put(a.reshape(1)).reshape(()))
    if lazy:
        return da.from_array(
            device.put(x), data.draw(strategies.chunkings(x.shape, 3)), asarray=False
        )
    if np.ma.isMaskedArray(x) or not x.ndim:
        return device.put(x)
    return data.draw(strategies.restrided(x, device.put))


def computed(*results):
    return dask.compute(*results, scheduler="sync")


@pytest.fixture(params=["in memory", "lazy"])
def lazy(request, monkeypatch):
    monkeypatch.setattr(tails, "LARGEST_K", 8)
    monkeypatch.setattr(listing, "MOST_LISTED", 5)
    return request.param == "lazy"


@given(st.data(), orders)
def test_thresholds_and_masks(typed, lazy, data, order):
    x, axis, where = data.draw(cases(typed))
    order["by_magnitude"] &= x.dtype.kind != "M"
    n = oracle.as_rows(x, axis)[0].shape[-1]
    k = data.draw(strategies.counts(n + 2 * (where is not None)))
    ours, limit = (placed(data, typed, a, lazy) for a in (x, where))
    mask = dtopk.topk_mask(ours, k, axis, where=limit, **order)
    assert not lazy or mask.chunks == ours.chunks
    reference.assert_mask(*computed(mask), x, k, axis, where, **order)
    if k:
        found = computed(*dtopk.kth(ours, k, axis, where=limit, **order))
        reference.assert_kth(found, x, k, axis, where, **order)


@given(st.data(), qs, methods)
def test_quantiles(typed, lazy, data, q, options):
    x, axis, where = data.draw(cases(typed))
    ours, limit = (placed(data, typed, a, lazy) for a in (x, where))
    found = dtopk.quantile(ours, q, axis, where=limit, **options)
    (result,) = computed(found)
    assert (found.shape, found.dtype) == (result.shape, result.dtype)
    reference.assert_quantile(result, x, q, axis, where=where, **options)
    plain = oracle.to_host(dtopk.quantile(x, q, axis, where=where, **options))
    assert np.ma.getdata(oracle.to_host(result)).tobytes() == np.ma.getdata(plain).tobytes()


@given(st.data(), st.lists(strategies.small_shapes | st.just(()), min_size=1, max_size=4), orders)
def test_mappings_compete_as_if_joined(typed, data, shapes, order):
    sizes, lazy = [int(np.prod(shape)) for shape in shapes], data.draw(st.integers(0, 4)) == 0
    joined = data.draw(strategies.arrays((sum(sizes),), typed.dtypes))
    order["by_magnitude"] &= joined.dtype.kind != "M"
    within = np.arange(joined.size) % 3 > 0 if data.draw(st.booleans()) else None

    def mapping(flat):
        parts = zip(np.split(flat, np.cumsum(sizes)[:-1]), shapes, strict=True)
        return {-i: placed(data, typed, a.reshape(s), lazy) for i, (a, s) in enumerate(parts)}

    x, where = mapping(joined), None if within is None else mapping(within)
    k = data.draw(strategies.counts(joined.size))
    (masks,) = computed(dtopk.topk_mask(x, k, None, where=where, **order))
    assert [(key, a.shape) for key, a in masks.items()] == [(key, a.shape) for key, a in x.items()]
    flat = np.concatenate([oracle.to_host(mask).ravel() for mask in masks.values()])
    reference.assert_mask(flat, joined, k, where=within, **order)
    if k:
        found = computed(*dtopk.kth(x, k, None, where=where, **order))
        reference.assert_kth(found, joined, k, where=within, **order)
    q, options = data.draw(qs), data.draw(methods)
    (found,) = computed(dtopk.quantile(x, q, None, where=where, **options))
    reference.assert_quantile(found, joined, q, where=within, **options)


@given(st.data(), st.lists(st.floats(0, 0.125), min_size=1, max_size=3), st.booleans(), methods)
def test_lazy_quantiles_near_an_end(typed, data, q, is_high, options):
    (x, axis, where), q = data.draw(cases(typed)), np.abs(is_high - np.array(q))
    ours, limit = (placed(data, typed, a, True) for a in (x, where))
    (found,) = computed(dtopk.quantile(ours, q, axis, where=limit, **options))
    reference.assert_quantile(found, x, q, axis, where=where, **options)


@given(st.data(), qs, methods, orders)
def test_small_arrays_of_every_dtype(data, q, options, order):
    x = data.draw(strategies.arrays((3, 11), strategies.CPU_DTYPES))
    k = data.draw(st.integers(1, 11))
    order["by_magnitude"] &= x.dtype.kind != "M"
    reference.assert_kth(dtopk.kth(x, k, **order), x, k, **order)
    reference.assert_mask(dtopk.topk_mask(x, k, **order), x, k, **order)
    reference.assert_quantile(dtopk.quantile(x, q, **options), x, q, **options)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_numpys(method):
    q = np.linspace(0, 1, 41)
    for n in 1, 2, 5, 8, 20:
        x = strategies.make("normal", (3, n), "f8")
        found = dtopk.quantile(x, q, method=method)
        np.testing.assert_array_equal(found, np.quantile(x, q, -1, method=method))


def test_edges():
    inf, big = np.inf, 2**62 + 1
    rows = [[inf, inf], [-inf, 1], [1, inf], [-1.7e308, 1.7e308], [-inf, inf]]
    np.testing.assert_array_equal(dtopk.quantile(rows, 0.5), [inf, -inf, inf, 0, np.nan])
    assert dtopk.quantile([big, big + 2, big + 4], 0.5, method="nearest") == big + 2
    dates = np.array(
        ["2001-01-01T00:00:00.000000001", "NaT", "2001-01-03T00:00:00.000000001"], "M8"
    )
    assert dtopk.quantile(dates, 0.5) == np.datetime64("2001-01-02T00:00:00.000000001")
    assert np.isnat(dtopk.quantile(dates, 0.5, skipna=False))
    found = dtopk.quantile([[1, 2], [3, 4]], 0, method="lower", where=[[False], [True]])
    assert found.tolist() == [None, 3]
    hidden = da.from_array(np.ma.masked_greater(np.int32([1, 8, 9]), 1), 2, asarray=False)
    reference.assert_kth(computed(*dtopk.kth(hidden, 3)), hidden.compute(), 3)
    assert dtopk.quantile(pd.Series([1, None, 4], dtype="Int64"), 0.5) == 2.5


def test_counts_outgrow_their_32_bits(monkeypatch):
    monkeypatch.setattr(narrowing, "LONGEST_TALLY", 16)
    x = strategies.make("ties", (300,), "f4")
    reference.assert_kth(dtopk.kth({"a": x[:99], "b": x[99:]}, 200, None), x, 200)


def test_unknown_chunks(device):
    x = strategies.make("ties", (900, 3), "f4") + (np.arange(900) % 7)[:, None].astype("f4")
    keeps = (np.arange(900) % 5 > 0) & (np.arange(900) // 100 != 3)
    ours = da.from_array(device.put(x), (100, 2))[da.from_array(device.put(keeps), 100)]
    for axis, k in (0, 300), (None, 1500), (1, 2):
        reference.assert_kth(computed(*dtopk.kth(ours, k, axis)), x[keeps], k, axis)
        reference.assert_mask(*computed(dtopk.topk_mask(ours, k, axis)), x[keeps], k, axis)
        reference.assert_quantile(*computed(dtopk.quantile(ours, 0.3, axis)), x[keeps], 0.3, axis)
    for call in dtopk.kth, dtopk.topk_mask:
        with pytest.raises(ValueError, match="k=5000 is larger than the row length n=640"):
            computed(call(ours, 5000, 0))


def counted(calls, changes=False, put=np.asarray):
    """A lazy row whose chunks note each time that they are computed."""

    def chunk(block_id=None):
        calls.append(block_id)
        x = strategies.make("normal", (5000,), "f4", block_id[0])
        x[0] += changes and calls.count(block_id) > 1
        return put(x)

    return da.map_blocks(chunk, chunks=((5000,) * 6,), meta=put(np.empty(0, "f4")))


@pytest.mark.parametrize(("q", "passes"), [([0.1, 0.5], 2), ([0.9, 0.99], 1)])
def test_a_lazy_row_of_32_bits_is_computed_at_most_twice(q, passes, monkeypatch):
    monkeypatch.setitem(dask.config.config, "num_workers", 2)  # fewer than there are chunks
    calls = []
    (found,) = computed(dtopk.quantile(counted(calls), q))
    assert len(calls) == 6 * passes
    reference.assert_quantile(found, counted([]).compute(), q)


def test_the_kth_of_a_lazy_row_takes_two_passes_too(device, monkeypatch):
    monkeypatch.setattr(tails, "LARGEST_K", 1)
    found = computed(*dtopk.kth(counted(calls := [], put=device.put), 9000))
    assert len(calls) == 12
    reference.assert_kth(found, counted([]).compute(), 9000)


@pytest.mark.parametrize("k", [1, 8000, 15_000, 22_000, 30_000])
def test_heavy_ties_have_only_the_chunk_with_the_answer_computed_again(device, monkeypatch, k):
    monkeypatch.setattr(tails, "LARGEST_K", 0)
    monkeypatch.setattr(listing, "MOST_LISTED", 100)
    x = counted(calls := [], put=device.put).clip(-0.5, 0.5)
    found = computed(*dtopk.kth(x, k))
    assert sorted(Counter(calls).values())[-2] <= 2
    reference.assert_kth(found, counted([]).clip(-0.5, 0.5).compute(), k)


@pytest.mark.slow
def test_on_a_cluster(device):
    x = strategies.make("half-nan", (3, 200_000), "f4")
    with Client(
        n_workers=2, processes=False, dashboard_address=None, protocol="tcp", host="127.0.0.1"
    ):
        lazy = da.from_array(device.put(x), (2, 30_000))
        wait(persisted := lazy.persist())
        for ours in lazy, persisted:
            for q in [0.2, 0.5], 0.99:
                reference.assert_quantile(dtopk.quantile(ours, q), x, q)
            reference.assert_kth(dask.compute(*dtopk.kth(ours, 150_000, None)), x, 150_000, None)
            reference.assert_mask(dtopk.topk_mask(ours, 70_000), x, 70_000)


@pytest.mark.parametrize("call", [dtopk.kth, dtopk.topk_mask, dtopk.quantile])
def test_an_array_that_changes_is_an_error(call, monkeypatch):
    monkeypatch.setattr(tails, "LARGEST_K", 1)
    monkeypatch.setitem(dask.config.config, "num_workers", 2)
    with pytest.raises(RuntimeError, match="changed between two passes"):
        computed(call(counted([], changes=True), 0.5 if call is dtopk.quantile else 15_000))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dtopk.quantile(x, 1.5), ValueError, "from 0 to 1, got q=1.5"),
        (lambda x: dtopk.quantile(x, [0.5, np.nan]), ValueError, "got q=nan"),
        (lambda x: dtopk.quantile(x, "median"), TypeError, "q must be a number"),
        (lambda x: dtopk.quantile(x, 0.5, method="cubic"), ValueError, "'cubic' is unknown"),
        (lambda x: dtopk.quantile(x, 0.5, 2), ValueError, "axis 2"),
        (lambda x: dtopk.quantile(x.astype(complex), 0.5), TypeError, "cannot rank"),
        (lambda x: dtopk.quantile(x, 0.5, where=[True] * 5), ValueError, "does not broadcast"),
        (lambda x: dtopk.kth(x, 0), ValueError, "k counts from 1"),
        (lambda x: dtopk.kth(x, 1.0), TypeError, "k must be an integer"),
        (lambda x: dtopk.kth(x, 5), ValueError, "larger than the row length n=4"),
        (lambda x: dtopk.topk_mask(x, -1), ValueError, "negative"),
        (lambda x: dtopk.topk_mask({}, 1, None), ValueError, "empty mapping"),
        (lambda x: dtopk.topk_mask({"a": x}, 1), ValueError, "pass axis=None"),
        (lambda x: dtopk.kth({"a": x, "b": x > 0}, 1, None), TypeError, "one dtype"),
        (lambda x: dtopk.kth({"a": x}, 1, None, where={"b": x > 0}), ValueError, "keys of x"),
    ],
)
def test_bad_input_is_refused_at_the_call(call, error, message):
    for x in np.ones((3, 4)), da.ones((3, 4), chunks=2):
        with pytest.raises(error, match=message):
            call(x)
