"""The statistics of the sampled threshold: which ranks of a sample bracket a row's k-th entry."""

import math
from typing import NamedTuple

# These repeat constants of `kernels/sieving/sieve.cuh`.
RUN = 8
SLACK = 32


class Bracket(NamedTuple):
    low_rank: int  # this group's best is very likely no winner; 0 if no group's is
    high_rank: int  # this group's best is very likely a winner; 0 if no group's is
    capacity: int  # very likely, no more entries of the row than this lie between the two


def bracket(
    n: int, k: int, groups: int, group_size: int, sigmas: float, open_above: bool = False
) -> Bracket:
    """For a sample that keeps the best of `group_size` draws in each of `groups` groups.

    Entries are distinct and the draws are spread by a hash, so none of this depends on the data.
    """
    share = k / n

    def margin(count: float, sign: int, chance: float = 0) -> float:
        # The square root of a count of rare events is nearly normal, with deviation 1/2.
        deviation = math.sqrt(1 - chance) / 2
        return max(math.sqrt(count) + sign * sigmas * deviation, 0) ** 2

    def share_above(rank: int) -> float:
        return 1 - math.pow(1 - rank / groups, 1 / group_size)

    # Winners may each have a group to themselves, as in a sorted row, or share groups by chance.
    winning_groups = groups * (1 - math.pow(1 - share, group_size))
    low_rank = math.ceil(margin(groups * group_size * share, +1, share)) + 1
    high_rank = 0 if open_above else max(math.floor(margin(winning_groups, -1, share)) - 1, 0)

    between = min(low_rank, groups) - high_rank
    expected = n * (share_above(high_rank + between) - share_above(high_rank))
    capacity = math.ceil(expected * margin(between, +1) / between)
    return Bracket(low_rank if low_rank <= groups else 0, high_rank, min(capacity, n))


def draws_for(n: int, k: int, groups: int, most: int) -> int:
    """How many draws each group of `kernels/sieving/sieve.cuh` keeps the best of."""
    return 1 << (min(n // (4 * max(k, groups)), most) // 2).bit_length()


def most_candidates(n: int, k: int, groups: int, draws: int, sigmas: int) -> float:
    """Very likely, no more entries of a row than this reach the bound of the sieve."""

    def raised(count: float) -> float:
        deviation = math.sqrt(max(1 - count / groups, 0)) / 2
        return (math.sqrt(count) + sigmas * deviation) ** 2

    rank = max(int(raised(groups * (1 - math.pow(1 - min(k / n, 1), draws)))) + 1, 2 * RUN)
    reaching = min(raised(rank + rank // SLACK) / groups, 1)
    return n * (1 - math.pow(1 - reaching, 1 / draws))
