"""`--append`: whether a job's inputs only add shards to an earlier job's, and what that found."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from dtopk.arrays import Array
from dtopk.core import boxes
from dtopk.core.boxes import Box, Grid, whole
from dtopk.core.missing import is_missing
from dtopk.io.inputs import Input
from dtopk.io.sources import fingerprints
from dtopk.io.storage.redaction import redacted
from dtopk.jobs.spec import Result, Spec, positions_along
from dtopk.local.positions import ravel, unravel
from dtopk.reductions.base import State
from dtopk.reductions.ranking import Ranking

if TYPE_CHECKING:
    from dtopk.jobs.stores.kept_state import Published

Shards = Sequence[Mapping[str, Any]]  # as an input describes them


def objection(spec: Spec, described: Sequence[Shards], job: Mapping[str, Any]) -> str | None:
    """Why `spec` is not `job`, which has its options, with more shards at the end."""
    if "recall_target" in job:
        return "the windows of --recall-target depend on the length of the whole row"
    if isinstance(job.get("k"), str):
        return f"-k {job['k']} is a percentage of the whole input"
    if len(recorded := _by_input(spec, job)) != len(spec.inputs):
        return "only one of the two jobs has --exclude"
    for data, old, new in zip(spec.inputs, recorded, described, strict=True):
        if len(old) > 1 and (axis := job.get("concat_axis", 0)) != data.axis:
            return f"its shards were joined along axis {axis}, and are now along axis {data.axis}"
        if problem := _difference(_occupied(old, data), _occupied(new, data)):
            return problem
    shape, reduction = shape_of(spec, job), spec.reduction
    if not isinstance(reduction, Ranking) and any(shape[a] < spec.shape[a] for a in reduction.axes):
        return "its values were computed from whole rows, which the new shards make longer"
    return None


def shape_of(spec: Spec, job: Mapping[str, Any]) -> tuple[int, ...]:
    """That of what the earlier `job` reduced."""
    shapes = []
    for data, old in zip(spec.inputs, _by_input(spec, job), strict=True):
        length = sum(shard["shape"][data.axis] for shard in _occupied(old, data))
        shapes.append((*data.shape[: data.axis], length, *data.shape[data.axis + 1 :]))
    return spec.shape_for(shapes)


def _by_input(spec: Spec, job: Mapping[str, Any]) -> list[Shards]:
    shards = iter(job["inputs"])
    return [list(islice(shards, count)) for count in spec.shard_counts(job)]


def _occupied(shards: Shards, data: Input) -> Shards:
    """An empty shard has no labels, and so no fixed place among the others."""
    return [shard for shard in shards if shard["shape"][data.axis :][:1] != [0]]


def _difference(old: Shards, new: Shards) -> str | None:
    paths = {shard["path"] for shard in new}
    if gone := [path for shard in old if (path := redacted(shard["path"])) not in paths]:
        return f"{gone[0]} is no longer among the inputs, which must list old and new shards"
    for before, now in zip(old, new, strict=False):
        if (path := redacted(before["path"])) != now["path"]:
            return f"{now['path']} comes before {path}, but new shards must follow the old ones"
        if before["dtype"] != now["dtype"]:
            return f"{path} was read as {before['dtype']}, and is now read as {now['dtype']}"
        if not fingerprints.agree(dict(before), dict(now)):
            return f"{path} has changed since the last run"
    return f"{old[-1]['path']} is no longer repeated" if len(old) > len(new) else None


@dataclass(frozen=True)
class Earlier:
    """The `published` result for the corner of `spec`'s input that has the given `shape`."""

    spec: Spec
    published: "Published"
    shape: tuple[int, ...]

    @property
    def share(self) -> float:
        return math.prod(self.shape) / math.prod(self.spec.shape)

    @property
    def row_shape(self) -> list[int]:
        return [self.shape[axis] for axis in self.spec.reduction.axes]

    @property
    def has_whole_rows(self) -> bool:
        return self.row_shape == self._new_row_shape

    @property
    def begins_rows(self) -> bool:
        """Whether its entries come before all new ones in the flattened row."""
        return self.row_shape[1:] == self._new_row_shape[1:]

    def cuts(self) -> Grid:
        return tuple([length] for length in self.shape)

    def has_rows(self, rows: Box) -> bool:
        return _lies_in(rows, [self.shape[axis] for axis in self.spec.kept])

    def has_part(self, part: Box) -> bool:
        return _lies_in(part, self.row_shape)

    def states(self, rows: Box, most: Sequence[int] | None) -> list[tuple["partial[State]", int]]:
        """What loads the state of `rows`, in pieces whose answers have at `most` some shape.

        Each comes with the number of entries that it has for a row.
        """
        spec, answer = self.spec, self.published.shape[len(rows) :]
        operands = [None if isinstance(x, Input) else x for x in spec.arguments]
        shapes = self.row_shape, self._new_row_shape
        restore = partial(_restored, self.published, spec.reduction, operands, *shapes)
        pieces = boxes.cut(whole(answer), boxes.even_grid(answer, most or answer))
        return [(partial(restore, rows + own), math.prod(boxes.extent(own))) for own in pieces]

    def recall(
        self, fields: Mapping[str, Mapping[str, Any]], rows: Box, hides_missing: bool
    ) -> "Recall":
        """For a block with these `rows` of a result whose `fields` have this metadata."""
        spec, old = self.spec, self.published.arrays
        alike = {name for name in fields.keys() & old.keys() if _agree(fields[name], old[name])}
        sides = zip(rows, self.published.shape, strict=False)
        box = (
            *(slice(side.start, min(side.stop, n)) for side, n in sides),
            *whole(self.published.shape[len(rows) :]),
        )
        row = dict(zip(spec.reduction.axes, self.row_shape, strict=True))
        return Recall(self.published, alike, box, spec.kept, row, hides_missing)

    @property
    def _new_row_shape(self) -> list[int]:
        return [self.spec.shape[axis] for axis in self.spec.reduction.axes]


