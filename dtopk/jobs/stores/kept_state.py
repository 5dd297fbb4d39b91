"""The state that a published result keeps, from which `--append` goes on.

It is the reduction's outputs and their residue, before labels and blanks change them. Where a
field holds one as it is, that serves. The others are *hidden* arrays, cut and named like the
fields. They lie inside the folder of the first field, where no reader of Zarr looks.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from dtopk.arrays import Array
from dtopk.core import boxes
from dtopk.core.boxes import Box
from dtopk.jobs.outputs.contents import Contents
from dtopk.jobs.spec import Result, Spec
from dtopk.jobs.stores import layout
from dtopk.jobs.stores.folders import Folder, blamed
from dtopk.reductions.base import Output, Reduction
from dtopk.reductions.logprobs import Logprobs
from dtopk.reductions.ranking import Ranking

# For each output, and for the "mask" of the values: the "array" that holds it, and its "dtype" if
# that is a hidden one.
Index: TypeAlias = dict[str, dict[str, str]]


def _outputs_of(reduction: Reduction) -> tuple[Output, ...]:
    """Those that a store keeps. There are none where nothing can be appended."""
    if isinstance(reduction, Ranking):
        return () if reduction.query.windows else reduction.outputs + reduction.residue
    return reduction.outputs if isinstance(reduction, Logprobs) else ()


def index_for(contents: Contents) -> Index:
    index, folder = {}, f"{contents.names[0]}/state"
    for name, dtype, _, _, is_masked in _outputs_of(contents.spec.reduction):
        if field := contents.verbatim.get(name):
            index[name] = {"array": field}
            continue
        index[name] = {"array": f"{folder}/{name}", "dtype": f"uint{8 * dtype.itemsize}"}
        if is_masked:
            index["mask"] = {"array": f"{folder}/mask", "dtype": "uint8"}
    return index


def hidden_arrays(
    index: Index, arrays: Mapping[str, layout.Metadata]
) -> dict[str, layout.Metadata]:
    """Their metadata follows from that of the `arrays` which readers see."""
    return {
        path: layout.array_like(arrays[path.partition("/")[0]], entry["dtype"])
        for entry in index.values()
        if "dtype" in entry and (path := entry["array"]).partition("/")[0] in arrays
    }


@dataclass(frozen=True)
class KeptState:
    index: Index
    outputs: tuple[Output, ...]  # with the residue
    count: int  # of the outputs without it
    axes: tuple[int, ...]  # transpose a result into an output

    @classmethod
    def of(cls, spec: Spec, index: Index) -> Self:
        outputs = _outputs_of(spec.reduction)
        return cls(index, outputs, len(spec.outputs), spec.output_axes)

    def hidden_blocks(self, result: Result) -> dict[str, Array]:
        arrays = {output.name: array for output, array in zip(self.outputs, result, strict=False)}
        if "mask" in self.index:
            arrays["mask"] = np.ma.getmaskarray(result[0])
        return {
            entry["array"]: np.asarray(arrays[name]).view(entry["dtype"]).transpose(self.axes)
            for name, entry in self.index.items()
            if "dtype" in entry
        }


@dataclass(frozen=True)
class Published:
    """The result in a store, as the tasks that write its successor read it.

    Its boxes and arrays have the answer's axes last.
    """

    folder: Folder
    arrays: dict[str, layout.Metadata]  # the fields and the hidden ones
    state: KeptState

    @property
    def shape(self) -> tuple[int, ...]:
        return self._from_output(self._model["shape"])

    def blocks(self, box: Box) -> Iterator[Box]:
        """The pieces of `box` that each lie in one chunk."""
        steps = self._from_output(layout.chunk_shape(self._model))
        yield from boxes.cut(box, boxes.even_grid(self.shape, steps))

    def result(self, box: Box) -> Result:
        values, *others = (self.output(out.name, box).view(out.dtype) for out in self.state.outputs)
        if "mask" in self.state.index:
            values = np.ma.masked_array(values, self.output("mask", box), fill_value=0)
        return values, *others

    def output(self, name: str, box: Box) -> Array:
        return self.array(self.state.index[name]["array"], box)

    def array(self, name: str, box: Box) -> Array:
        own = tuple(box[axis] for axis in self.state.axes)
        with blamed(self.folder):
            stored = layout.decode(name, self.arrays[name], own, self.folder.read)
        return stored.transpose(np.argsort(self.state.axes)).copy()

    @property
    def _model(self) -> layout.Metadata:
        return self.arrays[self.state.index["values"]["array"]]

    def _from_output(self, sizes: Any) -> tuple[int, ...]:
        return tuple(sizes[self.state.axes.index(axis)] for axis in range(len(self.state.axes)))
