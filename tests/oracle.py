"""Top-k by a stable sort of the values themselves. It shares no code with dtopk."""

import math

import numpy as np


def magnitudes(x):
    if x.dtype.kind == "i":  # Python's integers do not overflow
        return np.array([abs(n) for n in x.ravel().tolist()], np.uint64).reshape(x.shape)
    if x.dtype.kind in "bum":
        return np.abs(x)
    return (x.view(f"u{x.itemsize}") << 1 >> 1).view(x.dtype)  # which keeps a NaN's payload


def ranking(x, largest=True, nan="last", by_magnitude=False):
    """The positions along the last axis, best first."""
    mask = np.ma.getmaskarray(x)
    x = np.ma.getdata(x)
    x = x.astype(x.dtype.newbyteorder("="))
    x = magnitudes(x) if by_magnitude else x
    direction = -1 if largest else 1
    if x.dtype.kind in "biumM":
        missing = np.isnat(x) if x.dtype.kind in "mM" else np.zeros(x.shape, bool)
        numbers = x.view(np.int64) if x.dtype.kind in "mM" else x
        size = np.unique(numbers, return_inverse=True)[1].reshape(x.shape)
        side, fine = np.full(x.shape, -1), np.zeros(x.shape, int)
    else:
        with np.errstate(invalid="ignore"):
            numbers = x.astype(np.float64)
        missing = np.isnan(numbers)
        size = np.where(missing, 0, numbers)
        raw = x.view(f"i{x.itemsize}").astype(np.int64)
        side = np.where(raw < 0, -1, 1)
        payload = raw & (2 ** (8 * x.itemsize - 1) - 1)
        fine = np.where(missing, side * payload if nan == "total" else 0, side)  # -0 below +0
    group = missing * {"last": direction, "largest": 1, "total": side}[nan]
    columns = [np.where(mask, 0, direction * column) for column in (fine, size, group)]
    return np.lexsort([*columns, mask], axis=-1)


def as_rows(x, axis):
    """`x` with the selected axes as its last one, and where that axis goes in the result."""
    if isinstance(axis, int):
        return np.moveaxis(x, axis, -1), axis
    axes = sorted(a % x.ndim for a in (range(x.ndim) if axis is None else axis))
    kept = [a for a in range(x.ndim) if a not in axes]
    shape = [x.shape[a] for a in kept] + [math.prod(x.shape[a] for a in axes)]
    return x.transpose(kept + axes).reshape(shape), -1


def topk(x, k, axis=-1, largest=True, nan="last", by_magnitude=False):
    rows, axis = as_rows(x, axis)
    indices = ranking(rows, largest, nan, by_magnitude)[..., :k]
    values = np.take_along_axis(rows, indices, -1)
    return np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis)


def topk_logprobs(x, k, axis=-1, temperature=1.0):
    """The plain formula, in float64."""
    rows, axis = as_rows(x, axis)
    indices = ranking(rows)[..., :k]
    with np.errstate(all="ignore"):
        logits = np.ascontiguousarray(rows, np.float64)
        logits = (logits - logits.max(-1, keepdims=True, initial=-np.inf)) / temperature
        logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    values = np.take_along_axis(logprobs, indices, -1)
    return np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis)


def assert_logprobs(result, expected, dtype):
    """`dtype` is that of the logits."""
    values, indices = map(to_host, result)
    np.testing.assert_array_equal(indices, expected[1])
    assert values.dtype == (np.float64 if dtype.itemsize == 8 else np.float32)
    with np.errstate(all="ignore"):
        wanted = np.where(
            np.isinf(rounded := expected[0].astype(values.dtype)), rounded, expected[0]
        )
        scale = np.where(np.isfinite(wanted), np.maximum(abs(wanted), 1), 1)
    tolerance = 1e-12 if dtype.itemsize == 8 else 2e-6
    np.testing.assert_allclose(values / scale, wanted / scale, rtol=0, atol=tolerance, strict=True)
    assert not (values > 0).any()


