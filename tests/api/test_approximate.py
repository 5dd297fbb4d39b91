"""Approximate top-k: its windows, its recall, and one answer however the work is split."""

import re
import runpy

import dask
import dask.array as da
import numpy as np
import pytest

import dtopk
from benchmarks import recall
from dtopk.core.windows import Windows
from tests import oracle, strategies

# By seed: the hash of laps 0, 1, 2, 3 and 2^33, and the windows, out of 384, of five positions.
LAPS, POSITIONS = [0, 1, 2, 3, 2**33], [383, 384, 385, 1000, 1_000_000]
VECTORS = {
    0: ([0, 0xE220A839, 0x6E789E6A, 0x06C45D18, 2111229911], [383, 57, 58, 210, 126]),
    1: ([0, 2433363436, 3203108257, 4170425070, 1388635015], [383, 364, 365, 137, 216]),
    2**64 - 1: ([0, 3839455607, 3919575143, 942667852, 2725937015], [383, 119, 120, 207, 121]),
}


@pytest.mark.parametrize("seed", VECTORS)
def test_the_hash_is_pinned(device, seed):
    hashes, _ = VECTORS[seed]
    assert Windows(2**32, seed).shifts(device.put(np.array(LAPS))).tolist() == hashes
    assert [oracle.lap_shift(seed, lap) for lap in LAPS] == hashes


@pytest.mark.parametrize("seed", VECTORS)
def test_the_windows_are_pinned(device, seed):
    x = np.zeros((5, 3 << 19), np.int8)
    x[range(5), POSITIONS] = 1
    options = {"recall_target": 0.97, "aggregate_to_topk": False, "seed": seed}
    values, indices = map(oracle.to_host, dtopk.approx_topk(device.put(x), 10, **options))
    assert values.shape == (5, 384)
    assert values.argmax(axis=1).tolist() == VECTORS[seed][1]
    assert indices[values == 1].tolist() == POSITIONS


def test_of_two_winners_in_one_window_the_lesser_is_lost(device):
    x = np.zeros((1, 3 << 19), np.float32)
    x[0, [57, 384, 385]] = 2, 3, 1  # positions 57 and 384 share a window
    _, indices = dtopk.approx_topk(device.put(x), 10, recall_target=0.97)
    assert indices[0, :3].tolist() == [384, 385, 0]


@pytest.mark.parametrize(("k", "target"), [(10, 0.99), (100, 0.9), (1000, 0.8)])
@pytest.mark.parametrize("pattern", recall.patterns(1, 256, 1, 1))
def test_recall_reaches_the_target(pattern, k, target):
    x = recall.patterns(32 if k == 10 else 2, 1 << 15 if k == 10 else 1 << 17, k, target)[pattern]()
    assert recall.mean_recall(x, k, target) >= target


@pytest.mark.parametrize("target", [0.5, 0.95])
@pytest.mark.parametrize("largest", [True, False])
def test_recall_on_ordered_data(device, target, largest):
    x = device.put(np.sort(strategies.make("normal", (8, 100_000), np.float64)))
    options = {"largest": largest, "recall_target": target}
    found = [oracle.to_host(dtopk.approx_topk(x, 100, seed=s, **options)[1]) for s in range(20)]
    assert np.isin(found, range(99_900, 100_000) if largest else range(100)).mean() >= target


@pytest.mark.parametrize("aggregate", [True, False])
@pytest.mark.parametrize(("override", "count"), [(-1, 1664), (400_000, 256)])
def test_one_answer_for_any_chunking(device, aggregate, override, count):
    x = strategies.make("normal", (3, 50_000), np.float16)
    expected = oracle.approx_topk(x, 100 if aggregate else None, count, seed=5)
    options = {"aggregate_to_topk": aggregate, "reduction_input_size_override": override, "seed": 5}
    x = device.put(x)
    oracle.assert_same(dtopk.approx_topk(x, 100, **options), expected)
    for chunks in -1, (1, 20_000), (3, count * 4), ((3,), (1, 0, 37, 40_000, 9962)):
        lazy = dtopk.approx_topk(da.from_array(x, chunks), 100, split_every=3, **options)
        oracle.assert_same(dask.compute(*lazy), expected)


@pytest.mark.parametrize("k", [1, 300])
@pytest.mark.parametrize("pattern", ["normal", "ties", "edges"])
def test_a_target_of_1_and_the_fallback_are_exact(device, pattern, k):
    x = strategies.make(pattern, (2, 20_000), np.float32)
    positions = device.put(np.indices(x.shape)[1])
    for array in device.put(x), da.from_array(device.put(x), 7000):
        oracle.assert_same(dtopk.approx_topk(array, k, recall_target=1), oracle.topk(x, k))
        fallback = dtopk.xla.approx_top_k_fallback([array, positions], [0, 0], k, 1, "lt", 0.1)
        oracle.assert_same(fallback, oracle.topk(x, k, largest=False, nan="total"))


@pytest.mark.parametrize("n", [10, 5000])  # short rows have a rule that looks at neither option
@pytest.mark.parametrize("k", [1, 5])
@pytest.mark.parametrize(
    "option",
    [
        *({"recall_target": target} for target in (0, -0.5, 1.01, np.nan, np.inf, None)),
        {"reduction_input_size_override": 9},
        {"reduction_input_size_override": 0},
        {"seed": -1},
        {"seed": 2**64},
    ],
    ids=str,
)
def test_errors_name_the_value(option, k, n):
    ((name, value),) = option.items()
    for x in np.ones(n), da.ones(n):
        with pytest.raises(ValueError, match=re.escape(f"{name}={value}")):
            dtopk.approx_topk(x, k, **option)


def test_an_unknown_length_names_the_remedy():
    x = da.arange(10, chunks=3)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        dtopk.approx_topk(x[x > 2], 2)
    assert dtopk.approx_topk(x[x > 2].compute_chunk_sizes(), 2).values.compute().tolist() == [9, 8]


def test_the_example_that_shards_a_row(pytestconfig, capsys):
    runpy.run_path(str(pytestconfig.rootpath / "examples" / "sharded_row.py"), run_name="__main__")
    spread, crowded = map(float, re.findall(r": recall (\S+)", capsys.readouterr().out))
    assert spread >= 0.95 > crowded > 0.5


def test_several_axes_beside_an_unknown_batch():
    x = strategies.make("normal", (3, 40, 100), "f4")
    lazy = da.from_array(x, (1, 20, 50))[da.from_array(np.array([True, False, True]), 1)]
    result = dtopk.approx_topk(lazy, 5, (1, 2), recall_target=0.5)
    oracle.assert_same(result, oracle.approx_topk(x[::2], 5, 256, (1, 2)))


def test_a_chunk_shorter_than_a_lap_sends_no_more_than_its_entries():
    x, sizes = np.random.default_rng(0).standard_normal(100_000), []

    def note(key, output, *_):
        if "select" in str(key):
            sizes.append(output[0].size)

    with dask.callbacks.Callback(posttask=note):
        found = dask.compute(*dtopk.approx_topk(da.from_array(x, 1000), 2500, recall_target=0.5))
    assert max(sizes) == 1000
    np.testing.assert_array_equal(found, dtopk.approx_topk(x, 2500, recall_target=0.5))
