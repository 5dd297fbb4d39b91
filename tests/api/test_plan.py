import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import dtopk
from dtopk import SelectK
from tests import oracle
from tests.strategies import CPU_DTYPES, make

STORED = Path(__file__).parents[1] / "data" / "plan-v1.json"
# One for each strategy on the GPU.
SHAPES = [(40, 200, 8), (500, 5000, 20), (2, 300_000, 30), (3, 9000, 3000), (1, 2**22, 70_000)]


def plan_on(device, *problem, **options):
    return SelectK(*problem, **options, device="cpu" if device.name == "cpu" else 0)


def buffers_for(device, plan, batch, k, index_dtype="int64"):
    out = device.put(np.zeros((batch, k), "float32")), device.put(np.zeros((batch, k), index_dtype))
    return out, device.put(np.full(plan.workspace_bytes, 255, np.uint8))


@pytest.mark.parametrize(("batch", "n", "k"), [*SHAPES, (0, 5, 2), (3, 5, 0)])
@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
def test_a_plan_runs_again_on_the_same_buffers(device, batch, n, k, index_dtype):
    plan = plan_on(device, batch, n, k, "float32", largest=False, index_dtype=index_dtype)
    out, workspace = buffers_for(device, plan, batch, k, index_dtype)
    for pattern in ["half-nan", "ties"]:
        x = make(pattern, (batch, n), "float32")
        expected = oracle.topk(x, k, largest=False)
        given = plan(device.put(x), out, workspace=workspace)
        assert given.values is out[0]
        assert given.indices is out[1]
        for values, indices in (given, plan(device.put(x))):
            assert indices.dtype == index_dtype
            oracle.assert_same((values, indices.astype(np.int64)), expected)


@pytest.mark.parametrize("dtype", CPU_DTYPES, ids=str)
def test_json_and_pickle_keep_the_problem(dtype):
    plan = SelectK(2, 9, 3, dtype, sorted=False, nan="largest", device="cpu")
    x = make("edges", (2, 9), dtype)
    for copy in SelectK.from_json(plan.to_json(), device="cpu"), pickle.loads(pickle.dumps(plan)):
        assert (copy, hash(copy)) == (plan, hash(plan))
        expected = oracle.topk(x, 3, nan="largest")
        oracle.assert_same(oracle.by_index(copy(x)), oracle.by_index(expected))
    assert plan != SelectK(2, 9, 4, dtype, sorted=False, nan="largest", device="cpu")


def test_format_version_1_opens():
    plan = SelectK.from_json(STORED.read_text(), device="cpu")
    assert repr(plan) == (
        "SelectK(batch=3, n=100, k=5, dtype='bfloat16', largest=False, sorted=True, nan='total', "
        "index_dtype='int32', device='cpu')"
    )
    assert json.loads(plan.to_json()) == json.loads(STORED.read_text())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"format": "other"}, "not a plan"),
        ({"kk": 1}, "unknown fields: kk"),
        ({"k": 101}, "k=101"),
    ],
)
def test_bad_json_names_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        SelectK.from_json(json.dumps(json.loads(STORED.read_text()) | change))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"batch": -1}, ValueError, "batch=-1"),
        ({"dtype": "complex64"}, TypeError, "complex64"),
        ({"dtype": "flaot"}, TypeError, "dtype='flaot'"),
        ({"index_dtype": "int16"}, ValueError, "index_dtype=int16"),
        ({"index_dtype": "int32", "n": 2**31 + 1}, ValueError, "cannot hold"),
        ({"device": "tpu"}, ValueError, "device='tpu'"),
        ({"device": 99}, ValueError, "device=99"),
        ({"device": 0, "dtype": "M8[s]"}, TypeError, "only on the CPU"),
    ],
)
def test_a_bad_problem_names_the_argument(change, error, message):
    with pytest.raises(error, match=message):
        SelectK(**{"batch": 1, "n": 9, "k": 2, "dtype": "float32"} | change)


def test_bad_arrays_are_refused_before_anything_is_written(device):
    plan = plan_on(device, 2, 300_000, 30, "float32")
    x = device.put(make("normal", (2, 300_000), "float32"))
    out, workspace = buffers_for(device, plan, 2, 30)
    calls = [
        (ValueError, r"x has shape \(1, 300000\)", lambda: plan(x[:1], out)),
        (TypeError, "x has dtype float64", lambda: plan(x.astype("float64"), out)),
        (ValueError, "x has strides", lambda: plan(x[:, ::-1], out)),
        (TypeError, r"out\[1\] has dtype float32", lambda: plan(x, (out[0], out[0]))),
        (TypeError, "a pair", lambda: plan(x, out[0])),
        (ValueError, "overlap in memory", lambda: plan(x, (x.ravel()[:60].reshape(2, 30), out[1]))),
        ((TypeError, ValueError), "stream", lambda: plan(x, out, stream="main")),
        (TypeError, "x is", lambda: plan([[1.0]], out)),
    ]
    if device.name == "gpu":
        calls += [
            (ValueError, "workspace has 8 bytes", lambda: plan(x, out, workspace=workspace[:8])),
            (TypeError, 'device="cpu"', lambda: plan(x.get(), out)),
        ]
    for error, message, call in calls:
        with pytest.raises(error, match=message):
            call()
    assert not out[0].any()
    assert not out[1].any()


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "n", "k"), SHAPES)
def test_a_cuda_graph_captures_a_call(batch, n, k):
    import cupy

    plan, x = SelectK(batch, n, k, "float32"), cupy.zeros((batch, n), "float32")
    out = cupy.empty((batch, k), "float32"), cupy.empty((batch, k), "int64")
    workspace = cupy.empty(plan.workspace_bytes, "uint8")
    stream = cupy.cuda.Stream(non_blocking=True)
    with cupy.cuda.using_allocator(lambda size: pytest.fail(f"allocated {size} bytes")):
        stream.begin_capture()
        plan(x, out, stream, workspace)
        graph = stream.end_capture()
    for seed in range(2):
        data = make("normal", (batch, n), "float32", seed)
        x.set(data)
        cupy.cuda.Device().synchronize()
        graph.launch(stream)
        stream.synchronize()
        oracle.assert_same(out, oracle.topk(data, k))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "n", "k"), SHAPES)
def test_topk_follows_the_current_stream_and_never_waits(batch, n, k, stall, launches_block):
    import cupy

    data = make("normal", (batch, n), "float32")
    source, x = cupy.asarray(data), cupy.zeros((batch, n), "float32")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        dtopk.topk(x, k)  # compiles, and fills this stream's memory pool
        stall()
        x.data.copy_from_device_async(source.data, x.nbytes, stream)
        result = dtopk.topk(x, k)
        assert launches_block or not stream.done
        stream.synchronize()
    oracle.assert_same(result, oracle.topk(data, k))
