"""The GPU benchmark's inputs, and the check of a result. PyTorch does both, independently."""

import cupy
import ml_dtypes
import torch

# Grid A, one row, is CUB's own benchmark. An entropy is made by the AND of so many draws.
A_DTYPES = ["int8", "int16", "int32", "int64", "float32", "float64"]
A_LENGTHS = [2**16, 2**20, 2**24, 2**28]
A_COUNTS = [2**3, 2**7, 2**11, 2**15, 2**19, 2**23]
DRAWS_FOR_ENTROPY = {"1.000": 1, "0.544": 3, "0.201": 5, "0.000": 0}

# Grid B, many rows: (batch, n, k).
B_SHAPES = [
    (1, 131072, 50),
    (64, 131072, 50),
    (1024, 131072, 50),
    (1024, 131072, 256),
    (1024, 131072, 2048),
    (256, 1048576, 100),
    (16, 16777216, 1000),
    (8192, 32768, 64),
    (65536, 4096, 32),
    (262144, 1024, 16),
    (1048576, 256, 8),
    (4194304, 64, 4),
    (256, 50257, 50),
    (256, 128256, 50),
    (256, 1000003, 50),
]
B_PATTERNS = ["normal", "ascending", "all-equal", "half-NaN"]


def make(pattern, shape, dtype):
    dtype = getattr(torch, dtype)
    if pattern in DRAWS_FOR_ENTROPY:
        return _with_entropy(DRAWS_FOR_ENTROPY[pattern], shape, dtype)
    x = torch.randn(shape, device="cuda")
    if pattern == "ascending":
        x = x.sort().values
    elif pattern == "all-equal":
        x.fill_(1.5)
    elif pattern == "half-NaN":
        x[torch.rand_like(x) < 0.5] = torch.nan
    return x.to(dtype)


def _with_entropy(draws, shape, dtype):
    def draw():
        if dtype.is_floating_point:
            uniform = torch.rand(shape, dtype=torch.float64, device="cuda")
            return (uniform * torch.finfo(dtype).max).to(dtype).view(torch.uint8)
        size = (*shape[:-1], shape[-1] * dtype.itemsize)
        return torch.randint(256, size, dtype=torch.uint8, device="cuda")

    if draws == 0:
        return torch.full(shape, 42, dtype=dtype, device="cuda")
    bits = draw()
    for _ in range(draws - 1):
        bits &= draw()
    return bits.view(dtype)


def as_cupy(tensor):
    if tensor.dtype == torch.bfloat16:
        return cupy.from_dlpack(tensor.view(torch.int16)).view(ml_dtypes.bfloat16)
    return cupy.from_dlpack(tensor)


def check(x, values, indices, sorted):
    """Asserts that this is the top k of each row, with ties to the lower index. No k-th is NaN."""
    indices = indices.long()
    assert torch.equal(x.gather(1, indices), values), "values are not those at the indices"
    assert (indices.sort().values.diff() > 0).all(), "an index repeats"
    last = values.amin(1, keepdim=True)
    last_index = torch.where(values == last, indices, -1).amax(1, keepdim=True)
    earlier = torch.arange(x.shape[1], device="cuda") <= last_index
    winners = ((x > last) | ((x == last) & earlier)).sum(1)
    assert (winners == values.shape[1]).all(), "a better element was left out"
    if sorted:
        before, after = values[:, :-1], values[:, 1:]
        assert ((before > after) | ((before == after) & (indices.diff() > 0))).all(), "not sorted"
