"""A cluster for a job: one that is up, or one of its own on this machine's GPUs."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

from dtopk.core import config
from dtopk.launch import devices

if TYPE_CHECKING:
    from distributed import Client

    from dtopk.launch.workers import Workers

Report: TypeAlias = Callable[[int, int], None]  # is told how many tasks are done, and of how many
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Runner:
    device: str
    client: "Callable[[], Client]"
    report: Report
    memory_limit: Callable[[], int]  # how many bytes both a worker and this process can hold

    def compute(self, collection: Any) -> Any:
        return _compute_on(self.client(), collection, self.report)


@contextmanager
def runner_for(cluster: str | None, device: str, report: Report) -> Iterator[Runner]:
    """Without `cluster`, one starts on this machine's GPUs, once there is something to compute."""
    from distributed.system import MEMORY_LIMIT

    from dtopk.launch.clients import connect
    from dtopk.launch.workers import Workers

    if cluster is None:
        options = (
            config.get(f"cluster.{n}") for n in ("threads", "memory-limit", "local-directory")
        )
        workers = Workers.plan("gpu", None, *options)
        with ExitStack() as running:
            start = cache(lambda: running.enter_context(_own_cluster(workers)))
            yield Runner("gpu", start, report, lambda: workers.memory_limit or MEMORY_LIMIT)
        return

    def memory_limit() -> int:
        limits = [
            worker["memory_limit"] for worker in client.scheduler_info(-1)["workers"].values()
        ]
        return min([MEMORY_LIMIT, *filter(None, limits)])

    with _closing(connect(cluster)) as client, _some_worker(client, cluster):
        yield Runner(_device_of_workers(client, device), lambda: client, report, memory_limit)


@contextmanager
def _some_worker(client: "Client", cluster: str) -> Iterator[None]:
    """An adaptive cluster starts a worker only for a task, and keeps it while it holds a result."""
    from distributed import wait

    from dtopk.launch.clients import seconds

    first_tasks = [] if client.nthreads() else [client.submit(int, pure=False)]
    try:
        wait(first_tasks, timeout=seconds("start"))
    except TimeoutError:
        raise TimeoutError(
            f"{cluster} has no workers; add some with `dtopk cluster join`, or wait longer by "
            "raising dtopk.cluster.start-timeout in Dask's config"
        ) from None
    except CancelledError as error:
        raise ConnectionError("the cluster was lost before it had a worker") from error
    yield


@contextmanager
def _closing(client: "Client") -> Iterator["Client"]:
    try:
        yield client
    finally:
        try:
            client.close()
        except (OSError, ValueError):
            # Closing raises again whatever a reconnection to a dying scheduler met. That would
            # hide the job's own outcome, and the client would wait a minute more at exit.
            client.status = "closed"


def _device_of_workers(client: "Client", device: str) -> str:
    if device == "cpu":
        return device
    without = [worker for worker, gpu in client.run(devices.gpu_of_worker).items() if not gpu]
    if without and device == "gpu":
        raise RuntimeError(
            f"--device gpu needs dask-cuda workers, but {without[0]} is a CPU worker; "
            "start the workers with --device gpu"
        )
    return "cpu" if without else "gpu"


@contextmanager
def _own_cluster(workers: "Workers") -> Iterator["Client"]:
    from distributed import Client

    from dtopk.launch.workers import main_script_hidden

    with main_script_hidden():
        cluster = workers.local_gpu_cluster()
        try:
            with Client(cluster) as client:
                yield client
        finally:
            with suppress(TimeoutError):  # a worker that is slow to end must not cost the result
                cluster.close()


def _compute_on(client: "Client", collection: Any, report: Report) -> Any:
    from distributed import KilledWorker, span, wait
    from distributed.comm.core import CommClosedError

    known = set(client.nthreads())
    with span("dtopk") as span_id:
        future = client.compute(collection)
    try:
        while True:
            with suppress(TimeoutError):
                wait(future, timeout=_POLL_SECONDS)
            with suppress(OSError, ValueError):  # the future tells of a lost scheduler
                done, count, workers = client.run_on_scheduler(_progress, span_id)
                report(done, count)
                for worker in sorted(known - workers):
                    warnings.warn(f"lost the worker {worker}; its work is done again", stacklevel=1)
                known = workers
            if future.done():
                return future.result()
    except KilledWorker as error:
        raise RuntimeError(
            f"workers kept dying in the task {error.task}; if they ran out of memory, "
            "lower dtopk.chunk-size in Dask's config"
        ) from error
    except (CancelledError, CommClosedError) as error:
        raise ConnectionError("the cluster was lost before the job had finished") from error


def _progress(span_id: str, dask_scheduler: Any) -> tuple[int, int, set[str]]:
    """How many of a job's tasks are done, how many it has, and which workers there are."""
    span = dask_scheduler.extensions["spans"].spans.get(span_id)
    states = span.states if span else {}
    pending = sum(states.get(s, 0) for s in ("waiting", "queued", "no-worker", "processing"))
    return sum(states.values()) - pending, sum(states.values()), set(dask_scheduler.workers)
