"""A `.nc` output."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dtopk.core.boxes import whole
from dtopk.core.missing import BLANK_ATTRIBUTE
from dtopk.jobs.outputs.contents import Contents, as_json
from dtopk.jobs.outputs.tables import widened
from dtopk.jobs.spec import Result


def write_netcdf(path: Path, contents: Contents, result: Result) -> None:
    import xarray as xr  # which loads slower than most jobs run

    from dtopk.labelled.dates import savable

    dataset, fields = contents.frame(), contents.fields()
    for name, array in contents.encoder(whole(contents.spec.batch))(result).items():
        attributes = fields[name].attributes | contents.declare_blank(name, [array])
        dataset[name] = savable(xr.Variable(contents.dims, widened(array), attributes))
    for key, variable in list(dataset.variables.items()):
        if variable.dtype == object and not variable.size:  # xarray would take it for floats
            dataset[key] = variable.astype(str)
    dataset.attrs = _for_netcdf(dataset.attrs)
    for variable in dataset.variables.values():
        variable.attrs = _for_netcdf(variable.attrs)
        _keep_unmasked(variable)
    # `to_netcdf` would load all of `distributed`, only to ask it which lock to use.
    with xr.backends.NetCDF4DataStore.open(path, "w", lock=False) as file:
        dataset.dump_to_store(file)


def _keep_unmasked(variable: Any) -> None:
    """netCDF masks one default number of each type, such as 65535, unless told of another."""
    from netCDF4 import default_fillvals

    dtype = variable.dtype
    if dtype.kind not in "iu" or {"_FillValue", BLANK_ATTRIBUTE} & variable.attrs.keys():
        return
    if default_fillvals[dtype.str[1:]] not in variable.values:
        return
    if dtype.itemsize < 8:  # the default of a wider type is out of this one's range
        variable.encoding["dtype"] = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
    else:
        near = np.iinfo(dtype).max - np.arange(variable.size + 1, dtype=dtype)
        variable.encoding["_FillValue"] = np.setdiff1d(near, variable.values)[-1]


def _for_netcdf(attributes: Mapping[Any, Any]) -> dict[Any, Any]:
    """Of what Zarr and HDF5 allow, netCDF has only text, numbers and flat lists of either."""

    def fits(value: Any) -> bool:
        items = value if isinstance(value, list | tuple) or np.ndim(value) else [value]
        if any(isinstance(item, list | tuple | np.ndarray) for item in items):
            return False
        kinds = {np.asarray(item).dtype.kind for item in items}
        return kinds <= set("iuf") or kinds <= set("SU")

    return {
        name: value if fits(value) else json.dumps(as_json(value))
        for name, value in attributes.items()
    }
