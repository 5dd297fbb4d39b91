"""Lanes, pools, exchanges and second passes, with limits so small that tiny inputs reach them."""

import copy
from collections import Counter
from contextlib import contextmanager
from unittest.mock import Mock

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dtopk
from dtopk import cpu
from dtopk.graph import arrays, capacity, exchange, lanes, placement
from dtopk.graph.capacity import Capacity
from dtopk.graph.tasks import ChunkRef
from dtopk.local import pooling
from dtopk.reductions import scans
from tests import oracle, strategies
from tests.api.drawing import MASKED_DTYPES, computed, draw_mask
from tests.strategies import fewer_cases

# Each width of dtype takes seconds to compile.
DTYPES = [np.dtype(name) for name in ("f4", "i4", "f8", "M8[ns]")]


@contextmanager
def pretending(workers=3, threads=3, memory=1 << 30, leaf_bytes=1 << 20, held=False, inlines=True):
    """Builds graphs as for such a cluster, which holds the chunks of arrays in turn if `held`."""

    def holders(*lazy):
        keys = [key for x in lazy for key in dask.core.flatten(x.__dask_keys__())]
        return {key: f"worker-{number % workers}" for number, key in enumerate(keys) if held}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Capacity, "current", lambda device, _: Capacity(device, workers, threads, memory)
        )
        patch.setattr(capacity, "LARGE_BYTES", 0)
        patch.setattr(placement, "holders", holders)
        patch.setattr(lanes, "LEAF_BYTES", dict.fromkeys(["cpu", "gpu"], leaf_bytes))
        patch.setattr(lanes, "READ_PER_STATE", 1)
        patch.setattr(scans, "LEAST_SHARED_K", 1)
        patch.setattr(scans, "LEAST_STRETCH", 8)
        patch.setattr(exchange, "MOST_RUNGS", 500)
        patch.setattr(pooling, "PACKED_FROM", 40)
        patch.setattr(arrays, "INLINED_BELOW", 64 if inlines else 0)
        yield


clusters = st.fixed_dictionaries(
    {
        "workers": st.sampled_from([1, 2, 5]),
        "threads": st.sampled_from([1, 2, 5]),
        "memory": st.sampled_from([8000, 40_000, 200_000, 1 << 30]),
        "leaf_bytes": st.sampled_from([2000, 1 << 20]),
        "held": st.booleans(),
        "inlines": st.sampled_from([True, True, False]),
    }
)


def draw_input(data, device, masks=True):
    shape = data.draw(st.sampled_from([(700,), (3, 300), (300, 2), (2, 20, 15), (3, 2, 100)]))
    dtype = data.draw(st.sampled_from(DTYPES if device.name == "cpu" else DTYPES[:1]))
    x = strategies.make(data.draw(st.sampled_from(strategies.PATTERNS)), shape, dtype)
    if (
        masks
        and device.name == "cpu"
        and dtype in MASKED_DTYPES
        and not data.draw(st.integers(0, 4))
    ):
        x = draw_mask(data, x)
    chunks = tuple(
        -(-n // data.draw(st.sampled_from([1, 2, 7] if n > 3 else [1, 2]))) for n in shape
    )
    return x, da.from_array(device.put(x), chunks, asarray=False)


def needs_of(result):
    graph = result[0].dask.cull(set(dask.core.flatten(result[0].__dask_keys__())))
    return graph.get_all_dependencies()


def labels(result):
    return Counter(map(dask.utils.key_split, needs_of(result)))


@given(st.data(), clusters, strategies.orders, st.booleans())
def test_topk(device, data, cluster, order, pools):
    x, lazy = draw_input(data, device)
    axis = data.draw(st.sampled_from([int(np.argmax(x.shape)), None]))
    n = oracle.as_rows(x, axis)[0].shape[-1]
    k = data.draw(st.integers(0, n))
    with pretending(**cluster), pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "SMALL", 0 if pools else cpu.SMALL)
        found = computed(dtopk.topk(lazy, k, axis, **order))
    oracle.assert_same(found, oracle.topk(x, k, axis, **order))


