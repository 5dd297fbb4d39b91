"""The formats of outputs, by their endings."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

import numpy as np

from dtopk.arrays import has_masked_entries
from dtopk.core.missing import exceeds_float64
from dtopk.io.storage.paths import is_url
from dtopk.jobs.outputs.contents import Contents, filled
from dtopk.jobs.outputs.netcdf import write_netcdf
from dtopk.jobs.outputs.tables import write_csv, write_parquet
from dtopk.jobs.spec import Result


class Format(NamedTuple):
    write: Callable[[Path, Contents, Result], None] | None  # None for a store, filled in blocks
    library: str | None = None  # an optional one, which the extra named like the ending installs
    check: Callable[[Contents], object] = lambda contents: None  # raises what `write` would


def write_npz(path: Path, contents: Contents, result: Result) -> None:
    """It has no labels, and no attribute that could name a blank."""
    spec, arrays, lost = contents.spec, {}, np.False_
    for output, array in zip(spec.outputs, result, strict=True):
        if has_masked_entries(array) and array.dtype.kind in "iu" and array.itemsize == 8:
            if exceeds_float64(array):  # then NaN is no choice, and the entry becomes padding
                lost = lost | array.mask
            else:
                array = array.astype(np.float64)
        arrays[output.name] = filled(output.name, array)
    for output in spec.outputs:
        if output.is_position and lost.any():
            arrays[output.name] = np.where(lost, -1, arrays[output.name])
    arrays = {name: array.transpose(spec.output_axes) for name, array in arrays.items()}
    # `numpy.savez` would take a column named "file" for its own argument.
    with ZipFile(path, "w") as archive:
        for name, array in (arrays | contents.extras(result)).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


FORMATS = {
    ".zarr": Format(None),
    ".npz": Format(write_npz),
    ".nc": Format(write_netcdf, check=lambda contents: (contents.fields(), contents.frame())),
    ".parquet": Format(write_parquet, "pyarrow"),
    ".csv": Format(write_csv),
}


def format_of(name: str) -> Format:
    """The format that the output `name` asks for, if that can be written."""
    ending, (*others, last) = Path(name).suffix.lower(), FORMATS
    if not (found := FORMATS.get(ending)):
        raise ValueError(
            f"cannot write {name}: an output must end in {', '.join(others)} or {last}"
        )
    if "::" in name and is_url(name):
        raise ValueError(
            f"cannot write {name}: an output's URL cannot chain file systems with '::'"
        )
    if is_url(name) and found.write:
        raise ValueError(f"cannot write {name}: only a .zarr can be written to a URL")
    if found.library and not find_spec(found.library):
        remedy = f"pip install 'dtopk[{ending[1:]}]'"
        raise ImportError(f"cannot write {name} without {found.library}: {remedy}")
    return found
