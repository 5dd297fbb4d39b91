"""`dtopk knn`, against scores that NumPy computes for all pairs."""

from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from tests import oracle
from tests.commands import fail, read_npz, read_store, succeed
from tests.strategies import make

BASE = make("normal", (500, 40), "f8")
QUERIES = BASE[:200]
KNN = ("knn", "queries.npy", "base", "-k", 4)


@pytest.fixture(autouse=True)
def vectors(small_job, monkeypatch):
    """The base is a folder of uneven shards, and both are read in several parts."""
    monkeypatch.setattr("dtopk.io.sources.raw.SHORTEST_READ", 64)
    np.save("queries.npy", QUERIES)
    Path("base").mkdir()
    for number, shard in enumerate(np.split(BASE, [3, 3, 170]), 8):
        np.save(f"base/part-{number}.npy", shard)
    with dask.config.set({"dtopk.chunk-size": BASE[:90].nbytes}):
        yield


def assert_nearest(found, metric="l2", excluded=False):
    unit = BASE / np.linalg.norm(BASE, axis=1, keepdims=True) if metric == "cosine" else BASE
    scores = unit[:200] @ unit.T
    if metric == "l2":
        scores = np.linalg.norm(QUERIES[:, None] - BASE, axis=2)
    values, indices = oracle.topk(np.where(excluded, np.nan, scores), 4, largest=metric != "l2")
    np.testing.assert_allclose(found[0], values, atol=1e-12)
    np.testing.assert_array_equal(found[1], np.where(np.isnan(values), -1, indices))


@pytest.mark.parametrize("metric", ["l2", "ip", "cosine"])
def test_a_sharded_base(device, metric):
    job = *KNN, "--metric", metric, "--device", device.name, "-o", "o.zarr"
    succeed(*job, "--exclude-self")
    assert_nearest(read_store("o.zarr"), metric, np.eye(200, 500, dtype=bool))
    assert "nothing was left to do" in succeed(*job, "--exclude-self").err
    assert "exclude_self was True" in fail(*job)


def test_keys_and_resuming(interrupt):
    np.savez("both.npz", queries=QUERIES, base=BASE)
    keys = "--queries-key", "queries", "--base-key", "base"
    interrupt(job := ("knn", "both.npz", "both.npz", *keys, "-k", 4, "-o", "o.zarr"), 1)
    assert "wrote 2 of 3 blocks" in succeed(*job).err
    assert_nearest(read_store("o.zarr"))


def test_a_store_tells_the_queries_from_the_base():
    """Both jobs have the same files in the same order."""
    for name in "abc":
        np.save(f"{name}.npy", BASE)
    succeed("knn", "[ab].npy", "c.npy", "-k", 1, "-o", "o.zarr")
    assert "another job" in fail("knn", "a.npy", "[bc].npy", "-k", 1, "-o", "o.zarr")


@pytest.mark.parametrize(
    ("base", "flags", "cause"),
    [
        (BASE[0], "", "a known width above 0, but has shape (40,)"),
        (BASE[:, :7], "", "differ in width"),
        (BASE.astype("M8[s]"), "", "real numbers"),
        (BASE[:3], "", "k=4 is larger than the n=3 rows"),
        (BASE[:4], "--exclude-self", "less one for exclude_self"),
        (BASE, "--exclude-key seen", "needs --exclude"),
        (BASE, "--exclude queries.npy", "must be integers or a sparse matrix, but"),
    ],
)
def test_a_mistake_gets_one_line(base, flags, cause):
    np.save("base.npy", base)
    assert cause in fail("knn", "queries.npy", "base.npy", "-k", 4, *flags.split())


# Exclusions.


@pytest.mark.parametrize("file", ["seen.npy", "csr.npz", "csc.npz"])
@pytest.mark.parametrize("exclude_self", [False, True])
def test_exclusions(device, file, exclude_self):
    seen = np.random.default_rng(0).random((200, 500)) < 0.5
    seen[7], seen[150, 2:] = True, True
    np.save("seen.npy", np.where(seen, np.arange(500), -1))
    scipy.sparse.save_npz("csr.npz", scipy.sparse.csr_array(seen))
    scipy.sparse.save_npz("csc.npz", scipy.sparse.csc_array(seen))
    flags = "--exclude", file, "--device", device.name, *["--exclude-self"][:exclude_self]
    assert f"on the {device.name.upper()}" in succeed(*KNN, *flags, "-o", "o.npz").err
    assert_nearest(read_npz("o.npz"), "l2", seen | exclude_self * np.eye(200, 500, dtype=bool))


def test_exclusions_are_an_input_of_the_job():
    np.save("base.npy", BASE[:3])
    np.save("seen.npy", np.full((200, 1), 1))
    job = "knn", "queries.npy", "base.npy", "-k", 4, "--exclude", "seen.npy", "-o"
    succeed(*job, "o.csv")
    assert pd.read_csv("o.csv")["index"].value_counts().to_dict() == {0: 200, 2: 200}
    succeed(*job, "o.zarr")
    np.save("seen.npy", np.full((200, 2), 3))
    assert "has changed" in fail(*job, "o.zarr")
    assert "holds 3, which is neither -1 nor" in fail(*job, "o.npz")
