"""Where a job runs. It starts only what it needs: threads, a GPU, or a cluster."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import dask.config
import dask.threaded
from dask.callbacks import Callback
from dask.system import CPU_COUNT

from dtopk import cpu
from dtopk.core import checks, config
from dtopk.graph.capacity import Capacity
from dtopk.graph.tasks import Graph, Step
from dtopk.jobs.device import Choice, choose
from dtopk.jobs.spec import Spec

if TYPE_CHECKING:
    from dtopk.launch.runners import Runner

Report: TypeAlias = Callable[[int, int], None]  # is told how many tasks are done, and of how many
_THREADS_FOR_A_GPU = 2  # one reads its part while the other ranks


@dataclass(frozen=True)
class Machine:
    choice: Choice
    threads: int  # that want a task each
    report: Report
    cluster: "Runner | None" = None

    def compute(self, graph: Graph, end: Step) -> Any:
        if self.cluster:
            return self.cluster.compute(graph.lazy(end))

        def count(key: Any, result: Any, tasks: Any, state: dict[str, Any], worker: Any) -> None:
            self.report(len(state["finished"]), len(graph.tasks))

        # Leaving the pool waits for its tasks, so that none writes after the job has failed.
        with Callback(posttask=count), ThreadPoolExecutor(self.threads, "dtopk-job") as pool:
            return dask.threaded.get(graph.tasks, end.key, pool=pool)

    def capacity(self, spec: Spec) -> Capacity:
        if self.cluster:
            return Capacity.of_cluster(self.choice.device, self.cluster.client())
        size = spec.result_bytes(spec.batch)
        return Capacity.of_process(self.choice.device, self.threads, size)

    def memory_limit(self) -> int:
        """How many bytes the smallest process that may gather a result has."""
        if self.cluster:
            return self.cluster.memory_limit()
        from distributed.system import MEMORY_LIMIT

        return MEMORY_LIMIT


@contextmanager
def machine_for(
    spec: Spec, device: str, cluster: str | None, report: Report, share: float
) -> Iterator[Machine]:
    """Where to compute `share` of the rows."""
    choice = choose(spec, share, device, cores := _cores(), on_cluster=cluster is not None)
    if cluster is not None or choice.gpus > 1:
        from dtopk.launch.runners import runner_for

        with runner_for(cluster, choice.device, report) as runner:
            yield Machine(choice._replace(device=runner.device), 1, report, runner)
    elif choice.device == "gpu":
        yield Machine(choice, _THREADS_FOR_A_GPU, report)
    else:
        elements = sum(data.nbytes // data.dtype.itemsize for data in spec.inputs)
        with cpu.briefly(math.ceil(share * elements)):
            yield Machine(choice, cores, report)


def _cores() -> int:
    wanted = config.get("threads")
    if wanted is None:
        return int(dask.config.get("num_workers", None) or CPU_COUNT)
    return checks.integer("dtopk.threads", wanted, minimum=1)
