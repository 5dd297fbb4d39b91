"""Inputs that top-k libraries are known to get wrong, with their answers written out."""

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from numpy import inf, nan

import dtopk
from dtopk import local
from tests.api.drawing import with_unknown_sizes
from tests.oracle import to_host

HALF = [-2, -0.5, 0.25, -1] + [-inf] * 4096
NANS = np.array([0xFFC00001, 0x7FC00000, 0x7FC00001, 0xFF800000], np.uint32).view(np.float32)
SMALLEST = {"largest": False}

# name: (x, k, options, indices)
CASES = {
    "several axes": ([[1, 2], [3, 4]], 2, {"axis": (0, 1)}, [3, 2]),
    "axes in another order": ([[1, 4], [3, 2]], 2, {"axis": (1, 0)}, [1, 2]),
    "deep tree": ([[2, 6, 1, 9, 4], [8, 0, 5, 3, 7]], 3, SMALLEST, [[2, 0, 4], [1, 3, 2]]),
    "k = n": ([3, 1, 2], 3, {}, [0, 2, 1]),
    "k = 0": ([3.0, 1.0, 2.0, 4.0], 0, {}, []),
    "no rows": (np.empty((0, 5)), 2, {}, np.empty((0, 2))),
    "NaN": ([1, nan, 3, 2, nan, 5], 2, {}, [5, 2]),
    "NaN as the largest": ([1, nan, 3, 2, -nan, 5], 3, {"nan": "largest"}, [1, 4, 5]),
    "NaN among infinities": ([nan, inf, 4, inf], 1, SMALLEST, [2]),
    "NaNs tie": (NANS, 4, {}, [3, 0, 1, 2]),
    "NaNs in total order": (NANS, 4, {"nan": "total"}, [2, 1, 3, 0]),
    "zeros and subnormals": (np.float32([-0.0, 0.0, -1e-45, 1e-45]), 4, {}, [3, 1, 0, 2]),
    "ties": ([7] * 8, 3, {}, [0, 1, 2]),
    "smallest uint8": (np.uint8([0, 255, 1, 128]), 2, SMALLEST, [0, 2]),
    "smallest int8": (np.int8([-128, 5, 0]), 1, SMALLEST, [0]),
    "float16": (np.float16(HALF), 3, {}, [2, 1, 3]),
    "bfloat16": (np.array(HALF, ml_dtypes.bfloat16), 3, {}, [2, 1, 3]),
    "large k": (np.arange(100_000), 2049, {}, range(99_999, 97_950, -1)),
    "larger k": (np.arange(100_000), 50_000, {}, range(99_999, 49_999, -1)),
}


def refuse_to_compute(*arguments, **options):
    pytest.fail("computed while the graph was being built")


