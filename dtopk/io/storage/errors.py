"""Errors that name the file and the real cause, and the category of warnings about inputs."""

from collections.abc import Iterator
from contextlib import contextmanager

from dtopk.io.storage.redaction import redacted


class InputWarning(UserWarning):
    """An input can be read, but may not be what was meant."""


@contextmanager
def blaming(path: str, kind: type[Exception] = ValueError) -> Iterator[None]:
    """Puts `path` in any error, which becomes a `kind` unless it is the system's."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, OSError):
            # The classes of other libraries have constructors of their own.
            kind = next(c for c in type(error).__mro__ if c.__module__ == "builtins")
            cause = str(error.strerror or error)
        elif isinstance(error, ValueError | ImportError):  # fsspec imports a package for each URL
            cause = str(error)
        shown = redacted(message := f"cannot read {path}: {cause}")
        raise kind(shown) from (error if shown == message else None)  # a traceback shows the cause


@contextmanager
def as_damage(what: str, *errors: type[Exception]) -> Iterator[None]:
    """For a parser that raises `errors` only where the bytes are wrong."""
    try:
        yield
    except errors as error:
        raise ValueError(f"{what} is truncated or damaged ({error})") from error


@contextmanager
def needing(extra: str, what: str) -> Iterator[None]:
    """For the import of a library that the basic install lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(f"{what} needs {error.name}: pip install 'dtopk[{extra}]'") from error


def check_length(size: int, needed: int) -> None:
    if size < needed:
        raise ValueError(f"it is truncated: it has {size} of {needed} bytes")
