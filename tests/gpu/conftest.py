import numpy as np
import pytest

from dtopk.gpu.program import Program


@pytest.fixture(scope="session", params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    """A function from a recipe and rows, a view of a contiguous array, to the results."""
    return run_on_gpu if request.param == "gpu" else request.getfixturevalue("emulator").run


def run_on_gpu(recipe, rows, **others):
    import cupy

    def uploaded(view):
        store = view if view.base is None else view.base
        memory = cupy.asarray(store.reshape(-1).view(np.uint8)).data
        return memory + (view.ctypes.data - store.ctypes.data)

    x, copies = uploaded(rows), {name: uploaded(array) for name, array in others.items()}
    params = recipe.launches[0].params
    shape, index_dtype = (1, params.rows, params.k), f"i{params.index_bytes}"
    bits, indices = cupy.full(shape, 85, rows.dtype), cupy.full(shape, 85, index_dtype)
    workspace = cupy.full(recipe.workspace_bytes, 0xA5, np.uint8)
    pointers = {name: memory.ptr for name, memory in copies.items()}
    buffers = x.ptr, bits.data.ptr, indices.data.ptr, workspace.data.ptr
    Program(recipe, 0).run(cupy.cuda.get_current_stream().ptr, *buffers, **pointers)
    for name in others.keys() & {"logprobs", "sums"}:  # which are further results
        others[name][...] = cupy.ndarray(others[name].shape, others[name].dtype, copies[name]).get()
    return bits.get(), indices.get(), workspace.get()
