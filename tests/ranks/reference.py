"""What the order statistics must give, from NumPy and from the oracle's sort."""

import warnings

import numpy as np

from tests import oracle

PICKING = "lower", "higher", "nearest", "inverted_cdf", "closest_observation"


def ranked(x, axis, where, **order):
    """The rows, their positions best first with all outside `where` last, and how many compete."""
    rows, _ = oracle.as_rows(x, axis)
    within, _ = oracle.as_rows(np.broadcast_to(True if where is None else where, x.shape), axis)
    best = oracle.ranking(rows, **order)
    inside_first = np.argsort(~np.take_along_axis(within, best, -1), -1, kind="stable")
    return rows, np.take_along_axis(best, inside_first, -1), within.sum(-1)


def assert_kth(found, x, k, axis=-1, where=None, **order):
    rows, best, counts = ranked(x, axis, where, **order)
    values, indices = map(oracle.to_host, found)
    real, values = counts >= k, np.asanyarray(values)
    values = values if x.dtype.isnative else values.astype(x.dtype)  # Dask's slices are native
    assert (values.shape, values.dtype, indices.shape) == (real.shape, x.dtype, real.shape)
    np.testing.assert_array_equal(indices[~real], -1)
    if real.any():
        expected = np.take_along_axis(rows, best[..., k - 1 : k], -1).reshape(real.shape)
        np.testing.assert_array_equal(indices[real], best[..., k - 1][real])
        shown = real & ~np.ma.getmaskarray(expected)
        np.testing.assert_array_equal(np.ma.getmaskarray(values)[real], ~shown[real])
        assert np.asarray(values)[shown].tobytes() == np.asarray(expected)[shown].tobytes()


def assert_mask(found, x, k, axis=-1, where=None, **order):
    _, best, counts = ranked(x, axis, where, **order)
    found = oracle.to_host(found)
    assert (type(found), found.shape, found.dtype) == (np.ndarray, x.shape, bool)
    expected = best.argsort(-1) < np.minimum(counts, k)[..., None]
    np.testing.assert_array_equal(oracle.as_rows(found, axis)[0], expected)


def assert_quantile(found, x, q, axis=-1, method="linear", skipna=True, where=None):
    """NumPy gives the places. Its own interpolation is compared only between finite entries."""
    within = np.broadcast_to(True if where is None else where, x.shape) & ~np.ma.getmaskarray(x)
    x, q = np.ma.getdata(x), np.asarray(q, float)
    x = x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))
    (rows, _), (within, _) = oracle.as_rows(x, axis), oracle.as_rows(within, axis)
    found, is_float = oracle.to_host(found), x.dtype.kind not in "biumM"
    dtype = np.dtype("f4" if is_float and x.itemsize <= 4 else "f8")
    keeps = method in PICKING or x.dtype.kind in "mM"
    assert (found.shape, found.dtype) == (q.shape + rows.shape[:-1], x.dtype if keeps else dtype)

    for at in np.ndindex(rows.shape[:-1]):
        row, ours = rows[at][within[at]], found[..., *at].reshape(-1)
        with np.errstate(all="ignore"):
            kept = row[row == row]
            if not kept.size or (kept.size < row.size and not skipna):
                if found.dtype.kind not in "biu":
                    assert (ours != ours).all()
                else:
                    assert np.ma.getmaskarray(ours).all() or not np.ma.isMaskedArray(found)
                continue
        assert not np.ma.is_masked(ours)
        kept = kept[oracle.ranking(kept, largest=False)]
        places = np.quantile(np.arange(kept.size, dtype=float), q.reshape(-1), method=method)
        low, high = kept[np.floor(places).astype(int)], kept[np.ceil(places).astype(int)]
        if method in PICKING:
            assert np.asarray(ours).tobytes() == low.tobytes()
        elif keeps:
            _assert_dates(ours, low, high, places % 1)
        else:
            _assert_numbers(ours, kept, low, high, q.reshape(-1), method)


def _assert_dates(ours, low, high, weights):
    numbers = (a.view(np.int64).tolist() for a in (ours, low, high))
    for value, first, last, weight in zip(*numbers, weights, strict=True):
        assert first <= value <= last
        assert abs(value - first - (last - first) * weight) <= 1 + (last - first) * 1e-11


def _assert_numbers(ours, kept, low, high, q, method):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kept, low, high = (a.astype(np.float64) for a in (kept, low, high))
        theirs = np.where(low == high, low, np.quantile(kept, q, method=method))
        is_plain = np.isfinite(theirs) | (low == high)
        np.testing.assert_array_equal(ours[is_plain], theirs[is_plain].astype(ours.dtype))
        lies_between = (low.astype(ours.dtype) <= ours) & (ours <= high.astype(ours.dtype))
        assert (lies_between | (np.isinf(low) & np.isinf(high))).all()
