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
    """Works like NumPy's `take_along_axis` on any type of array, and is lazy if either input is.

    Args:
        x: An array of any dtype, which decides the result's type and device.
        indices: Positions along `axis`. Negative ones count from the end, and the other axes
            broadcast. A masked index gives `fill_value`, or else a masked entry.
        axis: As in `topk`.
        fill_value: If given, index -1 fetches this instead of the last entry. It must fit the dtype
            of `x`, except that strings widen. It may be `np.ma.masked`.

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
