"""`patch_dask`: Dask's own methods and habits, on dtopk."""

import re
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest

import dtopk
from tests import oracle, strategies

RUN_DASKS_TESTS = """
import sys
from unittest import mock

import pytest

import dtopk
from dtopk.graph import arrays

dtopk.patch_dask()
with (
    mock.patch.object(arrays, "reduce", wraps=arrays.reduce) as ours,
    mock.patch("dask.array.chunk.topk", side_effect=AssertionError),
    mock.patch("dask.array.chunk.argtopk", side_effect=AssertionError),
):
    options = ["-k", "topk", "-q", "-p", "no:cacheprovider"]
    status = pytest.main(["--pyargs", "dask.array.tests.test_reductions", *options])
print(ours.call_count, "calls reached dtopk")
sys.exit(status)
"""


@pytest.fixture
def patched():
    with dtopk.patch_dask():
        yield


def entry_points():
    owners = da, da.reductions, da.Array
    return [getattr(owner, name) for owner in owners for name in ("topk", "argtopk")]


def test_dasks_own_tests_pass(tmp_path, pytestconfig):
    script = f"import sys; sys.path.insert(0, {str(pytestconfig.rootpath)!r})" + RUN_DASKS_TESTS
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout + run.stderr
    passed, calls = (int(re.search(rf"(\d+) {w}", run.stdout)[1]) for w in ("passed", "calls"))
    assert calls >= 2 * passed >= 100


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("split_every", [None, 1, 2, {0: 3}])
@pytest.mark.parametrize("k", [4, -4, 0, 1000, -1000])
def test_dasks_habits(device, k, split_every):
    x = strategies.make("edges", (50, 3), np.float32)
    lazy = da.from_array(device.put(x), (7, 2))
    expected = oracle.topk(x, min(abs(k), 50), 0, largest=k >= 0, nan="largest")
    methods = lazy.topk(k, 0, split_every), lazy.argtopk(k, axis=0, split_every=split_every)
    oracle.assert_same(methods, expected)
    oracle.assert_same((da.topk(lazy, k, 0), da.argtopk(a=lazy, k=k, axis=0)), expected)
    assert methods[0].shape == expected[0].shape


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("k", [2, 4, 5])
def test_unknown_lengths(k):
    x = da.from_array(np.array([5, 1, 3, 9, 2, 4]), 2)
    assert x[x > 2].topk(k).compute().tolist() == [9, 5, 4, 3][:k]
    assert x[x > 2].argtopk(k).compute().tolist() == [2, 0, 3, 1][:k]


@pytest.mark.usefixtures("patched")
def test_values_and_indices_share_one_pass(monkeypatch):
    passes, select = [], dtopk.local.select
    monkeypatch.setattr(dtopk.local, "select", lambda *a: passes.append(a) or select(*a))
    x = da.arange(100, chunks=25)
    values, indices = dask.compute(x.topk(2), x.argtopk(2), scheduler="sync")
    assert (values.tolist(), indices.tolist(), len(passes)) == ([99, 98], [99, 98], 4)


@pytest.mark.usefixtures("patched")
def test_recall_target_and_override(device):
    x = strategies.make("normal", (2, 4096), np.float32)
    lazy = da.from_array(device.put(x), 1000)
    for override, count in (-1, 512), (16384, 128):
        options = {"recall_target": 0.8, "reduction_input_size_override": override}
        result = lazy.topk(-100, **options), da.argtopk(lazy, -100, **options)
        oracle.assert_same(result, oracle.approx_topk(x, 100, count, largest=False))
    with pytest.raises(ValueError, match="recall_target=0"):
        lazy.topk(3, recall_target=0)


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("dtype", ["U1", complex, object])
def test_other_dtypes_go_to_dask(dtype):
    x = np.array([5, 1, 3, 6]).astype(dtype)
    assert da.from_array(x, 2).topk(2).compute().tolist() == x[[3, 0]].tolist()
    assert da.from_array(x, 2).argtopk(-2).compute().tolist() == [1, 2]


def test_a_with_block_undoes_its_own_patch():
    dasks = entry_points()
    with dtopk.patch_dask():
        ours = entry_points()
        assert not set(ours) & set(dasks)
        with pytest.raises(KeyError), dtopk.patch_dask():
            raise KeyError
        assert entry_points() == ours
    assert entry_points() == dasks


def test_top_k_has_numpys_signature_and_rule_for_nan():
    x = da.from_array(np.array([[2, np.nan, 7, 1], [4, 4, 0, 9]]), (1, 3))
    with dtopk.patch_dask():
        values, indices = dask.compute(*da.top_k(x, 2))
        assert (values.tolist(), indices.tolist()) == ([[7, 2], [9, 4]], [[2, 0], [3, 0]])
        assert da.top_k(x, 1, axis=0, mode="smallest")[1].compute().tolist() == [[0, 1, 1, 0]]
        with pytest.raises(ValueError, match="mode='biggest'"):
            da.top_k(x, 1, mode="biggest")

        # NumPy finds Dask's function by the name and the module of its own.
        def top_k():
            pass

        top_k.__module__ = "numpy"
        dispatched = x.__array_function__(top_k, (da.Array,), (x, 1), {"sorted": False})
        assert dispatched[0].compute().tolist() == [[7], [9]]
    assert not hasattr(da, "top_k")


def test_a_top_k_of_dasks_own_stays(monkeypatch):
    monkeypatch.setattr(da, "top_k", theirs := object(), raising=False)
    with dtopk.patch_dask():
        assert da.top_k is theirs
    assert da.top_k is theirs
