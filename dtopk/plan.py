"""`SelectK`: one problem, checked and compiled once, to run many times on the caller's buffers."""

import json
import sys
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dtopk.arrays import Array, TopK
from dtopk.core import checks
from dtopk.core.order import order_for
from dtopk.core.query import Query, Within
from dtopk.frameworks import buffers_for, untraced
from dtopk.frameworks.buffers import Buffer
from dtopk.gpu import strategy
from dtopk.gpu.program import current_device, describe
from dtopk.gpu.recipe import ALIGNMENT
from dtopk.local import call_cache

FORMAT = "dtopk.SelectK"
FORMAT_VERSION = 1

_BYTE = np.dtype(np.uint8)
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
    """A reusable plan for the top `k` of each row of a C-contiguous `(batch, n)` array.

    Plans can be hashed and pickled. They are equal if they differ only in their device.

    Args:
        device: "cpu", a GPU's number, or None for the current GPU if there is one.

    The other arguments are as in `topk`.

    Raises:
        TypeError: The dtype cannot be ranked on that device.
        ValueError: A size is out of range, or there is no such device.

    Example:
        >>> import dtopk, numpy as np
        >>> plan = dtopk.SelectK(2, 3, 1, "float32", device="cpu")
        >>> plan(np.float32([[1, 5, 3], [7, 8, 9]]), lengths=[3, 2]).indices.tolist()
        [[1], [1]]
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
        order = order_for(_as_dtype(dtype), largest, nan)
        index_dtype = checks.index_dtype(index_dtype, n)

        names = str(order.dtype), order.largest, sorted, nan, index_dtype.name
        self._spec = _Spec(batch, n, k, *names)
        self._query = Query(order, k, sorted)
        self._input_shape, self._output_shape = (batch, n), (batch, k)
        self._dtype, self._index_dtype = order.dtype, index_dtype
        self._asked_device, self._ordinal = device, _ordinal_of(device, order.dtype)
        self._calls: dict[tuple[int, ...], Any] = {}  # by the widths of starts and lengths
        self._workspace_bytes = self._call_for(0, 0).workspace_bytes
        if self._ordinal is not None and batch * k > 0:
            ragged = call_cache.problem_of(self._layout(8, 8), self._query, index_dtype)
            needed = strategy.choose(ragged, describe(self._ordinal)).workspace_bytes
            self._workspace_bytes = max(self._workspace_bytes, needed)

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a call needs, which may be uninitialised. It is 0 on the CPU."""
        return int(self._workspace_bytes)

    @untraced
    def __call__(
        self,
        x: Array,
        out: Any = None,
        stream: Any = None,
        workspace: Array = None,
        *,
        lengths: Any = None,
        starts: Any = None,
    ) -> TopK:
        """Runs the plan. Given `out` and `workspace`, a GPU call neither allocates nor waits.

        Args:
            x: A NumPy array, a CuPy array or a tensor.
            out: Two C-contiguous `(batch, k)` arrays, which receive the values and the indices.
            stream: A CuPy or PyTorch stream to use instead of the current one.
            workspace: A contiguous GPU array of at least `workspace_bytes`, aligned to 16 bytes.
                Concurrent calls need one each.
            lengths, starts: As in `topk`. Device arrays with an int32 or int64 for each row are
                read in place.

        Raises:
            TypeError: An array is of the wrong kind or dtype.
            ValueError: An array has the wrong shape, strides or device, or two overlap.

        Example:
            >>> import numpy as np
            >>> out = np.empty((1, 2), "f8"), np.empty((1, 2), "i8")
            >>> dtopk.SelectK(1, 3, 2, "f8", device="cpu")(np.array([[1.0, 5.0, 3.0]]), out)
            TopK(values=array([[5., 3.]]), indices=array([[1, 2]]))
        """
        extents = [self._check("x", x, self._input_shape, self._dtype)]
        if out is not None:
            if not isinstance(out, (tuple, list)) or len(out) != 2:
                raise TypeError(f"out must be a pair (values, indices), got {type(out).__name__}")
            extents.append(self._check("out[0]", out[0], self._output_shape, self._dtype))
            extents.append(self._check("out[1]", out[1], self._output_shape, self._index_dtype))
        if workspace is not None and self._workspace_bytes:
            extents.append(self._check_workspace(workspace))
        _check_apart(extents)
        if self._ordinal is None:
            if stream is not None:
                raise ValueError(f"a plan for the CPU takes no stream, got stream={stream!r}")
            result = self._run_on_cpu(x, out, starts, lengths)
        else:
            result = self._run_on_gpu(x, out, stream, workspace, starts, lengths)
        return result if out else buffers_for(x).finished(result, x)

    def to_json(self) -> str:
        """Returns the plan as a JSON object.

        It has `"format": "dtopk.SelectK"`, `"version": 1`, and each argument except `device`.

        Example:
            >>> import json
            >>> fields = json.loads(dtopk.SelectK(64, 4096, 10, "float16", device="cpu").to_json())
            >>> list(fields.items())[:6]  # doctest: +NORMALIZE_WHITESPACE
            [('format', 'dtopk.SelectK'), ('version', 1),
             ('batch', 64), ('n', 4096), ('k', 10), ('dtype', 'float16')]
            >>> list(fields.items())[6:]
            [('largest', True), ('sorted', True), ('nan', 'last'), ('index_dtype', 'int64')]
        """
        return json.dumps({"format": FORMAT, "version": FORMAT_VERSION, **self._spec._asdict()})

    @classmethod
    def from_json(cls, text: str | bytes, *, device: str | int | None = None) -> "SelectK":
        """Rebuilds a plan from the `to_json` of this or an earlier release.

        Raises:
            ValueError: The text is no plan, or is of a later format version.

        Example:
            >>> plan = dtopk.SelectK(64, 4096, 10, "float16", device="cpu")
            >>> dtopk.SelectK.from_json(plan.to_json(), device="cpu") == plan
            True
        """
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

    def _layout(self, starts_bytes: int, lengths_bytes: int) -> call_cache.Layout:
        strides = call_cache.c_strides(self._input_shape, self._dtype.itemsize)
        return call_cache.Layout(self._input_shape, strides, starts_bytes, lengths_bytes)

    def _call_for(self, *widths: int) -> Any:
        if widths not in self._calls:
            problem = self._layout(*widths), self._query._replace(padded=any(widths))
            if self._ordinal is None:
                self._calls[widths] = call_cache.OnCpu(*problem, self._index_dtype)
            else:
                self._calls[widths] = call_cache.OnGpu(self._ordinal, *problem, self._index_dtype)
        return self._calls[widths]

    def _operands(self, x: Array, out: Any, starts: Any, lengths: Any) -> tuple[Any, TopK, Within]:
        """The prepared call, with what it writes and which entries it reads."""
        buffers = buffers_for(x)
        if starts is not None:
            starts = buffers.bounds("starts", starts, x)
        if lengths is not None:
            lengths = buffers.bounds("lengths", lengths, x)
        call = self._call_for(*[0 if a is None else a.itemsize for a in (starts, lengths)])
        dtypes = self._dtype, self._index_dtype
        out = out or [buffers.empty(x, self._output_shape, dtype) for dtype in dtypes]
        return call, TopK(*out), Within(starts, lengths)

    def _run_on_cpu(self, x: Array, out: Any, starts: Any, lengths: Any) -> TopK:
        call, result, limits = self._operands(x, out, starts, lengths)
        views = [a if a is None else buffers_for(a).on_host(a) for a in (x, *result, *limits)]
        call.run(*views[:3], None if starts is None and lengths is None else Within(*views[3:]))
        return result

    def _run_on_gpu(
        self, x: Array, out: Any, stream: Any, workspace: Array, starts: Any, lengths: Any
    ) -> TopK:
        cuda, buffers = sys.modules["cupy"].cuda, buffers_for(x)
        if stream is not None or self._ordinal != cuda.runtime.getDevice():
            with ExitStack() as context:
                context.enter_context(buffers.on_gpu(self._ordinal))
                if stream is not None:
                    context.enter_context(buffers.on_stream(_handle_of(stream)))
                return self._run_on_gpu(x, out, None, workspace, starts, lengths)
        call, result, limits = self._operands(x, out, starts, lengths)
        if not call.workspace_bytes:
            workspace = None
        elif workspace is None:
            workspace = buffers.empty(x, (call.workspace_bytes,), _BYTE)
        arrays = x, *result, workspace, *limits[:2]
        addresses = [0 if a is None else buffers_for(a).address_of(a) for a in arrays]
        call.run(buffers.current_stream(x), *addresses)
        return result

    def _check(self, name: str, array: Array, shape: tuple[int, int], dtype: Any) -> _Extent:
        buffer = self._check_memory(name, array)
        if array.shape != shape:
            raise ValueError(f"{name} has shape {tuple(array.shape)}, but the plan needs {shape}")
        if buffer.dtype != dtype:
            raise TypeError(f"{name} has dtype {buffer.dtype}, but the plan needs {dtype}")
        return buffer.address, array.nbytes, name

    def _check_workspace(self, workspace: Array) -> _Extent:
        start, size = self._check_memory("workspace", workspace).address, workspace.nbytes
        if size < self.workspace_bytes:
            raise ValueError(
                f"workspace has {size} bytes, but the plan needs {self.workspace_bytes}"
            )
        if start % ALIGNMENT:
            raise ValueError(f"workspace must start at a multiple of {ALIGNMENT} bytes")
        return start, size, "workspace"

    def _check_memory(self, name: str, array: Array) -> Buffer:
        buffer: Buffer | None = buffers_for(array).describe(array)
        if self._ordinal is None:
            if buffer is None or buffer.ordinal is not None:
                kind = f"{type(array).__module__}.{type(array).__name__}"
                raise TypeError(
                    f"{name} is a {kind}, but a plan for the CPU needs a NumPy array or a tensor "
                    "on the CPU"
                )
            if name != "x" and not buffer.writeable:
                raise ValueError(f"{name} is read-only")
        elif buffer is None or buffer.ordinal is None:
            raise TypeError(
                f"{name} is not a CuPy array or a CUDA tensor, but the plan is for GPU "
                f'{self._ordinal}; make it with device="cpu" for arrays on the CPU'
            )
        elif buffer.ordinal != self._ordinal:
            raise ValueError(
                f"{name} is on GPU {buffer.ordinal}, but the plan is for GPU {self._ordinal}"
            )
        if not buffer.contiguous:
            strides = array.strides if hasattr(array, "strides") else array.stride()
            raise ValueError(f"{name} has strides {strides}, but must be C-contiguous")
        return buffer


def _handle_of(stream: Any) -> int:
    for name in "ptr", "cuda_stream":
        if isinstance(handle := getattr(stream, name, None), int):
            return handle
    raise TypeError(f"stream must be a CuPy stream or PyTorch's, got {type(stream).__name__}")


def _unpickle(text: str, device: str | int | None) -> SelectK:
    return SelectK.from_json(text, device=device)


def _as_dtype(value: Any) -> np.dtype[Any]:
    import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")

    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    try:
        dtype: np.dtype[Any] = np.dtype(value)
    except TypeError:
        raise TypeError(f"dtype={value!r} is not a dtype") from None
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
