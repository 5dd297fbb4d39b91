"""All that a search asks of the current GPU, beyond arrays. Work goes to CuPy's current stream."""

import sys
from functools import cache

import numpy as np

from dtopk.arrays import Array
from dtopk.gpu import nvrtc, program
from dtopk.gpu.neighbors.params import Params
from dtopk.gpu.neighbors.plan import WARP_GROUP_TARGET
from dtopk.gpu.nvrtc import Kernel
from dtopk.gpu.tuning import Device


def describe() -> Device:
    return _describe(sys.modules["cupy"].cuda.runtime.getDevice())


def free_bytes() -> int:
    """What the GPU could still give, counting the blocks that CuPy's pool keeps."""
    cupy = sys.modules["cupy"]
    free, _ = cupy.cuda.runtime.memGetInfo()
    return int(free + cupy.get_default_memory_pool().free_bytes())


def launch(kernel: Kernel, blocks: int, params: Params, shared_bytes: int = 0) -> None:
    program.launch_alone(kernel, blocks, shared_bytes, params.pack())


def multiply(left: Array, right: Array, out: Array) -> None:
    """Has cuBLAS write `left @ right.T` to `out`. Halves go in, and floats are summed and come out,
    which CuPy's own product does not offer. Only `right` may have gaps between its rows."""
    import cupy
    from cupy_backends.cuda.libs import cublas

    runtime, (rows, columns), width = cupy.cuda.runtime, out.shape, left.shape[1]
    one, zero = np.ones(1, np.float32), np.zeros(1, np.float32)
    # cuBLAS reads matrices by columns, so it sees all three transposed.
    cublas.gemmEx(
        cupy.cuda.device.get_cublas_handle(),
        *(cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, columns, rows, width),
        one.ctypes.data,
        *(right.data.ptr, runtime.CUDA_R_16F, max(right.strides[0] // right.itemsize, width)),
        *(left.data.ptr, runtime.CUDA_R_16F, width),
        zero.ctypes.data,
        *(out.data.ptr, runtime.CUDA_R_32F, columns),
        cublas.CUBLAS_COMPUTE_32F,
        cublas.CUBLAS_GEMM_DEFAULT,
    )


@cache
def _describe(ordinal: int) -> Device:
    device = program.describe(ordinal)
    return device._replace(warp_groups=device.capability == 90 and _compiles_warp_groups())


def _compiles_warp_groups() -> bool:
    """CuPy names the plain architecture after ours. NVRTC takes the first from 12.9 on, and
    refuses the two before that, but promises neither."""
    import cupy

    source = '__global__ void probe() { asm("wgmma.fence.sync.aligned;"); }'
    try:
        cupy.RawModule(code=source, options=nvrtc.options(WARP_GROUP_TARGET)).compile()
    except cupy.cuda.compiler.CompileException:
        return False
    return True
