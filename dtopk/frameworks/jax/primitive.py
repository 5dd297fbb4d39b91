"""A prepared call as one operation of XLA's, on that one's buffers and stream.

This is the only user of `buffer_callback`, which JAX means to replace.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

from dtopk.arrays import Array, TopK
from dtopk.core.query import Query, Within
from dtopk.frameworks.borrowing import load_cupy
from dtopk.local import call_cache
from dtopk.local.call_cache import Layout, c_strides

# A primitive, because only its lowering knows the platform, and with that the workspace.
_SELECT = Primitive("dtopk_select")
_SELECT.multiple_results = True


def select(x: Array, within: Within, query: Query, index_dtype: Any, start: int) -> TopK:
    """Along the last axis of an array that is not empty. The limits have their full shapes."""
    limits, names = jax.tree.flatten(within)
    # Inside `shard_map` the results vary over each mesh axis that some operand varies over. This
    # scalar gets that type by JAX's own rules, and XLA then drops it as unused.
    model = sum(a.astype(index_dtype).sum(dtype=index_dtype) for a in (x, *limits))
    options = {"names": names, "query": query, "index_dtype": index_dtype, "start": start}
    return TopK(*_SELECT.bind(model, x, *limits, **options))


@_SELECT.def_impl
def _run_alone(*operands: Array, **options: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(_SELECT.bind, **options))(*operands)


@_SELECT.def_abstract_eval
def _result_types(model: Any, x: Any, *limits: Any, query: Query, **_: Any) -> list[Any]:
    shape = (*x.shape[:-1], query.length)
    return [model.update(shape=shape, dtype=dtype) for dtype in (query.value_dtype, model.dtype)]


def _on_the_cpu(model: Array, x: Array, *limits: Array, names: Any, **options: Any) -> Any:
    within = names.unflatten(limits)
    call = call_cache.OnCpu(_layout_of(x, within), **options)

    def run(context: Any, out: Any, x: Any, within: Within) -> None:
        arrays = jax.tree.map(np.asarray, within) if limits else None
        values, indices = map(np.asarray, out)
        call.run(np.asarray(x), values, indices, arrays)

    results = [jax.ShapeDtypeStruct(call.shape, dtype) for dtype in call.dtypes]
    return buffer_callback(run, results)(x, within)


def _on_a_gpu(model: Array, x: Array, *limits: Array, names: Any, **options: Any) -> Any:
    within, current_gpu = names.unflatten(limits), load_cupy().cuda.runtime.getDevice
    # XLA may run the program on any of the cards, and unlike cards need unlike workspaces.
    layout, gpus = _layout_of(x, within), jax.local_devices(backend="cuda")
    ordinals = [gpu.local_hardware_id for gpu in gpus]
    calls = {ordinal: call_cache.OnGpu(ordinal, layout, **options) for ordinal in ordinals}

    def run(context: Any, out: Any, x: Any, within: Within) -> None:
        calls[current_gpu()].run(context.stream, *map(_address_of, (x, *out, *within)))

    bits = x.view(with_typestr(x.dtype))
    shape, (dtype, index_dtype) = calls[ordinals[0]].shape, calls[ordinals[0]].dtypes
    results = [jax.ShapeDtypeStruct(shape, d) for d in (with_typestr(dtype), index_dtype)]
    workspace_bytes = max(1, *(call.workspace_bytes for call in calls.values()))
    workspace = jax.ShapeDtypeStruct((workspace_bytes,), np.uint8)
    values, indices, _ = buffer_callback(run, [*results, workspace])(bits, within)
    return values.view(dtype), indices


def with_typestr(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The CUDA array interface has no type for bfloat16."""
    return np.dtype(np.uint16) if dtype.name == "bfloat16" else dtype


def _layout_of(x: Array, within: Within) -> Layout:
    starts, lengths = (0 if a is None else a.dtype.itemsize for a in within[:2])
    where = None if within.where is None else c_strides(x.shape, 1)
    return Layout(x.shape, c_strides(x.shape, x.dtype.itemsize), starts, lengths, where)


def _address_of(buffer: Any) -> int:
    return 0 if buffer is None else int(buffer.__cuda_array_interface__["data"][0])


mlir.register_lowering(_SELECT, mlir.lower_fun(_on_the_cpu), platform="cpu")
mlir.register_lowering(_SELECT, mlir.lower_fun(_on_a_gpu), platform="cuda")
