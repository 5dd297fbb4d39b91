"""Chooses the kernels and their launch shapes, from the problem and the device alone."""

import math

from dtopk.gpu import sampling
from dtopk.gpu.recipe import (
    Problem,
    Recipe,
    RecipeBuilder,
    ceil_div,
    clamp,
    power_above,
    power_below,
    round_up,
)
from dtopk.gpu.tuning import TUNING, Device, Tuning
from dtopk.windows import Windows

WARP = 32
MOST_THREADS = 1024
SECTOR_BYTES = 32
SAMPLE_THREADS = 256
# These repeat constants of the kernels, and size the memory that goes with them.
QUAD = 4
BINS_PER_THREAD = 4
OUTBOX_BYTES = 1024
TALLY_WORDS = 6
OWNED_WINDOWS = 4
MOST_HITS = 64


def choose(problem: Problem, device: Device, tuning: Tuning = TUNING) -> Recipe:
    builder = RecipeBuilder(problem, device, tuning)
    if problem.windows:
        _approximate(builder, problem.windows, problem.start, aggregate=problem.k is not None)
    elif builder.n <= tuning.short_n and builder.k <= tuning.short_k:
        _tournament(builder)
    elif not _try_block_per_row(builder):
        if builder.n > tuning.unsampled_n and builder.rows * builder.n > tuning.unsampled_elements:
            _sample(builder)
            _filter(builder)
        else:
            _reserve_for_radix_select(builder)
            builder.launch("clear", ceil_div(builder.rows * builder.params.tally_words, 1024), 256)
        _radix_select(builder)
    return builder.recipe()


def _tournament(builder: RecipeBuilder) -> None:
    quads = ceil_div(builder.n, QUAD)
    lanes = power_above(math.isqrt(quads - 1) + 1)
    spans = power_above(ceil_div(quads, lanes))
    threads = builder.tuning.short_threads
    blocks = ceil_div(builder.rows * lanes, threads)
    shared_bytes = threads * spans * QUAD * max(builder.key_bytes, 4)
    builder.launch("short_rows", blocks, threads, shared_bytes, LANES=lanes, SPANS=spans)


