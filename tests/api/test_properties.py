"""Any dtype, shape, axis, k, strides and chunking gives the oracle's answer, on both back ends."""

import dask
import dask.array as da
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import dtopk
from tests import oracle, strategies
from tests.api.drawing import (
    MASKED_DTYPES,
    computed,
    draw_axes,
    draw_chunked,
    draw_long,
    draw_mask,
    draw_small,
    problems,
    with_unknown_sizes,
)


@given(st.data(), problems, strategies.orders)
def test_exact(device, data, draw, order):
    x, k, axis = draw(data, device.dtypes)
    view = data.draw(strategies.restrided(x, device.put))
    oracle.assert_same(dtopk.topk(view, k, axis, **order), oracle.topk(x, k, axis, **order))
    assert oracle.to_host(view).tobytes() == x.tobytes()


@given(st.data(), strategies.orders)
def test_unsorted_is_the_same_set(device, data, order):
    x, k, axis = draw_long(data, device.dtypes)
    result = dtopk.topk(device.put(x), k, axis, sorted=False, **order)
    expected = oracle.topk(x, k, axis, **order)
    oracle.assert_same(oracle.by_index(result, axis), oracle.by_index(expected, axis))


@given(st.data(), problems, strategies.orders, st.sampled_from([2, 3, None]))
def test_any_chunking(device, data, draw, order, split_every):
    x, k, axis = draw(data, device.dtypes)
    result = dtopk.topk(
        draw_chunked(data, device.put(x)), k, axis, split_every=split_every, **order
    )
    oracle.assert_same(computed(result), oracle.topk(x, k, axis, **order))


@given(st.data(), strategies.orders)
def test_unknown_chunk_sizes(device, data, order):
    x, k, axis = draw_small(data, device.dtypes)
    lazy = with_unknown_sizes(draw_chunked(data, device.put(x)), draw_axes(data, x))
    result = dask.compute(*dtopk.topk(lazy, k, axis, split_every=2, **order), scheduler="sync")
    oracle.assert_same(result, oracle.topk(x, k, axis, **order))


@given(st.data(), problems, strategies.orders)
def test_masked(data, draw, order):
    x, k, axis = draw(data, MASKED_DTYPES)
    x = draw_mask(data, x)
    expected = oracle.topk(x, k, axis, **order)
    oracle.assert_same(dtopk.topk(x, k, axis, **order), expected)
    oracle.assert_same(computed(dtopk.topk(draw_chunked(data, x), k, axis, **order)), expected)


@given(st.data(), strategies.orders, st.booleans(), st.integers(0, 2**64 - 1))
def test_approximate(device, data, order, aggregate, seed):
    x, k, axis = draw_long(data, device.dtypes)
    axis = data.draw(st.sampled_from([axis, axis, None]))
    if device.name == "cpu" and x.dtype in MASKED_DTYPES and data.draw(st.booleans()):
        x = draw_mask(data, x)
    n = oracle.as_rows(x, axis)[0].shape[-1]
    options = order | {
        "seed": seed,
        "recall_target": data.draw(st.sampled_from([0.1, 0.8, 0.95])),
        "reduction_input_size_override": data.draw(st.sampled_from([-1, -1, 5 * n])),
    }
    every_window = dtopk.approx_topk(device.put(x), k, axis, aggregate_to_topk=False, **options)
    count = every_window.indices.shape[-1 if axis is None else axis]
    wanted = (k, max(count, k)) if aggregate else (None, count)
    expected = oracle.approx_topk(x, *wanted, axis, seed=seed, **order)

    options["aggregate_to_topk"] = aggregate
    view = x if np.ma.isMA(x) else data.draw(strategies.restrided(x, device.put))
    oracle.assert_same(dtopk.approx_topk(view, k, axis, **options), expected)
    lazy = dtopk.approx_topk(draw_chunked(data, device.put(x)), k, axis, split_every=2, **options)
    oracle.assert_same(computed(lazy), expected)


@given(st.data(), strategies.orders, st.booleans())
def test_merge_of_shuffled_parts(device, data, order, lazily):
    x, k, axis = draw_long(data, device.dtypes)
    if device.name == "cpu" and x.dtype in MASKED_DTYPES and data.draw(st.booleans()):
        x = draw_mask(data, x)
    cuts = sorted(data.draw(st.lists(st.integers(0, x.shape[axis]), max_size=3)))
    shards = data.draw(st.permutations(list(zip([0, *cuts], np.split(x, cuts, axis), strict=True))))
    parts = []
    for _, shard in shards:
        best = oracle.topk(shard, k, axis, **order)
        part = [device.put(np.flip(array, axis)) for array in best]
        parts.append([da.from_array(a, 4000, asarray=False) for a in part] if lazily else part)
    result = dtopk.merge(parts, k, axis, offsets=[start for start, _ in shards], **order)
    oracle.assert_same(computed(result) if lazily else result, oracle.topk(x, k, axis, **order))
