"""`RunningTopK` equals the oracle's top-k of the joined pieces, however they were cut."""

import gc
import pickle
import weakref
from itertools import pairwise

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import dtopk
from tests import oracle, strategies
from tests.api.drawing import MASKED_DTYPES, draw_chunked, draw_mask, with_unknown_sizes
from tests.commands import ROOT
from tests.frameworks.arrays import Jax, Torch
from tests.strategies import fewer_cases

X = strategies.make("ties", (40, 3), np.float32)


def draw_stream(data, dtypes, longest=1500):
    shape, axis = data.draw(strategies.long_shapes(longest))
    x = data.draw(strategies.arrays(shape, dtypes))
    options = data.draw(strategies.orders)
    options["by_magnitude"] = x.dtype.kind != "M" and data.draw(st.booleans())
    return x, data.draw(strategies.counts(shape[axis] + 3)), axis, options


def check_stream(data, x, k, axis, options, put, get=lambda x: x, most=40):
    """Some pieces are empty, some have `where`, and between some the stream is pickled."""
    n, random = x.shape[axis], np.random.default_rng(data.draw(strategies.seeds))
    cuts = sorted(random.integers(0, n + 1, data.draw(st.integers(0, most))))
    competes, best = np.ones(x.shape, bool), dtopk.RunningTopK(k, axis - x.ndim, **options)
    for start, stop in pairwise([0, *cuts, n]):
        piece, so_far = ((slice(None),) * axis + (slice(at, stop),) for at in (start, 0))
        if has_where := random.random() < 0.3:
            competes[piece] = random.random(x[piece].shape) < 0.5
        best.add(put(x[piece]), where=put(competes[piece]) if has_where else None)
        if random.random() < 0.1:
            best = pickle.loads(pickle.dumps(best))
        if stop == n or random.random() < 0.1:
            expected = oracle.topk_among(x[so_far], competes[so_far], k, axis, **options)
            values, indices = map(get, best.result())
            oracle.assert_same((values, indices.astype(np.int64)), expected)


@fewer_cases(percent=30)
@given(st.data())
def test_any_cutting(device, data):
    check_stream(data, *draw_stream(data, device.dtypes), device.put)


@fewer_cases(percent=30)
@given(st.data())
def test_masked_pieces(data):
    x, *others = draw_stream(data, MASKED_DTYPES, 400)
    check_stream(data, draw_mask(data, x), *others, np.asanyarray)


@fewer_cases(percent=15)
@given(st.data())
def test_dask_pieces(device, data):
    def put(x):
        return draw_chunked(data, device.put(x))

    with dask.config.set(scheduler="sync"):
        check_stream(data, *draw_stream(data, device.dtypes, 400), put, da.Array.compute, most=3)


@pytest.mark.parametrize(("framework", "percent"), [(Torch, 10), (Jax, 2)])
def test_pieces_of_frameworks(device, framework, percent):
    arrays = framework(device)

    @fewer_cases(percent)
    @given(st.data())
    def check(data):
        check_stream(data, *draw_stream(data, arrays.dtypes, 400), arrays.put, arrays.get, most=3)

    check()


