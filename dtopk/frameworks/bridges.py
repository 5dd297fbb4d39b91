"""PyTorch tensors and JAX arrays: borrowed as NumPy or CuPy arrays, and answered in kind.

    with bridge_for(x, y) as bridge:
        return bridge.wrap(compute(bridge.borrow(x), bridge.borrow(y)))

Inputs are never copied. Results, which are small, are copied into the framework's own memory: CuPy
would hand theirs out again as soon as they are dropped, whatever other streams still read it.
"""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from dtopk.arrays import Array, as_array, is_cupy, is_dask


class Bridge:
    """The way into and out of one call. This base serves the arrays that need no conversion."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def borrow(self, x: Any) -> Array:
        """`x` as a NumPy, CuPy or Dask array."""
        return as_array(x)

    def wrap(self, result: Array) -> Any:
        """`result` as the caller's kind of array."""
        return result

    def adopt(self, x: Any) -> Any:
        """An input as the caller's kind of array."""
        return x if is_foreign(x) else self.wrap(self.borrow(x))

    def tracks(self, *inputs: Any) -> bool:
        """Whether values that come from `inputs` must carry a gradient."""
        return False


class _Foreign(Bridge):
    """A call on one framework's arrays, during which their GPU, if any, is the current one."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.device, *others = dict.fromkeys(map(self._device_of, arrays))
        if others:
            raise ValueError(f"the arrays are on {self.device} and {others[0]}; move them to one")
        self.entered = ExitStack()

    def __enter__(self) -> Self:
        if (gpu := self._gpu()) is not None:
            self.entered.enter_context(_cupy().cuda.Device(gpu))
        return self

    def __exit__(self, *error: object) -> None:
        self.entered.close()

    def borrow(self, x: Any) -> Array:
        return self._view(x) if is_foreign(x) else as_array(x)

    def wrap(self, result: Array) -> Any:
        if is_dask(result):
            return result
        if result.dtype.kind in "mMOSTU":
            raise TypeError(f"a result of dtype {result.dtype} cannot be a tensor or a JAX array")
        if not result.dtype.isnative:
            result = result.astype(result.dtype.newbyteorder("="))
        return self._copy_out(result)

    def _device_of(self, x: Any) -> Any:
        raise NotImplementedError

    def _gpu(self) -> int | None:
        raise NotImplementedError

    def _view(self, x: Any) -> Array:
        raise NotImplementedError

    def _copy_out(self, result: Array) -> Any:
        raise NotImplementedError


class _Torch(_Foreign):
    """Runs on PyTorch's current stream, so that neither side ever waits for the other."""

    def __enter__(self) -> Self:
        super().__enter__()
        if self._gpu() is not None:
            handle = sys.modules["torch"].cuda.current_stream(self.device).cuda_stream
            # Only the newest PyTorch speaks the stream protocol itself.
            stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
            self.entered.enter_context(_cupy().cuda.Stream.from_external(stream))
        return self

    def tracks(self, *inputs: Any) -> bool:
        wanted = any(getattr(x, "requires_grad", False) for x in inputs)
        return wanted and sys.modules["torch"].is_grad_enabled() and not any(map(is_dask, inputs))

    def _device_of(self, x: Any) -> Any:
        if x.device.type not in ("cpu", "cuda"):
            raise TypeError(f"dtopk runs on the CPU and on CUDA, but got a tensor on {x.device}")
        if x.layout != sys.modules["torch"].strided:
            raise TypeError(f"dtopk takes dense tensors, but got one of layout {x.layout}")
        return x.device

    def _gpu(self) -> int | None:
        return self.device.index if self.device.type == "cuda" else None

    def _view(self, x: Any) -> Array:
        import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")

        dtype = np.dtype(str(x.dtype).removeprefix("torch."))
        x = x.detach().resolve_conj().resolve_neg()  # DLPack cannot carry any of the three flags
        if x.is_floating_point():  # NumPy's DLPack knows no bfloat16, so floats cross as their bits
            x = x.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
        return (_cupy() if x.is_cuda else np).from_dlpack(x).view(dtype)

    def _copy_out(self, result: Array) -> Any:
        torch = sys.modules["torch"]
        dtype = getattr(torch, result.dtype.name)
        tensor = torch.empty(result.shape, dtype=dtype, device=self.device)
        if result.size:
            if min(result.strides, default=0) < 0:  # which PyTorch does not have
                result = result.copy()
            bits = result.view(f"i{result.itemsize}") if dtype.is_floating_point else result
            tensor.copy_(torch.from_dlpack(bits).view(dtype))
        return tensor


