"""The calls under PyTorch's compilers, transforms and CUDA graphs, and `patch_torch`."""

import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dtopk
from tests import oracle
from tests.frameworks.arrays import Torch

torch = pytest.importorskip("torch")
K = 3


@pytest.fixture
def scores(device):
    """Makes tensors without ties, on which `torch.topk` has one answer."""
    place = Torch(device).device
    torch.manual_seed(0)
    torch.compiler.reset()
    return lambda *shape: (torch.randperm(int(np.prod(shape))).view(shape) / 8).to(place)


def merged_halves(x):
    half = x.shape[-1] // 2
    parts = dtopk.topk(x[..., :half], K), dtopk.topk(x[..., half:], K)
    return dtopk.merge(parts[::-1], K, offsets=[half, 0])


def with_limits(x):
    lengths = torch.full(x.shape[:-1], x.shape[-1] - 2, device=x.device)
    return dtopk.topk(x, K, lengths=lengths, where=torch.ones_like(x, dtype=torch.bool))


def by_parity(x):
    return dtopk.group_topk(x, K, torch.arange(x.shape[-1], device=x.device) % 2, num_groups=2)


def torch_by_parity(x):
    even, odd = x[..., ::2].topk(K), x[..., 1::2].topk(K)
    indices = torch.stack([2 * even.indices, 2 * odd.indices + 1], -2)
    return torch.stack([even.values, odd.values], -2), indices


def taken(x):
    indices = x.topk(K).indices
    return dtopk.take_along_axis(x, indices), indices


# Each of our calls, and the same in PyTorch's own.
CALLS = {
    "topk": (lambda x: dtopk.topk(x, K), lambda x: x.topk(K)),
    "first axis": (lambda x: dtopk.topk(x, K, 0, largest=False), lambda x: x.topk(K, 0, False)),
    "limits": (with_limits, lambda x: x[..., :-2].topk(K)),
    "approx_topk": (lambda x: dtopk.approx_topk(x, K, recall_target=1), lambda x: x.topk(K)),
    "group_topk": (by_parity, torch_by_parity),
    "merge": (merged_halves, lambda x: x.topk(K)),
    "take_along_axis": (taken, lambda x: x.topk(K)),
}
each_call = pytest.mark.parametrize(("ours", "theirs"), CALLS.values(), ids=CALLS)


def assert_equal(found, expected):
    torch.testing.assert_close(tuple(found), tuple(expected), rtol=0, atol=0)


def with_gradient(function, x):
    x = x.clone().requires_grad_()
    values, indices = function(x)
    return values, indices, *torch.autograd.grad(values.square().sum(), x)


@pytest.mark.parametrize(("n", "k"), [(9, 5), (400, 20), (100, 60)])
def test_many_columns_give_contiguous_results(scores, n, k):
    x = scores(3, n, 150, 100 if scores(1).is_cuda else 2)  # enough of them to fill a GPU
    for columns, axis in (x, 1), (x, -3), (x.permute(1, 3, 0, 2), 0), (x[..., 1:], 1):
        # On the host, because PyTorch's own kernel takes minutes here under racecheck.
        values = columns.cpu().topk(k, axis).values.to(x.device)
        with dtopk.patch_torch():
            patched = columns.topk(k, axis)
        for found in dtopk.topk(columns, k, axis), patched:
            assert all(a.is_contiguous() for a in found)
            assert_equal((found.values, columns.gather(axis, found.indices)), (values, values))


@each_call
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(scores, ours, theirs, dynamic):
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_equal(with_gradient(compiled, x := scores(5, 20)), with_gradient(theirs, x))
    with torch.compiler.set_stance("fail_on_recompile" if dynamic else "default"):
        assert_equal(with_gradient(compiled, x := scores(7, 30)), with_gradient(theirs, x))


@pytest.mark.slow
def test_the_default_compiler(scores):
    compiled = torch.compile(lambda x: dtopk.topk(2 * x, K), fullgraph=True)
    x = scores(5, 20)
    assert_equal(with_gradient(compiled, x), with_gradient(lambda x: (2 * x).topk(K), x))


