"""Selection in the rows of a CSR matrix whose indices are out of order, without sorting them.

Each row passes through a heap in which ties go to the lower column, and is checked for duplicates.
"""

import numpy as np

from dtopk.arrays import Array, Candidates
from dtopk.core.order import Order
from dtopk.cpu import threads, tiles
from dtopk.cpu.compiling import kernel
from dtopk.cpu.heaps import is_worse, make_heap, sink
from dtopk.cpu.keys import Constants, clamp, constants_of
from dtopk.cpu.vectors import advance, pointer_to, to_keys

MOST_COLUMNS = 1 << 31  # a heap holds an entry's column and its place in the row as one int64


def select(matrix: Array, k: int, order: Order) -> Candidates | None:
    """None if a row stores a column twice. With k = 0 this only finds that out."""
    data, (rows, width) = tiles.signed(order.bits(matrix.data)), matrix.shape
    # The kernel is compiled for one type of these. SciPy's are of that type below 2^31 entries.
    columns, bounds = (
        np.require(matrix.indices, np.int32, ["C", "W"]),
        matrix.indptr.astype(np.int64),
    )
    bits, found = tiles.empty_pair((rows, k), data)
    count, repeats = threads.count_for(data.nbytes), np.zeros(1, bool)

    def work(some: slice) -> None:
        own = bounds[some.start : some.stop + 1], constants_of(order), np.zeros(width, np.uint32)
        _select(data, columns, *own, k, bits[some].ravel(), found[some].ravel(), repeats)

    threads.for_each(work, tiles.slices(rows, count), count, long=data.size > threads.LONG_ENTRIES)
    return None if repeats[0] else (bits.view(order.unsigned), found)


@kernel
def _select(
    data: Array,
    columns: Array,
    bounds: Array,
    order: Constants,
    last_row: Array,
    k: int,
    all_keys: Array,
    all_positions: Array,
    repeats: Array,
) -> None:
    """`last_row` notes where each column was last seen. If that wraps, it is a false alarm."""
    for row in range(len(bounds) - 1):
        keys = advance(pointer_to(all_keys), row * k)
        positions, size, start = advance(pointer_to(all_positions), row * k), 0, bounds[row]
        for at in range(start, bounds[row + 1]):
            column = np.uint64(columns[np.uint64(at)])
            if column >= len(last_row) or last_row[column] == np.uint32(row + 1):
                repeats[0] = True  # or SciPy has let a column lie outside the matrix
                return
            last_row[column] = row + 1
            key = clamp(to_keys(data[np.uint64(at)], order), order)
            position = np.int64(column) << 32 | at - start
            if size < k:
                keys[size], positions[size] = key, position
                size += 1
                if size == k:
                    make_heap(keys, positions, k)
            elif k and is_worse(keys[0], positions[0], key, position):
                sink(keys, positions, k, 0, key, position)
        if size < k:
            make_heap(keys, positions, size)
        for last in range(k - 1, -1, -1):
            if last >= size:
                keys[last], positions[last] = order.padding, -1
                continue
            worst = positions[0]
            sink(keys, positions, last, 0, keys[last], positions[last])
            keys[last], positions[last] = data[start + (worst & 0xFFFFFFFF)], worst >> 32
