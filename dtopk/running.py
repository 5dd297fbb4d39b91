"""`RunningTopK`: the best entries of rows that arrive in pieces."""

import copy
import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dtopk import api, dispatch, local
from dtopk.arrays import (
    Array,
    Candidates,
    TopK,
    chunk_of,
    is_cupy,
    is_dask,
    is_sparse,
    on_device_of,
)
from dtopk.core import checks, names, requests
from dtopk.core.boxes import as_rows_shape
from dtopk.core.categories import as_categories, rankable, refuse_magnitudes
from dtopk.core.containers import lazily
from dtopk.core.operands import check_within
from dtopk.core.order import check_nan_rule
from dtopk.core.query import Within
from dtopk.cpu.loading import load
from dtopk.cuda_driver import on_gpu
from dtopk.frameworks import is_jax, is_tensor, untraced
from dtopk.frameworks.borrowing import load_cupy
from dtopk.frameworks.bridges import bridge_for
from dtopk.local.rows import with_answer_at
from dtopk.local.transport import sendable
from dtopk.reductions.ranking import Ranking, fill_value_of
from dtopk.reductions.topk import RowRanking

FORMAT_VERSION = 1  # of a pickle
# The winners of several pieces wait for one merge, until they are this many times k or so many.
_MOST_TIMES_K, _MOST_HELD = 4, 32
_GPU_BYTES_HELD = 128 << 20  # in any case, since a merge takes a GPU as long as several pieces
_JAX = "dtopk.frameworks.jax.running"
_KINDS = {"torch": "a PyTorch tensor", "jax": "a JAX array"}


class _Stream(NamedTuple):
    """What all pieces have in common."""

    library: str  # "numpy", which stands for CuPy too, "dask", "torch" or "jax"
    gpu: int | None
    batch: tuple[int, ...]
    axis: int  # of the winners in a result
    dtype: np.dtype[Any]
    fill_value: Any = None  # that of the first masked piece
    categories: Array = None  # if the entries are the codes of ordered categories


