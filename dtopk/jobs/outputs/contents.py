"""What an output holds: a reduction's bare outputs, or those with their labels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dtopk.arrays import Array, has_masked_entries
from dtopk.core.boxes import Box
from dtopk.core.missing import BLANK_ATTRIBUTE, blank_for, exceeds_float64
from dtopk.jobs.spec import Result, Spec
from dtopk.reductions.base import Output

if TYPE_CHECKING:
    import xarray as xr
    import zarr

_SINGULARS = {"values": "value", "indices": "index"}  # a line of a table has one of each


class Field(NamedTuple):
    """An array of an output, of the result's shape."""

    dtype: np.dtype[Any]
    attributes: dict[str, Any]
    fill_value: Any = None  # what a store reads as where it has not been written


class Column(NamedTuple):
    """A column of a table. Its arrays broadcast to the result, and masked entries are missing."""

    entries: Array
    labels: Array | None = None  # if given, the entries are places in these, which may be Arrow's


class Contents(ABC):
    dims: list[str]

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.shape = spec.spliced(spec.batch, spec.answer)

    @property
    def names(self) -> list[str]:
        return list(self.fields())

    @property
    @abstractmethod
    def reserved(self) -> set[str]:
        """The names that it uses, in any kind of output."""

    @abstractmethod
    def fields(self) -> dict[str, Field]: ...

    @abstractmethod
    def encoder(self, rows: Box) -> Callable[[Result], dict[str, Array]]:
        """Turns the result for `rows` into its fields, on whichever worker has it."""

    @abstractmethod
    def columns(self, result: Result, as_text: bool) -> dict[str, Column]:
        """The result for the first rows, or for all, as a table."""

    @abstractmethod
    def frame(self) -> "xr.Dataset":
        """All that an output holds besides the fields."""

    @property
    @abstractmethod
    def blanks(self) -> Mapping[str, Any]:
        """The number for a missing entry, of each field that may have one but has no NaN."""

    @property
    def verbatim(self) -> Mapping[str, str]:
        """The field that holds an output just as the reduction gave it, for those that have one."""
        return {out.name: out.name for out in self.spec.outputs if out.name not in self.blanks}

    @property
    def hides_missing(self) -> bool:
        """Whether a winner may be missing, and the output then does not say where it was."""
        return False

    def extras(self, result: Result) -> dict[str, Array]:
        """What a `.npz` holds besides the reduction's outputs."""
        return {}

    def declare_blank(self, name: str, pieces: Iterable[Array]) -> dict[str, Any]:
        """The attribute that names a field's blank, if it has one among its `pieces`.

        It is left out where it can be, since a `_FillValue` makes xarray turn integers into floats.
        """
        blank, is_used, is_wide = self.blanks.get(name), False, False
        for piece in pieces if isinstance(blank, np.integer) else ():
            is_used |= bool((piece == blank).any())
            is_wide |= exceeds_float64(piece[piece != blank])
        return {BLANK_ATTRIBUTE if is_wide else "_FillValue": blank} if is_used else {}

    def begin_store(self, path: Path) -> None:
        """Writes what a store holds besides the fields."""
        from zarr.storage import LocalStore

        frame = self.frame()
        frame.attrs = as_json(frame.attrs)
        for variable in frame.variables.values():
            variable.attrs = as_json(variable.attrs)
        # xarray would hand a path to Zarr as text, which takes that for a URL.
        frame.to_zarr(LocalStore(path), zarr_format=3, consolidated=False)

    def end_store(self, group: "zarr.Group") -> None:
        """Does what needs all blocks to be there."""
        for name in self.blanks:
            array: Any = group[name]
            pieces = (array.blocks[block] for block in np.ndindex(array.cdata_shape))
            if attributes := self.declare_blank(name, pieces):
                array.attrs.update(as_json(attributes))

    def _blank_of(self, output: Output) -> Any:
        """A number that the input's own files reserve lets the integers keep their dtype."""
        first, *others = (set(s.decoding.gaps) for s in self.spec.inputs[0].shards)
        reserved = sorted(first.intersection(*others))
        is_own = output.dtype == self.spec.inputs[0].dtype and output.dtype.kind in "iu"
        if reserved and is_own and output.dtype.itemsize < 8:
            return np.asarray(reserved[0][0]).astype(output.dtype)[()]
        return blank_for(output.dtype)

    def _field(self, name: str, output: Output, attributes: dict[str, Any]) -> Field:
        if (blank := self.blanks.get(name)) is None:
            return Field(output.dtype, attributes, -1 if output.is_position else None)
        return Field(blank.dtype, attributes, blank)


