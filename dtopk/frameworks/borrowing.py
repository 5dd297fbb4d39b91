"""What the bridges of all frameworks share. `dtopk.frameworks.bridges` picks one for a call."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

from dtopk.arrays import Array, is_dask, is_masked
from dtopk.core.containers import as_array
from dtopk.cuda_driver import on_gpu
from dtopk.frameworks.kinds import is_foreign


class Bridge:
    """The way into and out of one call. This base serves the arrays that need no conversion."""

    gradients: Any = None  # the module that attaches them, where a bridge `tracks` inputs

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


class ForeignBridge(Bridge):
    """A call on one framework's arrays, during which their GPU, if any, is the current one."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.device, *others = dict.fromkeys(map(self.device_of, arrays))
        if others:
            raise ValueError(f"the arrays are on {self.device} and {others[0]}; move them to one")
        self.entered = ExitStack()

    def __enter__(self) -> Self:
        if (gpu := self.gpu()) is not None:
            load_cupy()
            self.entered.enter_context(on_gpu(gpu))
        return self

    def __exit__(self, *error: object) -> None:
        self.entered.close()

    def borrow(self, x: Any) -> Array:
        return self.view(x) if is_foreign(x) else as_array(x)

    def wrap(self, result: Array) -> Any:
        if is_dask(result):
            return result
        if result.dtype.kind in "mMOSTU":
            raise TypeError(f"a result of dtype {result.dtype} cannot be a tensor or a JAX array")
        if is_masked(result):
            if result.mask.any():
                raise TypeError("a tensor or a JAX array cannot hold missing entries; fill them")
            result = result.data
        if not result.dtype.isnative:
            result = result.astype(result.dtype.newbyteorder("="))
        return self.copy_out(result)

    def device_of(self, x: Any) -> Any:
        raise NotImplementedError

    def gpu(self) -> int | None:
        raise NotImplementedError

    def view(self, x: Any) -> Array:
        raise NotImplementedError

    def copy_out(self, result: Array) -> Any:
        raise NotImplementedError


def load_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            "arrays on a GPU need CuPy; install 'dtopk[cuda12]' or 'dtopk[cuda13]'"
        ) from error
    return cupy
