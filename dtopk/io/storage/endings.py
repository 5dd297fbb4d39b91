"""What the name of a file, or the names in a folder, say about its format."""

from pathlib import PurePosixPath

from dtopk.io.storage.paths import Place

VECTOR_FORMATS = ("fvecs", "ivecs", "bvecs", "fbin", "f16bin", "ibin", "u8bin", "i8bin")
ENDINGS = {
    "npy": (".npy",),
    "npz": (".npz",),
    "zarr": (".zarr",),
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5", ".h5ad"),
    "netcdf": (".nc", ".nc3", ".nc4", ".cdf"),
    "parquet": (".parquet", ".pq", ".parq"),
    "safetensors": (".safetensors",),
} | {name: (f".{name}",) for name in VECTOR_FORMATS}
FORMATS = tuple(ENDINGS)
_BY_ENDING = {ending: name for name, endings in ENDINGS.items() for ending in endings}
_ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")


def format_by_ending(path: str) -> str | None:
    name = path.partition("::")[0].partition("?")[0] if "://" in path else path
    return _BY_ENDING.get(PurePosixPath(name).suffix.lower())


def zarr_metadata(place: Place) -> Place | None:
    """The file that makes a folder a Zarr store, if it is one."""
    for name in _ZARR_METADATA:
        try:
            (place / name).size()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError:
            if place.is_remote:  # as a server may answer for any name that it does not have
                continue
            raise
        return place / name
    return None
