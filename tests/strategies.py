"""Test data: patterns that trouble a top-k, and Hypothesis strategies built on them."""

import math

import ml_dtypes
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from tests import oracle

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
GPU_DTYPES = [*FLOATS, *INTEGERS, np.dtype(bool)]
CPU_DTYPES = [*GPU_DTYPES, *map(np.dtype, ["M8[ns]", "m8[s]", ">f4", ">i2", ">M8[D]"])]
PATTERNS = ["bits", "normal", "ties", "equal", "ascending", "descending", "edges", "half-nan"]


def fewer_cases(percent):
    """Settings for a slow property test: its share of the cases that the others get."""
    return settings(max_examples=max(settings().max_examples * percent // 100, 1))


def make(pattern, shape, dtype, seed=0):
    """An array of one of `PATTERNS`."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    native, size, width = dtype.newbyteorder("="), math.prod(shape), 8 * dtype.itemsize
    unsigned = np.dtype(f"u{dtype.itemsize}")
    bits = rng.integers(0, 2 if dtype.kind == "b" else 2**width, size, unsigned)
    is_float = native in FLOATS
    if pattern in ("ties", "equal") and size:
        bits = rng.choice(bits[: 3 if pattern == "ties" else 1], size)
    elif pattern == "edges" and dtype.kind != "b":
        # Zeros, subnormals, infinities and NaNs of both signs; the integers' limits; NaT.
        sign = 2 ** (width - 1)
        infinity = int(np.array(np.inf, native).view(unsigned)) if is_float else sign - 2
        edges = [0, 1, infinity - 1, infinity, infinity + 1, sign - 1]
        bits = rng.choice(np.array(edges + [sign + edge for edge in edges], unsigned), size)
    elif pattern != "bits" and is_float:
        numbers = rng.standard_normal(size)
        if pattern == "half-nan":
            numbers[rng.random(size) < 0.5] = np.nan
        bits = numbers.astype(native).view(unsigned)
    x = bits.view(native)
    if pattern in ("ascending", "descending"):
        x = x[np.argsort(x.astype(np.float64) if is_float else x)]
        x = x[::-1] if pattern == "descending" else x
    return x.reshape(shape).astype(dtype)


def logits(shape, dtype, seed=0):
    """Pairs of logits and a temperature. Some trouble a softmax, and some rows have none."""
    rng, n = np.random.default_rng(seed), shape[-1]
    normal, least = rng.standard_normal(shape), float(ml_dtypes.finfo(dtype).min)
    yield (4 * normal).astype(dtype), 1.0
    yield (normal - 1000).astype(dtype), 0.07
    yield np.sort(30 * normal).astype(dtype), 1.3  # which keeps raising the greatest so far
    yield np.where(np.arange(n) == n // 3, np.log(n), 0 * normal).astype(dtype), 1.0
    yield np.where(normal < 2, -np.inf, normal).astype(dtype), 0.7
    yield np.where(normal < 2, least, normal).astype(dtype), 0.5
    for everywhere in -np.inf, least, np.nan:
        yield np.full(shape, everywhere).astype(dtype), 1.0
    for rare in np.nan, np.inf:
        yield np.where(rng.random(shape) < 1 / n, rare, normal).astype(dtype), 1.0


orders = st.fixed_dictionaries(
    {"largest": st.booleans(), "nan": st.sampled_from(["last", "largest", "total"])}
)
seeds = st.integers(0, 1000)
small_shapes = st.lists(st.integers(0, 7), min_size=1, max_size=4).map(tuple)


@st.composite
def long_shapes(draw, longest=20_000):
    """Shapes with one long axis, and that axis."""
    shape = draw(st.lists(st.integers(1, 5), max_size=2))
    axis = draw(st.integers(0, len(shape)))
    shape.insert(axis, draw(st.integers(1, 300) | st.integers(300, longest)))
    return tuple(shape), axis


@st.composite
def arrays(draw, shape, dtypes):
    pattern, dtype = draw(st.sampled_from(PATTERNS)), draw(st.sampled_from(dtypes))
    return make(pattern, shape, dtype, draw(seeds))


def axes(ndim):
    several = st.lists(st.integers(0, ndim - 1), min_size=1, unique=True).map(tuple)
    return st.integers(-ndim, ndim - 1) | several | st.none()


def counts(n):
    return st.integers(0, min(n, 20)) | st.integers(0, n)


@st.composite
def chunkings(draw, shape, most=4):
    """Chunks for `shape`, some of them empty."""
    cuts = [sorted(draw(st.lists(st.integers(0, size), max_size=most - 1))) for size in shape]
    return tuple(
        tuple(np.diff([0, *at, size]).tolist()) for at, size in zip(cuts, shape, strict=True)
    )


@st.composite
def restrided(draw, x, put=np.asarray):
    """`put(x)`, as a view with its axes in any order in memory, reversed, spread or offset."""
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in x.shape]
    offsets = [draw(st.integers(0, 1)) for _ in x.shape]
    layout = draw(st.permutations(range(x.ndim)))
    sizes = [o + abs(step) * size for o, step, size in zip(offsets, steps, x.shape, strict=True)]
    store = np.zeros([sizes[axis] for axis in layout], x.dtype)

    def view(array):
        array = array.transpose(tuple(np.argsort(layout).tolist()))
        array = array[tuple(slice(offset, None) for offset in offsets)]
        return array[tuple(slice(None, None, step) for step in steps)]

    view(store)[...] = x
    return view(put(store))


@st.composite
def broadcasting(draw, shape):
    """A shape that broadcasts to `shape`, and is most often that."""
    if draw(st.booleans()):
        return tuple(shape)
    return tuple(
        draw(st.sampled_from([size, 1])) for size in shape[draw(st.integers(0, len(shape))) :]
    )


@st.composite
def bounds(draw, batch, n):
    """Starts or lengths for rows of length `n`: inside them, outside, and at their dtype's ends."""
    dtype = np.dtype(draw(st.sampled_from(["i8", "i4", "i8", "i4", "u8", "u1", "i2"])))
    rng, shape, limits = (
        np.random.default_rng(draw(seeds)),
        draw(broadcasting(batch)),
        np.iinfo(dtype),
    )
    numbers = rng.integers(-2, n // draw(st.sampled_from([1, 4])) + 3, shape)
    numbers = np.array(numbers.clip(limits.min, min(limits.max, n + 3)), dtype)
    extremes = rng.choice(np.array([limits.min, limits.max, 0], dtype), shape)
    return np.where(rng.random(shape) < draw(st.sampled_from([0, 0.3])), extremes, numbers)


@st.composite
def masks(draw, shape):
    share = draw(st.sampled_from([0.5, 0.01, 0.99, 0, 1]))
    return np.array(np.random.default_rng(draw(seeds)).random(draw(broadcasting(shape))) < share)


@st.composite
def limits(draw, shape, axis):
    """One or more of `starts`, `lengths` and `where`."""
    *batch, n = oracle.as_rows(np.empty(shape, bool), axis)[0].shape
    kinds = {"lengths": bounds(batch, n), "where": masks(shape), "starts": bounds(batch, n)}
    names = draw(st.lists(st.sampled_from(list(kinds)), min_size=1, unique=True))
    return {name: draw(kinds[name]) for name in names}


@st.composite
def groupings(draw, n):
    """The group of each of `n` positions, their number, and the arguments that say so."""
    rng, count = np.random.default_rng(draw(seeds)), draw(st.integers(0, 9))
    dtype = draw(st.sampled_from(["i8", "i4", "i2"]))
    kind = draw(st.sampled_from(["shuffled", "offsets", "consecutive", "one holds most"]))
    if kind == "offsets":
        offsets = np.sort(rng.integers(0, n + 1, count + 1)).astype(dtype)
        groups = np.full(n, -1)
        for group in range(count):
            groups[offsets[group] : offsets[group + 1]] = group
        return groups, count, {"offsets": offsets}
    groups = rng.integers(-2, count, n).astype(dtype)
    if kind == "consecutive":
        groups.sort()
    elif kind == "one holds most":
        groups[rng.random(n) < 0.98] = count // 2 if count else -1
    if draw(st.booleans()):
        return groups, int(groups.max(initial=-1)) + 1, {"groups": groups}
    return groups, count, {"groups": groups, "num_groups": count}
