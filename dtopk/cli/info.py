"""`dtopk info`."""

import platform

import click

from dtopk.launch import devices

# Each with the names that it is installed under.
_PACKAGES = {
    **{name: [name] for name in ("dtopk", "numpy", "numba", "dask", "distributed", "zarr")},
    **{name: [name] for name in ("h5py", "netCDF4", "xarray", "pyarrow", "dask-cuda")},
    "cupy": ["cupy-cuda13x", "cupy-cuda12x", "cupy"],
}


@click.command()
def info() -> None:
    """Show versions, GPUs and missing optional packages."""
    from dask.system import CPU_COUNT
    from dask.utils import format_bytes

    rows = [("python", platform.python_version())]
    rows += [(package, _version(names)) for package, names in _PACKAGES.items()]
    rows.append(("CPU", f"{CPU_COUNT} cores, {platform.machine()}"))
    if problem := devices.why_no_gpu():
        rows.append(("GPU", f"none usable: {problem}"))
    else:
        for ordinal in range(devices.gpu_count()):
            gpu = devices.describe_gpu(ordinal)
            rows.append((f"GPU {ordinal}", f"{gpu['name']}, {format_bytes(gpu['memory'])}"))
    for name, found in rows:
        click.echo(f"{name:<12} {found}")


def _version(names: list[str]) -> str:
    from importlib import metadata

    found = (package for name in names for package in metadata.distributions(name=name))
    return next((package.version for package in found), "not installed")