class _Jax(_Foreign):
    """JAX does not lend its stream, and reuses a buffer as soon as its own work on it is queued.

    So DLPack makes our stream wait for the input, and the call waits for its result.
    """

    def _device_of(self, x: Any) -> Any:
        if isinstance(x, sys.modules["jax"].core.Tracer):
            raise TypeError(
                f"dtopk needs concrete arrays, but got a JAX {type(x).__name__}; call it outside "
                "jit, grad and vmap, or through jax.pure_callback"
            )
        device, *others = x.devices()
        if others:
            raise ValueError(
                f"got a JAX array sharded over {len(others) + 1} devices; select in each of its "
                "addressable_shards, and join the results with dtopk.merge"
            )
        if device.platform not in ("cpu", "gpu"):
            raise TypeError(f"dtopk runs on the CPU and on CUDA, but got a JAX array on {device}")
        return device

    def _gpu(self) -> int | None:
        return self.device.local_hardware_id if self.device.platform == "gpu" else None

    def _view(self, x: Any) -> Array:
        # On the CPU the buffer protocol gives the same view as DLPack, and for bfloat16 too.
        return np.asarray(x) if self._gpu() is None else _cupy().from_dlpack(x)

    def _copy_out(self, result: Array) -> Any:
        jax = sys.modules["jax"]
        if result.dtype in (np.int64, np.uint64) and not jax.config.jax_enable_x64:
            limits = np.iinfo(f"{result.dtype.kind}4")
            for end in (int(result.min()), int(result.max())) if result.size else ():
                if not limits.min <= end <= limits.max:
                    raise ValueError(
                        f"the result holds {end}, which does not fit JAX's {limits.dtype}; "
                        "enable jax_enable_x64"
                    )
            result = result.astype(limits.dtype)
        if not is_cupy(result):
            return jax.device_put(result, self.device)
        if not result.size:
            return jax.numpy.empty(result.shape, result.dtype, device=self.device)
        view = jax.numpy.from_dlpack(result.copy())  # XLA needs it contiguous and aligned
        return view.copy().block_until_ready()


_NATIVE = Bridge()


def bridge_for(*arrays: Any) -> Bridge:
    """The bridge for a call on `arrays`. Results are of a framework's kind if any of them is."""
    foreign = [x for x in arrays if _framework(x.__class__)]
    if not foreign:
        return _NATIVE
    framework, *others = {_framework(x.__class__) for x in foreign}
    if others:
        raise TypeError("got both PyTorch tensors and JAX arrays; convert them to one kind")
    assert framework is not None
    return framework(foreign)


def is_foreign(x: Any) -> bool:
    return _framework(x.__class__) is not None


def to_int32(indices: Any) -> Any:
    return indices.int() if _framework(indices.__class__) is _Torch else indices.astype(np.int32)


@cache
def _framework(kind: type) -> type[_Foreign] | None:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if issubclass(kind, getattr(torch, "Tensor", ())):
        return _Torch
    if jax and issubclass(kind, (jax.Array, jax.core.Tracer)):
        return _Jax
    return None


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            "arrays on a GPU need CuPy; install 'dtopk[cuda12]' or 'dtopk[cuda13]'"
        ) from error
    return cupy