def test_kinds_of_piece_may_alternate():
    masked = np.ma.masked_array(X, (np.arange(40) // 10 == 1)[:, None] & (X > 0))
    lazy = with_unknown_sizes(da.from_array(X[20:30], 4), [0])
    best = dtopk.RunningTopK(39, 0)
    for piece in X[:10], masked[10:20], lazy, pd.DataFrame(X[30:]):
        best.add(piece)
    oracle.assert_same(best.result(), oracle.topk(masked, 39, 0))


def test_without_an_axis_pieces_of_any_shape_are_flattened():
    best = dtopk.RunningTopK(5, None)
    for piece in X[:10], X[10], X[11:].reshape(29, 1, 3):
        best.add(piece)
    oracle.assert_same(best.result(), oracle.topk(X, 5, None))


def test_sparse_pieces():
    best, x = dtopk.RunningTopK(30, 0), X * (np.arange(40) % 3 == 0)[:, None]
    for piece in np.split(x, 4):
        best.add(scipy.sparse.csr_array(piece))
    oracle.assert_same(best.result(), oracle.topk_among(x, x != 0, 30, 0))


def test_ordered_categories():
    sizes, best = pd.CategoricalDtype(["small", "medium", "large"], True), dtopk.RunningTopK(2)
    best.add(pd.Series(["small", "medium"], dtype=sizes))
    best.add(pd.Series(["large"], dtype=sizes))
    assert best.result().values.tolist() == ["large", "medium"]
    with pytest.raises(TypeError, match="same categories"):
        best.add(pd.Series(["tiny"], dtype=pd.CategoricalDtype(["tiny"], True)))


def test_it_shares_no_memory_and_does_not_grow():
    best, piece = dtopk.RunningTopK(40, 0), X.copy()
    best.add(piece)
    piece[...], alive = 0, weakref.ref(piece)
    del piece
    gc.collect()
    assert alive() is None
    for array in best.result():
        array[...] = 0
    oracle.assert_same(best.result(), oracle.topk(X, 40, 0))
    for length in [40] * 50 + [0] * 200:
        best.add(X[:length])
        assert sum(bits.size for bits, _ in best._held) <= 4 * X.size
        assert len(best._held) <= 32


def test_a_tensor_leaves_its_graph_behind(device):
    torch, best = Torch(device), dtopk.RunningTopK(2, 0)
    best.add(2 * torch.put(X).requires_grad_())
    assert not best.result().values.requires_grad
    with pytest.raises(TypeError, match="was a PyTorch tensor"):
        best.add(X)


@pytest.mark.parametrize(
    ("piece", "where", "error", "words"),
    [
        (X[:, :2], None, ValueError, r"shape \(40, 2\)"),
        (X[:, 0], None, ValueError, r"shape \(40,\)"),
        (X.astype("f8"), None, TypeError, "dtype float64"),
        (X, X, TypeError, "where must be bools"),
        (X, [True, False], ValueError, "does not broadcast"),
    ],
)
def test_a_piece_that_is_refused_changes_nothing(piece, where, error, words):
    best = dtopk.RunningTopK(5, 0)
    best.add(X[:20])
    with pytest.raises(error, match=words):
        best.add(piece, where)
    best.add(X[20:])
    oracle.assert_same(best.result(), oracle.topk(X, 5, 0))


def test_mistakes_in_the_options():
    for options in {"k": -1}, {"k": 1, "nan": "first"}:
        with pytest.raises(ValueError, match=list(options)[-1]):
            dtopk.RunningTopK(**options)
    with pytest.raises(TypeError, match="axis"):
        dtopk.RunningTopK(1, (0, 1))
    with pytest.raises(ValueError, match="before the first piece"):
        pickle.loads(pickle.dumps(dtopk.RunningTopK(1))).result()


def test_a_pickle_of_format_version_1_goes_on():
    """The fixture has had `[[3, -9], [-4, 1], [2, 9]]`, with k = 2, along axis 0, by magnitude."""
    best = pickle.loads((ROOT / "tests/data/running-v1.pickle").read_bytes())
    best.add(np.int16([[4, 0]]))
    assert [x.tolist() for x in best.result()] == [[[-4, -9], [4, 9]], [[1, 0], [3, 2]]]
    with pytest.raises(ValueError, match="needs a later dtopk"):
        best.__setstate__({"format_version": 2})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cupy", "torch"])
def test_add_does_not_wait_for_a_gpu(kind, stall, launches_block):
    import cupy

    x = cupy.asarray(np.tile(X, (20, 50)))
    x = x if kind == "cupy" else pytest.importorskip("torch").as_tensor(x, device="cuda")
    for is_warm in False, True:  # loading kernels and reserving memory may wait
        best = dtopk.RunningTopK(5, 0)
        if is_warm:
            stall()
        for start in range(0, len(x), 50):
            best.add(piece := x[start : start + 50], piece > 0 if start % 100 else None)
        assert launches_block or not (is_warm and cupy.cuda.Stream.null.done)
        del best
        cupy.cuda.Device().synchronize()


TABLE = pd.DataFrame({"a": [1, 2], "b": [8, 9]})
CUBE = xr.DataArray(TABLE.to_numpy(), {"day": [0, 1], "shop": ["a", "b"]})


@pytest.mark.parametrize(
    ("piece", "moved"), [(TABLE, TABLE[["b", "a"]]), (CUBE, CUBE.T), (CUBE, CUBE[:, ::-1])]
)
def test_a_piece_whose_rows_are_in_another_order_is_refused(piece, moved):
    best = dtopk.RunningTopK(1, axis=0)
    best.add(piece)
    best = pickle.loads(pickle.dumps(best))
    with pytest.raises(ValueError, match="than the earlier pieces"):
        best.add(moved)
    best.add(piece[::-1] + 1)  # the labels along the axis are its own
    assert [x.tolist() for x in best.result()] == [[[3, 10]], [[2, 2]]]


def test_ordered_categories_have_no_magnitude():
    x = pd.Categorical([-5, 1], ordered=True)
    for select in dtopk.topk, dtopk.kth, dtopk.topk_mask:
        with pytest.raises(TypeError, match="got ordered categories"):
            select(x, 1, by_magnitude=True)
    with pytest.raises(TypeError, match="got ordered categories"):
        dtopk.RunningTopK(1, by_magnitude=True).add(x)
