"""Keeps kernels between processes. If that cache fails in any way, they compile anew."""

import hashlib
import pickle
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.registry import cpu_target
from numba.core.serialize import dumps

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))


@cache
def edition() -> str:
    """Tells apart, in a kernel's name, all that its code depends on besides its own function.

    Numba names cache files after the function, and watches only that function's source file. And
    where two processes write under one name at once, one's entry can end up with the other's code.
    """
    processor = repr(cpu_target.target_context.codegen().magic_tuple())
    return hashlib.sha256(_SOURCES + processor.encode()).hexdigest()[:12]


def enable(dispatcher: Any) -> None:
    with suppress(RuntimeError):  # neither the package's folder nor the user's cache is writable
        dispatcher._cache = _Forgiving(dispatcher.py_func)


class _Checksummed(CompileResultCacheImpl):  # type: ignore[misc]
    """Damage within machine code would otherwise be found by running it."""

    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        pickled = dumps(super().reduce(compiled))
        return hashlib.sha256(pickled).digest(), pickled

    def rebuild(self, context: Any, stored: tuple[bytes, bytes]) -> Any:
        checksum, pickled = stored
        if hashlib.sha256(pickled).digest() != checksum:
            return None
        return super().rebuild(context, pickle.loads(pickled))


class _Forgiving(FunctionCache):  # type: ignore[misc]
    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # Numba's own method first loads its whole compiler, which takes most of its start.
            return self._load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that cannot be replaced
            super().save_overload(signature, compiled)