class RunningTopK:
    """Keeps the `k` best entries of rows that arrive in pieces.

    It holds no reference to a piece, and its values carry no gradient. Later releases can load its
    pickle. Loading needs no GPU, and the state then moves to the next piece's device.

    Args:
        axis: The axis along which pieces are joined. None flattens them first.

    The other arguments are as in `topk`.

    Example:
        >>> import dtopk
        >>> best = dtopk.RunningTopK(3)
        >>> best.add([4, 9])
        >>> best.result().indices.tolist()
        [1, 0, -1]
        >>> best.add([7, 1, 8])
        >>> best.result().indices.tolist()
        [1, 4, 2]
    """

    def __init__(
        self,
        k: int,
        axis: int | None = -1,
        *,
        largest: bool = True,
        nan: str = "last",
        by_magnitude: bool = False,
    ) -> None:
        check_nan_rule(nan)
        self._request = requests.exact(checks.count(k), largest, True, nan, by_magnitude)
        self._axis = axis if axis is None else checks.integer("axis", axis)
        self._stream: _Stream | None = None
        self._length = 0  # of the rows so far
        self._held: list[Candidates] = []  # in the order of the row; JAX has values for bits
        self._names: list[names.NamedAxis] = []  # of the first piece that had any
        self._is_loaded = False  # from a pickle, and so on the host

    @untraced
    def add(self, x: Any, where: Any = None) -> None:
        """Ranks the next piece of every row, without waiting for a GPU.

        Pieces may differ only in their length along `axis`. A Dask array is computed immediately.
        `where` is as in `topk`. After an error, nothing has been added.

        Raises:
            TypeError: The dtype, the device or the framework differs from that of earlier pieces.
            ValueError: The shape does not fit theirs, or dimensions or labels are in another order.
        """
        where, named = names.matched("where", where, names.axes_of(x)), self._names_with(x)
        if is_jax(x):
            return self._add_jax(x, where)
        x, categories = rankable(x)
        refuse_magnitudes(categories, self._request)
        with bridge_for(x) as bridge:
            array = _sized(bridge.borrow(lazily(x, sized=True)))
            within = None if where is None else Within(where=bridge.borrow(lazily(where, True)))
            axes = checks.axes(self._axis, array.ndim)
            found = self._select(array, axes, within)
            library = "torch" if is_tensor(x) else "dask" if is_dask(x) else "numpy"
            gpu = found[0].device.id if is_cupy(found[0]) else None
            stream = self._joined(library, gpu, array, fill_value_of(array), categories)
            with on_device_of(found[0]):
                bits, indices = found
                if within or is_sparse(chunk_of(array)):
                    indices = local.shift(indices, self._length)
                else:  # without padding, one launch does it
                    indices += self._length
                if self._is_full(held := [*self._held_on(gpu), (bits, indices)], gpu):
                    held = [self._ranking(stream).combine(held, in_order=True)]
        self._names = named
        return self._advance(stream, held, array.shape)

    @untraced
    def result(self) -> TopK:
        """Returns `topk` of the pieces so far, padded if a row has had fewer than `k` entries.

        It needs at least one piece, and more may follow.

        Raises:
            ValueError: No piece has been added, so that the shape and dtype are not known.
        """
        if (stream := self._stream) is None:
            raise ValueError("there is no result before the first piece; add one, even if empty")
        if stream.library == "jax":
            found = self._held_in_jax(load(_JAX).device_for(stream.gpu))[0]
            return TopK(*(with_answer_at(x, 1, stream.axis) for x in found))
        models = []
        if stream.library == "torch":
            device = "cpu" if stream.gpu is None else f"cuda:{stream.gpu}"
            models.append(load("torch").empty(0, device=device))
        with bridge_for(*models) as bridge:
            held, ranking = self._held_on(stream.gpu), self._ranking(stream)
            with on_device_of(held[0][0]):
                # Merging makes new arrays, which the caller may change.
                outputs = ranking.finalize(ranking.combine(held, in_order=True), ())
                arrays = [bridge.wrap(with_answer_at(x, 1, stream.axis)) for x in outputs]
        if stream.library == "dask":
            arrays = [load("dask.array").from_array(x, name=False, asarray=False) for x in arrays]
        return as_categories(TopK(*arrays), stream.categories)

    def _names_with(self, x: Any) -> list[names.NamedAxis]:
        """The names of the stream once it has the piece `x`, whose rows must be the same ones."""
        if self._axis is None or not (own := names.axes_of(x)):
            return self._names
        (axis,) = checks.axes(self._axis, len(own))
        own[axis] = own[axis]._replace(labels=None)
        if len(own) == len(self._names):
            names.check_alike("the piece", own, self._names, "the earlier pieces")
        return self._names or copy.deepcopy(own)  # labels may be a view of the piece

    def _is_full(self, held: list[Candidates], gpu: int | None) -> bool:
        if len(held) > _MOST_HELD:
            return True
        if gpu is not None and sum(b.nbytes + i.nbytes for b, i in held) <= _GPU_BYTES_HELD:
            return False
        return bool(sum(bits.shape[-1] for bits, _ in held) > _MOST_TIMES_K * self._request.k)

    def _select(self, x: Array, axes: tuple[int, ...], within: Within | None) -> Candidates:
        within = within and check_within(x, axes, *within)
        *_, n = shape = as_rows_shape(x.shape, axes)
        request = self._request._replace(k=min(self._request.k, n))
        query = request.query(shape, x.dtype)
        if not (is_dask(x) or (within and is_dask(within.where))):
            return local.select(x, axes, query, 0, within)
        lazy = dispatch.reduce(
            RowRanking.of(x, axes, request, within), (x, *(within or ())), len(shape) - 1
        )
        values, indices = load("dask").compute(*lazy)
        with on_device_of(values):
            return local.from_part(values, indices, -1, 0, query.order)

    def _add_jax(self, x: Any, where: Any) -> None:
        """JAX lends a GPU's buffer only to those who wait for their result, so it merges too."""
        running, (k, largest, _, nan, by_magnitude, _) = load(_JAX), self._request
        stream = self._joined("jax", running.gpu_of(x), x)
        n = as_rows_shape(x.shape, checks.axes(self._axis, x.ndim))[-1]
        running.index_dtype_for(self._length + n)  # checks that length
        rank = partial(api.topk, largest=largest, nan=nan, by_magnitude=by_magnitude)
        found = rank(x, min(k, n), self._axis, where=where)
        held = self._held_in_jax(running.device_of(x))
        best = running.merged(rank, k, held, found, stream.axis, self._length)
        self._advance(stream, [best], x.shape)

    def _joined(
        self,
        library: str,
        gpu: int | None,
        x: Any,
        fill_value: Any = None,
        categories: Array = None,
    ) -> _Stream:
        """The stream once it has the piece `x`, if that fits it."""
        batch = as_rows_shape(x.shape, checks.axes(self._axis, x.ndim))[:-1]
        axis = checks.result_axis(self._axis, x.ndim)
        if (old := self._stream) is None:
            return _Stream(library, gpu, batch, axis, x.dtype, fill_value, categories)
        if _KINDS.get(library) != _KINDS.get(old.library):
            was, now = (
                _KINDS.get(name, "a NumPy, CuPy or Dask array") for name in (old.library, library)
            )
            raise TypeError(f"the first piece was {was}, but this one is {now}")
        if batch != old.batch:
            raise ValueError(
                f"the piece has shape {x.shape}, but without axis={self._axis} the earlier pieces "
                f"had {old.batch}"
            )
        if x.dtype.newbyteorder("=") != old.dtype.newbyteorder("="):
            raise TypeError(f"the piece has dtype {x.dtype}, but the earlier ones had {old.dtype}")
        if not np.array_equal(categories, old.categories):
            raise TypeError("ordered categories can be compared only with the same categories")
        if gpu != old.gpu and not self._is_loaded:
            was, now = ("the CPU" if own is None else f"GPU {own}" for own in (old.gpu, gpu))
            raise TypeError(f"the piece is on {now}, but the earlier ones were on {was}")
        return old._replace(
            library=library if library == "dask" else old.library,
            gpu=gpu,
            fill_value=fill_value if old.fill_value is None else old.fill_value,
        )

    def _advance(self, stream: _Stream, held: list[Candidates], shape: tuple[int, ...]) -> None:
        self._stream, self._held, self._is_loaded = stream, held, False
        self._length += as_rows_shape(shape, checks.axes(self._axis, len(shape)))[-1]

    def _ranking(self, stream: _Stream) -> Ranking:
        query = self._request.query([0], stream.dtype, padded=True)
        return RowRanking((0,), query, fill_value=stream.fill_value)

    def _held_on(self, gpu: int | None) -> list[Candidates]:
        if gpu is None or not self._is_loaded:
            return self._held
        if self._stream and self._stream.fill_value is not None:
            raise TypeError("earlier pieces were masked, which only the CPU supports")
        with on_gpu(gpu):
            return [(load_cupy().asarray(b), load_cupy().asarray(i)) for b, i in self._held]

    def _held_in_jax(self, device: Any) -> list[Candidates]:
        if not (self._stream and self._is_loaded):
            return self._held
        ((bits, indices),) = self._held
        return [load(_JAX).loaded(bits.view(self._stream.dtype), indices, self._length, device)]

    def __getstate__(self) -> dict[str, Any]:
        """It has none of our own types, so that no change of ours can outdate it."""
        k, largest, _, nan, by_magnitude, _ = self._request
        options = {"k": k, "axis": self._axis, "largest": largest, "nan": nan}
        state = {
            "format_version": FORMAT_VERSION,
            "options": options | {"by_magnitude": by_magnitude},
        }
        if (stream := self._stream) is None:
            return state
        if stream.library == "jax":
            values, indices = map(np.asarray, self._held[0])
            best = values.view(f"u{values.itemsize}"), indices.astype(np.int64)
        else:
            best = self._ranking(stream).combine(self._held, in_order=True)
        bits, indices = (sendable(x, on_host=True) for x in best)
        return state | {
            "stream": stream._asdict(),
            "length": self._length,
            "names": list(map(tuple, self._names)),
            "bits": bits,
            "indices": indices,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state["format_version"]) > FORMAT_VERSION:
            raise ValueError(
                f"this RunningTopK has format version {version}, which needs a later dtopk"
            )
        RunningTopK.__init__(self, **state["options"])
        if "stream" in state:
            self._stream, self._length = _Stream(**state["stream"]), state["length"]
            self._names = [names.NamedAxis(*axis) for axis in state.get("names", ())]
            self._held, self._is_loaded = [(state["bits"], state["indices"])], True


def _sized(x: Array) -> Array:
    """The next piece's indices begin where this one ends, so Dask has to find its length."""
    return x.copy().compute_chunk_sizes() if is_dask(x) and math.isnan(x.size) else x
