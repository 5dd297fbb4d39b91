"""What the subcommands share: `--device`, tables and the progress bar."""

import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import click

from dtopk.core import config
from dtopk.io.storage.redaction import redacted
from dtopk.launch.devices import DEVICES

if TYPE_CHECKING:
    from rich.progress import Progress

device_option = click.option(
    "--device",
    type=click.Choice(DEVICES),
    default=lambda: config.get("device"),
    show_default="auto",
    help="With auto, a job uses the faster device, and workers use GPUs if there are any.",
)


def say(message: str) -> None:
    click.echo(redacted(message), err=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], right: bool = False) -> None:
    """Rich takes longer to load than a small job to run, and would cut a long cell short."""
    lines = [[printable(str(cell)) for cell in line] for line in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.rjust if right else str.ljust, line, widths)).rstrip())


def printable(text: str) -> str:
    """A label from a file must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class ProgressBar:
    """Appears once a job has run for a second. A log gets a line for each tenth instead."""

    QUIET_SECONDS = 1

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._started, self._tenths = time.monotonic(), 0

    def __call__(self, done: int, total: int) -> None:
        if not total or time.monotonic() - self._started < self.QUIET_SECONDS:
            return
        if sys.stderr.isatty():
            self._bar = self._bar or _started_bar()
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        elif (tenths := 10 * done // total) > self._tenths:
            self._tenths = tenths
            say(f"[{'#' * tenths:<10}] {100 * done // total:3}% of {total} tasks")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()


def _started_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    bar.add_task("working")
    bar.start()
    return bar
