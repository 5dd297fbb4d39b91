"""Columns whose order is not that of their NumPy array: ordered categories, and zoned dates."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtopk.arrays import Array, TopK, is_array, is_dask
from dtopk.core.containers import class_names, in_memory, masked


def rankable(x: Any) -> tuple[Any, Array | None]:
    """`x` with zoned dates in UTC and ordered categories as their codes, and those categories."""
    if is_array(x):
        return x, None
    kinds = class_names(x.__class__)
    if kinds[0].startswith("pyarrow."):
        types = x.schema.types if hasattr(x, "schema") else [getattr(x, "type", None)]
        if any(map(_is_ordered, types)):
            return rankable(x.to_pandas())
    if "xarray.DataArray" in kinds and x.ndim == 1 and x.dtype.kind == "O" and not x.chunks:
        return rankable(x.to_pandas())
    if kinds[0].startswith("pandas.") and _is_ordered_in_arrow(getattr(x, "dtype", None)):
        return rankable(sys.modules["pyarrow"].array(x))
    if "pandas.Index" in kinds or "pandas.ExtensionArray" in kinds:
        return rankable(sys.modules["pandas"].Series(x)) if _needs_ranks(x.dtype) else (x, None)
    if not {"pandas.NDFrame", "dask.FrameBase"}.intersection(kinds):
        return x, None
    if not any(map(_needs_ranks, _dtypes(x))):
        return x, None
    lazy, ordered = "dask.FrameBase" in kinds, any(map(_is_ordered, _dtypes(x)))
    if lazy and ordered:
        x = with_known_categories(x, list(x.columns) if x.ndim == 2 else [])
    dtype, *others = _dtypes(x)
    if ordered and others:
        raise TypeError("ordered categories can be compared only with the same categories")
    categories = in_memory(dtype.categories) if ordered else None
    return x.map_partitions(_ranks) if lazy else _ranks(x), categories


def refuse_magnitudes(categories: Array | None, request: Any) -> None:
    """Their codes would be ranked, which say nothing about the size of a category."""
    if categories is not None and getattr(request, "by_magnitude", False):
        raise TypeError("by_magnitude needs numbers or durations, but got ordered categories")


def with_known_categories(x: Any, names: Sequence[Any]) -> Any:
    """A Dask Series, or DataFrame with columns `names`, whose partitions share their categories.

    Those are as `x.compute()` would have them. Dask's own `categorize` would sort them.
    """
    if x.ndim == 2:
        x = x.copy()
        for name in names:
            x[name] = with_known_categories(x[name], [])
        return x
    if x.dtype != "category" or x.cat.known:
        return x
    dtype = x.map_partitions(lambda part: part.iloc[:1].copy(), meta=x._meta).compute().dtype
    return x.cat.set_categories(dtype.categories, ordered=dtype.ordered)


def rankable_together(parts: Sequence[Any]) -> tuple[list[Any], Array | None]:
    """`rankable` of arrays that compete with each other, and so must have one order."""
    ranked, (first, *others) = zip(*map(rankable, parts), strict=True)
    if not all(np.array_equal(first, other) for other in others):
        raise TypeError("ordered categories can be compared only with the same categories")
    return list(ranked), first


def as_categories(result: TopK, categories: Array | None) -> TopK:
    """Turns the codes among the winners of what `rankable` gave back into categories."""
    if categories is None:
        return result
    if not is_dask(result.values):
        return TopK(_decoded(*result, categories), result.indices)
    meta = np.ma.empty((0,) * result.values.ndim, categories.dtype)
    values = result.values.map_blocks(_decoded, result.indices, categories=categories, meta=meta)
    return TopK(values, result.indices)


def _decoded(codes: Array, indices: Array, categories: Array) -> Array:
    absent = np.ma.getmaskarray(codes) | (indices < 0)
    values = np.zeros(codes.shape, categories.dtype)
    values[~absent] = categories[np.asarray(codes)[~absent]]
    return masked(values, absent)


def _ranks(x: Any) -> Any:
    if x.ndim == 2:
        return sys.modules["pandas"].concat([_ranks(column) for _, column in x.items()], axis=1)
    if _is_ordered(x.dtype):
        return x.cat.codes.astype("Int32").mask(x.isna()).rename(x.name)
    return x.dt.tz_convert(None) if _needs_ranks(x.dtype) else x


def _dtypes(x: Any) -> set[Any]:
    return set(x.dtypes) if x.ndim == 2 else {x.dtype}


def _is_ordered(dtype: Any) -> bool:
    return bool(getattr(dtype, "ordered", False))


def _is_ordered_in_arrow(dtype: Any) -> bool:
    return _is_ordered(getattr(dtype, "pyarrow_dtype", None))


def _needs_ranks(dtype: Any) -> bool:
    return _is_ordered(dtype) or getattr(dtype, "tz", None) is not None
