"""Carries out the job of a command, and tells the user how it went."""

import json
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import click
from dask.utils import format_bytes

from dtopk.cli.common import ProgressBar, print_table, say
from dtopk.io.storage.redaction import redacted
from dtopk.jobs.job import Job, Outcome
from dtopk.jobs.machine import machine_for
from dtopk.jobs.outputs.contents import Contents
from dtopk.jobs.outputs.formats import format_of

PRINTED_ROWS, PRINTED_ENTRIES = 5, 100


def carry_out(
    ask: Callable[[], Contents],
    output: str | None,
    overwrite: bool,
    device: str,
    cluster: str | None,
    quiet: bool,
    as_json: bool,
    append: bool = False,
) -> None:
    started, tell = time.perf_counter(), _ignore if quiet else say
    if append and overwrite:
        raise click.UsageError("--append cannot be combined with --overwrite")
    if append and (output is None or format_of(output).write):
        raise click.UsageError("--append needs an output that ends in .zarr")
    if output is not None:
        format_of(output)  # before thousands of shards are opened
    with _sigterm_as_ctrl_c(), ProgressBar() as bar:
        contents = ask()
        where = device, cluster, _ignore if quiet else bar
        job = Job(contents, partial(machine_for, contents.spec, *where), tell)
        if output is None:
            (names, *lines), work = job.first_rows(PRINTED_ROWS, PRINTED_ENTRIES)
        else:
            work = job.write(output, overwrite, append)
    if output is None:
        print_table(names, lines, right=True)
    seconds, size = time.perf_counter() - started, round(contents.spec.input_bytes * work.share)
    tell(_closing_line(work, size, seconds, output))
    if as_json:
        summary = {
            "device": work.choice.device,
            "reason": work.choice.reason,
            "seconds": round(seconds, 6),
            "input_bytes": contents.spec.input_bytes,
            "read_bytes": size,
            "output": output and redacted(output),
            "shape": contents.shape,
            "blocks": work.of_blocks,
            "blocks_written": work.blocks if output else 0,
        }
        click.echo(json.dumps(summary))


def _closing_line(work: Outcome, size: int, seconds: float, output: str | None) -> str:
    if work.of_blocks and not work.blocks:
        return f"{output} is complete; nothing was left to do"
    device, _, reason = work.choice
    return (
        f"{format_bytes(size)} in {seconds:.2f} s, {format_bytes(round(size / seconds))}/s, "
        f"on the {device.upper()}"
        + (f", as {reason}" if reason else "")
        + (f"; wrote {work.blocks} of {work.of_blocks} blocks to {output}" if output else "")
    )


def _ignore(*news: object) -> None:
    pass


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """A job that is pre-empted then removes the draft of its output, and stops its own cluster."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
