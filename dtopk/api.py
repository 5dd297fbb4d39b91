"""`topk`, `topk_logprobs`, `approx_topk` and `merge`, for every kind of array."""

from collections.abc import Iterable, Sequence
from typing import Any

from dtopk import dispatch
from dtopk.arrays import TopK
from dtopk.core import checks, names, requests
from dtopk.core.categories import as_categories, rankable, rankable_together, refuse_magnitudes
from dtopk.core.containers import lazily, settled
from dtopk.core.query import Within
from dtopk.core.requests import Approximate, Exact, Request
from dtopk.frameworks import is_tensor, jax_for, torch_for, untraced
from dtopk.frameworks.bridges import bridge_for
from dtopk.local import call_cache
from dtopk.reductions.merge import as_parts, starts_of


def topk(
    x: Any,
    k: int,
    axis: checks.Axis = -1,
    *,
    largest: bool = True,
    sorted: bool = True,
    nan: str = "last",
    split_every: int | None = None,
    lengths: Any = None,
    starts: Any = None,
    where: Any = None,
    by_magnitude: bool = False,
    index_dtype: Any = "int64",
) -> TopK:
    """Returns the `k` best entries along `axis`, best first, and their indices.

    Args:
        x: A NumPy, CuPy, Dask, PyTorch, JAX or sparse array.
        k: How many entries to keep. It may exceed the row's length only with `lengths`, `starts`,
            `where` or a sparse `x`. Short rows then end in padding, with index -1.
        axis: One axis, a tuple of axes, or None for all. Several axes are flattened in C order into
            one last axis.
        largest: False selects the smallest entries.
        sorted: False allows any order, which can be faster.
        nan: Where NaN and NaT rank: "last", "largest", or "total" for XLA's order.
        split_every: How many partial results one Dask task merges. The default is
            `dtopk.split-every` in Dask's config.
        lengths, starts: Integers that broadcast to the shape of `x` without `axis`. Only positions
            from `starts` (by default 0) up to `starts + lengths` are ranked, clipped to the row. A
            missing length or start makes its row empty.
        where: Bools that broadcast to `x`. Entries are ignored where it is false or missing.
        by_magnitude: True ranks by absolute value and keeps the signs. A signed dtype's minimum has
            the greatest magnitude. Dates are refused.
        index_dtype: "int64", or "int32" for rows of up to 2^31 entries.

    Raises:
        TypeError: A dtype cannot be ranked, or an argument is of the wrong type.
        ValueError: `k` or `axis` is out of range, or a shape does not broadcast.

    Example:
        >>> import dtopk
        >>> dtopk.topk([[1, 5, 3], [7, 8, 9]], 2, lengths=[3, 1]).indices.tolist()
        [[1, 2], [0, -1]]
    """
    within = None
    if lengths is not None or starts is not None or where is not None:
        within = Within(starts, lengths, where)
    request = requests.exact(k, largest, sorted, nan, by_magnitude, index_dtype)
    return _select(x, axis, request, split_every, within)


def topk_logprobs(
    logits: Any,
    k: int,
    axis: checks.Axis = -1,
    *,
    temperature: float = 1.0,
    index_dtype: Any = "int64",
) -> TopK:
    """Returns the indices of `topk(logits, k)`, and `log_softmax(logits / temperature)` at them.

    Args:
        logits: A dense float array. `-inf` is allowed. A row with NaN or `+inf`, or with only
            `-inf`, gives NaN values.
        temperature: A number between 1e-30 and 1e30.

    The other arguments are as in `topk`.

    Returns:
        Values in float32, or in float64 for float64 logits. They can vary with the device and
        chunking, but are within 2e-6, absolute or relative, of a float64 calculation.

    Raises:
        TypeError: The logits are sparse or are not floats, or an argument is of the wrong type.
        ValueError: `k`, `axis` or `temperature` is out of range.

    Example:
        >>> import dtopk, numpy as np
        >>> values, indices = dtopk.topk_logprobs(np.log([1, 5, 4]), 2)
        >>> np.exp(values).round(6).tolist(), indices.tolist()
        ([0.5, 0.4], [1, 2])
    """
    return _select(logits, axis, requests.normalised(k, temperature, index_dtype), None, None)


