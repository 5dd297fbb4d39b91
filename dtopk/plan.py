"""`SelectK`: one problem, checked and compiled once, to run many times on the caller's buffers."""

import json
import sys
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dtopk import checks, eager
from dtopk.arrays import Array, TopK, is_cupy, is_masked
from dtopk.gpu.program import Program, current_device, program_for
from dtopk.gpu.recipe import ALIGNMENT, Problem
from dtopk.order import order_for
from dtopk.query import Query

FORMAT = "dtopk.SelectK"
FORMAT_VERSION = 1

_Extent = tuple[int, int, str]  # a buffer's address, size and name


class _Spec(NamedTuple):
    batch: int
    n: int
    k: int
    dtype: str
    largest: bool
    sorted: bool
    nan: str
    index_dtype: str


class SelectK:
    """A reusable plan for the best `k` of each row of a C-contiguous `(batch, n)` array.

    Plans for the same problem are equal, whatever their devices.

    Args:
        index_dtype: "int64" or "int32".
        device: "cpu", a GPU's ordinal, or None for the current GPU if there is one.

    The other arguments are those of `topk`.
    """

    def __init__(
        self,
        batch: int,
        n: int,
        k: int,
        dtype: Any,
        *,
        largest: bool = True,
        sorted: bool = True,
        nan: str = "last",
        index_dtype: Any = "int64",
        device: str | int | None = None,
    ) -> None:
        batch, n = checks.integer("batch", batch, minimum=0), checks.integer("n", n, minimum=0)
        k, sorted = checks.count(k, n), checks.flag("sorted", sorted)
        order = order_for(_as_dtype("dtype", dtype), largest, nan)
        index_dtype = _as_dtype("index_dtype", index_dtype)
        if index_dtype not in (np.int32, np.int64):
            raise ValueError(f"index_dtype must be int32 or int64, got index_dtype={index_dtype}")
        if n - 1 > np.iinfo(index_dtype).max:
            raise ValueError(f"index_dtype={index_dtype} cannot hold the indices of n={n}")

        names = str(order.dtype), order.largest, sorted, nan, index_dtype.name
        self._spec = _Spec(batch, n, k, *names)
        self._query = Query(order, k, sorted)
        self._input_shape, self._output_shape = (batch, n), (batch, k)
        self._dtype, self._index_dtype = order.dtype, index_dtype
        self._asked_device, self._ordinal = device, _ordinal_of(device, order.dtype)
        self._program: Program | None = None
        if self._ordinal is not None and batch * k > 0:
            size = order.dtype.itemsize
            problem = Problem(
                (1, batch, n), (0, n * size, size), order, k, sorted, index_dtype.itemsize
            )
            self._program = program_for(problem, self._ordinal)

    @property
    def workspace_bytes(self) -> int:
        """The size of the scratch memory that a call needs on the GPU. It may hold anything."""
        return self._program.workspace_bytes if self._program else 0

    def __call__(
        self, x: Array, out: Any = None, stream: Any = None, workspace: Array = None
    ) -> TopK:
        """Selects in `x`. Given `out` and `workspace`, a GPU call neither allocates nor waits.

        Args:
            out: A pair of C-contiguous `(batch, k)` arrays for the values and the indices.
            stream: The CuPy stream to run on, instead of the current one.
            workspace: A contiguous CuPy array of at least `workspace_bytes` bytes.
        """
        extents = [self._check("x", x, self._input_shape, self._dtype)]
        if out is not None:
            if not isinstance(out, (tuple, list)) or len(out) != 2:
                raise TypeError(f"out must be a pair (values, indices), got {type(out).__name__}")
            extents.append(self._check("out[0]", out[0], self._output_shape, self._dtype))
            extents.append(self._check("out[1]", out[1], self._output_shape, self._index_dtype))
        if workspace is not None and self.workspace_bytes:
            extents.append(self._check_workspace(workspace))
        _check_apart(extents)
        if self._ordinal is not None:
            return self._run_on_gpu(x, out, stream, workspace)
        if stream is not None:
            raise ValueError(f"a plan for the CPU takes no stream, got stream={stream!r}")
        return self._run_on_cpu(x, out)

    def to_json(self) -> str:
        """The problem, without the device or any tuning."""
        return json.dumps({"format": FORMAT, "version": FORMAT_VERSION, **self._spec._asdict()})

    @classmethod
    def from_json(cls, text: str | bytes, *, device: str | int | None = None) -> "SelectK":
        fields = json.loads(text)
        if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
            raise ValueError(f'the JSON is not a plan: it lacks "format": "{FORMAT}"')
        if (version := fields.pop("version", None)) != FORMAT_VERSION:
            raise ValueError(
                f"the plan has format version {version!r}, and this release reads {FORMAT_VERSION}"
            )
        if odd := fields.keys() ^ set(_Spec._fields):
            raise ValueError(f"the plan has missing or unknown fields: {', '.join(sorted(odd))}")
        return cls(**fields, device=device)

    def __eq__(self, other: object) -> bool:
        return self._spec == other._spec if isinstance(other, SelectK) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.to_json(), self._asked_device)

    def __repr__(self) -> str:
        fields = self._spec._asdict() | {
            "device": "cpu" if self._ordinal is None else self._ordinal
        }
        return f"SelectK({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    def _run_on_cpu(self, x: Array, out: Any) -> TopK:
        bits, indices = eager.select(x, (1,), self._query)
        values = self._query.order.values(bits)
        if out is None:
            return TopK(values, indices.astype(self._index_dtype, copy=False))
        out[0][...], out[1][...] = values, indices
        return TopK(*out)

    def _run_on_gpu(self, x: Array, out: Any, stream: Any, workspace: Array) -> TopK:
        cupy = sys.modules["cupy"]
        if self._ordinal != cupy.cuda.runtime.getDevice():
            with x.device:
                return self._run_on_gpu(x, out, stream, workspace)
        if stream is not None:
            if not isinstance(stream, cupy.cuda.Stream | cupy.cuda.ExternalStream):
                raise TypeError(f"stream must be a CuPy stream, got {type(stream).__name__}")
            with stream:
                return self._run_on_gpu(x, out, None, workspace)
        values, indices = out or (
            cupy.ndarray(self._output_shape, self._dtype),
            cupy.ndarray(self._output_shape, self._index_dtype),
        )
        if self._program:
            scratch = workspace.data.ptr if workspace is not None and self.workspace_bytes else None
            self._program(x.data.ptr, values.data.ptr, indices.data.ptr, scratch)
        return TopK(values, indices)

    def _check(self, name: str, array: Array, shape: tuple[int, int], dtype: Any) -> _Extent:
        extent = self._check_memory(name, array)
        if array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}, but the plan needs {shape}")
        if array.dtype != dtype:
            raise TypeError(f"{name} has dtype {array.dtype}, but the plan needs {dtype}")
        return extent

    def _check_workspace(self, workspace: Array) -> _Extent:
        start, size, _ = extent = self._check_memory("workspace", workspace)
        if size < self.workspace_bytes:
            raise ValueError(
                f"workspace has {size} bytes, but the plan needs {self.workspace_bytes}"
            )
        if start % ALIGNMENT:
            raise ValueError(f"workspace must start at a multiple of {ALIGNMENT} bytes")
        return extent

    def _check_memory(self, name: str, array: Array) -> _Extent:
        if self._ordinal is None:
            if not isinstance(array, np.ndarray) or is_masked(array):
                kind = f"{type(array).__module__}.{type(array).__name__}"
                raise TypeError(f"{name} is a {kind}, but a plan for the CPU needs a NumPy array")
            if name != "x" and not array.flags.writeable:
                raise ValueError(f"{name} is read-only")
            start = array.ctypes.data
        elif not is_cupy(array):
            raise TypeError(
                f"{name} is not a CuPy array, but the plan is for GPU {self._ordinal}; "
                'make it with device="cpu" for NumPy arrays'
            )
        elif (memory := array.data).device_id != self._ordinal:
            raise ValueError(
                f"{name} is on GPU {memory.device_id}, but the plan is for GPU {self._ordinal}"
            )
        else:
            start = memory.ptr
        if not array.flags.c_contiguous:
            raise ValueError(f"{name} has strides {array.strides}, but must be C-contiguous")
        return start, array.nbytes, name