@each_call
def test_transforms(scores, ours, theirs):
    x = scores(4, 5, 20)

    def under_each(function):
        gradient = torch.func.grad(lambda x: function(x)[0].square().sum())
        _, tangents = torch.func.jvp(lambda x: function(x)[0], (x,), (x.cos(),))
        with torch.autograd.forward_ad.dual_level():
            values, _ = function(torch.autograd.forward_ad.make_dual(x, x.sin()))
            dual = torch.autograd.forward_ad.unpack_dual(values).tangent
        mapped = *torch.vmap(function, in_dims=1)(x), torch.vmap(gradient)(x)
        return *mapped, gradient(x), tangents, dual

    assert_equal(under_each(ours), under_each(theirs))


@each_call
def test_export(scores, ours, theirs):
    class Model(torch.nn.Module):
        def forward(self, x):
            return ours(x)

    rows = torch.export.Dim("rows", min=K + 1)
    program = torch.export.export(Model(), (scores(5, 20),), dynamic_shapes=({0: rows},))
    torch.export.save(program, file := io.BytesIO())
    assert_equal(torch.export.load(file).module()(x := scores(9, 20)), theirs(x))


def test_one_import_registers_every_operator():
    """A process that loads an exported program makes no other."""
    script = "import torch, dtopk.frameworks.torch.operators; torch.ops.dtopk.quantile.default"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_opcheck(scores):
    import dtopk.frameworks.torch.operators

    x, operators = scores(4, 300).requires_grad_(), torch.ops.dtopk
    numbers = torch.arange(300, device=x.device)
    part = dtopk.topk(x.detach(), K)
    for operator, *arguments in [
        (operators.topk, x, None, None, None, K, True, True, "last"),
        (operators.topk, x, numbers[:4], numbers[99:103], x.detach() > 5, K, False, True, "last"),
        (operators.approx_topk, x, K, True, "last", 0.9, False, -1, 0, 0),
        (operators.group_topk, x, numbers % 7, None, 7, -1, K, True, True, "last"),
        (operators.group_topk, x, None, numbers[::50], None, -1, K, True, True, "last"),
        (operators.merge, [part.values.requires_grad_()], [part.indices], [5], -1, 2, True, "last"),
        (operators.positions, part.indices - 300, 300, False),
    ]:
        assert set(torch.library.opcheck(operator, tuple(arguments)).values()) == {"SUCCESS"}


def test_vmap_leaves_the_windows_alone(scores):
    x = scores(3, 5000)
    rows = [dtopk.approx_topk(row, 40, recall_target=0.5) for row in x]
    mapped = torch.vmap(lambda row: dtopk.approx_topk(row, 40, recall_target=0.5))(x)
    assert_equal(mapped, map(torch.stack, zip(*rows, strict=True)))


def test_knn_under_compile(scores):
    base = scores(50, 4)
    compiled = torch.compile(lambda x: dtopk.knn(x + 0, base, K).indices + 0, backend="aot_eager")
    assert_equal([compiled(base[:5])], [torch.cdist(base[:5], base).topk(K, largest=False).indices])


def test_padding_has_no_gradient(scores):
    x = scores(2, 5).requires_grad_()
    values, indices = dtopk.topk(x, 3, lengths=[2, 0])
    assert (indices < 0).tolist() == [[False, False, True], [True] * 3]
    values.nansum().backward()
    assert x.grad.tolist() == [[1, 1, 0, 0, 0], [0] * 5]


def test_a_compiled_call_takes_a_new_length(scores):
    x, call = scores(2, 40), lambda x, n: dtopk.topk(x, 2, lengths=n)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for n in 30, 20, 10:
        assert_equal(compiled(x, n), x[:, :n].topk(2))


def test_nothing_to_rank_still_has_a_gradient(scores):
    x = scores(2, 3).requires_grad_()
    dtopk.topk(x[:, :0], 2, lengths=0).values.sum().backward()
    dtopk.knn(x, x[:0], 2, where=x[:0, 0] > 0).values.sum().backward()
    assert not x.grad.any()
    with pytest.raises(TypeError, match=r"does not work under torch\.func"):
        torch.func.grad(lambda x: dtopk.knn(x, x, 1).values.sum())(x)


