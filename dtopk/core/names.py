"""Matches labelled arguments by name. Arrays that have no names are matched by position."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from dtopk.core import checks
from dtopk.core.containers import class_names


class NamedAxis(NamedTuple):
    dim: Hashable = None
    labels: Any = None


def axes_of(x: Any) -> list[NamedAxis]:
    """The names on the axes of an xarray or a table. Any other array gives an empty list."""
    for kind in class_names(x.__class__):
        match kind:
            case "xarray.DataArray" | "xarray.Variable":
                return [NamedAxis(dim, getattr(x, "indexes", {}).get(dim)) for dim in x.dims]
            case "pandas.Series" | "pandas.DataFrame":
                return [NamedAxis(None, labels) for labels in x.axes]
            case "dask.DataFrame" | "polars.DataFrame":
                return [NamedAxis(), NamedAxis(None, x.columns)]
            case "pyarrow.Table" | "pyarrow.RecordBatch":
                return [NamedAxis(), NamedAxis(None, x.column_names)]
    return []


def batch_axes_of(x: Any, axis: checks.Axis, answer: bool = False) -> list[NamedAxis]:
    """The axes of `x` without `axis`. With `answer`, an unnamed one stands where winners go."""
    if not (named := axes_of(x)):
        return []
    batch = [own for a, own in enumerate(named) if a not in checks.axes(axis, len(named))]
    if answer:
        batch.insert(checks.result_axis(axis, len(named)), NamedAxis())
    return batch


def matched(name: str, value: Any, wanted: Sequence[NamedAxis]) -> Any:
    """The argument `name`, with its dimensions in the order of `wanted`, to which it broadcasts.

    Raises where matching by position would still contradict the names.
    """
    if not wanted or not (own := axes_of(value)):
        return value
    dims = [axis.dim for axis in wanted]
    if None not in dims and all(axis.dim in dims for axis in own):
        own = [NamedAxis(dim, dict(own).get(dim)) for dim in dims]
        value = getattr(value, "variable", value).set_dims(dims)
    check_alike(name, own, wanted, "the array that it goes with")
    return value


def check_alike(
    name: str, own: Sequence[NamedAxis], wanted: Sequence[NamedAxis], other: str
) -> None:
    """Raises where matching the last axes by position would contradict their names."""
    dims = [axis.dim for axis in wanted]
    for ours, theirs in zip(reversed(own), reversed(wanted), strict=False):
        if ours.dim not in (None, theirs.dim) and ours.dim in dims:
            raise ValueError(
                f"{name} has the dimension {ours.dim!r} in another place than {other}; transpose it"
            )
        if _disagree(ours.labels, theirs.labels):
            raise ValueError(
                f"{name} has its labels or columns in another order than {other}; "
                "reorder it, or pass a plain array to match by position"
            )


def _disagree(ours: Any, theirs: Any) -> bool:
    """Whether some label stands at two positions. Labels that are not shared say nothing."""
    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    if not (hasattr(ours, "isin") and hasattr(theirs, "isin")):  # a table's few columns
        return any(a != b and a in theirs for a, b in zip(ours, theirs, strict=True))
    if ours.equals(theirs):
        return False
    moved = ours.to_numpy() != theirs.to_numpy()
    shared = ours[moved].isin(theirs[moved])
    # pandas' default labels only count the rows, and so overlap with any others by chance.
    counts = any("pandas.RangeIndex" in class_names(x.__class__) for x in (ours, theirs))
    return bool(shared.size and shared.all() if counts else shared.any())
