"""What the subcommands share: `--device`, tables and the progress bar."""

import time
from collections.abc import Iterable, Sequence
from typing import Any, Self

import click
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from dtopk import config
from dtopk.launch.devices import DEVICES

device_option = click.option(
    "--device",
    type=click.Choice(DEVICES),
    default=lambda: config.get("device"),
    help="Where to work. auto, the default, takes GPUs if there are any.",
)


def say(message: str) -> None:
    click.echo(message, err=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], **style: Any) -> None:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, **style)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console(width=1000).print(table)  # wide, since a cut address or number is of no use


class ProgressBar:
    """Appears once a job has run for a second. A log gets a line for each tenth instead."""

    QUIET_SECONDS = 1

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bar = Progress(
            *Progress.get_default_columns(), TimeElapsedColumn(), console=console, transient=True
        )
        self._task = self._bar.add_task("working")
        self._started, self._tenths = time.monotonic(), 0

    def __call__(self, done: int, total: int) -> None:
        if not total or time.monotonic() - self._started < self.QUIET_SECONDS:
            return
        if self._bar.console.is_interactive:
            self._bar.update(self._task, completed=done, total=total)
            self._bar.start()
        elif (tenths := 10 * done // total) > self._tenths:
            self._tenths = tenths
            say(f"[{'#' * tenths:<10}] {100 * done // total:3}% of {total} tasks")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
