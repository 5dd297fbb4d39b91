"""Reaching a cluster that is up."""

import asyncio
import os
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dask.utils import parse_timedelta
from distributed import Client, Security, rpc

from dtopk.core import config
from dtopk.launch.record import Record

_ADDRESS = re.compile(r"\w+://.*|[^/]+:\d+")


def connect(cluster: str | os.PathLike[str]) -> Client:
    """Connects to a running cluster, and makes it Dask's default.

    Args:
        cluster: The folder given to `dtopk cluster up`, or the address of any Dask scheduler. Keys
            for a `tls://` address come from Dask's config.

    Returns:
        A `distributed.Client`. Closing it leaves the cluster running.

    Raises:
        FileNotFoundError: No cluster is up in the folder.
        ConnectionError: The scheduler does not answer, or refuses this client.

    Example:
        >>> import dask.array as da, dtopk
        >>> from distributed import LocalCluster
        >>> local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
        >>> with LocalCluster(n_workers=1, processes=False, **local) as cluster:
        ...     with dtopk.connect(cluster.scheduler_address):
        ...         dtopk.topk(da.arange(1000, chunks=100), 2).values.compute()
        array([999, 998])
    """
    if isinstance(cluster, str) and _ADDRESS.fullmatch(cluster) and not Path(cluster).is_dir():
        security = Security()
        if cluster.startswith("tls://") and not security.get_tls_config_for_role("client")["cert"]:
            raise ConnectionError(
                f"{cluster} needs keys: name the cluster's folder in place of its address, "
                "or set distributed.comm.tls in Dask's config"
            )
        if not answers(cluster, security):
            raise ConnectionError(f"no scheduler answers at {cluster}, or it refuses this client")
        return Client(cluster, security=security)
    return _client_of(live_record(Path(cluster).expanduser()))


def live_record(folder: Path) -> Record:
    record = Record.load(folder)
    if "://127." in record.address and record.hostname != socket.gethostname():
        raise ConnectionError(
            f"the cluster in {folder} listens only on the loopback of {record.hostname}; "
            "start it with --host to reach it from here"
        )
    if not answers(record.address, record.security):
        raise ConnectionError(
            f"no scheduler answers at {record.address}: {folder} is stale, or {record.hostname} "
            "is out of reach; `dtopk cluster up` starts a new cluster"
        )
    return record


def answers(address: str, security: Security) -> bool:
    """A client's own timeout leaves out the handshake, so a frozen scheduler would hang it."""

    async def ask() -> bool:
        async with rpc(address, connection_args=security.get_connection_args("client")) as peer:
            try:
                identity = await asyncio.wait_for(peer.identity(), seconds("connect"))
            except (OSError, MemoryError):  # another protocol's reply reads as a huge length
                return False
        return bool(identity["type"] == "Scheduler")

    with ThreadPoolExecutor(1) as thread:  # as a notebook's own thread already runs a loop
        return thread.submit(asyncio.run, ask()).result()


def down(folder: Path) -> None:
    """Stops a cluster, and waits until `up` has seen its own workers end."""
    record = live_record(folder)
    _client_of(record).shutdown()
    if not ends(record, folder, seconds("start")):
        raise TimeoutError(f"`dtopk cluster up` on {record.hostname} has not ended")


def ends(record: Record, folder: Path, timeout: float) -> bool:
    """Whether `up` withdraws its record in time, which is the last thing that it does."""
    deadline = time.monotonic() + timeout
    while record.is_in(folder):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def seconds(timeout: str) -> float:
    return float(parse_timedelta(config.get(f"cluster.{timeout}-timeout")))


def _client_of(record: Record) -> Client:
    return Client(record.address, security=record.security)


def activity(dask_scheduler: Any) -> tuple[dict[str, int], int, bool]:
    """The tasks on each worker, those that wait, and whether the scheduler serves a dashboard."""
    running = {address: len(w.processing) for address, w in dask_scheduler.workers.items()}
    states = [group.states for group in dask_scheduler.task_groups.values()]
    waiting = sum(own[state] for own in states for state in ("waiting", "queued", "no-worker"))
    # Without Bokeh the port is open all the same, and shows only how to install it.
    pages = dask_scheduler.http_application.applications
    return running, waiting, any(type(page).__module__.startswith("bokeh") for page in pages)
