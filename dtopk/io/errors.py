"""Errors that name the file and the real cause, and the category of warnings about inputs."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputWarning(UserWarning):
    """An input can be read, but may not be what was meant."""


@contextmanager
def blaming(path: str, kind: type[Exception] = ValueError) -> Iterator[None]:
    """Puts `path` in any error, which becomes a `kind` unless it is the system's."""
    try:
        yield
    except MemoryError:
        raise
    except OSError as error:
        # The classes of other libraries have constructors of their own.
        builtin = next(c for c in type(error).__mro__ if c.__module__ == "builtins")
        raise builtin(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, ImportError) as error:  # fsspec imports a package for each kind of URL
        raise kind(f"cannot read {path}: {error}") from error
    except Exception as error:
        raise kind(f"cannot read {path}: {type(error).__name__}: {error}") from error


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
