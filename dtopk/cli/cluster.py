"""`dtopk cluster up`, `join`, `status` and `down`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from dtopk import config
from dtopk.cli.common import device_option, print_table, say
from dtopk.launch import devices

folder_argument = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))


def workers_option(least: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "--workers",
        type=click.IntRange(min=least),
        default=lambda: config.get("cluster.workers"),
        metavar="N",
        help="How many to start here. By default one for each GPU, or enough for all cores.",
    )


@click.group()
def cluster() -> None:
    """Start, join, inspect and stop a cluster, which a folder DIR names."""


@cluster.command()
@folder_argument
@device_option
@workers_option(least=0)
@click.option(
    "--host",
    default=lambda: config.get("cluster.host"),
    help="A name or address of this machine that other hosts reach. By default, loopback.",
)
def up(folder: Path, device: str, workers: int | None, host: str) -> None:
    """Run a scheduler and workers, until `down` or a signal."""
    from dtopk.launch import serving

    device, count = ("cpu", 0) if workers == 0 else _plan(device, workers)
    serving.up(folder, host, device, count, _announce(device, count))


@cluster.command()
@folder_argument
@device_option
@workers_option(least=1)
def join(folder: Path, device: str, workers: int | None) -> None:
    """Run workers for a cluster that is up, until `down` or a signal."""
    from dtopk.launch import serving

    device, count = _plan(device, workers)
    serving.join(folder, device, count, _announce(device, count))


@cluster.command()
@click.argument("where", metavar="DIR|ADDRESS")
def status(where: str) -> None:
    """Show the workers, with their GPUs and memory."""
    from dtopk.launch.clients import connect

    with connect(where) as client:
        scheduler = client.scheduler_info()
        gpus = client.run(devices.gpu_of_worker, on_error="ignore")
    workers = sorted(scheduler["workers"].items())
    click.echo(f"scheduler {scheduler['address']} with {_workers(len(workers))}")
    if port := scheduler["services"].get("dashboard"):
        click.echo(f"dashboard http://127.0.0.1:{port} on its machine")
    print_table(
        ("worker", "threads", "memory", "GPU", "GPU memory"),
        (_describe(address, worker, gpus.get(address)) for address, worker in workers),
    )


@cluster.command()
@folder_argument
def down(folder: Path) -> None:
    """Stop the scheduler and every worker."""
    from dtopk.launch import clients

    clients.down(folder)
    say(f"the cluster in {folder} is down")


def _plan(device: str, workers: int | None) -> tuple[str, int]:
    from dtopk.launch.workers import worker_count

    device = devices.resolve(device)
    return device, worker_count(device, workers)


def _announce(device: str, count: int) -> Callable[[str], None]:
    def ready(address: str) -> None:
        say(f"scheduler {address} is up, with {_workers(count, device.upper())} here")
        if not config.get("debug"):
            logging.disable(logging.INFO)  # from now on, trouble is only known from the log

    return ready


def _workers(count: int, kind: str = "") -> str:
    return " ".join(filter(None, (str(count), kind, "worker" if count == 1 else "workers")))


def _describe(address: str, worker: dict[str, Any], gpu: dict[str, Any] | None) -> list[Any]:
    from dask.utils import format_bytes

    def of(used: int, total: int) -> str:
        return f"{format_bytes(used)} of {format_bytes(total)}"

    memory = of(worker["metrics"]["memory"], worker["memory_limit"])
    card = [gpu["name"], of(gpu["used"], gpu["memory"])] if gpu else ["none", "-"]
    return [address, worker["nthreads"], memory, *card]