def test_a_plan_takes_pytorchs_dtypes():
    assert dtopk.SelectK(2, 4, 2, torch.bfloat16) == dtopk.SelectK(2, 4, 2, "bfloat16")


def test_a_plan_takes_tensors(scores):
    x = scores(4, 3000)
    plan = dtopk.SelectK(4, 3000, K, "float32", device=0 if x.is_cuda else "cpu")
    assert_equal(with_gradient(plan, x), with_gradient(lambda x: x.topk(K), x))
    out = x.new_empty(4, K), x.new_empty(4, K, dtype=torch.int64)
    lengths = torch.full((4,), 100, device=x.device, dtype=torch.int32)
    plan(x, out, workspace=x.new_empty(plan.workspace_bytes, dtype=torch.uint8), lengths=lengths)
    assert_equal(out, x[:, :100].topk(K))


def test_many_threads(scores):
    tensors = [scores(3, 70_000) for _ in range(4)]

    def repeat(x):
        with torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
            return {tuple(dtopk.topk(x, 20).indices.flatten().tolist()) for _ in range(50)}

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(repeat, tensors))
    assert found == [{tuple(x.topk(20).indices.flatten().tolist())} for x in tensors]


def test_patch_torch(scores):
    x = scores(4, 10_000)
    x[0, 7] = torch.nan
    tied = torch.zeros_like(x)

    def calls():
        return [
            *with_gradient(lambda x: torch.topk(x, K), x[1:]),
            x.topk(K).indices,
            x.topk(K, largest=False).indices,
            *x[1:].T.topk(K, 0),
            *torch.vmap(lambda row: row.topk(K))(x[1:]),
            *x[1, :5].topk(K),
            *x[1, 0].topk(1),
        ]

    expected, unpatched = calls(), tied.topk(50).indices
    with dtopk.patch_torch():
        assert_equal(calls(), expected)
        assert type(x.topk(K)) is torch.return_types.topk
        assert tied.topk(50).indices[0].tolist() == list(range(50))
        with pytest.raises(RuntimeError, match="out of range"):
            x.topk(10_001)
    assert_equal([tied.topk(50).indices], [unpatched])


@pytest.mark.gpu
@each_call
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_cuda_graphs(scores, ours, theirs):
    x, graph = scores(5, 200_000), torch.cuda.CUDAGraph()
    ours(x)
    with torch.cuda.graph(graph):
        result = ours(x)
    torch.cuda.empty_cache()
    litter = [torch.full((1 << size,), 7, device="cuda") for size in range(8, 22)]
    x.copy_(scores(5, 200_000))
    graph.replay()
    assert_equal(result, theirs(x))
    assert all((each == 7).all() for each in litter)

    compiled = torch.compile(ours, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_equal(with_gradient(compiled, x := scores(5, 20)), with_gradient(theirs, x))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("k", [5, 2048])
def test_a_cuda_graph_replays_with_new_lengths(scores, k):
    x, graph, side = scores(4, 70_000), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    lengths = torch.full((4,), 70_000, device="cuda")
    plan = dtopk.SelectK(4, 70_000, k, "float32")

    def both():
        return dtopk.topk(x, k, lengths=lengths), plan(x, stream=side, lengths=lengths)

    torch.cuda.synchronize()
    both()
    with torch.cuda.graph(graph, stream=side):
        results = both()
    for new in [3, 0, 50_000, 10**9], [-1, 2048, 2049, 69_999]:
        lengths.copy_(torch.tensor(new))
        graph.replay()
        expected = oracle.topk_among(x.cpu().numpy(), oracle.within(x.shape, -1, lengths=new), k)
        for result in results:
            oracle.assert_same([a.cpu().numpy() for a in result], expected)


@pytest.mark.gpu
def test_cupys_per_thread_default_stream():
    script = (
        "import dtopk, torch; x = torch.arange(9.0, device='cuda');"
        "print(int(dtopk.topk(x, 1).indices), int(dtopk.knn(x[:1, None], x[:, None], 1).indices))"
    )
    environment = os.environ | {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"8 0\n"
