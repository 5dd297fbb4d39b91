"""Chooses the kernels and their launch shapes, from the problem and the device alone."""

import math

from dtopk.gpu import sampling
from dtopk.gpu.recipe import (
    Draft,
    Problem,
    Recipe,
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
    draft = Draft(problem, device, tuning)
    if problem.windows:
        _approximate(draft, problem.windows, problem.start, aggregate=problem.k is not None)
    elif draft.n <= tuning.short_n and draft.k <= tuning.short_k:
        _tournament(draft)
    elif not _try_block_per_row(draft):
        if draft.n > tuning.unsampled_n and draft.rows * draft.n > tuning.unsampled_elements:
            _sample(draft)
            _filter(draft)
        else:
            _reserve_for_radix_select(draft)
            draft.launch("clear", ceil_div(draft.rows * draft.job.tally_words, 1024), 256)
        _radix_select(draft)
    return draft.recipe()


def _tournament(draft: Draft) -> None:
    quads = ceil_div(draft.n, QUAD)
    lanes = power_above(math.isqrt(quads - 1) + 1)
    windows = power_above(ceil_div(quads, lanes))
    threads = draft.tuning.short_threads
    blocks = ceil_div(draft.rows * lanes, threads)
    shared_bytes = threads * windows * QUAD * max(draft.key_bytes, 4)
    draft.launch("short_rows", blocks, threads, shared_bytes, LANES=lanes, WINDOWS=windows)


def _try_block_per_row(draft: Draft) -> bool:
    """Adds window pruning in a block for each row, unless that would be too much for a block."""
    tuning, rows, n, k = draft.tuning, draft.rows, draft.n, draft.k
    if k > tuning.block_k:
        return False
    row_bytes = n * draft.key_bytes
    multiprocessors = draft.device.multiprocessors
    many_rows = rows >= tuning.fused_rows * multiprocessors
    fused = not draft.strided and (many_rows or row_bytes <= tuning.fused_row_bytes)
    window = _window_vectors(draft, fused)
    length = window * draft.vector
    windows = ceil_div(n + draft.vector - 1, length) if window else 0
    fused = fused and 0 < windows * draft.key_bytes <= tuning.fused_maxima_bytes + draft.key_bytes
    entries = windows + k * length if window else n
    # Teams are no help on strided rows, which they would read one element to a sector.
    team_is_free = rows * tuning.worthwhile_team <= multiprocessors and not draft.strided
    if entries + 4 * k > tuning.block_entries and (team_is_free or not window):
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
    shared_bytes = 2 * capacity * draft.entry_bytes + fused * windows * draft.key_bytes
    if shared_bytes + _radix_shared_bytes(draft, threads) > draft.device.shared_bytes:
        return False

    draft.set(windows=windows, capacity=capacity)
    if window and not fused:
        _window_maxima(draft, window)
    draft.launch(
        *("prune", rows, threads, shared_bytes),
        WINDOW=window,
        FUSED=fused,
        LOADS=max(tuning.fused_loads, window // WARP) if fused else 0,
        BLOCKS=draft.blocks_for(tuning.prune_residents, threads),
    )
    return True


def _window_vectors(draft: Draft, fused: bool) -> int:
    """The length of a window, in vectors, or 0 if no length would leave out much of the row."""
    tuning, n, k = draft.tuning, draft.n, draft.k
    length = power_below(math.sqrt(2 * n / k) * tuning.window_scale)
    if fused:
        length = max(length, power_above(n * draft.key_bytes // tuning.fused_maxima_bytes))
    length = min(max(length, draft.vector), power_below(n / (3 * k)))
    # A contiguous window must fit in the loads that one warp has in flight.
    return min(length // draft.vector, n if draft.strided else 8 * WARP)


def _window_maxima(draft: Draft, window: int) -> None:
    threads, windows = draft.tuning.maxima_threads, draft.job.windows
    draft.set(windows=round_up(windows, SECTOR_BYTES // draft.key_bytes))
    draft.reserve(maxima=draft.job.windows * draft.key_bytes)
    if draft.strided:
        across = min(power_above(draft.rows), WARP)
        blocks = ceil_div(draft.rows, across) * ceil_div(windows * across, threads)
        draft.launch("column_maxima", blocks, threads, WINDOW=window, ACROSS=across)
    else:
        loads = max(draft.tuning.maxima_loads, window // WARP)
        per_row = ceil_div(windows * window, threads * loads)
        draft.set(blocks_per_row=per_row)
        draft.launch("row_maxima", draft.rows * per_row, threads, WINDOW=window, LOADS=loads)


def _sample(draft: Draft) -> None:
    tuning, rows, n, k = draft.tuning, draft.rows, draft.n, draft.k
    # This balances the cost of the draws against that of the candidates that they save.
    worthwhile = max(3 * math.sqrt(n) + 2 * math.cbrt(k * n), tuning.free_draws / rows)
    # A few hundred winners among the draws are enough.
    draws = power_below(max(min(worthwhile, 256 * n / k, n / 16), SAMPLE_THREADS))
    draws = min(draws, SAMPLE_THREADS * tuning.sample_groups)
    # The filter sorts the groups, so they are as few as leaves most winners one to themselves.
    groups = clamp(power_above(8 * draws * k // n), 128, min(draws, tuning.sample_groups))
    groups = max(groups, draws // SAMPLE_THREADS)
    bracket = sampling.bracket(n, k, groups, draws // groups, tuning.sigmas)
    draft.set(groups=groups, group_size=draws // groups, **bracket._asdict())
    _reserve_for_radix_select(draft)
    entry = draft.entry_bytes
    draft.reserve(samples=groups * entry, brackets=2 * entry, candidates=bracket.capacity * entry)
    draft.launch("sample", rows * draws // SAMPLE_THREADS, SAMPLE_THREADS)


def _filter(draft: Draft) -> None:
    tuning, rows, n, groups = draft.tuning, draft.rows, draft.n, draft.job.groups
    # Few groups mean a small k: hits are rare, and a block is cheap to start.
    light = groups <= tuning.filter_threads
    threads = _threads_with_outboxes(draft, clamp(groups, tuning.filter_threads, MOST_THREADS))
    loads = min(tuning.filter_loads // (1 if light else 2), MOST_HITS // draft.vector)
    resident = draft.blocks_for(tuning.filter_residents, threads)
    at_once = resident * draft.device.multiprocessors
    # One wave if the rows share it out evenly enough, and otherwise so many that it hardly matters.
    per_row = at_once // rows if at_once % rows <= at_once // 8 else ceil_div(6 * at_once, rows)
    if light:
        per_row = max(per_row, n * draft.key_bytes // tuning.filter_block_bytes)
    per_row = clamp(per_row, 1, ceil_div(n, threads * loads * draft.vector))
    draft.set(blocks_per_row=per_row)
    shared_bytes = max(_outbox_bytes(threads), 2 * groups * draft.entry_bytes)
    draft.launch("filter", rows * per_row, threads, shared_bytes, LOADS=loads, BLOCKS=resident)


def _approximate(draft: Draft, dealing: Windows, start: int, aggregate: bool) -> None:
    rows, windows, threads = draft.rows, dealing.count, draft.tuning.deal_threads
    first_lap, lead = divmod(start, windows)
    laps = ceil_div(lead + draft.n, windows)
    draft.set(windows=windows, seed=dealing.seed, first_lap=first_lap, lead=lead, laps=laps)
    across_rows = draft.strided and draft.job.inner >= WARP // 4
    slabs = ceil_div(windows, OWNED_WINDOWS * (1 if across_rows else WARP))
    warps = slabs * ceil_div(rows, WARP if across_rows else 1)
    resident = draft.blocks_for(draft.tuning.deal_residents, threads)
    at_once = resident * draft.device.multiprocessors * threads // WARP
    parts = clamp(at_once // warps, 1, ceil_div(laps, 16))

    draft.set(parts=parts, aggregate=aggregate)
    if parts > 1:
        draft.reserve(partials=parts * windows * draft.entry_bytes)
    if aggregate:
        draft.set(capacity=windows)
        draft.reserve(candidates=windows * draft.entry_bytes)
        _reserve_for_radix_select(draft)
    blocks = ceil_div(warps * parts * WARP, threads)
    draft.launch("deal", blocks, threads, ACROSS_ROWS=across_rows, BLOCKS=resident)
    if parts > 1:
        draft.launch("join_parts", ceil_div(rows * windows, 128), 128)
    if aggregate:
        _radix_select(draft)


def _radix_shape(draft: Draft) -> tuple[int, int]:
    """The blocks in a row's team, and their threads."""
    multiprocessors = draft.device.multiprocessors
    # A sample can mislead, and then the team has the whole row to go through.
    most = draft.job.windows or draft.n
    if draft.rows > multiprocessors:
        threads = power_above(most // 16)
    else:
        # Barriers are quicker in smaller blocks, so these grow only once every thread has work.
        per_block = (draft.job.capacity or most) * draft.rows // multiprocessors
        threads = min(power_above(most // 4), max(draft.tuning.team_threads, per_block // 4))
    threads = clamp(power_below(threads), WARP, draft.tuning.radix_threads)
    threads = _threads_with_outboxes(draft, threads)
    if most <= draft.tuning.few_entries:
        return 1, threads
    return clamp(multiprocessors // draft.rows, 1, ceil_div(most, 2 * threads)), threads


def _reserve_for_radix_select(draft: Draft) -> None:
    """Comes first, since the kernels before it clear its tallies and keep some winners."""
    team, threads = _radix_shape(draft)
    bins = BINS_PER_THREAD * threads
    passes = ceil_div(8 * draft.key_bytes + draft.job.slot_bits, bins.bit_length() - 1)
    draft.set(tally_words=TALLY_WORDS + (passes * bins if team > 1 else 0))
    draft.reserve(
        tallies=draft.job.tally_words * draft.position_bytes,
        doubtful=_few_entries(draft) * draft.entry_bytes,
    )
    if draft.job.sorted:
        draft.reserve(winners=draft.k * draft.entry_bytes)


def _radix_select(draft: Draft) -> None:
    team, threads = _radix_shape(draft)
    draft.set(blocks_per_row=team)
    draft.launch(
        *("radix_select", draft.rows * team, threads, _outbox_bytes(threads), team > 1),
        FEW=_few_entries(draft),
        BLOCKS=draft.blocks_for(MOST_THREADS, threads),
    )
    if draft.job.sorted:
        _sort_winners(draft)


def _sort_winners(draft: Draft) -> None:
    k, entry = draft.k, draft.entry_bytes
    run = min(draft.tuning.sort_run_bytes // entry, power_above(k))
    per_row = ceil_div(k, run)
    blocks = draft.rows * per_row
    threads = clamp(run if blocks <= draft.device.multiprocessors else run // 4, WARP, MOST_THREADS)
    draft.set(blocks_per_row=per_row, run=run, capacity=run)
    draft.launch("sort_runs", blocks, threads, 2 * run * entry)
    if 2 * run < k:
        draft.reserve(merged=k * entry)
    while (job := draft.job).run < k:
        draft.launch("merge_runs", blocks, threads, run * entry)
        draft.set(run=2 * job.run, winners=job.merged, merged=job.winners)


def _radix_shared_bytes(draft: Draft, threads: int) -> int:
    """Static shared memory: the histogram, and less than 2 KiB for the block's reductions."""
    return BINS_PER_THREAD * threads * draft.position_bytes + 2048


def _few_entries(draft: Draft) -> int:
    """Room for the entries in doubt, which is less where it would outweigh the result."""
    most = draft.tuning.few_entries
    return most if draft.rows <= draft.device.multiprocessors else min(most, 1024)


def _outbox_bytes(threads: int) -> int:
    return 2 * OUTBOX_BYTES * threads // WARP


def _threads_with_outboxes(draft: Draft, threads: int) -> int:
    """`threads`, or as many as the device has shared memory for."""
    while _outbox_bytes(threads) + _radix_shared_bytes(draft, threads) > draft.device.shared_bytes:
        threads //= 2
    return threads
