"""Every numeric variable of public netCDF files ranks as the netCDF4 library's reading of it."""

import os
from pathlib import Path

import dask
import netCDF4
import numpy as np
import pytest

import dtopk
from tests.io.reading import read


def public_files():
    if folder := os.environ.get("REAL_FILES"):
        yield from sorted(Path(folder).resolve().glob("*.nc"))
    try:
        import iris_sample_data
    except ImportError:
        return
    yield from sorted(Path(iris_sample_data.path).rglob("*.nc"))


def variables_of(group):
    for name, variable in group.variables.items():
        if variable.ndim and np.dtype(variable.dtype).kind in "iuf":
            yield f"{group.path}/{name}".strip("/"), np.ma.masked_invalid(variable[:])
    for inner in group.groups.values():
        yield from variables_of(inner)


@pytest.mark.parametrize("path", list(public_files()), ids=lambda path: path.name)
def test_every_numeric_variable(path, record_property):
    with netCDF4.Dataset(path) as file:
        variables = dict(variables_of(file))
    for key, expected in variables.items():
        with dask.config.set({"dtopk.chunk-size": "1 MiB"}):
            found = read(path, key)
        assert found.shape == expected.shape, key
        numbers, missing = expected.data.ravel(), np.ma.getmaskarray(expected).ravel()
        numbers = np.where(missing, 0, numbers)
        order = np.lexsort((~np.signbit(numbers), numbers, missing))  # -0.0 is below 0.0
        _, indices = dtopk.topk(found, found.size, axis=None, largest=False)
        np.testing.assert_array_equal(indices, order, key)
        if found.dtype.kind not in "mM":
            np.testing.assert_allclose(np.ma.masked_invalid(found), expected, 1e-6, err_msg=key)
    record_property("variables", len(variables))
