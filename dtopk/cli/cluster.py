"""`dtopk cluster up`, `join`, `status` and `down`."""

import logging
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dtopk.cli.common import device_option, print_table, say
from dtopk.core import config
from dtopk.launch import devices

if TYPE_CHECKING:
    from dtopk.launch.workers import Workers

Command = Callable[..., None]

folder_argument = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))


def _setting(name: str, *aliases: str, shown: str, **details: Any) -> Callable[[Command], Command]:
    """An option whose default is in Dask's config, where the launch scripts can reach it too."""
    return click.option(
        f"--{name}",
        *aliases,
        default=lambda: config.get(f"cluster.{name}"),
        show_default=shown,
        **details,
    )


def _worker_options(least: int) -> Callable[[Command], Command]:
    options = (
        device_option,
        _setting(
            "workers",
            "count",
            type=click.IntRange(min=least),
            metavar="N",
            help="How many workers to start on this machine.",
            shown="one for each GPU, or enough for all cores",
        ),
        _setting(
            "threads",
            type=click.IntRange(min=1),
            metavar="N",
            help="How many threads each worker has.",
            shown="its share of the cores, or 1 for a GPU",
        ),
        _setting(
            "memory-limit",
            metavar="SIZE",
            help="Host memory of each worker, such as 16GiB; 0 sets no limit.",
            shown="its share of the machine's",
        ),
        _setting(
            "local-directory",
            type=click.Path(file_okay=False),
            metavar="DIR",
            help="Where workers spill what their memory cannot hold.",
            shown="the temporary folder",
        ),
    )
    return lambda command: reduce(lambda done, option: option(done), reversed(options), command)


@click.group()
def cluster() -> None:
    """Start, join, inspect or stop a cluster.

    A cluster is identified by a folder, DIR, that all its hosts can read.

    \b
    Example:
      dtopk cluster up /shared/c --host "$(hostname)" &
      dtopk cluster join /shared/c &    # on other hosts, once it is up
      dtopk run scores.zarr -k 100 -o best.zarr --cluster /shared/c
      dtopk cluster down /shared/c
    """


@cluster.command()
@folder_argument
@_worker_options(least=0)
@_setting(
    "host", help="The name or address at which other hosts reach this one.", shown="127.0.0.1"
)
@_setting(
    "dashboard-port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port of Dask's dashboard, on loopback.",
    shown="a free one",
)
def up(folder: Path, host: str, dashboard_port: int, **options: Any) -> None:
    """Run a scheduler and workers until they are stopped.

    \b
    Example:
      dtopk cluster up /shared/c --host "$(hostname)" --memory-limit 16GiB
    """
    from dtopk.launch import serving
    from dtopk.launch.workers import Workers

    workers = Workers.plan(**options)
    serving.up(folder, host, dashboard_port, workers, _announce(workers))


@cluster.command()
@folder_argument
@_worker_options(least=1)
def join(folder: Path, **options: Any) -> None:
    """Add this machine's workers to a running cluster.

    \b
    Example:
      dtopk cluster join /shared/c --threads 8 --local-directory /scratch
    """
    from dtopk.launch import serving
    from dtopk.launch.workers import Workers

    workers = Workers.plan(**options)
    serving.join(folder, workers, _announce(workers))


@cluster.command()
@click.argument("where", metavar="DIR|ADDRESS")
def status(where: str) -> None:
    """Show the cluster's activity, workers, GPUs and memory.

    \b
    Example:
      dtopk cluster status /shared/c
    """
    from dtopk.launch.clients import activity, connect

    with connect(where) as client:
        scheduler = client.scheduler_info(-1)
        running, waiting, has_dashboard = client.run_on_scheduler(activity)
        gpus = client.run(devices.gpu_of_worker, on_error="ignore")
    workers, busy = sorted(scheduler["workers"].items()), sum(running.values())
    click.echo(f"scheduler {scheduler['address']} with {_workers(len(workers))}")
    click.echo(
        f"tasks: {busy} on workers, {waiting} waiting" if busy or waiting else "no work is running"
    )
    if has_dashboard:
        port = scheduler["services"]["dashboard"]
        click.echo(f"dashboard http://127.0.0.1:{port}, from the scheduler's machine")
    print_table(
        ("worker", "threads", "memory", "GPU", "GPU memory", "tasks"),
        ([*_describe(at, worker, gpus.get(at)), running.get(at, 0)] for at, worker in workers),
    )


@cluster.command()
@folder_argument
def down(folder: Path) -> None:
    """Stop the scheduler and every worker.

    \b
    Example:
      dtopk cluster down /shared/c
    """
    from dtopk.launch import clients

    clients.down(folder)
    say(f"the cluster in {folder} is down")


def _announce(workers: "Workers") -> Callable[[str], None]:
    def ready(address: str) -> None:
        here = _workers(workers.count, workers.device.upper())
        say(f"scheduler {address} is up, with {here} here")
        if not config.get("debug"):
            logging.disable(logging.INFO)  # from now on, trouble is only known from the log

    return ready


def _workers(count: int, kind: str = "") -> str:
    return " ".join(filter(None, (str(count), kind, "worker" if count == 1 else "workers")))


def _describe(address: str, worker: dict[str, Any], gpu: dict[str, Any] | None) -> list[Any]:
    from dask.utils import format_bytes

    def of(used: int, total: int | None) -> str:
        return " of ".join(format_bytes(size) for size in ([used, total] if total else [used]))

    memory = of(worker["metrics"]["memory"], worker["memory_limit"])
    card = [gpu["name"], of(gpu["used"], gpu["memory"])] if gpu else ["none", "-"]
    return [address, worker["nthreads"], memory, *card]
