"""Reads a chunk into GPU memory.

One thread reading pageable memory feeds a GPU at a fraction of what its link takes. So many threads
each read a piece into pinned memory, and copy it on a stream of their own while the others read.
"""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numpy as np
from dask.array.core import slices_from_chunks
from dask.system import CPU_COUNT

from dtopk import checks, config
from dtopk.arrays import Array
from dtopk.gpu.transfer import keep_bfloat16_between_processes
from dtopk.graph.blocks import Box
from dtopk.io.chunking import box_shape, cut
from dtopk.io.sources import BFLOAT16, Source

PIECE_BYTES = 16 << 20
# Pinned memory stays in CuPy's pool for good, so a storage chunk larger than this goes without.
MOST_PINNED_BYTES = 128 << 20


def read_to_gpu(source: Source, box: Box) -> Array:
    import cupy

    dtype, shape = source.dtype, tuple(part.stop - part.start for part in box)
    if dtype == BFLOAT16:
        keep_bfloat16_between_processes()
    bits = cupy.empty(shape, f"u{dtype.itemsize}")
    if bits.size:
        # The pool may have handed out memory that work queued on this stream still reads.
        cupy.cuda.get_current_stream().synchronize()
        pieces = cut(shape, box_shape(shape, source.grain, PIECE_BYTES // dtype.itemsize))
        copies = [
            _readers().submit(_copy, source, _within(box, piece), dtype, bits[piece])
            for piece in slices_from_chunks(pieces)
        ]
        wait(copies)  # even after a failure, as the others still write into `bits`
        for copy in copies:
            copy.result()
    return bits.view(dtype)


def _copy(source: Source, box: Box, dtype: np.dtype[Any], target: Array) -> None:
    import cupy
    import cupyx

    with target.device, _stream(threading.get_ident(), target.device.id) as stream:
        empty = cupyx.empty_pinned if target.nbytes <= MOST_PINNED_BYTES else np.empty
        staged = empty(target.shape, target.dtype)
        source.read_into(box, staged.view(dtype))
        if target.flags.c_contiguous:
            target.set(staged, stream)
        else:
            landed = cupy.empty(target.shape, target.dtype)
            landed.set(staged, stream)
            target[...] = landed
        stream.synchronize()


def _within(box: Box, piece: Box) -> Box:
    return tuple(
        slice(outer.start + inner.start, outer.start + inner.stop)
        for outer, inner in zip(box, piece, strict=True)
    )


@cache
def _readers() -> ThreadPoolExecutor:
    threads = checks.integer("dtopk.reader-threads", config.get("reader-threads"), minimum=1)
    return ThreadPoolExecutor(min(threads, CPU_COUNT), "dtopk-reader")


@cache
def _stream(thread: int, device: int) -> Any:
    """A stream for each reader on each device, kept because CuPy pools memory by stream."""
    import cupy

    return cupy.cuda.Stream(non_blocking=True)
