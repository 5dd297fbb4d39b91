"""A graph of tasks that is being built. It needs no `dask.array`, which small jobs never load."""

from collections.abc import Callable
from typing import Any, TypeAlias

from dask.delayed import Delayed
from dask.task_spec import Task, TaskRef

Step: TypeAlias = TaskRef  # stands for the result of a task


class Graph:
    """`token` must tell it apart from every graph whose tasks compute something else."""

    def __init__(self, token: str) -> None:
        self.token = token
        self.tasks: dict[Any, Task] = {}

    def add(self, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        """A task that Dask's dashboard shows under the name of `function`."""
        key = (f"{function.__name__.strip('_')}-{self.token}", len(self.tasks))
        self.tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def lazy(self, step: Step) -> Delayed:
        return Delayed(step.key, self.tasks)
