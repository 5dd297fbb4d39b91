"""Draws the problems of the property tests."""

import dask
import dask.array as da
import numpy as np
from hypothesis import strategies as st

from tests import oracle, strategies
from tests.strategies import CPU_DTYPES

# Dask cannot join masked chunks of bfloat16, and changes the byte order of others.
MASKED_DTYPES = [dtype for dtype in CPU_DTYPES if dtype.isnative and dtype.name != "bfloat16"]


def computed(result):
    """Computes a lazy result, and checks that it declared its shape, dtype and kind truly."""
    arrays = dask.compute(*result, scheduler="sync")
    for lazy, array in zip(result, arrays, strict=True):
        assert (lazy.shape, lazy.dtype, type(lazy._meta)) == (array.shape, array.dtype, type(array))
    return arrays


def draw_small(data, dtypes):
    x = data.draw(strategies.arrays(data.draw(strategies.small_shapes), dtypes))
    axis = data.draw(strategies.axes(x.ndim))
    return x, data.draw(strategies.counts(oracle.as_rows(x, axis)[0].shape[-1])), axis


def draw_long(data, dtypes):
    shape, axis = data.draw(strategies.long_shapes())
    x = data.draw(strategies.arrays(shape, dtypes))
    return x, data.draw(strategies.counts(shape[axis])), axis


def draw_mask(data, x):
    share = data.draw(st.sampled_from([0, 0.3, 0.99]))
    return np.ma.masked_array(x, np.random.default_rng(0).random(x.shape) < share)


def draw_chunked(data, x):
    chunks = data.draw(strategies.chunkings(x.shape, most=3 if x.ndim > 2 else 5))
    return da.from_array(x, chunks, asarray=False, name=False)


def with_unknown_sizes(lazy, axes):
    hidden = [(np.nan,) * len(c) if axis in axes else c for axis, c in enumerate(lazy.chunks)]
    return da.Array(lazy.dask, lazy.name, tuple(hidden), meta=lazy._meta)


def draw_axes(data, x):
    return {axis for axis in range(x.ndim) if data.draw(st.booleans())}


problems = st.sampled_from([draw_small, draw_long])