def approx_topk(
    x: Any,
    k: int,
    axis: checks.Axis = -1,
    *,
    largest: bool = True,
    recall_target: float = 0.9,
    aggregate_to_topk: bool = True,
    reduction_input_size_override: int = -1,
    nan: str = "last",
    seed: int = 0,
    split_every: int | None = None,
) -> TopK:
    """Divides each row of a dense array into windows, as XLA does, and keeps the best of each.

    Args:
        recall_target: The fraction of the true top k to find, averaged over seeds, in (0, 1].
        aggregate_to_topk: True returns the best `k` of the windows' entries, sorted. False returns
            one entry for each window, with index -1 if it is empty.
        reduction_input_size_override: The length of the whole row, if `x` is one shard of it.
        seed: Chooses how positions are assigned to windows, from 0 to 2^64 - 1.

    The other arguments are as in `topk`.

    Raises:
        TypeError: A dtype cannot be ranked, `x` is sparse, or an argument is of the wrong type.
        ValueError: `k`, `axis` or an option is out of range, or the row length is unknown.

    Example:
        >>> import dtopk, numpy as np
        >>> dtopk.approx_topk(np.arange(100_000), 3, recall_target=0.95).values.tolist()
        [99999, 99998, 99997]
    """
    options = recall_target, aggregate_to_topk, reduction_input_size_override, seed
    return _select(x, axis, requests.approximate(k, largest, nan, *options), split_every, None)


def merge(
    parts: Iterable[tuple[Any, Any]],
    k: int,
    axis: int = -1,
    *,
    offsets: Sequence[int] | None = None,
    largest: bool = True,
    nan: str = "last",
) -> TopK:
    """Combines results from disjoint parts of the same rows into their `k` best entries.

    Args:
        parts: `(values, indices)` pairs, in any order and of any length, sorted or not. Indices
            must be from 0 to 2^62, or -1 for padding. Only the CPU validates them.
        offsets: Where each part starts in the row. Omit it if the indices are already global.

    The other arguments are as in `topk`. If there are too few entries, the result ends in padding.

    Raises:
        TypeError: A part is not a pair, or the parts differ in dtype or device.
        ValueError: There are no parts, or their shapes or `offsets` do not fit together.

    Example:
        >>> import dtopk
        >>> halves = dtopk.topk([1, 8, 3], 2), dtopk.topk([9, 2, 7], 2)
        >>> dtopk.merge(halves, 3, offsets=[0, 3]).indices.tolist()
        [3, 1, 5]
    """
    parts = as_parts(parts)
    offsets = starts_of(parts, offsets)
    inputs = [x for part in parts for x in part]
    tensors = [x for x in inputs if is_tensor(x)]
    request = requests.exact(k, largest, True, nan)
    if tensors and (framework := torch_for(tensors[0], *inputs)):
        result: TopK = framework.merge(
            parts, offsets, axis, request.k, request.largest, request.nan
        )
        return result
    return _merge_borrowed(parts, offsets, axis, request)


def _select(
    x: Any, axis: checks.Axis, request: Request, split_every: int | None, within: Within | None
) -> TopK:
    if split_every is not None:
        checks.merge_width(split_every)
    limits = within or ()
    if framework := torch_for(x, *limits) or jax_for(x, *limits):
        result: TopK = framework.select(x, axis, request, within)
        return result
    return _select_borrowed(x, axis, request, split_every, within)


@untraced
def _select_borrowed(
    x: Any, axis: checks.Axis, request: Request, split_every: int | None, within: Within | None
) -> TopK:
    if within is None and (call := call_cache.call_for(x, axis, request)):
        result: TopK = call(x)
        return result
    limits = {name: a for name, a in (within or Within())._asdict().items() if a is not None}
    for name, limit in limits.items():
        wanted = names.axes_of(x) if name == "where" else names.batch_axes_of(x, axis)
        limits[name] = names.matched(name, limit, wanted)
    x, categories = rankable(x)
    refuse_magnitudes(categories, request)
    with bridge_for(x) as bridge:
        array = bridge.borrow(lazily(x, sized=bool(limits) or isinstance(request, Approximate)))
        borrowed = {name: bridge.borrow(lazily(a, sized=True)) for name, a in limits.items()}
        found = dispatch.select(array, axis, request, within and Within(**borrowed), split_every)
        result = TopK(*map(bridge.wrap, settled(found, x, *limits.values())))
    return as_categories(result, categories)


@untraced
def _merge_borrowed(parts: Sequence[Any], starts: Sequence[int], axis: int, request: Exact) -> TopK:
    wanted = names.batch_axes_of(parts[0][0], axis, answer=True)
    parts = [[names.matched("a part", x, wanted) for x in part] for part in parts]
    ranked, categories = rankable_together([values for values, _ in parts])
    parts = [(values, indices) for values, (_, indices) in zip(ranked, parts, strict=True)]
    with bridge_for(*[x for part in parts for x in part]) as bridge:
        pairs = [(bridge.borrow(values), bridge.borrow(indices)) for values, indices in parts]
        result = TopK(*map(bridge.wrap, dispatch.merge(pairs, starts, axis, request)))
    return as_categories(result, categories)
