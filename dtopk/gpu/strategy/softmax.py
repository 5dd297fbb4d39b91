"""Log-probabilities: sums of exponentials for parts of each row, and a kernel that joins them."""

from dtopk.gpu.recipe import MOST_THREADS, WARP, RecipeBuilder, ceil_div, clamp, power_above

PART_BYTES = 16  # of `Exponentials` in `kernels/softmax/exponentials.cuh`
THREADS = 256
LOADS = 4
MOST_TURNS = 8  # that a warp takes over a row's parts and winners, before a block does it instead


def reserve_parts(builder: RecipeBuilder, parts: int) -> None:
    """For a kernel that reads each row in so many parts, and sums them for any softmax."""
    if builder.mantissa_bits:
        builder.set(summed_parts=parts)
        builder.reserve(exponentials=parts * PART_BYTES)


def normalise(builder: RecipeBuilder) -> None:
    """Follows a sorted selection."""
    if not builder.params.summed_parts:
        _sum_alone(builder)
    work = max(builder.params.summed_parts, builder.k)
    team = min(power_above(ceil_div(work, 2)), WARP)
    if work > MOST_TURNS * WARP:
        team = min(power_above(work // 4), MOST_THREADS)
    threads = team if team > WARP else THREADS
    blocks = ceil_div(builder.rows * team, threads)
    bits = builder.mantissa_bits
    builder.launch("softmax/normalise", blocks, threads, TEAM=team, MANTISSA_BITS=bits)


def _sum_alone(builder: RecipeBuilder) -> None:
    turns = ceil_div(builder.n, builder.vector * LOADS)
    lanes = 1 if builder.strided else min(power_above(turns), WARP)
    at_once = builder.device.multiprocessors * builder.device.threads_per_multiprocessor
    parts = clamp(4 * at_once // (builder.rows * lanes), 1, ceil_div(turns, 2 * lanes))
    reserve_parts(builder, parts)
    builder.launch(
        *("softmax/sum_exponentials", ceil_div(builder.rows * parts * lanes, THREADS), THREADS),
        LANES=lanes,
        LOADS=LOADS,
        MANTISSA_BITS=builder.mantissa_bits,
    )
