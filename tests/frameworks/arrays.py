"""Moves NumPy arrays into a framework and back, bit for bit."""

import numpy as np
import pytest

from tests import strategies


class Torch:
    def __init__(self, device):
        self.torch = pytest.importorskip("torch")
        if device.name == "gpu" and not self.torch.cuda.is_available():
            pytest.skip("needs PyTorch for CUDA")
        self.device = self.torch.device("cuda:0" if device.name == "gpu" else "cpu")
        self.dtypes, self.index_dtype = strategies.GPU_DTYPES, np.int64

    def put(self, x):
        bits = self.torch.tensor(x.view(f"i{x.itemsize}"), device=self.device)
        return bits.view(getattr(self.torch, x.dtype.name))

    def get(self, x):
        assert (type(x), x.device, x.is_contiguous()) == (self.torch.Tensor, self.device, True)
        bits = x.detach().view(getattr(self.torch, f"int{8 * x.element_size()}"))
        return bits.cpu().numpy().view(str(x.dtype).removeprefix("torch."))

    def address(self, x):
        return x.data_ptr()


class Jax:
    def __init__(self, device):
        self.jax = pytest.importorskip("jax")
        if device.name == "gpu" and self.jax.default_backend() != "gpu":
            pytest.skip("needs JAX for CUDA")
        self.device, self.index_dtype = self.jax.devices(device.name)[0], np.int32
        self.dtypes = [dtype for dtype in strategies.GPU_DTYPES if dtype.itemsize < 8]

    def put(self, x):
        return self.jax.device_put(x, self.device)

    def get(self, x):
        assert isinstance(x, self.jax.Array)
        assert x.devices() == {self.device}
        return np.asarray(x)

    def address(self, x):
        return x.unsafe_buffer_pointer()
