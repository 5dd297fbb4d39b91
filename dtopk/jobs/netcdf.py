"""A `.nc` output."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from dtopk.arrays import TopK
from dtopk.core.boxes import whole
from dtopk.jobs.contents import Contents, as_json
from dtopk.jobs.tables import widened
from dtopk.labelled.dates import savable


def write_netcdf(path: Path, contents: Contents, result: TopK) -> None:
    dataset, fields = contents.frame(), contents.fields()
    for name, array in contents.encoder(whole(contents.question.batch))(result).items():
        attributes = dict(fields[name].attributes)
        contents.mend(name, array, attributes)
        encoding = {"dtype": str} if array.dtype == object else {}
        dataset[name] = savable(xr.Variable(contents.dims, widened(array), attributes, encoding))
    dataset.attrs = _for_netcdf(dataset.attrs)
    for variable in dataset.variables.values():
        variable.attrs = _for_netcdf(variable.attrs)
    # `to_netcdf` would load all of `distributed`, only to ask it which lock to use.
    with xr.backends.NetCDF4DataStore.open(path, "w", lock=False) as file:
        dataset.dump_to_store(file)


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