@dataclass(frozen=True)
class Recall:
    """Finds entries of a kept column in the earlier result, in place of the old shards."""

    published: "Published"
    names: set[str]  # of the fields that are stored as they were
    box: Box  # of the earlier result
    batch_axes: Sequence[int]
    row: Mapping[int, int]  # the earlier length of each axis of the row
    hides_missing: bool  # so that it has no entry of a column at a missing winner

    def __call__(self, name: str, axis: int, positions: Array, out: Array) -> Array:
        """Puts in `out` what it has of ascending `positions` along `axis`, and says which."""
        is_found = np.zeros(len(positions), bool)
        if name not in self.names or not len(positions) or min(boxes.extent(self.box)) <= 0:
            return is_found
        for block in self.published.blocks(self.box):
            old = self._positions(block, axis)
            places = np.searchsorted(positions, old).clip(None, len(positions) - 1)
            if (is_wanted := positions[places] == old).any():
                entries = self.published.array(name, block)[is_wanted]
                out[places[is_wanted]] = entries if out.dtype == object else entries.view(out.dtype)
                is_found[places[is_wanted]] = True
        return is_found

    def _positions(self, block: Box, axis: int) -> Array:
        if axis in self.batch_axes:
            shape, number = boxes.extent(block), self.batch_axes.index(axis)
            return np.broadcast_to(
                np.indices(shape, sparse=True)[number] + block[number].start, shape
            )
        indices = self.published.output("indices", block).view(np.int64)
        if self.hides_missing:
            indices[is_missing(self.published.result(block)[0])] = -1
        return positions_along(axis, indices, self.row)


def _agree(new: Mapping[str, Any], old: Mapping[str, Any]) -> bool:
    """Whether two arrays stand for an entry in the same way."""

    def encoding(array: Mapping[str, Any]) -> tuple[Any, ...]:
        return array["data_type"], array["fill_value"], array["attributes"].get("units")

    return encoding(new) == encoding(old)


def _lies_in(box: Box, shape: Sequence[int]) -> bool:
    return all(side.stop <= length for side, length in zip(box, shape, strict=True))


def _restored(
    published: "Published",
    ranking: Any,
    operands: Sequence[Any],
    old_shape: Sequence[int],
    new_shape: Sequence[int],
    box: Box,
) -> State:
    result: Result = published.result(box)
    if old_shape[1:] != new_shape[1:]:
        values, indices, *residue = result
        moved = ravel(unravel(indices.clip(0), old_shape), new_shape)
        result = values, np.where(indices < 0, -1, moved), *residue
    state: State = ranking.restore(result, operands)
    return state
