"""What the choice of strategy promises for every card, checked without one."""

import struct

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from dtopk.core import scoring
from dtopk.core.order import order_for
from dtopk.core.windows import Windows
from dtopk.gpu import neighbors, nvrtc, recipe, sampling, strategy
from dtopk.gpu.neighbors.params import FIELDS as SEARCH_FIELDS
from dtopk.gpu.params import FIELDS, POINTERS
from dtopk.gpu.recipe import Limits, Problem, Segments
from dtopk.gpu.strategy import (
    approximate,
    binning,
    listing,
    radix,
    segments,
    sieving,
    sizes,
    softmax,
    sorting,
    tournaments,
)
from dtopk.gpu.tuning import Device

CARDS = {
    "sm_75": Device(40, 1024, 64 * 1024, 75),
    "sm_80": Device(108, 2048, 163 * 1024, 80),
    "sm_86": Device(82, 1536, 99 * 1024, 86),
    "sm_90": Device(132, 2048, 227 * 1024, 90),
    "sm_90a": Device(132, 2048, 227 * 1024, 90, warp_groups=True),
    "sm_100": Device(148, 2048, 227 * 1024, 100),
    "sm_120": Device(170, 1536, 99 * 1024, 120),
}
FOLDERS = """
    approximate binning listing pruning radix segments sieving softmax sorting streaming tournaments
"""
# Between them these launch every kernel: (batch, n, k, strided), and the problem's other fields.
PROBLEMS = [
    ((10**6, 200, 8, False), {}),
    ((10**5, 4000, 8, False), {"limits": Limits(4, 8, (0, 4000, 1))}),
    ((2, 10**5, 50, False), {}),
    ((500, 30000, 10, True), {}),
    ((10**5, 3000, 10, True), {"interleaved": 1000}),
    ((1, 10**5, 10**4, False), {}),
    ((10**6, 35, 8, False), {}),
    ((5000, 3000, 100, True), {}),
    ((1, 4000, 400, False), {}),
    ((1, 4000, 400, False), {"sorted": False}),
    ((1, 16000, 400, False), {"sorted": False}),
    ((1, 2 * 10**4, 400, False), {}),
    ((1, 10**5, 400, False), {}),
    ((1, 2**33, 10**7, False), {}),
    ((500, 10**5, 50, False), {"temperature": 1.0}),
    ((50, 300, 8, False), {"temperature": 1.0}),
    ((1, 2**24, 100, False), {"windows": Windows(4096, 0)}),
    ((1, 2**18, 400, False), {"windows": Windows(2**14, 0)}),
    ((1, 10**6, 3, False), {"segments": Segments(1000, 4, True)}),
    ((1, 10**6, 100, False), {"segments": Segments(1000, 4, True)}),
]


def recipe_for(card, dtype, batch, n, k, strided, **fields):
    order = order_for(np.dtype("f2" if "temperature" in fields and dtype[0] != "f" else dtype))
    size = order.dtype.itemsize
    strides = (0, size, batch * size) if strided else (0, n * size, size)
    return strategy.choose(Problem((1, batch, n), strides, order, k, **fields), CARDS[card])


def launches_of(card, dtype):
    recipes = [recipe_for(card, dtype, *shape, **fields) for shape, fields in PROBLEMS]
    return {launch.kernel: launch for each in recipes for launch in each.launches}


def compiled(source, card):
    core = pytest.importorskip("cuda.core", reason="needs NVRTC, from the dev extra")
    options = core.ProgramOptions(
        arch=card,
        std="c++17",
        device_int128=True,
        fma=False,
        include_path=str(nvrtc.DIRECTORY),
        device_as_default_execution_space=True,  # as CuPy compiles
    )
    return bytes(core.Program(source, "c++", options).compile("cubin").code)


def static_shared_bytes(cubin, name):
    """The size of a kernel's shared section, from the section headers of its ELF file."""
    (table,), (size, count, names) = (
        struct.unpack_from("Q", cubin, 40),
        struct.unpack_from("3H", cubin, 58),
    )
    sections = [struct.unpack_from("2I4Q", cubin, table + i * size) for i in range(count)]
    wanted, start = f".nv.shared.{name}\0".encode(), sections[names][4]
    return sum(s[5] for s in sections if cubin.startswith(wanted, start + s[0]))