@given(st.data(), clusters, strategies.orders)
@fewer_cases(percent=50)
def test_what_ends_in_padding(device, data, cluster, order):
    """In memory these are compared with the oracle elsewhere."""
    x, lazy = draw_input(data, device)
    axis = int(np.argmax(x.shape))
    n, rng = x.shape[axis], np.random.default_rng(data.draw(st.integers(0, 99)))
    k = data.draw(st.integers(0, n + 20))
    where = device.put(rng.random(x.shape) < data.draw(st.sampled_from([0.05, 0.7])))
    groups, offsets = rng.integers(-1, 3, n), np.sort(rng.integers(0, n, 4))

    def merged(x):
        halves = [dtopk.topk(x, k, axis, where=own, **order) for own in (where, ~where)]
        return dtopk.merge(halves, k, axis, **order)

    call = data.draw(
        st.sampled_from(
            [
                lambda x: dtopk.topk(x, k, axis, where=where, **order),
                lambda x: dtopk.topk(x, k, axis, starts=n // 5, lengths=n // 2, **order),
                lambda x: dtopk.group_topk(x, k, groups, axis, **order),
                lambda x: dtopk.group_topk(x, k, offsets=offsets, axis=axis, **order),
                merged,
            ]
        )
    )
    with pretending(**cluster):
        found = computed(call(lazy))
    oracle.assert_same(found, [oracle.to_host(a) for a in call(device.put(x))])


@given(st.data(), clusters, strategies.orders, st.sampled_from([0.3, 1.2]))
@fewer_cases(percent=50)
def test_approx_topk(device, data, cluster, order, spare):
    """With too few entries to spare, the second round has to bring the rest."""
    x = strategies.make(data.draw(st.sampled_from(strategies.PATTERNS)), (2, 2000), "f4")
    x = draw_mask(data, x) if device.name == "cpu" and not data.draw(st.integers(0, 4)) else x
    lazy = da.from_array(device.put(x), (2, data.draw(st.sampled_from([90, 450]))), asarray=False)
    k, options = data.draw(st.integers(1, 250)), {"recall_target": 0.5, **order}
    windows = dtopk.approx_topk(x, k, aggregate_to_topk=False, **options).values.shape[-1]
    with pretending(**cluster), pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange, "SPARE_FOR_WINDOWS", spare)
        found = computed(dtopk.approx_topk(lazy, k, **options))
    oracle.assert_same(found, oracle.approx_topk(x, k, windows, **order))


@given(st.data(), clusters, st.booleans())
@fewer_cases(percent=30)
def test_logprobs(device, data, cluster, is_unsized):
    x = strategies.make("normal", (3, 700), "f4").round(data.draw(st.sampled_from([0, 6])))
    lazy, k = da.from_array(device.put(x), (3, 90), asarray=False), data.draw(st.integers(0, 700))
    with pretending(**cluster):
        result = dtopk.topk_logprobs(unsized(lazy, [1] * is_unsized), k, temperature=2)
    values, indices = map(oracle.to_host, dask.compute(*result))
    logits = x.astype("f8") / 2
    best, positions = oracle.topk(logits, k)
    expected = best - np.logaddexp.reduce(logits, -1, keepdims=True)
    np.testing.assert_array_equal(indices, positions)
    np.testing.assert_allclose(values, expected, rtol=1e-5)


def unsized(x, axes):
    chunks = [(np.nan,) * len(own) if axis in axes else own for axis, own in enumerate(x.chunks)]
    return da.Array(x.dask, x.name, chunks, meta=x._meta)