@pytest.mark.parametrize("pieces", [None, 2, 8], ids=["eager", "2 chunks", "8 chunks"])
@pytest.mark.parametrize("case", CASES)
def test_case(device, case, pieces):
    x, k, options, expected = CASES[case]
    x, expected = np.asarray(x), np.asarray(expected, np.int64)
    array = device.put(x)
    if pieces:
        array = da.from_array(array, max(x.shape[-1] // pieces, 1), asarray=False)
    with dask.config.set(scheduler=refuse_to_compute):
        values, indices = dtopk.topk(array, k, split_every=2, **options)
    assert values.shape == indices.shape == expected.shape
    np.testing.assert_array_equal(to_host(indices), expected, strict=True)
    at_indices = x.ravel()[expected] if "axis" in options else np.take_along_axis(x, expected, -1)
    assert (values.dtype, to_host(values).tobytes()) == (x.dtype, at_indices.tobytes())


def test_only_k_candidates_leave_a_chunk(device, monkeypatch):
    seen, merge = [], local.merge

    def counting_merge(parts, *arguments, **options):
        seen.append(sum(bits.shape[-1] for bits, _ in parts))
        return merge(parts, *arguments, **options)

    monkeypatch.setattr(local, "merge", counting_merge)
    x = da.from_array(device.put(np.arange(1000)), 10, asarray=False)
    indices = dtopk.topk(x, 25, split_every=2).indices.compute(scheduler="sync")
    assert indices.tolist() == list(range(999, 974, -1))
    assert max(seen) == 50


def test_values_and_indices_come_from_one_pass():
    reads = []

    def chunk(block_id):
        reads.append(block_id)
        return np.arange(5) + 5 * block_id[0]

    x = da.map_blocks(chunk, chunks=((5,) * 4,), meta=np.empty(0, int))
    assert np.array(dask.compute(*dtopk.topk(x, 2), scheduler="sync")).tolist() == [[19, 18]] * 2
    assert sorted(reads) == [(0,), (1,), (2,), (3,)]


def test_unknown_chunk_sizes(device):
    x = da.from_array(device.put(np.array([5, 1, 3, 9, 2, 4])), 2, asarray=False)
    assert [to_host(a).tolist() for a in dtopk.topk(x[x > 2], 2)] == [[9, 5], [2, 0]]
    too_many = dtopk.topk(x[x > 2], 5)
    with pytest.raises(ValueError, match=r"k=5 .* n=4"):
        too_many.values.compute()


def test_empty_last_chunks_beside_an_unknown_length():
    x = da.from_array(np.array([[[3, 9, 5]]]), ((1, 0), (1, 0), (3,)))
    values, indices = dask.compute(*dtopk.topk(with_unknown_sizes(x, {2}), 2, None))
    assert (values.tolist(), indices.tolist()) == ([9, 5], [1, 2])


@pytest.mark.parametrize("lazily", [False, True])
def test_masked(lazily):
    x = np.ma.masked_equal([1, 99, 5], 99)
    values, indices = dask.compute(*dtopk.topk(da.from_array(x, 1) if lazily else x, 3))
    assert (values.tolist(), indices.tolist()) == ([5, 1, None], [2, 0, 1])
    assert values.fill_value == 99


def test_bfloat16_in_the_other_byte_order():
    x = np.array([3.0, 1, 2, 5]).astype(np.dtype(ml_dtypes.bfloat16).newbyteorder())
    values, indices = dtopk.topk(x, 2)
    assert (values.tobytes(), indices.tolist()) == (x[[3, 0]].tobytes(), [3, 0])


@pytest.mark.parametrize("chunks", [(0, 0), (0, 1), (1, 0)])
def test_merge_takes_parts_with_empty_chunks(chunks):
    n = sum(chunks)
    parts = [(da.from_array(np.full(n, 9.0), (chunks,)), np.full(n, 7)), (np.ones(2), np.arange(2))]
    assert dtopk.merge(parts, 2).indices.compute().tolist() == ([7, 0] if n else [0, 1])


@pytest.mark.parametrize(
    ("rule", "largest", "expected"),
    [
        ("last", True, [2, 0, 1]),
        ("last", False, [0, 2, 1]),
        ("largest", True, [1, 2, 0]),
        ("total", False, [1, 0, 2]),
    ],
)
def test_not_a_time(rule, largest, expected):
    x = np.array(["2020-01-01", "NaT", "2021-01-01"], "M8[D]")
    assert dtopk.topk(x, 3, nan=rule, largest=largest).indices.tolist() == expected


@pytest.mark.parametrize("lazily", [False, True])
def test_padding_ranks_last_by_its_index_and_fills_the_result(device, lazily):
    def put(numbers, dtype):
        array = device.put(np.array(numbers, dtype))
        return da.from_array(array, 1, asarray=False) if lazily else array

    parts = [(put([100, -128], "i1"), put([-1, 0], "i4")), (put([3], "i1"), put([1], "i8"))]
    values, indices = map(to_host, dtopk.merge(parts, 4, offsets=[10, 20]))
    assert (values.tolist(), indices.tolist()) == ([3, -128, -128, -128], [21, 10, -1, -1])


@pytest.mark.parametrize("lazily", [False, True])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 7}, ValueError, "k=7 .* n=6"),
        ({"k": -1}, ValueError, "k=-1 .* largest=False"),
        ({"k": 2.0}, TypeError, "k=2.0"),
        ({"k": True}, TypeError, "k=True"),
        ({"k": np.array([1, 2])}, TypeError, "k=array"),
        ({"axis": 2}, np.exceptions.AxisError, "axis 2"),
        ({"axis": (0, 0)}, ValueError, r"axis=\(0, 0\) has a repeated"),
        ({"largest": np.array([1, 0])}, ValueError, "largest=array"),
        ({"axis": "rows"}, TypeError, "axis='rows'"),
        ({"nan": "first"}, ValueError, "nan='first'"),
        ({"largest": "no"}, ValueError, "largest='no'"),
        ({"split_every": 1}, ValueError, "split_every=1"),
        ({"x": np.zeros((2, 6), complex)}, TypeError, "complex128"),
        ({"x": np.full((2, 6), "a")}, TypeError, "<U1"),
    ],
)
def test_errors_come_at_the_call_and_name_the_argument(options, error, message, lazily):
    options = {"x": np.zeros((2, 6)), "k": 2} | options
    if lazily:
        options["x"] = da.from_array(options["x"], 2)
    with pytest.raises(error, match=message):
        dtopk.topk(**options)


@pytest.mark.parametrize(
    ("parts", "options", "error", "message"),
    [
        ([], {}, ValueError, "at least one"),
        ([([1.0, 2.0], [0])], {}, ValueError, r"parts\[0\] has values of shape"),
        ([([[1.0]], [[0]]), ([[1.0], [2.0]], [[0], [0]])], {}, ValueError, r"parts\[1\] has shape"),
        ([([1.0], [0]), ([1], [1])], {}, TypeError, r"parts\[1\] has dtype"),
        ([np.ones(3), np.arange(3)], {}, TypeError, r"parts\[0\] must be a pair"),
        ([([1.0], [-5])], {}, ValueError, "index -5"),
        ([([1.0], [2**62])], {}, ValueError, f"index {2**62}"),
        ([([1.0], [0])], {"offsets": 3}, TypeError, "offsets=3"),
        ([([1.0], [0.5])], {}, TypeError, "must be integers"),
        ([([1.0], [0])], {"offsets": [0, 5]}, ValueError, r"offsets=\[0, 5\]"),
    ],
)
def test_merge_names_a_bad_part(parts, options, error, message):
    with pytest.raises(error, match=message):
        dtopk.merge(parts, 1, **options)


def test_a_sparse_row_ends_in_padding():
    assert dtopk.topk(scipy.sparse.csr_array([[0, -1, 0, 3]]), 3).indices.tolist() == [[3, 1, -1]]
