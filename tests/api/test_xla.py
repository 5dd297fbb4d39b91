"""`dtopk.xla` against XLA's recorded sizes, JAX itself, and a plain Python sort."""

import csv
from functools import cmp_to_key
from pathlib import Path

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtopk import xla
from tests import oracle, strategies
from tests.strategies import fewer_cases

BOTH = [xla.approx_top_k, xla.approx_top_k_fallback]


def recorded_sizes():
    """Answers of jaxlib 0.10.2, as (arguments, (size, log2))."""
    with (Path(__file__).parents[1] / "data" / "approx-output-sizes.csv").open() as file:
        for n, rank, k, recall, aggregate, override, size, log2 in list(csv.reader(file))[1:]:
            arguments = int(n), int(rank), int(k), float(recall), aggregate == "True", int(override)
            yield arguments, (int(size), int(log2))


def score_then_id(a_score, b_score, a_id, b_id, *_):
    return (a_score > b_score) | ((a_score == b_score) & (a_id < b_id))


def python_top_k(operands, inits, k, comparator, count, aggregate, exact):
    """Along the last axis, one comparison at a time, with `count` windows."""
    *batch, n = operands[0].shape
    length = k if aggregate else count
    results = [
        np.full((*batch, length), init, x.dtype) for x, init in zip(operands, inits, strict=True)
    ]
    for row in np.ndindex(*batch):
        columns = [x[row].tolist() for x in operands]

        def beats(a, b, columns=columns):
            return bool(comparator(*(column[at] for column in columns for at in (a, b))))

        ranked = sorted(range(n), key=cmp_to_key(lambda a, b: beats(b, a) - beats(a, b)))
        best = {}
        for at in ranked:
            best.setdefault(at if exact else (at + oracle.lap_shift(0, at // count)) % count, at)
        winners = enumerate(list(best.values())[:length]) if aggregate or exact else best.items()
        for place, at in winners:
            for result, x in zip(results, operands, strict=True):
                result[row][place] = x[row][at]
    return results


def assert_equal(results, expected):
    assert isinstance(results, tuple)
    computed = dask.compute(*results, scheduler="sync")
    for result, array, wanted in zip(results, computed, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_array_equal(oracle.to_host(array), wanted, strict=True)


def test_sizes_are_xlas():
    for arguments, answer in recorded_sizes():
        assert xla.approx_top_k_reduction_output_size(*arguments) == answer, arguments


def test_results_have_those_sizes():
    possible = [(a, size) for a, (size, _) in recorded_sizes() if a[2] <= a[0] <= 100_000]
    assert len(possible) > 30
    for (n, rank, k, recall, aggregate, override), size in possible:
        x = np.zeros((1,) * (rank - 1) + (n,), np.float32)
        values, indices = xla.approx_max_k(x, k, -1, recall, override, aggregate)
        assert values.shape == indices.shape == (*x.shape[:-1], size)


@pytest.mark.parametrize(("shape", "k"), [((5, 40), 40), ((3, 30_000), 1), ((2, 30_000), 9000)])
def test_top_k_is_jaxs_bit_for_bit(device, shape, k):
    jax = pytest.importorskip("jax")
    rng = np.random.default_rng(0)
    nans = np.array([0x7FC00000, 0xFFC00000, 0x7FC00001, 0xFFC00001], np.uint32).view(np.float32)
    x = rng.choice([*nans, *np.float32([0.0, -0.0, 1, -1, np.inf, -np.inf])], shape)
    x[0] = rng.choice(np.float32([0.0, -0.0]), shape[1])
    expected = jax.lax.top_k(jax.device_put(x, jax.devices("cpu")[0]), k)
    for operand in device.put(x), da.from_array(device.put(x), (2, 7000)):
        for ours, theirs in zip(xla.top_k(operand, k), expected, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert oracle.to_host(ours).tobytes() == np.asarray(theirs).tobytes()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("aggregate", [False, True])
@pytest.mark.parametrize("function", [xla.approx_max_k, xla.approx_min_k])
def test_jax_spellings(device, function, aggregate, lazy):
    x = strategies.make("bits", (5000, 3), np.float32)
    operand = da.from_array(device.put(x), (900, 2)) if lazy else device.put(x)
    values, indices = function(operand, 10, 0, aggregate_to_topk=aggregate)
    assert indices.dtype == np.int32
    largest = function is xla.approx_max_k
    expected = oracle.approx_topk(x, 10 if aggregate else None, 384, 0, largest, "total")
    oracle.assert_same((values, oracle.to_host(indices).astype(np.int64)), expected)


def test_indices_are_int64_where_int32_may_not_do():
    assert xla.top_k(da.zeros(2**31, chunks=2**28), 1).indices.dtype == np.int32
    assert xla.top_k(da.zeros(2**31 + 1, chunks=2**28), 1).indices.dtype == np.int64
    x = da.arange(10, chunks=3)
    assert xla.top_k(x[x > 2], 1).indices.dtype == np.int64


@given(
    st.data(),
    st.sampled_from(BOTH),
    st.sampled_from([score_then_id, score_then_id, "gt", "lt"]),
    st.booleans(),
)
@fewer_cases(percent=80)
def test_operands_travel_together(device, data, function, comparator, aggregate):
    n = data.draw(st.integers(0, 300) | st.integers(300, 2500))
    k, rng = data.draw(strategies.counts(n)), np.random.default_rng(n)
    shape = (*data.draw(st.sampled_from([(), (2,), (2,), (0,), (2, 1)])), n)
    scores = rng.integers(0, data.draw(st.sampled_from([1, 4, 1000])), shape).astype(np.float32)
    operands = [scores, rng.integers(0, 9, shape, np.uint8), np.indices(shape, np.int32)[-1]]
    inits = [-np.inf, 255, -7]
    recall = data.draw(st.sampled_from([0.3, 0.9, 1]))
    override = data.draw(st.sampled_from([-1, -1, 4 * n]))
    count, _ = xla.approx_top_k_reduction_output_size(n, len(shape), k, recall, False, override)
    beats = {"gt": lambda a, b, *_: a > b, "lt": lambda a, b, *_: a < b}.get(comparator, comparator)
    exact, count = function is xla.approx_top_k_fallback, max(count, k * aggregate)
    expected = python_top_k(operands, inits, k, beats, count, aggregate, exact)

    axis = data.draw(st.integers(0, len(shape) - 1))
    expected = [np.moveaxis(x, -1, axis) for x in expected]
    operands = [device.put(np.moveaxis(x, -1, axis)) for x in operands]
    options = inits, k, axis, comparator, recall, aggregate, override
    assert_equal(function(operands, *options), expected)
    for number in data.draw(st.sets(st.integers(0, 2), min_size=1)):
        chunks = data.draw(strategies.chunkings(operands[0].shape, most=3))
        operands[number] = da.from_array(operands[number], chunks, name=False)
    with dask.config.set({"dtopk.split-every": 2}):
        results = function(operands, *options)
    assert all(isinstance(result, da.Array) for result in results)
    assert_equal(results, expected)


@pytest.mark.parametrize("chunks", [None, 100])
@pytest.mark.parametrize("comparator", ["gt", lambda a, b, *_: a > b, lambda a, b, *_: a >= b])
def test_any_dtypes_and_init_values_in_empty_windows(comparator, chunks):
    scores = (np.arange(200) // 2).astype(ml_dtypes.bfloat16)
    others = [np.arange(200).astype(dtype) for dtype in ("U3", "M8[D]", complex, object)]
    operands, inits = [scores, *others], [1e9, "-", "2000-01-01", 1j, None]
    given = [da.from_array(x[None], chunks) if chunks else x[None] for x in operands]

    best = xla.approx_top_k(given, inits, 3, 1, comparator, 1)
    assert_equal(best, [x[None, [198, 199, 196]] for x in operands])
    windows = xla.approx_top_k(given, inits, 3, 1, comparator, 0.9, False, 1000)
    tails = [np.full(56, init, x.dtype) for x, init in zip(operands, inits, strict=True)]
    assert_equal(windows, [np.append(*pair)[None] for pair in zip(operands, tails, strict=True)])


@pytest.mark.parametrize("chunks", [None, 100])
@pytest.mark.parametrize("comparator", ["lt", lambda a, b, *_: a < b])
def test_bfloat16_operands(device, comparator, chunks):
    x = np.arange(200, 0, -1).astype(ml_dtypes.bfloat16)[None]
    operand = da.from_array(device.put(x), chunks) if chunks else device.put(x)
    options = 3, 1, comparator, 0.9, False, 1000
    expected = np.append(x[:, ::-1], np.full((1, 56), 7, x.dtype), 1)
    assert_equal(xla.approx_top_k_fallback([operand] * 2, [7, 7], *options), [expected] * 2)


@pytest.mark.parametrize("chunks", [None, 2])
@pytest.mark.parametrize("comparator", ["gt", lambda a, b, *_: a > b])
def test_masked_entries_rank_last(comparator, chunks):
    x = np.ma.masked_array([98, 1, 99, 5], [True, False, True, False])
    x = da.from_array(x, chunks, asarray=False) if chunks else x
    values, ids = dask.compute(*xla.approx_top_k([x, np.arange(4)], [0, 0], 3, 0, comparator))
    assert (values.tolist(), ids.tolist()) == ([5, 1, None], [3, 1, 0])


def test_only_k_candidates_a_row_leave_a_chunk():
    x = da.random.default_rng(0).random((2, 20_000), chunks=(2, 5000))
    (result,) = xla.approx_top_k([x], [0], 7, 1, lambda a, b: a > b)
    leaves = [key for key in result.dask if key[0].startswith("select")]
    entries = dask.get(result.dask, leaves)
    assert [array.shape for entry in entries for array in entry] == [(2, 7)] * 8


def test_comparators_do_not_share_results():
    x = da.arange(10, chunks=3)
    (high,) = xla.approx_top_k([x], [0], 1, 0, lambda a, b: a > b)
    (low,) = xla.approx_top_k([x], [0], 1, 0, lambda a, b: a < b)
    assert dask.compute(high, low) == ([9], [0])


@pytest.mark.parametrize("function", BOTH)
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"operands": [np.ones(8), np.ones(9)]}, ValueError, r"one shape, got \(8,\), \(9,\)"),
        ({"operands": np.ones((2, 8))}, TypeError, "lists or tuples, got ndarray"),
        ({"operands": [], "init_values": []}, ValueError, "at least one operand"),
        ({"operands": [np.ones(8, complex)] * 2}, TypeError, "dtype complex128"),
        ({"init_values": [0]}, ValueError, r"2 operands and init_values=\[0\]"),
        ({"init_values": [0, -np.inf]}, ValueError, "-inf does not fit its operand's int64"),
        ({"init_values": [0, [1, 2]]}, ValueError, r"scalars, got one of shape \(2,\)"),
        ({"comparator": "ge"}, ValueError, "comparator='ge'"),
        ({"comparator": lambda a, b, *_: a - b}, TypeError, "returned float64"),
        ({"top_k": 9}, ValueError, "k=9"),
        ({"top_k": 2.0}, TypeError, "top_k=2.0"),
        ({"reduction_dim": 1}, np.exceptions.AxisError, "axis 1"),
        ({"recall_target": 1.5}, ValueError, "recall_target=1.5"),
        ({"recall_target": np.nan}, ValueError, "recall_target=nan"),
        ({"reduction_input_size_override": 7}, ValueError, "override=7"),
    ],
)
def test_errors_name_the_value(function, change, error, message):
    arguments = {"operands": [np.ones(8), np.arange(8)], "init_values": [0, 0], "top_k": 2}
    with pytest.raises(error, match=message):
        function(**arguments | {"reduction_dim": 0, "comparator": "gt"} | change)
