"""Contents with an axis for the groups of a column: `--groupby` without `--dim`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dtopk.arrays import Array
from dtopk.jobs.outputs import cells
from dtopk.jobs.outputs.contents import Bare, Column, Contents, row_numbers
from dtopk.jobs.outputs.encoding import field_for, for_npz, for_store, for_table
from dtopk.jobs.outputs.tables import widened
from dtopk.jobs.spec import Result, Spec

if TYPE_CHECKING:
    import xarray as xr


class Grouped(Bare):
    """The groups' `keys` label an axis of the result, which is called `name`."""

    def __init__(self, spec: Spec, name: str, keys: Any, about: Mapping[str, Any]) -> None:
        super().__init__(spec)
        self._others = super().reserved - (set() if spec.batch else {"row"})
        if name in self._others:
            raise ValueError(f"cannot group by {name!r}: the result already uses that name")
        self.dims[spec.axis] = self._name = name
        self._keys, self._attributes = keys, dict(about)

    @property
    def reserved(self) -> set[str]:
        return self._others | {self._name}

    def columns(self, result: Result, as_text: bool) -> dict[str, Column]:
        columns, (*batch, groups, _) = super().columns(result, as_text), result[0].shape
        del columns["row"]
        rows = {"row": Column(row_numbers(self.spec, (*batch, 1, 1)))} if batch else {}
        keys = for_table(np.arange(groups)[:, None], self._keys, self._attributes, as_text)
        return rows | {self._name: keys} | columns

    def extras(self, result: Result) -> dict[str, Array]:
        return {self._name: for_npz(self._name, cells.as_numpy(self._keys))}

    def frame(self) -> "xr.Dataset":
        import xarray as xr

        keys = cells.as_numpy(self._keys)
        field = field_for(self._name, keys.dtype, self._attributes, has_gaps=False)
        stored = widened(for_store(self._name, keys, field))
        return xr.Dataset(coords={self._name: (self._name, stored, field.attributes)})

    def begin_store(self, path: Path) -> None:
        Contents.begin_store(self, path)
