"""A graph of plain tasks, for jobs. It needs no `dask.array`, which loads slower than many run."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from dask.delayed import Delayed
from dask.task_spec import List, Task, TaskRef

Step: TypeAlias = TaskRef


class Graph:
    def __init__(self) -> None:
        self.tasks: dict[Any, Task] = {}
        self._token = uuid.uuid4().hex  # not a hash, as a file may have changed under its name

    def add(self, label: str, function: Callable[..., Any], *inputs: Sequence[Step]) -> Step:
        """A task that calls `function` with a list of results for each of `inputs`."""
        key = (f"{label}-{self._token}", len(self.tasks))
        self.tasks[key] = Task(key, function, *(List(*steps) for steps in inputs))
        return TaskRef(key)

    def reduce(self, level: Sequence[Step], merge: Callable[..., Any], width: int) -> Step:
        """Merges up to `width` neighbours at a time, until one result is left."""
        while len(level) > 1:
            groups = [level[first : first + width] for first in range(0, len(level), width)]
            level = [self.add("merge", merge, g) if len(g) > 1 else g[0] for g in groups]
        return level[0]

    def lazy(self, step: Step) -> Delayed:
        return Delayed(step.key, self.tasks)