@given(st.data(), clusters, strategies.orders)
def test_unknown_chunk_lengths(device, data, cluster, order):
    x, lazy = draw_input(data, device)
    axis = int(np.argmax(x.shape))
    n, lazy = x.shape[axis], unsized(lazy, data.draw(st.sampled_from([[axis], range(x.ndim)])))
    k, offsets = data.draw(st.integers(0, n)), np.array([0, n // 3, n])
    call = data.draw(
        st.sampled_from(
            [
                lambda x: dtopk.topk(x, k, axis, **order),
                lambda x: dtopk.topk(x, k, None, **order),
                lambda x: dtopk.topk(x, k, axis, starts=n // 5, lengths=n // 2, **order),
                lambda x: dtopk.group_topk(x, k, offsets=offsets, axis=axis, **order),
            ]
        )
    )
    with pretending(**cluster):
        found = dask.compute(*call(lazy))
    oracle.assert_same(found, [oracle.to_host(a) for a in call(device.put(x))])


@pytest.mark.parametrize("memory", [20_000, 1 << 30])
@pytest.mark.parametrize("inlines", [False, True])
def test_chunks_that_turn_out_empty(memory, inlines):
    x = strategies.make("ties", (4, 3000), "f4")
    rows, columns = np.array([False, False, True, True]), np.arange(3000) % 1500 >= 700
    lazy = da.from_array(x, (2, 300))[da.from_array(rows, 2)][:, da.from_array(columns, 300)]
    with pretending(memory=memory, threads=10, inlines=inlines):
        result = dtopk.topk(lazy, 500)
    assert labels(result)["collect"]
    oracle.assert_same(dask.compute(*result), oracle.topk(x[rows][:, columns], 500))


@pytest.mark.parametrize("memory", [20_000, 1 << 30])
def test_a_row_of_unknown_length_that_is_shorter_than_k(memory):
    x = strategies.make("normal", (3000,), "f4")
    lazy = unsized(da.from_array(x, 300), [0])
    with pretending(memory=memory, threads=5), dtopk.patch_dask():
        np.testing.assert_array_equal(lazy.argtopk(3100).compute(), oracle.topk(x, 3000)[1])
        with pytest.raises(ValueError, match="k=3100"):
            dask.compute(*dtopk.topk(lazy, 3100))


def test_a_merge_breaks_ties_by_position_in_any_order_of_parts():
    part = da.ones(600, chunks=300), da.arange(600, chunks=300)
    with pretending(inlines=False):
        result = dtopk.merge([part] * 3, 900, offsets=[1200, 600, 0])
    assert labels(result)["collect"]
    assert result.indices.compute().tolist() == list(range(900))


@given(st.data(), clusters, st.booleans())
def test_knn(device, data, cluster, exclude_self):
    base = np.random.default_rng(0).integers(0, 6, (400, 2)).astype("f4")
    k = data.draw(st.integers(0, 399))
    distances = np.sqrt(((base[:3, None] - base).astype("f8") ** 2).sum(-1))
    distances[range(3), range(3)] += 1000 * exclude_self
    lazy = da.from_array(
        device.put(base), (data.draw(st.sampled_from([60, 400])), 2), asarray=False
    )
    with pretending(**cluster):
        found = computed(dtopk.knn(device.put(base[:3]), lazy, k, exclude_self=exclude_self))
    values, indices = oracle.topk(distances, k, largest=False)
    oracle.assert_same(found, (values.astype("f4"), indices))


def test_no_neighbours_but_the_query_itself():
    base = np.arange(40.0).reshape(20, 2)
    with pretending():
        found = computed(dtopk.knn(base, da.from_array(base, (5, 2)), 0, exclude_self=True))
    assert [x.shape for x in found] == [(20, 0)] * 2


def counted(x, chunk):
    """A lazy `x`, and how often each chunk has been computed."""
    counts = Counter()

    def compute(block_id):
        counts[block_id] += 1
        return x[block_id[0] * chunk :][:chunk]

    return da.map_blocks(compute, chunks=((chunk,) * (len(x) // chunk),), meta=x[:0]), counts


@pytest.mark.parametrize(("memory", "passes"), [(1 << 30, 1), (100_000, 2)])
def test_a_lazy_array_is_computed_once_if_a_worker_can_hold_k_entries(memory, passes):
    x = strategies.make("ties", (20_000,), "f4")
    lazy, counts = counted(x, 500)
    with pretending(memory=memory):
        result = dtopk.topk(lazy, 3000)
    oracle.assert_same(computed(result), oracle.topk(x, 3000))
    assert set(counts.values()) == {passes}
    assert labels(result)["collect"] == result.values.npartitions
    assert max(result.indices.chunks[0]) * 8 <= memory // capacity.RESULT_CHUNKS_IN_MEMORY


@pytest.mark.parametrize("travels", [False, True])
def test_a_few_persisted_runs_keep_their_states_with_their_ladders(monkeypatch, travels):
    """A ladder that has been sent or spilled has lost its state, which is then made again."""
    x, climb = strategies.make("ties", (40_000,), "f4"), exchange.climb
    if travels:
        monkeypatch.setattr(exchange, "climb", lambda *given: copy.deepcopy(climb(*given)))
    monkeypatch.setattr(lanes, "fold", fold := Mock(wraps=lanes.fold, __name__="fold"))
    with pretending(held=True):
        result = dtopk.topk(da.from_array(x, 5000), 4000)
    assert not {"fold", "bound"} & labels(result).keys()
    oracle.assert_same(computed(result), oracle.topk(x, 4000))
    assert fold.call_count == (6 if travels else 3)


def test_an_input_that_changes_between_two_passes_is_an_error():
    rng = np.random.default_rng(0)
    lazy = da.map_blocks(lambda: rng.random(500), chunks=((500,) * 40,), meta=np.empty(0))
    with pretending(memory=100_000), pytest.raises(RuntimeError, match="changed between two"):
        computed(dtopk.topk(lazy, 3000))


def test_chunks_that_share_others_are_left_to_dask():
    x = strategies.make("normal", (6000,), "f4")
    lazy, counts = counted(x, 500)
    with pretending():
        result = dtopk.topk(lazy.rechunk(300), 2000)
    oracle.assert_same(computed(result), oracle.topk(x, 2000))
    assert set(counts.values()) == {1}


def test_the_work_behind_a_few_chunks_is_left_for_dask_to_share_out():
    x = strategies.make("normal", (20, 600), "f4")
    lazy = da.from_array(x, (1, 300)).max(0)
    with pretending(threads=3):
        result = dtopk.topk(lazy, 200)
    assert lazy.dask.keys() <= needs_of(result).keys()
    oracle.assert_same(computed(result), oracle.topk(x.max(0), 200))


def test_no_task_gathers_all_the_persisted_chunks_behind_a_chunk(monkeypatch):
    x = strategies.make("normal", (20, 600), "f4")
    held = da.from_array(x, (1, 100))
    with pretending(), monkeypatch.context() as patch:
        patch.setattr(placement, "holders", lambda *_: dict.fromkeys(held.dask, "worker-0"))
        result = dtopk.topk(held.max(0), 200)
    assert max(len(needs & held.dask.keys()) for needs in needs_of(result).values()) == 1
    oracle.assert_same(computed(result), oracle.topk(x.max(0), 200))


def test_a_persisted_chunk_that_all_others_need_does_not_draw_them_to_its_worker(monkeypatch):
    x = strategies.make("normal", (20, 100), "f4")
    held = da.from_array(x[0])
    with pretending(workers=4, threads=4), monkeypatch.context() as patch:
        patch.setattr(placement, "holders", lambda *_: dict.fromkeys(held.dask, "worker-0"))
        result = dtopk.topk(da.from_array(x, (1, 100)) - held, 200, axis=None)
    assert labels(result)["fold"] == 4
    oracle.assert_same(computed(result), oracle.topk(x - x[0], 200, axis=None))


def test_parts_that_share_their_indices():
    x, indices = strategies.make("ties", (6000,), "f4"), da.from_array(np.arange(3000), 300)
    parts = [(da.from_array(half, 300), indices) for half in np.split(x, 2)]
    with pretending():
        result = dtopk.merge(parts, 900, offsets=[0, 3000])
    oracle.assert_same(computed(result), oracle.topk(x, 900))


@pytest.mark.parametrize("change", ["annotations", "chunk-size"])
def test_graphs_of_another_shape_for_the_same_array_have_other_keys(change):
    x = strategies.make("normal", (6000,), "f4")
    with pretending(workers=1, inlines=change == "annotations"):
        first = dtopk.topk(da.from_array(x, 300) + 0, 900)
        other = dask.config.set({"dtopk.chunk-size": 1}) if change == "chunk-size" else None
        with other or dask.annotate(retries=1):
            second = dtopk.topk(da.from_array(x, 300) + 0, 900)
    assert labels(first) != labels(second)
    oracle.assert_same(dask.compute(first.values, second.indices), oracle.topk(x, 900))


@pytest.mark.parametrize("chunk", [700, 3000])
@pytest.mark.parametrize("inlines", [False, True])
def test_an_unsorted_result_that_is_cut_along_its_ranks(chunk, inlines):
    x = strategies.make("ties", (3000,), "f4")
    with pretending(memory=20_000, inlines=inlines):
        found = computed(dtopk.topk(da.from_array(x, chunk), 900, sorted=False))
    oracle.assert_same(oracle.by_index(found, 0), oracle.by_index(oracle.topk(x, 900), 0))


@pytest.mark.parametrize(("is_contiguous", "count"), [(True, 1), (False, 3)])
def test_a_gpu_keeps_apart_large_states_that_are_out_of_order(is_contiguous, count):
    sources = [ChunkRef(None, (), 1 << 30, 1 << 28, holder="worker")] * 20
    shared = lanes.Lanes(None, Capacity("gpu", 2, 2), 1, None, 0, sources, is_contiguous, 1 << 28)
    assert len(list(shared.divided(is_large=True))) == count
