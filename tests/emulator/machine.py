"""A stand-in for CuPy and the CUDA driver, on a machine of several cards.

Arrays are NumPy's, and the real kernels run in the emulator. The machine keeps CUDA's rules about
devices: a thread starts on GPU 0, to choose a GPU creates a context there, and a kernel runs only
on the GPU that loaded it, within that card's limits and on that card's memory.
"""

import ctypes
import struct
import threading
from contextlib import nullcontext
from functools import wraps
from types import ModuleType, SimpleNamespace

import numpy as np

from dtopk.gpu.neighbors.params import FIELDS as SEARCH_FIELDS
from dtopk.gpu.params import POINTERS

NO_CONTEXT = 201


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []  # a stack of ordinals


class Machine:
    def __init__(self, emulator, *cards):
        self.emulator, self.cards = emulator, cards
        self.contexts = set()  # the GPUs that have one
        self.launches = []  # pairs of a GPU and a kernel's name
        self._thread, self._kernels, self._memory = _Thread(), [], []

    # The runtime

    def getDevice(self):
        return self._thread.contexts[-1] if self._thread.contexts else 0

    def setDevice(self, ordinal):
        self._thread.contexts[-1:] = [ordinal]
        self.contexts.add(ordinal)

    def getDeviceCount(self):
        return len(self.cards)

    def memGetInfo(self):
        self.free(0)
        return 1 << 30, 1 << 30

    def free(self, address):
        self.setDevice(self.getDevice())

    # The driver

    def cuDeviceGet(self, device, ordinal):
        device._obj.value = ordinal

    def cuDevicePrimaryCtxRetain(self, context, device):
        context._obj.value = 1 + device.value

    def cuCtxPushCurrent_v2(self, context):
        self._thread.contexts.append(context.value - 1)
        self.contexts.add(context.value - 1)

    def cuCtxPopCurrent_v2(self, context):
        self._thread.contexts.pop()

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        if not self._thread.contexts:
            return NO_CONTEXT
        blocks, shared_bytes, attribute, attributes = struct.unpack("I20xI12xQI4x", config)
        cooperative = bool(attributes) and ctypes.c_int.from_address(attribute).value == 2
        ordinal, source, name = self._kernels[function.value - 1]
        card, params = self.cards[ordinal], arguments._obj
        assert ordinal == self.getDevice(), f"{name} was loaded on another GPU"
        assert shared_bytes <= card.shared_bytes
        assert not cooperative or blocks <= card.multiprocessors
        fields = SEARCH_FIELDS if '"neighbors/' in source else POINTERS
        for address in ctypes.cast(params, ctypes.POINTER(ctypes.c_uint64))[: len(fields)]:
            assert self.holder_of(address) in (ordinal, None), f"{name} got another GPU's memory"
        self.launches.append((ordinal, name))
        self.emulator.compiled(source, name).launch(params, blocks, shared_bytes, cooperative)
        return 0

    # Memory and kernels

    def own(self, array):
        """Makes a NumPy array the current GPU's memory, unless it is a view of some already."""
        if array.size and self.holder_of(array.ctypes.data) is None:
            self.free(0)
            self._memory.append((*np.lib.array_utils.byte_bounds(array), self.getDevice(), array))

    def holder_of(self, address):
        holders = (gpu for start, end, gpu, _ in self._memory if start <= address < end)
        return next(holders, None)

    def load(self, source, name, options):
        self.free(0)
        self._kernels.append((self.getDevice(), source, name))
        return SimpleNamespace(shared_size_bytes=0, kernel=SimpleNamespace(ptr=len(self._kernels)))

    def modules(self):
        """What to put in `sys.modules`."""
        cupyx = ModuleType("cupyx")
        cupyx.empty_pinned = np.empty
        return {"cupy": _cupy_on(self), "cupyx": cupyx}


class _Stream(nullcontext):
    ptr = 0

    def __init__(self, non_blocking=False):
        super().__init__(self)

    @classmethod
    def from_external(cls, stream):
        return cls()

    def synchronize(self):
        pass

    use = synchronize


def _cupy_on(machine):
    class Device:
        def __init__(self, ordinal):
            card, self.id = machine.cards[ordinal], ordinal
            self.compute_capability = str(card.capability)
            self.attributes = {
                "MultiProcessorCount": card.multiprocessors,
                "MaxThreadsPerMultiProcessor": card.threads_per_multiprocessor,
                "MaxSharedMemoryPerBlockOptin": card.shared_bytes,
            }

        def __eq__(self, other):
            return self.id == other.id

        def __enter__(self):
            self._earlier = machine.getDevice()
            machine.setDevice(self.id)

        def __exit__(self, *error):
            machine.setDevice(self._earlier)

    class ndarray(np.ndarray):
        def __array_finalize__(self, parent):
            machine.own(self)

        def __array_ufunc__(self, ufunc, method, *inputs, **named):
            return on_the_gpu(getattr(ufunc, method))(*inputs, **named)

        @property
        def data(self):
            address = self.ctypes.data
            return SimpleNamespace(ptr=address, device_id=machine.holder_of(address) or 0)

        @property
        def device(self):
            return Device(self.data.device_id)

        def get(self):
            return np.array(self)

        def set(self, source, stream):
            assert self.device.id == machine.getDevice()
            self[...] = source

    def plain(x):
        if type(x) in (tuple, list):
            return type(x)(map(plain, x))
        if isinstance(x, ndarray):
            assert not x.size or x.device.id == machine.getDevice(), "an array is on another GPU"
            return x.view(np.ndarray)
        return x

    def on_the_gpu(function):
        @wraps(function)
        def call(*arguments, **named):
            result = function(*plain(arguments), **{key: plain(x) for key, x in named.items()})
            is_array = isinstance(result, np.ndarray | np.generic)
            return np.asarray(result).view(ndarray) if is_array else result

        return call

    def asarray(x, dtype=None):
        """Copies from the host, and from another GPU."""
        is_here = isinstance(x, ndarray) and x.device.id == machine.getDevice()
        return np.array(x, dtype, copy=None if is_here else True).view(ndarray)

    def from_numpy(name):
        if name.startswith("_"):
            raise AttributeError(name)
        return on_the_gpu(getattr(np, name))

    cupy = ModuleType("cupy")
    cupy.__getattr__, cupy.ndarray, cupy.asarray = from_numpy, ndarray, asarray
    cupy.RawKernel = machine.load
    cupy.RawModule = lambda code, options: SimpleNamespace(compile=lambda: machine.free(0))
    cupy.get_default_memory_pool = lambda: SimpleNamespace(free_bytes=lambda: 0)
    cupy.cuda = SimpleNamespace(
        runtime=machine,
        Device=Device,
        Stream=_Stream,
        get_current_stream=_Stream,
        alloc=lambda size: ndarray(size, np.uint8).data,
    )
    return cupy
