"""What an output holds: bare values and indices, or a result with its labels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dtopk.arrays import Array, TopK
from dtopk.core.boxes import Box
from dtopk.jobs.spec import Question
from dtopk.jobs.tables import Column

if TYPE_CHECKING:
    import xarray as xr
    import zarr


class Field(NamedTuple):
    """An array with an entry for each winner."""

    dtype: np.dtype[Any]
    attributes: dict[str, Any]
    fill_value: Any = None  # what a store reads as where it has not been written


class Contents(ABC):
    dims: list[str]

    def __init__(self, question: Question) -> None:
        self.question = question
        self.shape = question.spliced(question.batch, question.answer)

    @property
    def names(self) -> list[str]:
        return list(self.fields())

    @abstractmethod
    def fields(self) -> dict[str, Field]: ...

    @abstractmethod
    def encoder(self, rows: Box) -> Callable[[TopK], dict[str, Array]]:
        """Turns the result for `rows` into its fields, on whichever worker has it."""

    @abstractmethod
    def columns(self, result: TopK, rows: Box, as_text: bool) -> dict[str, Column]:
        """The result for `rows` as a table."""

    @abstractmethod
    def frame(self) -> "xr.Dataset":
        """All that an output holds besides the fields."""

    def mend(self, name: str, array: Array, attributes: Any) -> None:
        """Does to a whole field and its attributes what cannot be done block by block."""
        return

    def begin_store(self, path: Path) -> None:
        """Writes what a store holds besides the fields."""
        return

    def end_store(self, group: "zarr.Group") -> None:
        """Does what needs all blocks to be there."""
        return


class Bare(Contents):
    def __init__(self, question: Question) -> None:
        super().__init__(question)
        self.dims = [f"dim_{axis}" for axis in range(len(self.shape))]

    def fields(self) -> dict[str, Field]:
        values, indices = Field(self.question.dtype, {}), Field(np.dtype(np.int64), {}, -1)
        return {"values": values, "indices": indices}

    def encoder(self, rows: Box) -> Callable[[TopK], dict[str, Array]]:
        return partial(_bare_fields, self.question.output_axes)

    def columns(self, result: TopK, rows: Box, as_text: bool) -> dict[str, Column]:
        *batch, k = result.indices.shape
        numbers = np.arange(math.prod(batch) if k else 0).reshape(*batch, min(k, 1))
        return {
            "row": Column(numbers),
            "rank": Column(np.arange(k)),
            "index": Column(result.indices),
            "value": Column(np.asarray(result.values)),
        }

    def frame(self) -> "xr.Dataset":
        import xarray as xr

        return xr.Dataset()


def in_output_order(axes: tuple[int, ...], result: TopK) -> TopK:
    return TopK(*(array.transpose(axes) for array in result))


def _bare_fields(axes: tuple[int, ...], result: TopK) -> dict[str, Array]:
    return {name: np.asarray(x) for name, x in in_output_order(axes, result)._asdict().items()}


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