@pytest.mark.parametrize(
    ("card", "dtype"),
    [
        pytest.param("sm_75", "f8", marks=pytest.mark.slow),
        pytest.param("sm_80", "f2", marks=pytest.mark.slow),
        pytest.param("sm_86", "i1", marks=pytest.mark.slow),
        ("sm_90", "f4"),
        pytest.param("sm_120", "f8", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_compiles_and_fits_shared_memory(card, dtype):
    launches = launches_of(card, dtype)
    sources = [path for name in FOLDERS.split() for path in nvrtc.DIRECTORY.glob(f"{name}/*.cu")]
    assert {kernel.function for kernel in launches} == {path.stem for path in sources}
    for kernel, launch in launches.items():
        cubin = compiled(nvrtc.source_of(kernel), card)
        needed = static_shared_bytes(cubin, kernel.function) + launch.shared_bytes
        assert needed <= CARDS[card].shared_bytes, kernel


def test_the_largest_cluster_stays_within_its_bound_on_shared_variables():
    (launch,) = recipe_for("sm_90", "f8", 1, 65536, 65536, False, sorted=False).launches
    cubin = compiled(nvrtc.source_of(launch.kernel), "sm_90")
    assert static_shared_bytes(cubin, "write_binned") <= binning.STATIC_BYTES + 4 * launch.threads


def launches_of_searches(monkeypatch, device, dtype):
    """The shared bytes of each kernel that searches of few and of many queries launch."""
    launches = {}

    def launch(kernel, blocks, params, shared_bytes=0):
        launches[kernel] = shared_bytes
        if "unsettled" in params.arrays:
            params.arrays["unsettled"][...] = False

    monkeypatch.setattr(neighbors.card, "describe", lambda: device)
    monkeypatch.setattr(neighbors.card, "launch", launch)
    monkeypatch.setattr(neighbors.card, "multiply", lambda *arrays: None)
    for count, n, k in (3, 5000, 5), (300, 5000, 5), (3, 50, 5), (3, 5000, 4096):
        queries, base = np.empty((count, 64), dtype), np.empty((n, 64), dtype)
        neighbors.nearest(queries, base, scoring.Search("l2", k), None, 1 << 26)
    neighbors.narrow(np.empty(1))
    return launches


@pytest.mark.parametrize(
    ("card", "dtype"),
    [("sm_75", "f8"), pytest.param("sm_86", "i1", marks=pytest.mark.slow), ("sm_90a", "f4")],
)
def test_the_kernels_of_a_search_compile_and_fit_shared_memory(monkeypatch, card, dtype):
    launches = launches_of_searches(monkeypatch, CARDS[card], dtype)
    unused = {path.stem for path in nvrtc.DIRECTORY.glob("neighbors/*.cu")}
    for kernel, shared_bytes in launches.items():
        cubin = compiled(nvrtc.source_of(kernel), card)
        needed = static_shared_bytes(cubin, kernel.function) + shared_bytes
        assert needed <= CARDS[card].shared_bytes, kernel
        unused.discard(kernel.function)
    assert unused == ({"scan_raw", "scan_tiles"} if card == "sm_75" else set())


def lengths(bits):
    return st.floats(0, bits).map(lambda exponent: int(2**exponent))


def further_fields(n, k):
    windows = [Windows(count, 0) for count in (max(k, 128), 20 * k) if count < n]
    return st.one_of(
        st.just({}),
        st.just({"sorted": False}),
        st.just({"temperature": 1.0}),
        st.fixed_dictionaries({"windows": st.sampled_from([None, *windows])}),
        st.fixed_dictionaries({"limits": st.builds(Limits, st.just(8), st.just(4))}),
        st.fixed_dictionaries({"segments": st.builds(Segments, lengths(20), st.just(8))}),
    )


@pytest.mark.parametrize("card", CARDS)
@given(st.data(), st.sampled_from(["u1", "f2", "f4", "f8"]), st.booleans())
def test_any_problem_gets_launches_that_its_card_can_run(card, data, dtype, strided):
    n = data.draw(lengths(34))
    batch, k = data.draw(lengths(35 - n.bit_length())), min(data.draw(lengths(n.bit_length())), n)
    fields = data.draw(further_fields(n, k))
    rows = batch * (fields["segments"].per_row if "segments" in fields else 1)
    assume(rows * k < 2**34 and rows < 2**31)  # a larger result fits on no card
    chosen = recipe_for(card, dtype, batch, n, k, strided, **fields)
    for launch in chosen.launches:
        most = CARDS[card].multiprocessors if launch.cooperative else 2**31 - 1
        assert 0 < launch.blocks <= most
        assert launch.threads in range(32, 1025, 32)
        assert launch.shared_bytes <= CARDS[card].shared_bytes

    if batch * n * np.dtype(dtype).itemsize >= 2**29 and not fields:
        assert_within_budget(chosen, dtype, batch, n, k)


def assert_within_budget(chosen, dtype, batch, n, k):
    entry = max(dict(chosen.launches[-1].kernel.macros)["ENTRY_BYTES"], 8)
    assert chosen.workspace_bytes <= batch * (0.05 * n * np.dtype(dtype).itemsize + 8 * k * entry)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize(
    "problem",
    [
        ("f8", 1024, 65536, 2896),  # a sample sort of few buckets
        ("f4", 1, 2**33, 638450708),
        ("f2", 2430, 333667, 2163),  # a small sample
        ("f8", 3377, 61037, 716),
        ("f8", 7772, 35302, 296),  # short spans
    ],
)
def test_the_workspace_stays_within_its_budget_where_that_is_tight(card, strided, problem):
    assert_within_budget(recipe_for(card, *problem, strided), *problem)


@pytest.mark.parametrize(
    ("struct", "kernel", "fields"),
    [("KernelParams", "clear", POINTERS + FIELDS), ("Search", "narrow", SEARCH_FIELDS)],
)
def test_the_host_reads_the_params_as_the_compiler_does(monkeypatch, struct, kernel, fields):
    claims = {f"sizeof({struct}::{field})": 8 for field in fields}
    claims[f"sizeof({struct})"] = 8 * len(fields)
    test_python_and_cuda_agree_on_constants(monkeypatch, kernel, claims)


@pytest.mark.parametrize(
    ("kernel", "copies"),
    [
        ("lanes", {"kWarp": recipe.WARP, "kQuad": tournaments.QUAD}),
        ("write_binned", {"8 * sizeof(Items)": binning.MOST_ITEMS}),
        ("draw", {"kOwned": sorting.OWNED_GROUPS}),
        ("list_runs", {"kRun": listing.RUN, "sizeof(Hits)": listing.HITS_BYTES}),
        ("normalise", {"sizeof(Exponentials)": softmax.PART_BYTES}),
        ("deal", {"kOwned": approximate.OWNED_WINDOWS}),
        ("filter", {"kOutbox * sizeof(Entry)": radix.OUTBOX_BYTES}),
        (
            "radix_select",
            {
                "kBinsPerThread": sizes.BINS_PER_THREAD,
                "sizeof(Tally) / sizeof(Position)": radix.TALLY_WORDS,
            },
        ),
        (
            "long_segments",
            {
                "kCrowd": sizes.CROWD,
                "kRivals": sizes.RIVALS,
                "kFew": sieving.FEW_DRAWS,
                "kRun": sampling.RUN,
                "kSlack": sampling.SLACK,
                "sizeof(Queue) / sizeof(Position)": segments.QUEUE_WORDS,
                "sizeof(Piece)": segments.PIECE_BYTES,
            },
        ),
        (
            "list_members",
            {"kCount": segments.COUNT, "kReserve": segments.RESERVE, "kPlace": segments.PLACE},
        ),
        ("find_frame", {"kSample": scoring.FRAME_SAMPLE, "kRawCosine": neighbors.RAW_COSINE}),
        ("place_queries", {"kShortestQuery": scoring.SHORTEST_QUERY, "kTame": scoring.TAME}),
        ("scan_raw", {"kSpan": neighbors.plan.RAW_SPAN}),
        ("scan_products", {"kLoads": neighbors.scans.PRODUCT_LOADS}),
        ("scan_tiles", {"kSpan": neighbors.plan.TILE_SPAN, "kDepth": neighbors.plan.DEPTH}),
        (
            "score",
            {
                "kTeam * kPack": scoring.LANES,
                "kRescale": scoring.RESCALE,
                "kRescalings": scoring.RESCALINGS,
            },
        ),
    ],
)
def test_python_and_cuda_agree_on_constants(monkeypatch, kernel, copies):
    kernels = launches_of("sm_90", "f4") | launches_of_searches(monkeypatch, CARDS["sm_90"], "f4")
    source = nvrtc.source_of(next(k for k in kernels if k.function == kernel))
    claims = "".join(f"static_assert({name} == {value});\n" for name, value in copies.items())
    assert compiled(source + claims, "sm_90")