class Bare(Contents):
    """`answer_axis` names the last axis of a row's answer in tables, and `labels` its entries."""

    def __init__(self, spec: Spec, answer_axis: str = "rank", labels: Array = None) -> None:
        super().__init__(spec)
        self.dims = [f"dim_{axis}" for axis in range(len(self.shape))]
        self._answer_axis, self._labels = answer_axis, labels

    @property
    def reserved(self) -> set[str]:
        names = [output.name for output in self.spec.outputs]
        return {
            "row",
            self._answer_axis,
            *self.dims,
            *names,
            *(_SINGULARS.get(n, n) for n in names),
        }

    @cached_property
    def blanks(self) -> dict[str, Any]:
        """One that would turn integers into floats is used only if the input needs it."""
        return {
            out.name: blank
            for out in self.spec.outputs
            if out.is_masked
            if (blank := self._blank_of(out)).dtype == out.dtype
            or any(shard.has_masked() for shard in self.spec.inputs[0].shards)
        }

    def fields(self) -> dict[str, Field]:
        return {out.name: self._field(out.name, out, {}) for out in self.spec.outputs}

    def encoder(self, rows: Box) -> Callable[[Result], dict[str, Array]]:
        return partial(encoded, self.names, self.blanks, self.spec.output_axes)

    def columns(self, result: Result, as_text: bool) -> dict[str, Column]:
        columns = {"row": Column(row_numbers(self.spec, result[0].shape))}
        if self.spec.answer:
            columns[self._answer_axis] = Column(np.arange(result[0].shape[-1]), self._labels)
        pairs = zip(self.spec.outputs, result, strict=True)
        for output, array in sorted(pairs, key=lambda pair: not pair[0].is_position):
            columns[_SINGULARS.get(output.name, output.name)] = Column(array)
        return columns

    def frame(self) -> "xr.Dataset":
        import xarray as xr

        return xr.Dataset()

    def begin_store(self, path: Path) -> None:
        """There is no frame, and so no need to load xarray."""


def row_numbers(spec: Spec, shape: tuple[int, ...]) -> Array:
    """Counts through a result of `shape` in C order, except along the last axis of its answer."""
    if spec.answer:
        shape = (*shape[:-1], min(shape[-1], 1))
    return np.arange(math.prod(shape)).reshape(shape)


def encoded(
    names: Iterable[str], blanks: Mapping[str, Any], axes: tuple[int, ...], arrays: Iterable[Array]
) -> dict[str, Array]:
    """Fields without masks, and with their axes in the order of an output."""
    pairs = zip(names, arrays, strict=True)
    return {name: filled(name, array, blanks.get(name)).transpose(axes) for name, array in pairs}


def filled(name: str, array: Array, blank: Any = None) -> Array:
    """`array` in the dtype of `blank`, which takes the place of its masked entries."""
    if blank is None and not has_masked_entries(array):
        return np.asarray(array)
    blank = blank_for(array.dtype) if blank is None else blank
    data, absent = np.asarray(array).astype(blank.dtype), np.ma.getmaskarray(array)
    if ((data == blank) & ~absent).any():
        raise ValueError(
            f"{name} holds {blank}, which this output needs to stand for a missing entry; "
            "write a .parquet instead"
        )
    data[absent] = blank
    return data


def as_json(value: Any) -> Any:
    """Attributes as Zarr takes them."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, str | int | float) else str(value)