def _try_block_per_row(builder: RecipeBuilder) -> bool:
    """Adds span pruning in a block for each row, unless that would be too much for a block."""
    tuning, rows, n, k = builder.tuning, builder.rows, builder.n, builder.k
    if k > tuning.block_k:
        return False
    row_bytes = n * builder.key_bytes
    multiprocessors = builder.device.multiprocessors
    many_rows = rows >= tuning.fused_rows * multiprocessors
    fused = not builder.strided and (many_rows or row_bytes <= tuning.fused_row_bytes)
    span = _span_vectors(builder, fused)
    length = span * builder.vector
    spans = ceil_div(n + builder.vector - 1, length) if span else 0
    fused = fused and 0 < spans * builder.key_bytes <= tuning.fused_maxima_bytes + builder.key_bytes
    entries = spans + k * length if span else n
    # Teams are no help on strided rows, which they would read one element to a sector.
    team_is_free = rows * tuning.worthwhile_team <= multiprocessors and not builder.strided
    if entries + 4 * k > tuning.block_entries and (team_is_free or not span):
        return False

    # With few rows only latency counts. With many, small blocks spend less time at barriers.
    threads = max(row_bytes // 64 if fused else 0, entries // 8, k)
    if rows > multiprocessors:
        work = row_bytes // tuning.fused_bytes_per_thread if fused else entries // 16
        to_fill = multiprocessors * tuning.prune_residents // rows
        enough = max(work, to_fill, k // tuning.winners_per_thread)
        threads = min(threads, enough, tuning.prune_threads)
    threads = clamp(power_below(threads), WARP, MOST_THREADS)
    capacity = round_up(k + k // 4 + 16, WARP)
    shared_bytes = 2 * capacity * builder.entry_bytes + fused * spans * builder.key_bytes
    if shared_bytes + _radix_shared_bytes(builder, threads) > builder.device.shared_bytes:
        return False

    builder.set(spans=spans, capacity=capacity)
    if span and not fused:
        _span_maxima(builder, span)
    builder.launch(
        *("prune", rows, threads, shared_bytes),
        SPAN=span,
        FUSED=fused,
        LOADS=max(tuning.fused_loads, span // WARP) if fused else 0,
        BLOCKS=builder.blocks_for(tuning.prune_residents, threads),
    )
    return True


def _span_vectors(builder: RecipeBuilder, fused: bool) -> int:
    """The length of a span, in vectors, or 0 if no length would leave out much of the row."""
    tuning, n, k = builder.tuning, builder.n, builder.k
    length = power_below(math.sqrt(2 * n / k) * tuning.span_scale)
    if fused:
        length = max(length, power_above(n * builder.key_bytes // tuning.fused_maxima_bytes))
    length = min(max(length, builder.vector), power_below(n / (3 * k)))
    # A contiguous span must fit in the loads that one warp has in flight.
    return min(length // builder.vector, n if builder.strided else 8 * WARP)


def _span_maxima(builder: RecipeBuilder, span: int) -> None:
    threads, spans = builder.tuning.maxima_threads, builder.params.spans
    builder.set(spans=round_up(spans, SECTOR_BYTES // builder.key_bytes))
    builder.reserve(maxima=builder.params.spans * builder.key_bytes)
    if builder.strided:
        across = min(power_above(builder.rows), WARP)
        blocks = ceil_div(builder.rows, across) * ceil_div(spans * across, threads)
        builder.launch("column_maxima", blocks, threads, SPAN=span, ACROSS=across)
    else:
        loads = max(builder.tuning.maxima_loads, span // WARP)
        per_row = ceil_div(spans * span, threads * loads)
        builder.set(blocks_per_row=per_row)
        builder.launch("row_maxima", builder.rows * per_row, threads, SPAN=span, LOADS=loads)


def _sample(builder: RecipeBuilder) -> None:
    tuning, rows, n, k = builder.tuning, builder.rows, builder.n, builder.k
    # This balances the cost of the draws against that of the candidates that they save.
    worthwhile = max(3 * math.sqrt(n) + 2 * math.cbrt(k * n), tuning.free_draws / rows)
    # A few hundred winners among the draws are enough.
    draws = power_below(max(min(worthwhile, 256 * n / k, n / 16), SAMPLE_THREADS))
    draws = min(draws, SAMPLE_THREADS * tuning.sample_groups)
    # The filter sorts the groups, so they are as few as leaves most winners one to themselves.
    groups = clamp(power_above(8 * draws * k // n), 128, min(draws, tuning.sample_groups))
    groups = max(groups, draws // SAMPLE_THREADS)
    bracket = sampling.bracket(n, k, groups, draws // groups, tuning.sigmas)
    builder.set(groups=groups, group_size=draws // groups, **bracket._asdict())
    _reserve_for_radix_select(builder)
    entry = builder.entry_bytes
    builder.reserve(samples=groups * entry, brackets=2 * entry, candidates=bracket.capacity * entry)
    builder.launch("sample", rows * draws // SAMPLE_THREADS, SAMPLE_THREADS)


def _filter(builder: RecipeBuilder) -> None:
    tuning, rows, n, groups = builder.tuning, builder.rows, builder.n, builder.params.groups
    # Few groups mean a small k: hits are rare, and a block is cheap to start.
    light = groups <= tuning.filter_threads
    threads = _threads_with_outboxes(builder, clamp(groups, tuning.filter_threads, MOST_THREADS))
    loads = min(tuning.filter_loads // (1 if light else 2), MOST_HITS // builder.vector)
    resident = builder.blocks_for(tuning.filter_residents, threads)
    at_once = resident * builder.device.multiprocessors
    # One wave if the rows share it out evenly enough, and otherwise so many that it hardly matters.
    per_row = at_once // rows if at_once % rows <= at_once // 8 else ceil_div(6 * at_once, rows)
    if light:
        per_row = max(per_row, n * builder.key_bytes // tuning.filter_block_bytes)
    per_row = clamp(per_row, 1, ceil_div(n, threads * loads * builder.vector))
    builder.set(blocks_per_row=per_row)
    shared_bytes = max(_outbox_bytes(threads), 2 * groups * builder.entry_bytes)
    builder.launch("filter", rows * per_row, threads, shared_bytes, LOADS=loads, BLOCKS=resident)


def _approximate(builder: RecipeBuilder, dealt: Windows, start: int, aggregate: bool) -> None:
    rows, windows, threads = builder.rows, dealt.count, builder.tuning.deal_threads
    first_lap, lead = divmod(start, windows)
    laps = ceil_div(lead + builder.n, windows)
    builder.set(windows=windows, seed=dealt.seed, first_lap=first_lap, lead=lead, laps=laps)
    across_rows = builder.strided and builder.params.inner >= WARP // 4
    slabs = ceil_div(windows, OWNED_WINDOWS * (1 if across_rows else WARP))
    warps = slabs * ceil_div(rows, WARP if across_rows else 1)
    resident = builder.blocks_for(builder.tuning.deal_residents, threads)
    at_once = resident * builder.device.multiprocessors * threads // WARP
    parts = clamp(at_once // warps, 1, ceil_div(laps, 16))

    builder.set(parts=parts, aggregate=aggregate)
    if parts > 1:
        builder.reserve(partials=parts * windows * builder.entry_bytes)
    if aggregate:
        builder.set(capacity=windows)
        builder.reserve(candidates=windows * builder.entry_bytes)
        _reserve_for_radix_select(builder)
    blocks = ceil_div(warps * parts * WARP, threads)
    builder.launch("deal", blocks, threads, ACROSS_ROWS=across_rows, BLOCKS=resident)
    if parts > 1:
        builder.launch("join_parts", ceil_div(rows * windows, 128), 128)
    if aggregate:
        _radix_select(builder)


def _radix_shape(builder: RecipeBuilder) -> tuple[int, int]:
    """The blocks in a row's team, and their threads."""
    multiprocessors = builder.device.multiprocessors
    # A sample can mislead, and then the team has the whole row to go through.
    most = builder.params.windows or builder.n
    if builder.rows > multiprocessors:
        threads = power_above(most // 16)
    else:
        # Barriers are quicker in smaller blocks, so these grow only once every thread has work.
        per_block = (builder.params.capacity or most) * builder.rows // multiprocessors
        threads = min(power_above(most // 4), max(builder.tuning.team_threads, per_block // 4))
    threads = clamp(power_below(threads), WARP, builder.tuning.radix_threads)
    threads = _threads_with_outboxes(builder, threads)
    if most <= builder.tuning.few_entries:
        return 1, threads
    return clamp(multiprocessors // builder.rows, 1, ceil_div(most, 2 * threads)), threads


def _reserve_for_radix_select(builder: RecipeBuilder) -> None:
    """Comes first, since the kernels before it clear its tallies and keep some winners."""
    team, threads = _radix_shape(builder)
    bins = BINS_PER_THREAD * threads
    passes = ceil_div(8 * builder.key_bytes + builder.params.slot_bits, bins.bit_length() - 1)
    builder.set(tally_words=TALLY_WORDS + (passes * bins if team > 1 else 0))
    builder.reserve(
        tallies=builder.params.tally_words * builder.position_bytes,
        doubtful=_few_entries(builder) * builder.entry_bytes,
    )
    if builder.params.sorted:
        builder.reserve(winners=builder.k * builder.entry_bytes)


def _radix_select(builder: RecipeBuilder) -> None:
    team, threads = _radix_shape(builder)
    builder.set(blocks_per_row=team)
    builder.launch(
        *("radix_select", builder.rows * team, threads, _outbox_bytes(threads), team > 1),
        FEW=_few_entries(builder),
        BLOCKS=builder.blocks_for(MOST_THREADS, threads),
    )
    if builder.params.sorted:
        _sort_winners(builder)


def _sort_winners(builder: RecipeBuilder) -> None:
    k, entry = builder.k, builder.entry_bytes
    run = min(builder.tuning.sort_run_bytes // entry, power_above(k))
    per_row = ceil_div(k, run)
    blocks = builder.rows * per_row
    threads = clamp(
        run if blocks <= builder.device.multiprocessors else run // 4, WARP, MOST_THREADS
    )
    builder.set(blocks_per_row=per_row, run=run, capacity=run)
    builder.launch("sort_runs", blocks, threads, 2 * run * entry)
    if 2 * run < k:
        builder.reserve(merged=k * entry)
    while (params := builder.params).run < k:
        builder.launch("merge_runs", blocks, threads, run * entry)
        builder.set(run=2 * params.run, winners=params.merged, merged=params.winners)


def _radix_shared_bytes(builder: RecipeBuilder, threads: int) -> int:
    """Static shared memory: the histogram, and less than 2 KiB for the block's reductions."""
    return BINS_PER_THREAD * threads * builder.position_bytes + 2048


def _few_entries(builder: RecipeBuilder) -> int:
    """Room for the entries in doubt, which is less where it would outweigh the result."""
    most = builder.tuning.few_entries
    return most if builder.rows <= builder.device.multiprocessors else min(most, 1024)


def _outbox_bytes(threads: int) -> int:
    return 2 * OUTBOX_BYTES * threads // WARP


def _threads_with_outboxes(builder: RecipeBuilder, threads: int) -> int:
    """`threads`, or as many as the device has shared memory for."""
    while (
        _outbox_bytes(threads) + _radix_shared_bytes(builder, threads) > builder.device.shared_bytes
    ):
        threads //= 2
    return threads
