"""The matrix product on cuBLAS. CuPy's own would round a half-precision product back to half."""

import numpy as np

from dtopk.arrays import Array

_DATA_TYPES = {
    "float16": "CUDA_R_16F",
    "bfloat16": "CUDA_R_16BF",
    "float32": "CUDA_R_32F",
    "float64": "CUDA_R_64F",
}


def inner_products(left: Array, right: Array, out: Array) -> None:
    """Writes `left @ right.T` into `out`, whose rows may be padded, on CuPy's current stream.

    The operands have one dtype. Sums are kept in that of `out`, float32 or float64.
    """
    import cupy
    from cupy_backends.cuda.libs import cublas

    def matrix(x: Array, row_stride: int) -> tuple[int, int, int]:
        return x.data.ptr, getattr(cupy.cuda.runtime, _DATA_TYPES[x.dtype.name]), row_stride

    left, right = cupy.ascontiguousarray(left), cupy.ascontiguousarray(right)
    (rows, columns), width = out.shape, left.shape[1]
    one, zero = np.ones(1, out.dtype), np.zeros(1, out.dtype)
    # cuBLAS reads matrices by columns, so it sees all three transposed.
    cublas.gemmEx(
        cupy.cuda.device.get_cublas_handle(),
        cublas.CUBLAS_OP_T,
        cublas.CUBLAS_OP_N,
        columns,
        rows,
        width,
        one.ctypes.data,
        *matrix(right, width),
        *matrix(left, width),
        zero.ctypes.data,
        *matrix(out, max(columns, out.strides[0] // out.itemsize)),
        cublas.CUBLAS_COMPUTE_64F if out.itemsize == 8 else cublas.CUBLAS_COMPUTE_32F,
        cublas.CUBLAS_GEMM_DEFAULT,
    )


def free_bytes() -> int:
    """What the current device could still give, counting the blocks that CuPy's pool keeps."""
    import cupy

    free, _ = cupy.cuda.runtime.memGetInfo()
    return int(free + cupy.get_default_memory_pool().free_bytes())