def _unpickle(text: str, device: str | int | None) -> SelectK:
    return SelectK.from_json(text, device=device)


def _as_dtype(name: str, value: Any) -> np.dtype[Any]:
    import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")

    try:
        dtype: np.dtype[Any] = np.dtype(value)
    except TypeError:
        raise TypeError(f"{name}={value!r} is not a dtype") from None
    return dtype


def _ordinal_of(device: str | int | None, dtype: np.dtype[Any]) -> int | None:
    """The GPU that a plan runs on, or None for the CPU."""
    fits_gpu = dtype.isnative and dtype.kind not in "mM"
    if device == "cpu" or (device is None and not fits_gpu):
        return None
    if device is None:
        return current_device()
    if isinstance(device, str):
        raise ValueError(f"device must be 'cpu', a GPU's ordinal or None, got device={device!r}")
    ordinal = checks.integer("device", device, minimum=0)
    if not fits_gpu:
        raise TypeError(f"dtype {dtype} works only on the CPU, got device={ordinal}")
    count = 0 if current_device() is None else sys.modules["cupy"].cuda.runtime.getDeviceCount()
    if ordinal >= count:
        raise ValueError(f"device={ordinal}, but CuPy finds {count} GPUs; `dtopk info` says why")
    return ordinal


def _check_apart(extents: list[_Extent]) -> None:
    for (start, size, name), (next_start, next_size, other) in pairwise(sorted(extents)):
        if next_start < start + size and next_size:
            raise ValueError(f"{other} and {name} overlap in memory")
