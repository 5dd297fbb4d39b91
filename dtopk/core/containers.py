"""The arrays inside other libraries' containers, taken so that a wrapper never changes who wins.

`numpy.asarray` would drop a mask, round integers that have nulls, and load a lazy container whole.
Containers are known by their classes' names, so that no library is imported for their sake.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from dtopk.arrays import has_masked_entries, is_array

_ONE_VARIABLE = "pass one of its variables, as in x[name]"
_A_FILE = "open the file with dtopk.read_array"
_REMEDIES = {
    "builtins.dict": "pass list(x.values())",
    "builtins.str": _A_FILE,
    "cudf.Frame": "pass x.to_cupy()",
    "dask.Bag": "pass x.to_dataframe()",
    "dask.Delayed": "make an array of it with dask.array.from_delayed",
    "h5py.Group": _ONE_VARIABLE,
    "netCDF4.Dataset": _ONE_VARIABLE,
    "numpy.NpzFile": _ONE_VARIABLE,
    "pandas.GroupBy": "pass the values and the groups' numbers to dtopk.group_topk",
    "pathlib.PurePath": _A_FILE,
    "polars.LazyFrame": "pass x.collect()",
    "sparse.SparseArray": "pass x.to_scipy_sparse() to rank its stored entries, or x.todense()",
    "xarray.DataTree": _ONE_VARIABLE,
    "xarray.Dataset": _ONE_VARIABLE,
    "zarr.Group": _ONE_VARIABLE,
}


def as_array(x: Any) -> Any:
    return x if is_array(x) else in_memory(x)


def in_memory(x: Any) -> Any:
    """The array in the container `x`. It is masked if `x` has missing entries that NaN is not."""
    return _reader_for(x.__class__)(x)


def lazily(x: Any, sized: bool = False) -> Any:
    """The Dask array in `x`, if that is a lazy container, and otherwise `x` itself.

    `sized` has the lengths of a Dask table's partitions found out, which takes a pass over it. So
    does a dtype that Dask may have guessed wrong: integers turn into floats where they get gaps.
    """
    reader = _reader_for(x.__class__)
    if reader is _labelled and _is_dask_array(x.data):
        return x.data
    if reader is _partitioned:
        array = x.map_partitions(in_memory, meta=np.asarray(in_memory(x._meta)))
        return _as_it_is(array) if sized or array.dtype != np.float64 else array
    return x


def settled(results: Sequence[Any], *inputs: Any) -> Sequence[Any]:
    """`results`, computed together if they are lazy only because `lazily` opened an input."""
    if not _is_dask_array(results[0]) or any(map(_is_dask_array, inputs)):
        return results
    computed: Sequence[Any] = sys.modules["dask"].compute(*results)
    return computed


def _as_it_is(array: Any) -> Any:
    """The array of a Dask table, with the true lengths and the common dtype of its chunks."""
    dask = sys.modules["dask"]
    measure = dask.delayed(lambda chunk: (len(chunk), chunk.dtype))
    found = dask.compute(*map(measure, array.to_delayed().ravel()))
    dtype = np.result_type(*{dtype for length, dtype in found if length} or [array.dtype])
    chunks = tuple(length for length, _ in found), *array.chunks[1:]
    meta = array._meta.astype(dtype)
    return array.map_blocks(lambda chunk: chunk.astype(dtype, copy=False), chunks=chunks, meta=meta)


def _any(x: Any) -> Any:
    array = np.asanyarray(x)  # which keeps the mask of a netCDF4 variable
    if array.ndim == 0 and array.dtype == object:
        if isinstance(x, int):
            raise ValueError(f"the integer {x} does not fit 64 bits")
        raise _refusal(x, "make an array of it, such as numpy.array(list(x))")
    return array if has_masked_entries(array) else np.asarray(array)


def _sequence(x: Sequence[Any]) -> Any:
    if not x or np.isscalar(x[0]) or isinstance(x[0], list | tuple):
        return _unrounded(x)
    rows = [in_memory(row) if hasattr(row, "__array__") else row for row in x]
    return np.ma.stack(rows) if any(map(has_masked_entries, rows)) else np.asarray(rows)


def _unrounded(x: Sequence[Any]) -> Any:
    """NumPy makes floats of integers that have no dtype in common, or that stand beside a float."""
    array = np.asarray(x)
    if array.dtype == np.float64 and (large := np.abs(array) >= 2**53).any():
        for entry in np.array(x, object)[large]:
            if isinstance(entry, int | np.integer) and int(entry) != int(float(entry)):
                raise _refusal(x, f"float64 would round its {entry}; pass entries of one dtype")
    return array


def _labelled(x: Any) -> Any:
    return x.data if "cupy.ndarray" in class_names(x.data.__class__) else in_memory(x.data)


def _partitioned(x: Any) -> Any:
    return in_memory(x.compute())


def _pandas_column(x: Any) -> Any:
    categories = getattr(x.dtype, "categories", None)
    if categories is not None and categories.size and categories.dtype.kind in "biu":
        codes = np.asarray(getattr(x, "cat", x).codes)
        return masked(in_memory(categories)[codes], codes < 0)
    dtype = getattr(x.dtype, "numpy_dtype", None)  # which nullable and Arrow dtypes have
    if dtype is not None and dtype.kind in "mM" and hasattr(x.dtype, "pyarrow_dtype"):
        return np.asarray(sys.modules["pyarrow"].array(x))
    if dtype is None or dtype.kind not in "biu":
        return np.asarray(x)
    return masked(x.to_numpy(dtype, na_value=dtype.type(0).item()), x.isna())


def _arrow_column(x: Any) -> Any:
    types = sys.modules["pyarrow"].types
    if types.is_dictionary(x.type):
        x = x.cast(x.type.value_type)
    if x.null_count and (types.is_integer(x.type) or types.is_boolean(x.type)):
        return masked(x.fill_null(0 if types.is_integer(x.type) else False), x.is_null())
    return np.asarray(x)


def _polars_column(x: Any) -> Any:
    if x.null_count() and (x.dtype.is_integer() or x.dtype == sys.modules["polars"].Boolean):
        return masked(x.fill_null(strategy="zero"), x.is_null())
    return np.asarray(x)


def _pandas_table(x: Any) -> Any:
    if all(isinstance(dtype, np.dtype) for dtype in x.dtypes) and len(set(x.dtypes)) == 1:
        return np.asarray(x)  # without a copy
    return _side_by_side(x, list(x.items()))


def _arrow_table(x: Any) -> Any:
    return _side_by_side(x, list(zip(x.column_names, x.columns, strict=True)))


def _polars_table(x: Any) -> Any:
    return _side_by_side(x, [(column.name, column) for column in x.get_columns()])


def _side_by_side(table: Any, named: Sequence[tuple[Any, Any]]) -> Any:
    columns = [in_memory(column) for _, column in named]
    kinds = {column.dtype.kind for column in columns}
    if not kinds or not (kinds <= set("biuf") or kinds in ({"m"}, {"M"})):
        return np.asarray(table)
    common = np.result_type(*{column.dtype for column in columns})
    for (name, _), column in zip(named, columns, strict=True):
        if common.kind == "f" and column.dtype.kind in "iu" and column.itemsize == 8:
            with np.errstate(invalid="ignore"):
                if (column.astype(common).astype(column.dtype) != column).any():
                    raise _refusal(
                        table,
                        f"its columns have only {common} in common, which cannot hold the "
                        f"integers of {name!r}; pass columns of one dtype",
                    )
    return (np.ma if any(map(has_masked_entries, columns)) else np).stack(columns).T


_READERS: dict[str, Callable[[Any], Any]] = {
    "builtins.list": _sequence,
    "builtins.tuple": _sequence,
    "dask.DataFrame": _partitioned,
    "dask.Series": _partitioned,
    "pandas.DataFrame": _pandas_table,
    "pandas.ExtensionArray": _pandas_column,
    "pandas.Index": _pandas_column,
    "pandas.Series": _pandas_column,
    "polars.DataFrame": _polars_table,
    "polars.Series": _polars_column,
    "pyarrow.Array": _arrow_column,
    "pyarrow.ChunkedArray": _arrow_column,
    "pyarrow.RecordBatch": _arrow_table,
    "pyarrow.Table": _arrow_table,
    "xarray.DataArray": _labelled,
    "xarray.Variable": _labelled,
}


@cache
def _reader_for(kind: type) -> Callable[[Any], Any]:
    for name in class_names(kind):
        if name in _READERS:
            return _READERS[name]
        if name in _REMEDIES:
            return _refuse
    return _any


def _refuse(x: Any) -> Any:
    raise _refusal(
        x, next(_REMEDIES[name] for name in class_names(x.__class__) if name in _REMEDIES)
    )


def _refusal(x: Any, remedy: str) -> TypeError:
    name = class_names(x.__class__)[0].removeprefix("builtins.")
    return TypeError(f"cannot take a {name} as an array: {remedy}")


@cache
def class_names(kind: type) -> list[str]:
    """Those of `kind` and its bases, each after that of its library."""
    return [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__]


def _is_dask_array(x: Any) -> bool:
    return "dask.Array" in class_names(x.__class__)


def masked(values: Any, missing: Any) -> Any:
    values, missing = np.asarray(values), np.asarray(missing)
    return np.ma.masked_array(values, missing) if missing.any() else values
