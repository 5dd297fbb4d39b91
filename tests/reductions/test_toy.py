"""A reduction that the package does not know runs everywhere that its own do."""

import csv
from dataclasses import dataclass
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import zarr

from dtopk import dispatch
from dtopk.io.inputs import open_input
from dtopk.jobs.job import Job
from dtopk.jobs.machine import machine_for
from dtopk.jobs.outputs.contents import Bare
from dtopk.jobs.spec import Spec
from dtopk.reductions.base import Output, Reduction


@dataclass(frozen=True)
class MaximumAndCount(Reduction):
    """The maximum of each row, and how often it occurs."""

    axes: tuple[int, ...]
    outputs = Output("maximum", np.dtype("i8")), Output("count", np.dtype("i8"))

    def chunk(self, arrays, at):
        (x,) = arrays
        maximum = x.max(self.axes, keepdims=True)
        return maximum.squeeze(self.axes), (x == maximum).sum(self.axes)

    def combine(self, states, in_order):
        maxima, counts = map(np.stack, zip(*states, strict=True))
        return maxima.max(0), (counts * (maxima == maxima.max(0))).sum(0)

    def finalize(self, state, rows):
        return state


X = np.random.default_rng(0).integers(0, 400, (6, 900))
EXPECTED = [[max(row) for row in X.tolist()], [row.count(max(row)) for row in X.tolist()]]


@pytest.mark.parametrize("wrap", [np.asarray, partial(da.from_array, chunks=(4, 100))])
def test_on_arrays(wrap):
    found = dask.compute(*dispatch.reduce(MaximumAndCount((1,)), [wrap(X)], 1, split_every=2))
    assert [x.tolist() for x in found] == EXPECTED


def test_as_a_job(tmp_path):
    np.save(tmp_path / "x.npy", X)
    spec = Spec(MaximumAndCount((1,)), [open_input([tmp_path / "x.npy"])], {})
    job = Job(Bare(spec), partial(machine_for, spec, "cpu", None, print), print)
    with dask.config.set({"dtopk.chunk-size": 1000}):
        for name in "out.zarr", "out.csv":
            job.write(str(tmp_path / name), overwrite=False)

    store = zarr.open_group(tmp_path / "out.zarr", mode="r")
    assert [store[name][:].tolist() for name in ("maximum", "count")] == EXPECTED
    lines = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [[int(line[name]) for line in lines] for name in ("maximum", "count")] == EXPECTED
