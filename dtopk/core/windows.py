"""The windows of approximate top-k: how many a row has, and which one a position falls in.

A row is dealt into `count` windows, one lap of `count` positions at a time. Each lap is shifted
by a hash of its number, so that no period or trend in the data can crowd winners into one window.
"""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from dtopk.arrays import Array, namespace


@dataclass(frozen=True)
class Windows:
    count: int
    seed: int

    def shifts(self, laps: Array) -> Array:
        """The upper half of SplitMix64's output number `lap`, modulo `count`; 0 for lap 0.

        `kernels/approximate/deal.cu` has the same function.
        """
        u64 = np.uint64
        z = laps.astype(u64) * u64(0x9E3779B97F4A7C15) + u64(self.seed)
        z = (z ^ z >> u64(30)) * u64(0xBF58476D1CE4E5B9)
        z = (z ^ z >> u64(27)) * u64(0x94D049BB133111EB)
        hashes = ((z ^ z >> u64(31)) >> u64(32)).astype(np.int64)
        return namespace(laps).where(laps == 0, 0, hashes % self.count)

    def of(self, positions: Array) -> Array:
        """The window that each position of the whole row falls in."""
        return (positions + self.shifts(positions // self.count)) % self.count


def windows_for(
    n: int, rank: int, k: int, recall_target: float, aggregate: bool, override: int, seed: int
) -> Windows:
    """The windows behind a call, after checking its options whichever rule sets their number."""
    if seed >= 1 << 64:
        raise ValueError(f"seed must be below 2**64, got seed={seed}")
    check_recall_target(recall_target)
    _whole_length(n, override)
    count, _ = output_size(n, rank, k, recall_target, False, override)
    return Windows(max(count, k) if aggregate else count, seed)


def output_size(
    n: int, rank: int, k: int, recall_target: float, aggregate: bool, override: int
) -> tuple[int, int]:
    """XLA's rule for the length of the result, and the log2 of the reduction."""
    tile = 1024 if rank == 1 else 128
    if aggregate:
        return k, -1
    if n <= tile:
        return n, 0
    whole = _whole_length(n, override)
    if k == 1:
        return tile, _ceil_log2(-(-whole // tile))
    check_recall_target(recall_target)
    recall = float(np.float32(recall_target))
    if recall == 1:
        return n, 0
    # One of k winners has its window to itself with probability about exp((1 - k) / needed).
    needed = math.floor((k - 1) / -math.log(recall)) if recall else 0
    needed = min(whole, max(tile, needed))
    if whole < 2 * needed:
        return n, 0
    log2 = min((whole // needed).bit_length() - 1, _ceil_log2(n // tile))
    return tile * -(-n // (tile << log2)), log2


def check_recall_target(recall_target: object) -> None:
    if not isinstance(recall_target, Real):
        raise ValueError(f"recall_target must be a plain number, got {recall_target=}")
    if not 0 < float(recall_target) <= 1:
        raise ValueError(f"recall_target must be in (0, 1], got recall_target={recall_target!r}")


def _whole_length(n: int, override: int) -> int:
    if 0 <= override < n:
        raise ValueError(f"reduction_input_size_override={override} is below the row length n={n}")
    return max(n, override)


def _ceil_log2(number: int) -> int:
    return (number - 1).bit_length()
