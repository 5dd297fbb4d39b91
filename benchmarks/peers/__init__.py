"""Others' top-k on PyTorch tensors, from the libraries that `build` and `build-serving` make."""

import ctypes
import warnings
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

import torch


def address(tensor):
    return c_void_p(tensor.data_ptr())


class Peers:
    """Each method returns a function that runs the selection, and the values that it fills."""

    def __init__(self, directory):
        self._cub = ctypes.CDLL(str(Path(directory, "cub_peer.so").resolve()))
        self._raft = ctypes.CDLL(str(Path(directory, "raft_peer.so").resolve()))

    def cub(self, x, k):
        """Keys only, unsorted, of one row."""
        function = self._cub[f"cub_keys_{str(x.dtype).removeprefix('torch.')}"]
        values, size = x.new_empty((1, k)), c_size_t()
        arguments = byref(size), address(x), address(values), c_int(x.numel()), c_int(k), None
        function(None, *arguments)
        workspace = x.new_empty(size.value, dtype=torch.uint8)
        return lambda: function(address(workspace), *arguments), values

    def raft(self, x, k, sorted):
        batch, n = x.shape
        values, indices = x.new_empty((batch, k)), x.new_empty((batch, k), dtype=torch.int32)

        def run():
            self._raft.raft_select_k_float32(
                *(address(x), c_size_t(batch), c_size_t(n), c_int(k)),
                *(address(values), address(indices), c_int(sorted)),
            )

        return run, values


class ServingPeers:
    """FlashInfer's top-k and CUB's batched one, unsorted, with ties to the lower index.

    Each method returns a function that runs on the current stream, and the indices that it fills.
    """

    def __init__(self, directory):
        self._library = ctypes.CDLL(str(Path(directory, "serving_peer.so").resolve()))
        self._states = torch.zeros(1 << 20, dtype=torch.uint8, device="cuda")

    def flashinfer(self, x, k, lengths=None):
        values, indices = x.new_empty((len(x), k)), x.new_empty((len(x), k), dtype=torch.int32)
        if lengths is None:
            function = self._library[f"flashinfer_{str(x.dtype).removeprefix('torch.')}"]
            arrays, options = (x, values, indices), (False, True)
        else:
            function = self._library.flashinfer_ragged_float32
            arrays, options = (x, indices, torch.zeros_like(lengths), lengths), (True,)
        numbers = (*x.shape, k, *options)
        return lambda: _call(function, *arrays, *numbers, self._states), indices

    def cub(self, x, k, lengths=None):
        values, indices = x.new_empty((len(x), k)), x.new_empty((len(x), k), dtype=torch.int32)
        if lengths is None:
            lengths = torch.full((len(x),), x.shape[1], dtype=torch.int32, device="cuda")
        size = c_size_t()
        arguments = byref(size), x, values, indices, lengths, *x.shape, k
        _call(self._library.cub_batched_float32, None, *arguments)
        workspace = x.new_empty(size.value + 1, dtype=torch.uint8)
        return lambda: _call(self._library.cub_batched_float32, workspace, *arguments), indices


class SGLang:
    """SGLang's top-k v2 of full float32 rows, which writes only indices and takes any of a tie."""

    def __init__(self, directory):
        self._library = ctypes.CDLL(str(Path(directory, "sglang_peer.so").resolve()))
        counts = (c_int * 4)()
        self._library.sglang_clusters(counts)
        if counts[:2] != counts[2:]:
            warnings.warn(
                f"SGLang's kernel was built for a card with other cluster counts, {counts[:2]}. "
                f"Build it with CLUSTERS_OF_8={counts[2]} CLUSTERS_OF_16={counts[3]}.",
                stacklevel=2,
            )

    def __call__(self, x, k):
        """Returns a function that runs on the current stream, and the indices that it fills."""
        indices = x.new_zeros((len(x), k), dtype=torch.int32)
        lengths = torch.full((len(x),), x.shape[1], dtype=torch.int32, device="cuda")
        plan = lengths.new_zeros((len(x) + 1, 2))
        # A server plans once for all layers of a model, so the plan is not timed.
        _call(self._library.sglang_plan, lengths, plan, len(x))
        arguments = x, indices, lengths, plan, *x.shape, k
        return lambda: _call(self._library.sglang_float32, *arguments), indices


def _call(function, *arguments):
    stream = c_void_p(torch.cuda.current_stream().cuda_stream)
    status = function(*(address(a) if torch.is_tensor(a) else a for a in arguments), stream)
    assert status == 0, f"CUDA error {status}"
