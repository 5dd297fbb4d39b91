"""From the arguments of `dtopk quantile` to its spec, and to what its output holds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtopk.core.order import order_for
from dtopk.core.quantiles import Quantiles, Shares
from dtopk.io.inputs import Input
from dtopk.jobs import commands
from dtopk.jobs.outputs.contents import Bare, Contents
from dtopk.jobs.spec import Spec
from dtopk.reductions.statistics import Quantile


def along_axis(data: Input, axis: int | None, request: Shares) -> Contents:
    axes = commands.axes_of(data, axis)
    spec = _spec(data, axes, request, axis=axis if axis is None else axes[0])
    return Bare(spec, "quantile", np.array(request.q))


def along_dims(data: Input, dims: Sequence[str], request: Shares) -> Contents:
    from dtopk.jobs.outputs.labels import Labelled  # xarray loads slower than most jobs run
    from dtopk.labelled import quantiles
    from dtopk.labelled.selection import Selection

    labels = data.labels()
    sizes = commands.sizes_of(data, labels.dims)
    if quantiles.DIM in {labels.name, *(sizes.keys() - set(dims))}:
        raise ValueError(f"{data.path} uses the name {quantiles.DIM!r} already; use --axis")
    frame = quantiles.frame_of(labels.coords, np.array(request.q), dims)
    unused = frame.drop_vars(quantiles.DIM)
    # The row may run along earlier quantiles, whose name now belongs to the new ones.
    names = {dim: f"earlier {dim}" if dim == quantiles.DIM else dim for dim in sizes}
    renamed = {names[dim]: size for dim, size in sizes.items()}
    row = [names.get(dim, dim) for dim in dims]
    selection = Selection.of(unused, labels.name, renamed, row, quantiles.DIM)
    spec = _spec(data, selection.axes, request, dim=[dim for dim in sizes if dim in dims])
    return Labelled(spec, selection, labels._replace(coords=frame))


def _spec(data: Input, axes: tuple[int, ...], request: Shares, **row: Any) -> Spec:
    if data.is_sparse:
        raise TypeError(f"{data.path} is sparse, and quantiles need a dense array")
    n = math.prod(data.shape[axis] for axis in axes)
    may_be_void = n == 0 or data.may_be_masked
    quantiles = Quantiles(*request, order_for(data.dtype, largest=False))
    options = request._asdict() | {"command": "quantile", "q": list(request.q)}
    reduction = Quantile(axes, n, quantiles, may_be_void)
    spec = Spec(reduction, (data, None), commands.recorded(data, options, **row))
    spec.axis = 0  # as in NumPy
    return spec