def lap_shift(seed, lap):
    if lap == 0:
        return 0
    z = (seed + lap * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
    return (z ^ (z >> 31)) >> 32


def padding_value(dtype, largest=True, by_magnitude=False):
    if dtype.kind == "i" and by_magnitude:
        return 0 if largest else np.iinfo(dtype).min
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if largest else np.iinfo(dtype).max
    return {"b": not largest, "m": "NaT", "M": "NaT"}.get(dtype.kind, np.nan)


def topk_among(x, competes, k, axis=-1, largest=True, nan="last", by_magnitude=False):
    """The best `k` of the entries that are true in `competes`, and then padding."""
    (rows, result_axis), (competes, _) = as_rows(x, axis), as_rows(competes, axis)
    ranked = ranking(rows, largest, nan, by_magnitude)
    values = np.full(
        (*rows.shape[:-1], k),
        np.array(padding_value(x.dtype, largest, by_magnitude)).astype(x.dtype),
    )
    values = np.ma.masked_array(values, False) if np.ma.isMA(x) else values
    indices = np.full(values.shape, -1)
    for row in np.ndindex(rows.shape[:-1]):
        winners = ranked[row][competes[row][ranked[row]]][:k]
        indices[row][: len(winners)], values[row][: len(winners)] = winners, rows[row][winners]
    return np.moveaxis(values, -1, result_axis), np.moveaxis(indices, -1, result_axis)


def within(shape, axis, starts=None, lengths=None, where=None):
    """Which entries of an array of `shape` compete. Python's integers cannot overflow."""
    places, _ = as_rows(np.arange(math.prod(shape)).reshape(shape), axis)
    batch, competes = places.shape[:-1], np.zeros(math.prod(shape), bool)
    for row in np.ndindex(batch):
        start = 0 if starts is None else int(np.broadcast_to(starts, batch)[row])
        stop = 2**70
        if lengths is not None:
            stop = start + min(int(np.broadcast_to(lengths, batch)[row]), 2**63 - 1)
        competes[places[row][max(start, 0) : max(stop, 0)]] = True
    return competes.reshape(shape) & (True if where is None else where)


def group_topk(x, k, groups, num_groups, axis=-1, stored=True, **order):
    """One `topk_among` for each group, of the entries that are `stored`."""
    axis %= x.ndim
    along = np.expand_dims(groups, [a for a in range(x.ndim) if a != axis])
    results = [
        topk_among(x, np.broadcast_to((along == group) & stored, x.shape), k, axis, **order)
        for group in range(max(num_groups, 1))
    ]
    values, indices = zip(*results, strict=True)
    values = np.ma.stack(values, axis) if np.ma.isMA(x) else np.stack(values, axis, dtype=x.dtype)
    return tuple(a.take(np.arange(num_groups), axis) for a in (values, np.stack(indices, axis)))


def approx_topk(
    x, k, count, axis=-1, largest=True, nan="last", seed=0, start=0, by_magnitude=False
):
    """The best entry of each of `count` windows: the best `k` of them, or all if `k` is None."""
    rows, axis = as_rows(x, axis)
    positions = start + np.arange(rows.shape[-1])
    shifts = np.array([lap_shift(seed, lap) for lap in range(positions[-1] // count + 1)])
    window = (positions + shifts[positions // count]) % count
    ranked = ranking(rows, largest, nan, by_magnitude)
    indices = np.full((*rows.shape[:-1], count if k is None else k), -1)
    for row in np.ndindex(rows.shape[:-1]):
        filled, first = np.unique(window[ranked[row]], return_index=True)
        if k is None:
            indices[row][filled] = ranked[row][first]
        else:
            indices[row][: len(first)] = ranked[row][np.sort(first)[:k]]
    values = np.take_along_axis(rows, indices, -1)
    values[indices < 0] = np.array(padding_value(x.dtype, largest, by_magnitude)).astype(x.dtype)
    return np.moveaxis(values, -1, axis), np.moveaxis(indices, -1, axis)


def to_host(x):
    x = x.compute() if hasattr(x, "compute") else x
    return x.get() if hasattr(x, "get") else x


def assert_same(result, expected):
    """Values and indices are equal bit for bit, in dtype, shape and mask too."""
    (values, indices), (expected_values, expected_indices) = map(to_host, result), expected
    assert indices.dtype == np.int64
    np.testing.assert_array_equal(indices, expected_indices, strict=True)
    assert (values.dtype, values.shape) == (expected_values.dtype, expected_values.shape)
    np.testing.assert_array_equal(np.ma.getmaskarray(values), np.ma.getmaskarray(expected_values))
    unsigned = f"u{values.itemsize}"
    np.testing.assert_array_equal(
        np.ma.getdata(values).view(unsigned), np.ma.getdata(expected_values).view(unsigned)
    )


def by_index(result, axis=-1):
    """A result in the order of its indices, to compare one that is not sorted."""
    values, indices = map(to_host, result)
    places = np.argsort(indices, axis)
    return np.take_along_axis(values, places, axis), np.take_along_axis(indices, places, axis)
