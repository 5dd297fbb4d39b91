"""Where a job computes: in threads, on this machine's GPUs, or on a cluster that is up."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from dask.base import compute
from dask.callbacks import Callback

from dtopk.arrays import Array
from dtopk.launch import devices

if TYPE_CHECKING:
    from distributed import Client

Report: TypeAlias = Callable[[int, int], None]  # is told how many tasks are done, and of how many
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Runner:
    device: str
    client: "Client | None"
    report: Report

    def compute(self, *arrays: Array) -> Sequence[Array]:
        if self.client:
            return _compute_on(self.client, arrays, self.report)
        if self.device == "cpu":
            return _compute_in_threads(arrays, self.report)
        with _own_gpu_cluster() as client:  # only now, when every check has passed
            return _compute_on(client, arrays, self.report)

    def memory_limit(self) -> int:
        from distributed.system import MEMORY_LIMIT

        if self.client:
            workers = self.client.scheduler_info()["workers"].values()
            return min(MEMORY_LIMIT, *(w["memory_limit"] or MEMORY_LIMIT for w in workers))
        return MEMORY_LIMIT // (devices.gpu_count() if self.device == "gpu" else 1)


@contextmanager
def runner_for(cluster: str | None, device: str, report: Report) -> Iterator[Runner]:
    if cluster is None:
        yield Runner(devices.resolve(device), None, report)
        return
    from dtopk.launch.clients import connect, seconds

    with _closing(connect(cluster)) as client:
        try:
            client.wait_for_workers(1, timeout=seconds("start"))
        except TimeoutError:
            raise TimeoutError(
                f"{cluster} has no workers; add some with `dtopk cluster join`"
            ) from None
        yield Runner(_device_of_workers(client, device), client, report)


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
def _own_gpu_cluster() -> Iterator["Client"]:
    from dask_cuda import LocalCUDACluster
    from distributed import Client

    from dtopk.launch.workers import local_cluster_options, main_script_hidden

    with main_script_hidden():
        cluster = LocalCUDACluster(**local_cluster_options())
        try:
            with Client(cluster) as client:
                yield client
        finally:
            with suppress(TimeoutError):  # a worker that is slow to end must not cost the result
                cluster.close()


def _compute_in_threads(arrays: Sequence[Array], report: Report) -> Sequence[Array]:
    def count(key: Any, result: Any, graph: Any, state: dict[str, Any], worker: Any) -> None:
        done = len(state["finished"])
        report(done, done + sum(len(state[stage]) for stage in ("waiting", "ready", "running")))

    with Callback(posttask=count):
        return list(compute(*arrays, scheduler="threads"))


def _compute_on(client: "Client", arrays: Sequence[Array], report: Report) -> Sequence[Array]:
    from distributed import KilledWorker, span, wait
    from distributed.comm.core import CommClosedError

    with span("dtopk") as span_id:
        futures = client.compute(list(arrays))
    try:
        while not all(future.done() for future in futures):
            try:
                wait(futures, timeout=_POLL_SECONDS)
            except TimeoutError:
                with suppress(OSError, ValueError):  # the futures tell of a lost scheduler
                    report(*client.run_on_scheduler(_count_tasks, span_id))
        return list(client.gather(futures))
    except KilledWorker as error:
        raise RuntimeError(
            f"workers kept dying in the task {error.task}; if they ran out of memory, "
            "lower dtopk.chunk-size in Dask's config"
        ) from error
    except (CancelledError, CommClosedError) as error:
        raise ConnectionError("the cluster went away before the job had finished") from error


def _count_tasks(span_id: str, dask_scheduler: Any) -> tuple[int, int]:
    span = dask_scheduler.extensions["spans"].spans.get(span_id)
    states = span.states if span else {}
    pending = sum(states.get(s, 0) for s in ("waiting", "queued", "no-worker", "processing"))
    return sum(states.values()) - pending, sum(states.values())
