"""A missing entry of an argument never stands for something real."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dtopk

X = np.array([1, 9, 2, 3])


def masked(entries, dtype=None):
    """The entries under the mask are 1, which would change each answer below."""
    absent = np.equal(np.array(entries, object), None)
    data = np.where(absent, True, np.array(entries, object)).tolist()
    return np.ma.masked_array(np.array(data, dtype), absent)


def undeclared(entries):
    chunk = masked(entries)
    return da.from_delayed(dask.delayed(chunk), chunk.shape, chunk.dtype)


MASKED = {
    "masked": masked,
    "lazy": lambda entries: da.from_array(masked(entries), 2, asarray=False),
    "lazy, undeclared": undeclared,
    "nullable": pd.array,
    "arrow": pa.array,
}
FORMS = MASKED | {"list": list, "pandas": lambda entries: pa.array(entries).to_pandas()}


def listed(x):
    return dask.compute(x)[0].tolist()


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_nothing_competes_on_account_of_a_missing_entry(form):
    found = dtopk.group_topk(X, 1, form([0, None, 1, 1]), num_groups=2)
    assert listed(found.indices) == [[0], [3]]
    assert listed(dtopk.topk(X, 1, where=form([True, None, True, True])).indices) == [3]
    for name in "lengths", "starts":
        found = dtopk.topk(np.stack([X, X]), 1, **{"lengths": 2, name: form([None, 2])})
        assert listed(found.indices) == [[-1], [1 if name == "lengths" else 3]]
    found = dtopk.knn([[9]], X[:, None], 1, where=form([True, None, True, True]))
    assert listed(found.indices) == [[3]]
    with pytest.raises(ValueError, match="offsets has missing entries"):
        listed(dtopk.group_topk(X, 1, offsets=form([0, None, 4])).indices)


def test_groups_from_parquet(tmp_path):
    dd = pytest.importorskip("dask.dataframe")
    path = tmp_path / "groups.parquet"
    pq.write_table(pa.table({"group": [0, None, 1, 1]}), path)
    column = dd.read_parquet(path).group
    for groups in dtopk.read_array(path), column, column.to_dask_array(lengths=True):
        assert listed(dtopk.group_topk(X, 1, groups, num_groups=2).indices) == [[0], [3]]


def test_fractions_are_still_refused():
    for groups in [0, np.nan, 0.5, 1], da.from_array(np.array([0, 0, 0.5, 1])):
        with pytest.raises(TypeError, match=r"groups must be integers, but holds 0\.5"):
            listed(dtopk.group_topk(X, 1, groups, num_groups=2).indices)


@pytest.mark.parametrize("dtype", ["uint8", "uint64", "int8"])
@pytest.mark.parametrize("lazy", [False, True])
def test_narrow_and_unsigned_integers(dtype, lazy):
    def form(entries):
        return (
            da.from_array(masked(entries, dtype), asarray=False) if lazy else masked(entries, dtype)
        )

    assert listed(dtopk.group_topk(X, 1, form([0, None, 1, 1]), num_groups=2)[1]) == [[0], [3]]
    assert listed(dtopk.knn([[9]], X[:, None], 2, exclude=form([[None, 3]]))[1]) == [[1, 2]]


@pytest.mark.parametrize("form", MASKED.values(), ids=MASKED)
@pytest.mark.parametrize("x", [X, da.from_array(X, 3)], ids=["in memory", "lazy"])
def test_a_missing_index_fetches_nothing(form, x):
    indices = form([3, None, -2])
    assert listed(dtopk.take_along_axis(x, indices)) == [3, None, 2]
    assert listed(dtopk.take_along_axis(x, indices, fill_value=-7)) == [3, -7, 2]
    assert listed(dtopk.merge([(x, form([4, None, 6, 7]))], 4).indices) == [7, 6, 4, -1]


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_beside_a_framework(library):
    module = pytest.importorskip(library)
    x, where = getattr(module, "numpy", module).asarray(X), masked([True, None, True, True])

    def best(x):
        return dtopk.topk(x, 1, where=where).indices

    assert best(x).tolist() == [3]
    assert library == "torch" or module.jit(best)(x).tolist() == [3]
    assert dtopk.group_topk(x, 1, masked([0, None, 1, 1])).indices.tolist() == [[0], [3]]
    assert dtopk.take_along_axis(x, masked([3, None]), fill_value=0).tolist() == [3, 0]
    assert dtopk.merge([(x, masked([4, None, 6, 7]))], 1).indices.tolist() == [7]
    with pytest.raises(TypeError, match="cannot hold missing entries"):
        dtopk.take_along_axis(x, masked([3, None]))
