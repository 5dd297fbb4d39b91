"""Reads a chunk into GPU memory.

One thread reading pageable memory feeds a GPU at a fraction of what its link takes. So many threads
each read a piece into pinned memory, and copy it on a stream of their own while the others read.
"""

import math
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numpy as np

from dtopk.arrays import Array, on_device_of
from dtopk.core import checks, config
from dtopk.core.boxes import Box, counted_from, extent
from dtopk.io.shards.concatenated import Concatenated
from dtopk.io.sources.chunking import box_shape, pieces
from dtopk.io.sources.sparse import SparseSource
from dtopk.local.transport import sendable

PIECE_BYTES = 16 << 20
# Decoding takes far longer than a copy's start, and a piece of one tile is decoded in place.
DECODED_PIECE_BYTES = 2 << 20
# Pinned memory stays in CuPy's pool for good, so a storage chunk larger than this goes without.
MOST_PINNED_BYTES = 128 << 20


def read_to_gpu(joined: Concatenated, box: Box) -> Array:
    import cupy

    first, dtype, shape = joined.sources[0], joined.dtype, extent(box)
    if isinstance(first, SparseSource):
        return _sparse(joined, box)
    if first.order:  # a GPU transposes for nothing
        axes = np.argsort(first.order).tolist()
        stored = read_to_gpu(joined.transposed(axes), tuple(box[axis] for axis in axes))
        return stored.transpose(first.order)
    bits = cupy.empty(shape, f"u{dtype.itemsize}")
    if bits.size:
        # The pool may have handed out memory that work queued on this stream still reads.
        cupy.cuda.get_current_stream().synchronize()
        copies = [
            _readers().submit(_copy, joined, piece, bits[counted_from(box, piece)])
            for piece in pieces(box, _piece_shape(joined, shape))
        ]
        wait(copies)  # even after a failure, as the others still write into `bits`
        for copy in copies:
            copy.result()
    return sendable(bits.view(dtype))


def _piece_shape(joined: Concatenated, shape: tuple[int, ...]) -> list[int]:
    model = max(joined.sources, key=lambda source: math.prod(source.grain))
    size = min(PIECE_BYTES, DECODED_PIECE_BYTES) if model.compressed_bytes else PIECE_BYTES
    return box_shape(shape, model.grain, size // joined.dtype.itemsize)


def _copy(joined: Concatenated, box: Box, target: Array) -> None:
    import cupy
    import cupyx

    with on_device_of(target), _stream(threading.get_ident(), target.device.id) as stream:
        empty = cupyx.empty_pinned if target.nbytes <= MOST_PINNED_BYTES else np.empty
        staged = empty(target.shape, target.dtype)
        if joined.read_into(box, staged.view(joined.dtype)) is not None:
            raise TypeError(
                f"{joined.sources[0].path} has missing integers, which only the CPU supports"
            )
        if target.flags.c_contiguous:
            target.set(staged, stream)
        else:
            landed = cupy.empty(target.shape, target.dtype)
            landed.set(staged, stream)
            target[...] = landed
        stream.synchronize()


def _sparse(joined: Concatenated, box: Box) -> Array:
    import cupyx.scipy.sparse

    if joined.dtype.kind != "f":
        path = joined.sources[0].path
        raise TypeError(f"{path} is sparse with dtype {joined.dtype}, which only the CPU supports")
    block = joined.read(box)
    return getattr(cupyx.scipy.sparse, f"{block.format}_matrix")(block)


@cache
def _readers() -> ThreadPoolExecutor:
    from dask.system import CPU_COUNT

    threads = checks.integer("dtopk.reader-threads", config.get("reader-threads"), minimum=1)
    return ThreadPoolExecutor(min(threads, CPU_COUNT), "dtopk-reader")


@cache
def _stream(thread: int, device: int) -> Any:
    """A stream for each reader on each device, kept because CuPy pools memory by stream."""
    import cupy

    return cupy.cuda.Stream(non_blocking=True)
