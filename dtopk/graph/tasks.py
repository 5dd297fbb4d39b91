"""A graph of tasks that is being built. It needs no `dask.array`, which small jobs never load."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from dask.base import tokenize
from dask.delayed import Delayed
from dask.task_spec import Task, TaskRef

from dtopk.reductions.base import Region

Step: TypeAlias = TaskRef  # stands for the result of a task


class ChunkRef(NamedTuple):
    """How a task comes by one chunk."""

    at: Region
    arguments: Sequence[Any]  # the operands or those of `load`, as values or as steps
    nbytes: int  # about
    length: int  # along the row, about; 0 if that is not known
    load: Callable[..., Sequence[Any]] | None = None
    holder: str | None = None  # the worker that has the arguments; only a hint, as they may move


class Node(NamedTuple):
    """A state, and about how many entries of each row lie behind it; 0 if that is not known."""

    step: Step
    length: int


class Graph:
    """`token` must tell it apart from every graph whose tasks compute something else."""

    def __init__(self, token: str) -> None:
        self.token = token
        self.tasks: dict[Any, Task] = {}

    def depends_on(self, *facts: Any) -> None:
        """Renames the tasks still to come. One key must not name two tasks, which it would if
        something that shapes the graph changed between two calls, such as the config."""
        self.token = tokenize(self.token, *facts)

    def add(self, function: Callable[..., Any], *arguments: Any, label: str = "") -> Step:
        """A task that Dask knows by `label`, by default the name of `function`."""
        key = (f"{label or function.__name__.strip('_')}-{self.token}", len(self.tasks))
        self.tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def lazy(self, step: Step) -> Delayed:
        return Delayed(step.key, self.tasks)
