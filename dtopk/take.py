"""`take_along_axis`, for every kind of array."""

from typing import Any

from dtopk import dispatch
from dtopk.arrays import Array
from dtopk.core import checks, names
from dtopk.core.containers import lazily, settled
from dtopk.frameworks import torch_for, untraced
from dtopk.frameworks.bridges import bridge_for, is_foreign


def take_along_axis(
    x: Any, indices: Any, axis: checks.Axis = -1, *, fill_value: Any = ...
) -> Array:
    """NumPy's `take_along_axis`, for any kind of array: fetches other data at the winners.

    The result is lazy if either argument is, and no task needs more of a row than one chunk.

    Args:
        x: An array of any dtype. The result is of its kind, on its device.
        indices: Positions along `axis`; negative ones count from the end. The other axes
            broadcast against those of `x`. A masked index fetches `fill_value`, or is masked.
        axis: One axis, or as in `topk` a tuple or None for several, which the last axis of
            `indices` then counts through in C order.
        fill_value: If given, what index -1 fetches, so that padding stays padding. It must fit
            the dtype of `x`, though strings widen. `np.ma.masked` masks those entries.

    Returns:
        The entries, in the shape of `indices` broadcast against `x`.

    Raises:
        IndexError: The indices are not integers, are out of bounds, or do not broadcast.
        ValueError: They have the wrong number of dimensions, or `fill_value` does not fit.

    Example:
        >>> import dtopk
        >>> dtopk.take_along_axis(["a", "b", "c"], [2, 0, -1], fill_value="none").tolist()
        ['c', 'a', 'none']
    """
    if framework := torch_for(x, indices):
        return framework.take_along_axis(x, indices, axis, fill_value)
    return _take_borrowed(x, indices, axis, fill_value)


@untraced
def _take_borrowed(x: Any, indices: Any, axis: checks.Axis, fill_value: Any) -> Array:
    indices = names.matched("indices", indices, names.batch_axes_of(x, axis, answer=True))
    with bridge_for(x, indices) as bridge:
        array, positions = bridge.borrow(lazily(x, sized=True)), bridge.borrow(indices)
        values = dispatch.take(array, positions, axis, fill_value)
        (values,) = settled([values], x, indices)
        return bridge.wrap(values) if is_foreign(x) else values
